"""Runs as real processes: killed, and on two hosts."""

import itertools
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import tiny
from PIL import Image
from tiny import wait_for

from quakecd.train.distributed import launchers

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return tiny.corpus(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def start():
    """Starts a command on so many hosts, with four devices between them."""
    started = []

    def start(*arguments, hosts=1):
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(4 // hosts), "QUAKECD_PROCESSES": str(hosts)}
        if hosts > 1:
            environment["QUAKECD_COORDINATOR"] = f"127.0.0.1:{tiny.free_port()}"
        for index in range(hosts):
            command, own = [*tiny.QUAKECD, *map(str, arguments), "--json"], {"QUAKECD_PROCESS_ID": str(index)}
            started.append(subprocess.Popen(command, env=environment | own, stdout=subprocess.PIPE, text=True))
        return started[-hosts:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture(scope="module")
def train(start, corpus):
    return lambda run, *keys, hosts=1: start("train", tiny.RECIPE, "--data", corpus, "-o", run, *keys, hosts=hosts)


@pytest.fixture(scope="module")
def whole(train, tmp_path_factory):
    run = tmp_path_factory.mktemp("whole")
    assert exits(train(run)) == [0]
    return run


def exits(processes):
    return [process.wait(600) for process in processes]


@pytest.mark.release
def test_killed_in_sft_and_again_in_grpo_it_ends_with_the_same_bits(train, whole, tmp_path):
    for stage, step, last in (("sft", 10, 60), ("grpo", 2, 12)):
        [process] = train(tmp_path, "save_seconds=0")
        # Saves run behind the steps, so the log alone does not show that there is one to resume from.
        wait_for(lambda: max(tiny.saved_steps(tmp_path, stage), default=0) >= step, [process])  # noqa: B023
        process.kill()
        assert exits([process]) == [-signal.SIGKILL]
        assert 0 < tiny.saved_steps(tmp_path, stage)[-1] < last
    assert exits(train(tmp_path)) == [0]
    assert tiny.outputs(tmp_path) == tiny.outputs(whole)


@pytest.mark.release
def test_two_hosts_run_all_four_stages_and_evaluate(train, start, corpus, whole, tmp_path):
    run, hosts = tmp_path / "run", train(tmp_path / "run", "mesh.fsdp=2", "mesh.tensor=2", hosts=2)
    assert exits(hosts) == [0, 0]
    stages = json.loads(hosts[0].stdout.read().splitlines()[-1])["stages"]
    assert tuple(stages) == tiny.STAGES
    assert stages["preferences"]["kinds"]["truth>negative"] == 5
    ours, theirs = (tiny.log(folder, "sft") for folder in (run, whole))
    assert [record["step"] for record in ours] == [*range(1, 61)]  # One host wrote them.
    np.testing.assert_allclose(*([record["loss"] for record in log[:10]] for log in (ours, theirs)), atol=1e-4)
    assert (
        tiny.log(run, "sft", "validation")[0]["true_change"] == tiny.log(whole, "sft", "validation")[0]["true_change"]
    )

    scores = []
    for count in (2, 1):
        hosts = start("evaluate", corpus, "-o", tmp_path / f"on{count}", "--model", run, "--split", "val", hosts=count)
        assert exits(hosts) == [0] * count
        scores.append((tmp_path / f"on{count}" / "report.json").read_text())
    assert scores[0] == scores[1]


@pytest.mark.release
def test_each_host_scores_its_own_rollouts(train, whole, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("""if True:
        import os, pathlib
        def change(true_masks, **_):
            pathlib.Path(os.environ["QUAKECD_PROCESS_ID"]).write_text(str(len(true_masks)))
            return [mask.mean() for mask in true_masks]
    """)
    keys = [
        *tiny.only("grpo"),
        "stages.grpo.mu=0",
        "stages.grpo.steps=2",
        "stages.grpo.rewards.change.function=mine:change",
    ]
    assert exits(train("run", "--init", whole, "mesh.fsdp=2", "mesh.tensor=2", *keys, hosts=2)) == [0, 0]
    assert [(tmp_path / host).read_text() for host in "01"] == ["4", "4"]
    records = tiny.log(tmp_path / "run", "grpo")
    assert [each["reward/change"] for each in records] == pytest.approx([each["true_change"] for each in records])
    assert max(each["true_change"] for each in records) > 0


@pytest.mark.release
def test_two_hosts_share_a_folder_of_scenes_and_a_killed_command_goes_on(start, whole, tmp_path):
    rng = np.random.default_rng(0)
    for date, number in itertools.product("AB", range(60)):
        (tmp_path / date).mkdir(exist_ok=True)
        Image.fromarray(rng.integers(1, 255, (256, 256, 3), np.uint8)).save(tmp_path / date / f"{number}.png")

    def predict(name, hosts):
        return start("predict", tmp_path / "A", tmp_path / "B", "-o", tmp_path / name, "--model", whole, hosts=hosts)

    [killed] = predict("resumed", 1)
    wait_for(lambda: any(tmp_path.glob(".resumed.scenes.partial/[!.]*")), [killed])
    killed.kill()
    assert exits([killed]) == [-signal.SIGKILL]
    assert exits(resumed := predict("resumed", 2)) == exits(predict("fresh", 1)) * 2 == [0, 0]
    assert "were finished before" in resumed[0].stdout.read()
    ours, theirs = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("resumed", "fresh")
    )
    assert (len(ours), ours) == (120, theirs)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.release
def test_stopped_on_two_hosts_and_resumed_on_one_it_sees_the_same_examples(train, whole, tmp_path):
    hosts = train(tmp_path, *tiny.only("sft"), "save_seconds=0", "mesh.fsdp=2", hosts=2)
    wait_for(lambda: len(tiny.log(tmp_path, "sft")) > 2, hosts)
    hosts[1].terminate()  # The lead gets no signal.
    assert exits(hosts) == [143, 143]
    stopped = tiny.saved_steps(tmp_path, "sft")[-1]
    assert stopped < 50
    assert exits(train(tmp_path, *tiny.only("sft"))) == [0]
    ours, theirs = (tiny.log(folder, "sft") for folder in (tmp_path, whole))
    assert [record["answer_length"] for record in ours] == [record["answer_length"] for record in theirs]
    assert ours[stopped]["loss"] == pytest.approx(theirs[stopped]["loss"], abs=1e-4)


def test_two_processes_run_a_program_again_with_a_compile_cache_set(tmp_path):
    """JAX deadlocks on CPUs if it takes a program with many collectives from the cache."""
    program = """if True:
        import jax, numpy as np
        from quakecd.train.distributed import hosts
        hosts.join()
        mesh = jax.sharding.Mesh(jax.devices(), "x")
        split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P()))
        arrays = [jax.device_put(np.ones((4 * size, 4)), split) for size in range(1, 13)]
        gather = jax.jit(lambda arrays: [jax.numpy.tanh(array) for array in arrays], out_shardings=whole)
        for _ in range(20):
            jax.block_until_ready(gather(arrays))
    """
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    for _ in range(2):
        command = [
            "timeout",
            "--signal=KILL",
            "120",
            "env",
            *map("=".join, cache.items()),
            sys.executable,
            "-c",
            program,
        ]
        assert launchers.local(command, 2, cpu_devices=1).run() == 0
    assert not list(tmp_path.iterdir())


SLOW_SAVES = """
import sys, time, jax
from etils.epath import Path
from orbax.checkpoint.experimental.v1._src.synchronization import multihost
from quakecd.train.checkpoints import saving
from quakecd.train.distributed import hosts
from quakecd.train.distributed.sharding import MeshShape, batch_sharding

hosts.join()
multihost.coordination_timeout, finish = lambda: 6, saving.keep_only
saving.keep_only = lambda *kept: time.sleep(9 * (kept[1].step == 1)) or finish(*kept)
weights = jax.device_put({name: jax.numpy.ones((4, 9)) for name in "xyz"}, batch_sharding(MeshShape().build()))
with saving.Saver(folder := Path(sys.argv[1])) as saver:
    for step in (1, 2):
        saver.save(saving.Progress(step=step), weights)
hosts.on_lead(lambda: None)
assert saving.resume_from(folder, print).step == 2
"""


def test_hosts_outwait_a_save_that_is_slower_than_orbaxs_barrier(tmp_path):
    environment = os.environ | {"QUAKECD_PROCESSES": "2", "QUAKECD_COORDINATOR": f"127.0.0.1:{tiny.free_port()}"}
    command = [sys.executable, "-c", SLOW_SAVES, str(tmp_path)]
    assert exits([subprocess.Popen(command, env=environment | {"QUAKECD_PROCESS_ID": it}) for it in "01"]) == [0, 0]
