"""Whole commands beside those of the first release, which is taken from git and runs on the same libraries."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
from benchmark_corpus import manifest_rows
from PIL import Image

RELEASE = "1c1dcbb"
CORPUS_TILES = 10_000
WARM_PREDICT = """
import sys, timeit
from quakecd.train import Detector
detector, options = Detector.load("shipped"), {"register": False} if sys.argv[4:] else {}
print(min(timeit.repeat(lambda: detector.predict(*sys.argv[1:4], overwrite=True, **options), number=1, repeat=4)))
"""

type Result = tuple[float, float, str]
"""Our seconds, the release's, and a note."""


class Side:
    def __init__(self, folder: Path, source: Path | None = None) -> None:
        self.folder = folder
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
        self._environment["XDG_CACHE_HOME"] = str(folder / "cache")
        if source:
            self._environment["PYTHONPATH"] = os.pathsep.join(map(str, source.glob("packages/*/src")))

    def python(self, *arguments: object) -> tuple[float, str]:
        began, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, env=self._environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return time.perf_counter() - began, done.stdout

    def quakecd(self, *arguments: object) -> tuple[float, str]:
        return self.python(Path(sys.executable).with_name("quakecd"), *arguments)


def sides(folder: Path) -> tuple[Side, Side]:
    """Both with empty caches."""
    if not (source := folder / "release").exists():
        archive = ["git", "-C", Path(__file__).parents[2], "archive", RELEASE, "packages"]
        with (
            subprocess.Popen(archive, stdout=subprocess.PIPE) as git,
            tarfile.open(fileobj=git.stdout, mode="r|") as tar,
        ):
            tar.extractall(source, filter="data")
    return Side(folder / "ours"), Side(folder / "theirs", source)


def warm_predict(ours: Side, theirs: Side, data: Path) -> Result:
    run = "-c", WARM_PREDICT, data / "test" / "A", data / "test" / "B"
    calls = (ours, "maps", "unregistered"), (theirs, "maps"), (ours, "registered")
    own, released, registered = (float(side.python(*run, *rest)[1]) for side, *rest in calls)
    differing = sum(
        np.count_nonzero(np.array(Image.open(file)) != np.array(Image.open(ours.folder / "maps" / file.name)))
        for file in (theirs.folder / "maps").glob("*.png")
    )
    return own, released, f"{differing} pixels differ; {registered:.1f} s with registration"


def second_predict(ours: Side, theirs: Side, data: Path) -> Result:
    dates = [min((data / "test" / name).iterdir()) for name in "AB"]
    run = "predict", *dates, "-o", "map.png", "--model", "shipped", "--overwrite"
    turns = [
        [side.quakecd(*run, *more)[0] for side, *more in ((ours, "--no-register"), (theirs,), (ours,))]
        for _ in range(4)
    ]
    own, released, registered = map(statistics.median, zip(*turns[1:], strict=True))
    return own, released, f"{registered:.1f} s with registration"


def corpus(ours: Side, theirs: Side, data: Path) -> Result:
    def seconds(side: Side, tiles: int, *options: str) -> float:
        rows = [("before", "after", "label", "split"), *manifest_rows(data, tiles)]
        (side.folder / "tiles.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
        taken, _ = side.quakecd("corpus", "tiles.csv", "-o", "corpus", *options)
        shutil.rmtree(side.folder / "corpus")
        return taken

    own, released, few = seconds(ours, CORPUS_TILES), seconds(theirs, CORPUS_TILES), CORPUS_TILES // 10
    added = (seconds(ours, few, "--register") - seconds(ours, few)) / few
    return own, released, f"registration adds {1000 * added:.0f} ms a tile"


def demo(ours: Side, theirs: Side, data: Path) -> Result:
    (own, said), (released, its_words) = ours.quakecd("demo"), theirs.quakecd("demo")
    return own, released, "F1 {} against {}".format(*re.findall(r"its F1 is (\d+\.\d+)", said + its_words))


ROWS = {row.__name__: row for row in (warm_predict, second_predict, corpus, demo)}
