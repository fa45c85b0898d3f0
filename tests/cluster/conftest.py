"""Tests against the real parts of a cluster. `tools/check_cluster.sh` runs them."""

import socket
import subprocess

import pytest
import tiny


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("needs a network namespace that has only loopback: run tools/check_cluster.sh")


@pytest.fixture(scope="session")
def corpus(only_loopback, tmp_path_factory):
    return tiny.corpus(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def training():
    """The arguments of a short run of all four stages, with its weights split between two processes."""
    keys = ["mesh.fsdp=2", "stages.sft.order=shuffled", "stages.grpo.steps=2"]  # Less to compile.
    return lambda corpus, run: ["train", str(tiny.RECIPE), "--data", str(corpus), "-o", str(run), *keys]


@pytest.fixture(scope="session")
def unbroken(training, corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    launch = [*tiny.QUAKECD, "launch", "local", "2", "--cpu-devices", "1", "--"]
    subprocess.run([*launch, *training(corpus, run)], check=True)
    return run


@pytest.fixture(scope="module")
def spawn():
    """`subprocess.Popen`, for processes that must not outlive the tests."""
    started = []
    yield lambda *arguments, **options: started.append(subprocess.Popen(*arguments, **options)) or started[-1]
    for process in reversed(started):
        process.kill()
        process.communicate()
