"""Holds the tower's DINOv2 to transformers', on its real weights, at sizes below and above that of its positions.

TORCH_PYTHON tools/reference/check_dinov2.py record FOLDER
uv run tools/reference/check_dinov2.py compare FOLDER
"""

import sys
from pathlib import Path

import numpy as np

MODEL, LAYERS, SIDES, TOLERANCE = "facebook/dinov2-small", (1, 6, 12), (56, 224, 532), 1e-3


def images(side: int) -> np.ndarray:
    """Squares of random colours, with noise."""
    rng = np.random.default_rng(side)
    squares = rng.integers(0, 224, (1, 7, 7, 3)).repeat(side // 7, 1).repeat(side // 7, 2)
    return (squares + rng.integers(0, 32, squares.shape)).astype(np.uint8)


def record(folder: Path) -> None:
    import transformers

    model = transformers.Dinov2Model.from_pretrained(MODEL).requires_grad_(False)
    processor = transformers.AutoImageProcessor.from_pretrained(MODEL, do_resize=False, do_center_crop=False)
    for side in SIDES:
        states = model(**processor(list(images(side)), return_tensors="pt"), output_hidden_states=True).hidden_states
        np.save(folder / f"dinov2-{side}.npy", [states[layer][:, 1:].numpy() for layer in LAYERS])


def compare(folder: Path) -> None:
    import jax
    import safetensors.numpy
    from flax import nnx

    from quakecd.train.models.compute import Compute
    from quakecd.train.models.hub import locate_weights
    from quakecd.train.models.towers.dinov2 import Dino
    from quakecd.train.models.vit import normalise

    (dino := nnx.eval_shape(lambda: Dino(LAYERS, nnx.Rngs(0)))).load(safetensors.numpy.load_file(locate_weights(MODEL)))
    for side in SIDES:
        theirs = np.load(folder / f"dinov2-{side}.npy")
        ours = np.reshape(jax.jit(lambda dino, it: dino(normalise(it), Compute()))(dino, images(side)), theirs.shape)
        print(f"DINOv2 at {side} px: within {abs(ours - theirs).max():.1e}, of values up to {abs(theirs).max():.0f}")
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=TOLERANCE, equal_nan=False)


if __name__ == "__main__":
    {"record": record, "compare": compare}[sys.argv[1]](Path(sys.argv[2]))
