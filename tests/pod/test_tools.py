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
