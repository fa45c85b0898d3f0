"""What the tests of whole runs share."""

import json
import socket
import sys
import time
from pathlib import Path

import jax
import numpy as np
from etils import epath

from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.generated import write_scenes
from quakecd.train.checkpoints import saving

RECIPE = Path(__file__).with_name("tiny.toml")
QUAKECD = [str(Path(sys.executable).with_name("quakecd"))]
STAGES = ("sft", "preferences", "reward", "grpo")


def corpus(folder, seed=0):
    write_scenes(folder / "scenes" / "train", 6, seed, 128)
    write_scenes(folder / "scenes" / "val", 2, seed + 100, 128)
    return build_corpus([folder / "scenes"], folder / "corpus", side=64).folder


def only(*names):
    return [f"stages.{name}.steps=0" for name in STAGES if name not in names]


def log(run, stage, split="train"):
    lines = (run / "metrics.jsonl").read_text().splitlines() if (run / "metrics.jsonl").exists() else []
    return [record for record in map(json.loads, lines) if (record["stage"], record["split"]) == (stage, split)]


def saved_steps(run, stage):
    return saving.saved_steps(epath.Path(run) / "stages" / f"{STAGES.index(stage) + 1:02}-{stage}")


def outputs(run):
    """The bytes of every checkpoint's weights and of the preferences, and each logged loss."""
    from orbax.checkpoint import v1 as orbax

    found = {path.name: path.read_bytes() for path in run.glob("stages/*/preferences.jsonl")}
    for path in run.glob("stages/*/[0-9]*"):
        shapes = orbax.metadata(path, "weights").metadata
        weights = orbax.load(
            path, jax.tree.map(lambda at: np.zeros(at.shape, at.dtype), shapes), checkpointable_name="weights"
        )
        found |= {f"{path.relative_to(run)}/{name}": array.tobytes() for name, array in weights.items()}
    return found | {stage: [(record["step"], record.get("loss")) for record in log(run, stage)] for stage in STAGES}


def wait_for(condition, processes, pause=0.005):
    """Fails if one of the processes ends first."""
    while not condition():
        assert all(process.poll() is None for process in processes)
        time.sleep(pause)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
