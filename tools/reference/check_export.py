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
from quakecd.train import Detector, encode_prompts, load_policy, sample, train
from quakecd.train.inference.export import export

sys.path.insert(0, str(Path(__file__).parents[2] / "packages" / "train" / "tests"))
import toys

COMMON = ["compute.dtype=float32", "compute.remat=false", "decoding.constrained=false", "decoding.mask_budget=47"]
COMMON += ["augment.turns=false", "augment.jitter=0", "stages.grpo.steps=1", "stages.grpo.group=2"]
COMMON += ["stages.masks.order=shuffled", "stages.masks.steps=150", "stages.masks.validate_every=150"]
COMMON += [f"stages.{stage}.{key}" for stage in ("masks", "grpo") for key in ("batch=2", "microbatches=1")]
COMMON += [f"stages.{stage}.steps=0" for stage in ("traces", "preferences", "reward")]
COMMON += ["stages.masks.subset=all", "stages.grpo.mu=0"]
LORA = ["stages.masks.learning_rate=4e-3", 'stages.masks.trains=["decoder"]', "stages.masks.focus=0"]
RUNS = {  # The recipe, whether the head is tied, any prompts, and what differs.
    "full": ("paper", False, ["Roofs.", "Where are the fields that were paved?"], ["stages.masks.learning_rate=6e-3"]),
    "lora": ("qwen-2b-lora", True, [], [*LORA, "lora.rank=16", "lora.alpha=32"]),
}


def write_data(folder: Path, prompts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Two examples with different masks, few enough to learn by heart: pairs, or single images with `prompts`."""
    images = np.random.default_rng(0).integers(0, 100, (2, 2, 256, 256, 3), np.uint8)[:, : 1 if prompts else 2]
    images[1] += 150
    masks = np.zeros((2, 256, 256), bool)
    masks[0, :8, :8] = masks[1, :32, :96] = True
    write_scenes(folder, 1, seed=0)
    rows = [["image", "prompt"] if prompts else ["before", "after"]]
    rows += [[f"{index}-0.png", prompts[index] if prompts else f"{index}-1.png"] for index in range(2)]
    rows += [["A/00000.png", prompts[0] if prompts else "B/00000.png"]]
    rest = ["label,split", "0.png,train", "1.png,train", "label/00000.png,val"]
    (folder / "rows.csv").write_text("".join(f"{','.join([*row, end])}\n" for row, end in zip(rows, rest, strict=True)))
    for index, mask in enumerate(masks):
        write_mask(folder / f"{index}.png", mask)
        for date, image in enumerate(images[index]):
            write_image(folder / f"{index}-{date}.png", image)
    return images, masks


def record(run: Path, images: np.ndarray, texts: list[str]) -> dict[str, np.ndarray]:
    """The run's own greedy answers, adapters unmerged, and its logits over prompt and answer."""
    policy, tokenizer = load_policy(run)
    prompt = encode_prompts(policy, tokenizer, images, texts) if texts else policy.prompt(images)
    samples = sample(policy, prompt)
    ids = np.concatenate([prompt.ids, samples.ids[:, 0]], axis=1)
    ids = np.take_along_axis(ids, np.argsort(ids == policy.tokens.pad, axis=1, stable=True), axis=1)
    valid = ids != policy.tokens.pad
    logits = jax.jit(
        lambda model: model.logits(model.prefill(model.embed_prompts(ids, valid, model.encode_images(images)))[0])
    )(policy.model)
    return {"ids": ids, "valid": valid, "logits": np.asarray(logits), "masks": np.asarray(samples.masks[:, 0])}


def main(torch_python: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name, (recipe, tied, prompts, overrides) in RUNS.items():
            folder = Path(scratch) / name
            images, labels = write_data(folder / "data", prompts)
            # LoRA cannot grow the last norm, and under a norm of 1 no frozen row can outweigh 151,000 others.
            toys.write_pretrained(folder / "base", tied, width=64, loudness=3 if name == "lora" else 1)
            train(
                recipe, folder / "data" / "rows.csv", folder / "run", init=folder / "base", overrides=COMMON + overrides
            )
            export(folder / "run", folder / "exported")
            ours, detector = (
                record(folder / "run", images, prompts),
                Detector.load(folder / "exported", prompt=next(iter(prompts), None)),
            )
            np.testing.assert_array_equal(ours["masks"], labels, "the model did not learn its two masks")
            np.testing.assert_array_equal(detector(*images[0]).change, labels[0], "its export gives another mask")
            np.savez(folder / "ours.npz", pairs=images, prompts=prompts, **ours)
            subprocess.run([torch_python, Path(__file__).with_name("serve_export.py"), folder], check=True)


if __name__ == "__main__":
    main(sys.argv[1])
