"""Kills a small run with SIGKILL at random moments, many in a save, and compares its end with an unbroken run's.

uv run tools/kill_and_resume.py [KILLS]
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny

# It saves at every step, so it is nearly always saving. With at most 100 steps a stage, every step is logged.
SETTINGS = ["save_seconds=0", "stages.sft.steps=100", "stages.reward.steps=30", "stages.grpo.steps=40"]
STEPS = 173


def logged(run: Path) -> tuple[int, int]:
    """When the log was last written, and how many steps it holds."""
    if not (run / "metrics.jsonl").exists():
        return 0, 0
    return (run / "metrics.jsonl").stat().st_mtime_ns, sum(len(tiny.log(run, stage)) for stage in tiny.STAGES)


def main(kills: int) -> None:
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        corpus, whole, broken = tiny.corpus(Path(scratch)), Path(scratch) / "whole", Path(scratch) / "broken"

        def start(run: Path) -> subprocess.Popen[bytes]:
            command = [*tiny.QUAKECD, "train", tiny.RECIPE, "--data", corpus, "-o", run, *SETTINGS]
            return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

        assert start(whole).wait() == 0
        in_save = 0
        for number, step in enumerate(sorted(rng.sample(range(1, STEPS - 5), kills))):
            began, process = logged(broken)[0], start(broken)
            if number % 5 == 0:  # While it starts up, claims the folder or restores.
                time.sleep(rng.uniform(1, 6))
            else:
                while process.poll() is None and ((now := logged(broken))[0] == began or now[1] < step):
                    time.sleep(0.01)
                time.sleep(rng.uniform(0, 0.3))
            assert process.poll() is None, f"the run ended by itself, with {process.returncode}"
            process.kill()
            process.wait()
            in_save += any(broken.glob("stages/*/*tmp*"))
            print(f"kill {number + 1}: {logged(broken)[1]} steps logged", flush=True)
        assert start(broken).wait() == 0
        assert tiny.outputs(broken) == tiny.outputs(whole), "the two runs differ"
    print(f"{kills} kills, {in_save} of which left a save half done: the same weights, preferences and losses.")


if __name__ == "__main__":
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    main(int(sys.argv[1]) if sys.argv[1:] else 30)
