"""Trains a tiny checkpoint with the real tokenizer, fully and with LoRA, and has transformers run each export.

uv run tools/reference/check_export.py TORCH_PYTHON
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from quakecd.data.corpus.generated import write_scenes
from quakecd.data.io.rasters import write_image, write_mask
from quakecd.train import Detector, train
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.inference.export import export
from quakecd.train.policy.sampler import generate_after

sys.path.insert(0, str(Path(__file__).parents[2] / "packages" / "train" / "tests"))
import toys

COMMON = ["compute.dtype=float32", "compute.remat=false", "decoding.constrained=false", "decoding.mask_budget=47"]
COMMON += ["augment.turns=false", "augment.jitter=0", "stages.grpo.steps=1", "stages.grpo.group=2"]
COMMON += ["stages.masks.order=shuffled", "stages.masks.steps=150", "stages.masks.validate_every=150"]
COMMON += [f"stages.{stage}.{key}" for stage in ("masks", "grpo") for key in ("batch=2", "microbatches=1")]
COMMON += [f"stages.{stage}.steps=0" for stage in ("traces", "preferences", "reward")]
COMMON += ["stages.masks.subset=all", "stages.grpo.mu=0"]
RUNS = {  # The recipe, whether the head is tied, and what differs.
    "full": ("paper", False, ["stages.masks.learning_rate=6e-3"]),
    "lora": ("qwen-2b-lora", True, ["stages.masks.learning_rate=4e-3", "lora.rank=16", "lora.alpha=32"]),
}


def write_data(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Two pairs with different masks, few enough to learn by heart: only the images tell the answers apart."""
    pairs = np.random.default_rng(0).integers(0, 100, (2, 2, 256, 256, 3), np.uint8)
    pairs[1] += 150
    masks = np.zeros((2, 256, 256), bool)
    masks[0, :8, :8] = masks[1, :32, :96] = True
    for name in ("A", "B", "label"):
        (folder / name).mkdir(parents=True)
    for index in range(2):
        write_image(folder / "A" / f"{index}.png", pairs[index, 0])
        write_image(folder / "B" / f"{index}.png", pairs[index, 1])
        write_mask(folder / "label" / f"{index}.png", masks[index])
    return pairs, masks


def record(run: Path, pairs: np.ndarray) -> dict[str, np.ndarray]:
    """The run's own greedy answers, adapters unmerged, and its logits over prompt and answer."""
    policy = ModelAndTokenizer.load(run, MeshShape().build()).policy
    model, grammar = policy.model, policy.grammar(256)
    answers = jax.jit(lambda policy: generate_after(policy, policy.prefill(policy.prompt(pairs)), grammar).ids[:, 0])(
        policy
    )
    ids = np.concatenate([policy.prompt(pairs).ids, answers], axis=1)
    valid = ids != policy.tokens.pad
    logits = jax.jit(lambda model: model.logits(model.prefill(ids, valid, model.encode_images(pairs))[0]))(model)
    return {"ids": ids, "valid": valid, "logits": np.asarray(logits)}


def main(torch_python: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "data"
        pairs, labels = write_data(data / "train")
        write_scenes(data / "val", 1, seed=0)
        for name, (recipe, tied, overrides) in RUNS.items():
            folder = Path(scratch) / name
            # LoRA cannot grow the last norm, and under a norm of 1 no frozen row can outweigh 151,000 others.
            toys.write_pretrained(folder / "base", tied, width=64, loudness=3 if name == "lora" else 1)
            train(recipe, data, folder / "run", init=folder / "base", overrides=COMMON + overrides)
            export(folder / "run", folder / "exported")
            detector = Detector.load(folder / "exported")
            masks = np.stack([detector(*pair).change for pair in pairs])
            np.testing.assert_array_equal(masks, labels, "the model did not learn its two masks")
            np.savez(folder / "ours.npz", pairs=pairs, masks=masks, **record(folder / "run", pairs))
            subprocess.run([torch_python, Path(__file__).with_name("serve_export.py"), folder], check=True)


if __name__ == "__main__":
    main(sys.argv[1])
