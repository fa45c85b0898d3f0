"""Speed and peak memory of `quakecd corpus`, on a data set of 256 px tiles and on one ten times its size.

    uv run tools/benchmark_corpus.py DATA SCRATCH     # DATA/{train,val}/{A,B,label}; SCRATCH needs 0.4 MB a tile

The peer is a loop that only decodes the same files, once, in one thread.
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from quakecd.data.io.names import match_by_name


def manifest_rows(data: Path, count: int) -> list[tuple[object, ...]]:
    """Nine training tiles to one of validation. Files repeat, within their split, if there are too few."""
    rows: list[tuple[object, ...]] = []
    for split, share in (("train", count - count // 10), ("val", count // 10)):
        scenes = match_by_name(*(data.resolve() / split / name for name in ("A", "B", "label")))
        rows += [(*files, split) for files in itertools.islice(itertools.cycle(scenes), share)]
    return rows


def measure(data: Path, scratch: Path, count: int) -> int:
    rows = manifest_rows(data, count)
    lines = [",".join(map(str, row)) for row in [("before", "after", "label", "split"), *rows]]
    (scratch / "tiles.csv").write_text("\n".join(lines))
    start = time.perf_counter()
    for row in rows:
        for file in row[:3]:
            with Image.open(file) as image:
                image.load()
    decoding = time.perf_counter() - start

    start = time.perf_counter()
    command = [Path(sys.executable).with_name("quakecd"), "corpus", scratch / "tiles.csv", "-o", scratch / "corpus"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit("The build failed.")
    shutil.rmtree(scratch / "corpus")
    print(
        f"{count} tiles: {count / seconds:.0f} a second, start-up and data card included, {seconds / decoding:.1f} x "
        f"the time of decoding alone; peak {usage.ru_maxrss / 1024:.0f} MiB"
    )
    return usage.ru_maxrss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--tiles", type=int, default=2000)
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        small, large = (measure(arguments.data, Path(folder), arguments.tiles * scale) for scale in (1, 10))
    print(f"Peak memory at ten times the tiles: {large / small:.2f} x")
