import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from quakecd.data.errors import InputError
from quakecd.data.io.files import replacing, staged, staged_together


def test_staged_output_appears_whole_or_not_at_all(tmp_path):
    def write(fails):
        with staged(tmp_path / "deep" / "out.txt") as target:
            target.write_text("result")
            if fails:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(fails=True)
    assert not list(tmp_path.iterdir())
    write(fails=False)
    assert (tmp_path / "deep" / "out.txt").read_text() == "result"
    with pytest.raises(InputError, match="already exists"):
        write(fails=False)


def test_two_writers_cannot_share_an_output(tmp_path):
    with staged(tmp_path / "map.tif") as first:
        first.write_text("first")
        paths = [tmp_path / "other.tif", tmp_path / "map.tif"]
        with pytest.raises(InputError, match=r"Another command is writing .*map\.tif"), staged_together(paths):
            pytest.fail("It was let in.")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("map.tif", "first")]


def test_writers_of_a_file_that_is_kept_up_to_date_take_turns(tmp_path):
    (count := tmp_path / "count").write_text("0")

    def add_one(_):
        with replacing(count) as draft:
            draft.write_text(str(int(count.read_text()) + 1))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add_one, range(40)))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("count", "40")]


KILLED = """
import os, pathlib, signal, sys
from quakecd.data.io.files import staged

with staged(pathlib.Path(sys.argv[1])) as draft:
    draft.with_name("stale").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_what_a_killed_command_left_is_cleared_by_the_next(tmp_path):
    output = tmp_path / "report" / "page.html"
    assert subprocess.run([sys.executable, "-c", KILLED, output], check=False).returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("stale"))
    with staged(output) as draft:
        draft.write_text("whole")
    assert list(output.parent.iterdir()) == [output]
