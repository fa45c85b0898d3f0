"""Writes a tiny corpus, and a run of every stage with its preferences, as a fixture that later releases must open.

uv run tools/freeze_formats.py tests/fixtures/NAME.tar.xz

Add one whenever a format changes. Never replace one that was released.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

from etils import epath

from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.generated import write_scenes
from quakecd.train import train
from quakecd.train.checkpoints import checksums

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))
from stored import contents  # noqa: E402

SMALLER = ["scratch.text_width=16", "scratch.tokenizer_size=400", "decoding.trace_budget=120", "stages.grpo.steps=4"]
OPTIONS = [f"tiles.{option}=true" for option in ("positions", "feed", "summary", "head")]


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """TensorBoard names its files after the host."""
    return None if "tensorboard" in member.name else member.replace(uname="", gname="", deep=False)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for seed, (split, count) in enumerate({"train": 8, "val": 2}.items()):
            write_scenes(folder / "scenes" / split, count, seed, 64)
        corpus = build_corpus([folder / "scenes"], folder / "corpus", side=64)
        train(TESTS / "tiny.toml", corpus.folder, folder / "run", overrides=SMALLER + OPTIONS)
        for marker in folder.rglob("commit_success.txt"):  # Orbax quotes the folder in it.
            marker.write_bytes(b"")
        for file in [*folder.rglob(checksums.FILE)]:
            arrays = json.loads(file.read_text())["arrays"]
            file.unlink()
            checksums.write_checksums(epath.Path(file.parent), arrays)
        (folder / "contents.json").write_text(json.dumps(contents(folder)))
        with tarfile.open(sys.argv[1], "x:xz") as archive:
            for name in ("corpus", "run", "contents.json"):
                archive.add(folder / name, name, filter=anonymous)
