import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.release
def test_the_accelerator_check_passes_without_grain_or_rasterio():
    script = str(Path(__file__).parents[2] / "tools" / "check_accelerator.py")
    without = "import runpy, sys; sys.modules.update(grain=None, rasterio=None)"
    program = f"{without}; runpy.run_path({script!r}, run_name='__main__')"
    result = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, check=False)
    assert (result.returncode, result.stdout.count("\nok ")) == (0, 3), result.stdout


@pytest.mark.release
def test_the_accelerator_benchmark_times_each_part_of_a_toy(tmp_path):
    script, figures = Path(__file__).parents[2] / "tools" / "benchmark_accelerator.py", tmp_path / "figures.json"
    subprocess.run([sys.executable, script, "--small", "--json", figures], check=True)
    parts = json.loads(figures.read_text())
    assert parts.keys() >= {"lora", "full", "decoding", "grpo"}
    assert parts["grpo"]["seconds"] == sum(parts["grpo"][it]["seconds"] for it in ("sampling", "rewards", "update"))
