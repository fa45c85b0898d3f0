"""Launching, with stand-ins. `tests/cluster` has the real Slurm and gcloud."""

import json
import os
import subprocess
import sys
import time

import pytest
import tiny
from typer.testing import CliRunner

from quakecd.cli.compile_cache import compile_cache_settings
from quakecd.cli.main import app
from quakecd.train.distributed import hosts

ARGUMENTS = ["train", "paper", "-o", "gs://b/my run", "mesh.data=3", 'instruction=it\'s $(changed); `or` "not"']
GKE = ["gke", "run-1", "--accelerator", "v6e", "--topology", "4x8", "--image", "mine", "--slices", "3"]


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Stand-ins that run what they are handed as the real ones do; `quakecd` records its call."""
    record = f"json.dump([sys.argv[1:], dict(os.environ)], open(f'{tmp_path}/{{os.getpid()}}.json', 'w'))"
    past_options = '#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift; done\n'
    as_kubelet = """if True:
        import json, os, re, subprocess, sys
        job = json.load(sys.stdin)["spec"]["replicatedJobs"][0]["template"]["spec"]
        [container] = job["template"]["spec"]["containers"]
        expand = lambda word: re.sub(r"[$][$]|[$][(]\\w+[)]", lambda found: "$" * (found[0] == "$$"), word)
        command = [*map(expand, container["command"])]
        subprocess.run(command, env=os.environ | {it["name"]: it["value"] for it in container["env"]}, check=True)
    """
    scripts = {
        "quakecd": f"#!{sys.executable}\nimport json, os, sys\n{record}\n",
        "sbatch": f'{past_options}exec /bin/bash "$@"\n',
        "srun": f'{past_options}exec "$@"\n',
        "gcloud": '#!/bin/sh\nfor last; do :; done; HOME=$(mktemp -d) exec /bin/sh -c "${last#--command=}"\n',
        "kubectl": f"#!{sys.executable}\n{as_kubelet}",
        "bash": '#!/bin/sh\nshift; exec /bin/bash "$@"\n',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return lambda: [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]


@pytest.mark.parametrize(
    ("where", "calls"),
    [(["local", "3"], 3), (["slurm", "8", "--gpus", "8"], 1), (["tpu", "pod", "--zone", "z"], 1), (GKE, 1)],
)
def test_arguments_arrive_as_typed_whether_launched_or_printed_and_pasted(where, calls, programs, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["quakecd"])
    printed = CliRunner().invoke(app, ["launch", *where, "--print", "--", *ARGUMENTS]).stdout
    assert programs() == []
    subprocess.run(["/bin/sh", "-c", printed], check=True)
    assert CliRunner().invoke(app, ["launch", *where, "--", *ARGUMENTS]).exit_code == 0
    assert [arguments for arguments, _ in programs()] == [ARGUMENTS] * 2 * calls
    assert all(environment["QUAKECD_COORDINATOR"] for _, environment in programs())
    assert len({environment.get("QUAKECD_PROCESS_ID") for _, environment in programs()}) == calls


def job_set(*more, command=ARGUMENTS):
    result = CliRunner().invoke(app, ["launch", *GKE, *more, "--print", "--json", "--", *command])
    return json.loads(json.loads(result.stdout)["input"]) if result.exit_code == 0 else result.stderr


@pytest.mark.parametrize(
    ("accelerator", "topology", "label", "hosts"),
    [("v6e", "4x8", "tpu-v6e-slice", 8), ("v5p", "4x4x4", "tpu-v5p-slice", 16), ("tpu7x", "2x2x2", "tpu7x", 2)],
)
def test_a_job_set_has_a_job_for_each_slice_and_a_pod_for_each_host(accelerator, topology, label, hosts):
    """The labels and the counts are those of xpk 1.16's table of systems."""
    more = ["--accelerator", accelerator, "--topology", topology, "--node", "cloud.google.com/gke-spot=true"]
    [slices] = job_set(*more)["spec"]["replicatedJobs"]
    job = slices["template"]["spec"]
    assert (slices["replicas"], job["parallelism"], job["completions"]) == (3, hosts, hosts)
    assert list(job["template"]["spec"]["nodeSelector"].values()) == [label, topology, "true"]
    variables = {each["name"] for each in job["template"]["spec"]["containers"][0]["env"]}
    assert ("LIBTPU_INIT_ARGS" in variables) == (accelerator != "tpu7x")


@pytest.mark.parametrize(
    "fault", ["--topology=4x4x4", "--topology=1x1", "--topology=4 x 8", "--accelerator=h100", "--node=spot"]
)
def test_a_job_set_that_no_cluster_could_place_is_refused(fault):
    assert job_set(fault).startswith(f"error: {fault.partition('=')[0]} is")


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("--data gs://b/c -o run mesh.data=3", "Give a gs:// output"),
        ("--data gs://b/c --output=run mesh.data=3", "Give a gs:// output"),
        ("-o gs://b/run", "needs mesh.data=3"),
        ("-o gs://b/run mesh.data=3 mesh.data=4", "needs mesh.data=3"),
    ],
)
def test_a_job_set_that_would_lose_its_run_or_never_start_is_refused(arguments, remedy):
    assert remedy in job_set(command=["train", "paper", *arguments.split()])


@pytest.mark.parametrize("own", [None, "--mine=1 --too=2"])
def test_tpu_workers_overlap_their_collectives_unless_you_give_flags(own, programs, monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", own) if own else monkeypatch.delenv("LIBTPU_INIT_ARGS", raising=False)
    printed = CliRunner().invoke(app, ["launch", "tpu", "pod", "--zone", "z", "--print", "--", "train"]).stdout
    subprocess.run(["env", "-u", "LIBTPU_INIT_ARGS", "/bin/sh", "-c", printed], check=True)
    [(_, environment)] = programs()
    flags = environment["LIBTPU_INIT_ARGS"]
    assert flags == own if own else "--xla_enable_async_all_gather=true" in flags.split()


@pytest.mark.slow
def test_a_command_that_runs_no_model_starts_no_accelerator(tmp_path):
    """No backend has this name, so starting it would fail."""
    (tmp_path / "mask.txt").write_text("<seg><FG></seg>")
    command = [*tiny.QUAKECD, "decode", "mask.txt", "--size", "32x32", "-o", "mask.png"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"JAX_PLATFORMS": "absent"}, check=True)
    assert (tmp_path / "mask.png").exists()


def test_one_failure_ends_the_others(programs, tmp_path, monkeypatch):
    (tmp_path / "quakecd").write_text('#!/bin/sh\n[ "$QUAKECD_PROCESS_ID" = 1 ] && exit 2; exec sleep 600\n')
    monkeypatch.setattr(sys, "argv", ["quakecd"])
    start = time.monotonic()
    result = CliRunner().invoke(app, ["launch", "local", "2", "--", "train"])
    assert (result.exit_code, result.stderr) == (2, "")
    assert time.monotonic() - start < 100


def test_json_is_one_object_and_a_missing_launcher_is_named(tmp_path, monkeypatch):
    result = subprocess.check_output([*tiny.QUAKECD, "launch", "local", "1", "--json", "--", "--help"])
    assert json.loads(result)["status"] == 0
    monkeypatch.setenv("PATH", str(tmp_path))
    result = CliRunner().invoke(app, ["launch", "slurm", "1", "--gpus", "1", "--", "train"])
    assert (result.exit_code, result.stderr.split(".")[0]) == (2, "error: sbatch is not installed here")


def test_the_compile_cache_is_never_one_that_hangs_or_crashes(programs, monkeypatch):
    assert compile_cache_settings({"XDG_CACHE_HOME": "/c"}) == {"JAX_COMPILATION_CACHE_DIR": "/c/quakecd/compiled"}
    assert compile_cache_settings({"QUAKECD_COORDINATOR": "auto"}) == {}
    in_bucket = {"JAX_COMPILATION_CACHE_DIR": "gs://b/compiled"}
    assert compile_cache_settings(in_bucket) == {"JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "none"}

    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    subprocess.run([*tiny.QUAKECD, "launch", "tpu", "pod", "--zone", "z", "--", "train"], check=True)
    [(_, inherited)] = programs()
    assert "JAX_COMPILATION_CACHE_DIR" not in inherited


@pytest.mark.parametrize(
    "arguments", ["corpus scenes -o gs://b/out", "corpus gs://b/out -o corpus", "demo -o gs://b/out"]
)
def test_an_argument_that_needs_a_disk_refuses_a_bucket(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, arguments.split())
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert "gs://b/out is in a bucket" in result.stderr


def test_a_gpu_that_is_left_idle_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr(hosts, "NVIDIA_DEVICE", tmp_path / "nvidiactl")
    assert hosts.describe_devices() == "Devices: 4 x cpu."
    hosts.NVIDIA_DEVICE.touch()
    assert "JAX is not using it" in hosts.describe_devices()
    assert "driver 580" in hosts.describe_devices()
