"""What the commands say, and mend, when something outside them fails."""

import errno
import os
import subprocess
import sys

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from typer.testing import CliRunner

from quakecd.cli.main import app
from quakecd.data.errors import InputError, OutputError, WriteError
from quakecd.data.io.files import reporting_no_room
from quakecd.train.models.hub import locate

REFUSAL = httpx2.Response(401, request=httpx2.Request("GET", "http://127.0.0.1"))
COMPILING = """
import pathlib, jax
from quakecd.cli.compile_cache import replacing_damaged_entries
with replacing_damaged_entries():
    jax.jit(lambda x: x + 1)(1)
    (entry,) = pathlib.Path().glob("*-cache")
    entry.write_bytes((whole := entry.read_bytes())[:99])
    jax.clear_caches()
    jax.jit(lambda x: x + 1)(1)
    assert len(entry.read_bytes()) > len(whole) / 2
"""


@pytest.mark.parametrize("arguments", [["encode", "a.png"], ["encode"]])
def test_a_misplaced_url_is_refused_without_its_key(arguments):
    result = CliRunner().invoke(app, [*arguments, "https://me:KEY@127.0.0.1/a.tif?sig=KEY"])
    assert (result.exit_code, "a.tif" in result.stderr, "KEY" in result.output) == (2, True, False)


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (GatedRepoError("401", response=REFUSAL), "Accept its terms"),
        (RepositoryNotFoundError("401", response=REFUSAL), "if it is private"),
        (OSError(errno.ENOSPC, "No space left on device"), "HF_HOME"),
        (httpx2.ConnectError(""), "the network"),
    ],
)
def test_a_failed_download_names_its_own_remedy(monkeypatch, error, remedy):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(InputError, match=remedy):
        locate("maker/model")


@pytest.mark.parametrize(
    ("error", "is_full"), [(OSError(errno.ENOSPC, "no space"), True), (WriteError("locked"), False)]
)
def test_only_a_full_disk_is_called_one(error, is_full):
    with pytest.raises(OutputError, match=r"map\.tif could not be written") as raised, reporting_no_room("map.tif"):
        raise error
    assert ("Free some space" in str(raised.value), error.args[-1] in str(raised.value)) == (is_full, True)


def test_a_cut_entry_in_the_compile_cache_is_replaced(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    done = subprocess.run(
        [sys.executable, "-c", COMPILING], cwd=tmp_path, env=os.environ | cache, capture_output=True, check=False
    )
    assert (done.returncode, done.stderr) == (0, b"")
