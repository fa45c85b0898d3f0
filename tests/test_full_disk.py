"""Every command that writes, on a file system that really fills up. It is mounted in a namespace of the test's own."""

import gc
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PAGE, SIZE = 4096, 2**24
DATES = "scenes/val/A/00000.png scenes/val/B/00000.png"
TRAIN = "tiny.toml stages.sft.steps=2 stages.preferences.steps=0 stages.reward.steps=0 stages.grpo.steps=0"
FOLDER = "predict scenes/val/A scenes/val/B --model run -o disk/maps"
WHOLE_OR_NOTHING = [
    "decode mask.txt --size 128x128 -o disk/mask.tif",
    "corpus scenes -o disk/corpus",
    "corpus -o disk/old --import-traces traces.jsonl",
    "corpus -o corpus --export-traces disk/traces.jsonl",
    f"predict {DATES} --model run -o disk/old.tif --overwrite",
    f"predict {DATES} --model run -o disk/map.png --polygons disk/change.gpkg",
    f"predict {DATES} --model run -o disk/map.tif --polygons disk/change.geojson",
    FOLDER,
    "evaluate scenes --split val --model run -o disk/report",
    f"explain {DATES} --model run -o disk/page.html",
    "oracle scenes/val/label/00000.png --plot disk/plot.png",
    "export run -o disk/model",
]
RESUMABLE = [
    f"train {TRAIN} --data corpus -o disk/run",
    f"sweep {TRAIN} seed=0,1 --data corpus --reranker none -o disk/sweep",
]


def leave_only(room):
    with Path("disk/ballast").open("wb", buffering=0) as ballast:
        ballast.truncate(ballast.write(bytes(SIZE)) - room)  # The write stops when the disk is full.


def attempts():
    """Runs each command with no room, and with a part of what it needs. Yields what went wrong."""
    import tiny
    from typer.testing import CliRunner

    from quakecd.cli.main import app

    def run(command):
        return CliRunner().invoke(app, command)

    def contents():
        """But for a folder's finished scenes, which wait for the same command."""
        paths = (path for path in Path("disk").rglob("*") if path.parts[1] not in ("ballast", ".maps.scenes.partial"))
        return {path: path.is_file() and path.read_bytes() for path in paths}

    def reset():
        gc.collect()  # A removed file takes room until it is closed.
        subprocess.run("rm -rf disk/*; cp -r earlier/* disk", shell=True, check=True)
        return shutil.disk_usage("disk").free

    tiny.corpus(Path())
    shutil.copy(tiny.RECIPE, "tiny.toml")
    Path("mask.txt").write_text(run("encode scenes/val/label/00000.png").stdout)
    run(f"train {TRAIN} --data corpus -o run")
    run("corpus -o corpus --export-traces traces.jsonl")
    run(f"predict {DATES} --model run -o earlier/old.tif")
    shutil.copytree("corpus", "earlier/old")

    for command in [*WHOLE_OR_NOTHING, *RESUMABLE, "demo -o disk/demo"]:
        free, needed = reset(), 2**20  # The demo's scenes alone need more.
        if not command.startswith("demo"):
            assert run(command).exit_code == 0, command
            needed = free - shutil.disk_usage("disk").free
        for room in sorted({int(share * needed) // PAGE * PAGE for share in (0, 0.3, 0.9)}):
            reset()
            leave_only(room)
            before, result = contents(), run(command)
            is_clear = result.exit_code == 2 and "could not be" in result.stderr and "Traceback" not in result.stderr
            if not is_clear or (command in WHOLE_OR_NOTHING and contents() != before):
                yield f"{command}, with {room} bytes: {result.exit_code} {result.exception!r} {result.stderr[-2000:]}"
            Path("disk/ballast").unlink()
            if command in (*RESUMABLE, FOLDER) and room and (again := run(command)).exit_code:
                yield f"{command} did not go on after {room} bytes: {again.exception!r} {again.stderr[-2000:]}"


@pytest.mark.release
def test_a_full_disk_gives_a_clear_error_and_spoils_nothing(tmp_path):
    (tmp_path / "disk").mkdir()
    mounted = ["unshare", "-Urm", "sh", "-c", f'mount -t tmpfs -o size={SIZE} none disk && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], cwd=tmp_path, check=False).returncode:
        pytest.skip("this system lets no test mount a file system")
    faults = subprocess.check_output([*mounted, sys.executable, __file__], cwd=tmp_path, text=True)
    assert not faults, faults


if __name__ == "__main__":
    for fault in attempts():
        print(fault, flush=True)
