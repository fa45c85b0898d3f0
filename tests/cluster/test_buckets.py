"""gs:// paths, through the real clients (gcsfs, TensorStore, ArrayRecord, tensorboardX) and a storage emulator."""

import json
import os
import signal
import subprocess
import sys
import time

import fsspec
import pytest
import tiny
from etils.epath import Path
from tensorboardX.record_writer import GCSRecordWriter
from typer.testing import CliRunner

from quakecd.cli.main import app
from quakecd.train.checkpoints import lock, saving
from quakecd.train.distributed.folders import children, write_json

pytestmark = pytest.mark.slow

EMULATOR = Path(__file__).with_name("emulator.py")

# In a mount namespace of its own, a host can write only to its home, which no other sees and which dies with it.
ALONE = 'mount -o remount,bind,ro "$(stat -c %m "$HOME")" && mount -o remount,bind,ro / && mount -t tmpfs home "$HOME"'


@pytest.fixture(scope="module", autouse=True)
def storage(spawn, corpus):
    """A client that caches nothing, for a bucket that holds the corpus."""
    port = tiny.free_port()
    options = ["--host=127.0.0.1", f"--port={port}", "--in-memory", "--default-bucket=bucket", "--quiet"]
    server = spawn([sys.executable, EMULATOR, "start", *options], stderr=subprocess.DEVNULL)
    tiny.wait_for(lambda: tiny.listens(port), [server])
    endpoints = ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL", "CLOUD_STORAGE_EMULATOR_ENDPOINT")
    no_credentials = {"NO_GCE_CHECK": "true", "FSSPEC_GCS_TOKEN": "anon", "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none"}
    # The emulator lacks the gRPC call getStorageLayout, by which gcsfs and orbax ask what kind of bucket it is.
    plain_bucket = {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false", "TENSORSTORE_GCS_BACKEND": "gcs"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (
            dict.fromkeys(endpoints, f"http://127.0.0.1:{port}") | no_credentials | plain_bucket
        ).items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})  # fsspec has already read the environment.
        client = fsspec.filesystem("gcs", use_listings_cache=False)
        client.put(str(corpus), "bucket/corpus", recursive=True)
        yield client
    del GCSRecordWriter.__del__  # It uploads once more at exit, and would wait two minutes for a dead server.


@pytest.fixture
def hosts(spawn, tmp_path):
    """Starts a command on two hosts that share no disk."""

    def start(arguments):
        environment = os.environ | dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(tmp_path))
        environment |= {"QUAKECD_COORDINATOR": f"127.0.0.1:{tiny.free_port()}", "QUAKECD_PROCESSES": "2"}
        environment |= {"JAX_NUM_CPU_DEVICES": "1"}
        command = ["unshare", "--mount", "sh", "-c", f'{ALONE} && cd && exec "$@"', "sh", *tiny.QUAKECD, *arguments]
        return [spawn(command, env=environment | {"QUAKECD_PROCESS_ID": index}) for index in "01"]

    return start


def quakecd(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result.stderr if status else json.loads(result.stdout)


def test_two_hosts_with_no_shared_disk_are_killed_and_end_with_the_same_bits(
    hosts, training, unbroken, storage, tmp_path, capfd
):
    run = Path("gs://bucket/run")
    arguments, stage = training("gs://bucket/corpus", run), run / "stages" / "01-sft"
    processes = hosts([*arguments, "save_seconds=0"])
    tiny.wait_for(lambda: max(saving.saved_steps(stage), default=0) >= 3, processes, pause=0.3)
    for process in processes:
        process.kill()
    assert [process.wait() for process in processes] == [-signal.SIGKILL] * 2
    assert saving.saved_steps(stage)[-1] < 60
    (run / lock.LOCK).write_text(str(time.time() - lock.LEASE_SECONDS))  # To spare the wait.
    processes = hosts(arguments)
    assert [process.wait(900) for process in processes] == [0, 0]
    assert "sft goes on from step" in capfd.readouterr().err

    storage.get("bucket/run", str(tmp_path / "run"), recursive=True)
    assert tiny.outputs(tmp_path / "run") == tiny.outputs(unbroken)
    assert b"train/loss" in b"".join(path.read_bytes() for path in tmp_path.glob("run/tensorboard/grpo/events*"))
    assert not (tmp_path / "run" / lock.LOCK).exists()


def test_a_model_is_exported_to_a_bucket_and_scored_and_trained_from_there(corpus, unbroken, storage, tmp_path):
    storage.put(str(unbroken), "bucket/parent", recursive=True)
    assert quakecd("export", "gs://bucket/parent", "-o", "gs://bucket/model")["output"] == "gs://bucket/model"
    quakecd("export", unbroken, "-o", tmp_path / "model")
    there, here = (
        {path.name: path.read_bytes() for path in children(at)} for at in ("gs://bucket/model", tmp_path / "model")
    )
    assert there == here
    assert "gs://bucket/model already exists" in quakecd("export", unbroken, "-o", "gs://bucket/model", status=2)

    places = [(corpus, unbroken), ("gs://bucket/corpus", "gs://bucket/parent"), (corpus, "gs://bucket/model")]
    scores = [
        quakecd("evaluate", data, "-o", tmp_path / f"report{number}", "--model", model, "--split", "val")["accumulated"]
        for number, (data, model) in enumerate(places)
    ]
    assert scores[1:] == scores[:1] * 2

    # This stage needs the preferences too, which are found through the stage's run.
    init, keys = "gs://bucket/parent/stages/01-sft", tiny.only("reward")
    quakecd("train", tiny.RECIPE, "--data", corpus, "-o", "gs://bucket/child", "--init", init, *keys)
    assert json.loads(storage.cat("bucket/child/run.json"))["base"] == init
    assert saving.saved_steps(Path("gs://bucket/child/stages/03-reward")) == [4]

    storage.pipe("bucket/model/model.safetensors", b"cut off")
    message = quakecd(
        "evaluate", corpus, "-o", tmp_path / "no", "--model", "gs://bucket/model", "--split", "val", status=2
    )
    assert "gs://bucket/model/model.safetensors is missing, cut off or damaged" in message


def test_a_run_that_cannot_begin_says_why_and_leaves_nothing(corpus, storage):
    message = quakecd("train", tiny.RECIPE, "--data", corpus, "-o", "gs://bucket/no", "dialect.window=128", status=2)
    assert "Set dialect.window to that" in message
    assert not storage.exists("bucket/no")


def test_the_emulator_keeps_every_byte(storage):
    for content in (b"a\r", b"a\n", b"a\r\n", b"\r", b"\n\ra", bytes(range(256))):
        storage.pipe("bucket/bytes", content)
        assert storage.cat("bucket/bytes") == content


def test_what_another_host_writes_is_seen(storage):
    folder = Path("gs://bucket/listed")
    write_json(folder / "mine.json", {})
    assert children(folder) == [folder / "mine.json"]
    storage.pipe("bucket/listed/theirs.json", b"{}")
    assert (folder / "theirs.json").exists()
    assert children(folder) == [folder / "mine.json", folder / "theirs.json"]


def test_a_live_run_keeps_its_lease_and_a_dead_one_loses_it(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3)
    folder = Path("gs://bucket/leased")
    with lock.locked(folder), pytest.raises(ValueError, match="Another run is using gs://bucket/leased"):
        lock.locked(folder).__enter__()
    (folder / lock.LOCK).write_text(left_behind := str(time.time()))
    with lock.locked(folder):
        assert (folder / lock.LOCK).read_text() != left_behind
