"""Peak memory of loading a random checkpoint of the full 2B size in bfloat16, which then predicts one pair.

uv run tools/benchmark_loading.py FOLDER     # writes 4.3 GB there, the first time
"""

import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from speed.worker import peak_bytes

from quakecd.codec import Status
from quakecd.data.corpus.generated import generate_scene
from quakecd.train import Detector
from quakecd.train.checkpoints.manifest import Manifest
from quakecd.train.checkpoints.run_folder import POLICY
from quakecd.train.checkpoints.tokenizer_files import load_tokenizer, with_new_tokens
from quakecd.train.distributed.folders import write_json
from quakecd.train.models.compute import Compute
from quakecd.train.models.families import parse_config
from quakecd.train.models.weights import abstract_model, save_model
from quakecd.train.policy.settings import Decoding, PolicySettings

sys.path.insert(0, str(Path(__file__).parents[1] / "packages" / "train" / "tests"))
import toys


def write_checkpoint(folder: Path) -> None:
    toys.write_real_tokenizer(folder)
    with_new_tokens(load_tokenizer(folder), toys.CHAT).save_pretrained(folder)
    write_json(folder / "config.json", toys.real_config("2B"))
    settings = PolicySettings(decoding=Decoding(mask_budget=64))
    Manifest(policy=settings, dtype="bfloat16").write(folder / POLICY)
    rng, shapes = np.random.default_rng(0), abstract_model(parse_config(toys.real_config("2B")), Compute())
    model = jax.tree.map(lambda like: (rng.standard_normal(like.shape, np.float32) / 50).astype(jnp.bfloat16), shapes)
    save_model(model, folder, "bfloat16")


def measure(folder: Path) -> None:
    size, start = sum(file.stat().st_size for file in folder.glob("*.safetensors")), time.monotonic()

    def report(what: str) -> None:
        peak = peak_bytes()
        print(f"{what} by {time.monotonic() - start:.0f} s; peak {peak / 1e9:.2f} GB, {peak / size:.2f} x the weights")

    detector = Detector.load(folder)
    report(f"{size / 1e9:.2f} GB loaded")
    detection = detector(*generate_scene(np.random.default_rng(0))[:2])
    report(f"one pair predicted, {Status(detection.status.item()).name},")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if folder.exists():
        measure(folder)
    else:
        write_checkpoint(folder)
        subprocess.run([sys.executable, *sys.argv], check=True)  # A new process, whose peak is the load's alone.
