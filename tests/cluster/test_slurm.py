"""`quakecd launch slurm` under a real Slurm of one node. Its two GPUs exist only in its configuration."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import tiny

from quakecd.train.distributed import launchers

pytestmark = pytest.mark.slow

CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MpiDefault=none
KillWait=120
GresTypes=gpu
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=16 RealMemory=200000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


def call(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.fixture(scope="module")
def daemons(spawn):
    if not shutil.which("slurmctld"):
        pytest.skip("needs Slurm: tools/check_cluster.sh installs it")
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:  # A socket's path is short.
        folder = Path(name)
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=socket.gethostname()))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        call("mungekey", f"--keyfile={folder}/munge.key-file")
        files = [f"--{kind}={folder}/munge.{kind}" for kind in ("socket", "key-file", "pid-file", "seed-file")]
        daemons = [spawn(["munged", "--foreground", "--force", *files])]
        tiny.wait_for((folder / "munge.socket").exists, daemons)
        daemons += [spawn(["slurmctld", "-D"]), spawn(["slurmd", "-D", "-N", "localhost"])]
        tiny.wait_for(lambda: call("sinfo", "--noheader", "--format=%T") == "idle", daemons, pause=0.5)
        yield daemons
        call("scancel", "--user=root")
        tiny.wait_for(lambda: not call("squeue", "--noheader"), daemons, pause=0.5)


class Job:
    def __init__(self, submit, folder, daemons):
        self.id = subprocess.check_output(submit, cwd=folder, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}, text=True)
        self.id = self.id.split()[-1]
        self._log, self._daemons = folder / f"slurm-{self.id}.out", daemons

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S*)", call("scontrol", "show", "job", self.id))[1]

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    def wait_for(self, condition):
        def holds():
            ended = self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
            found = condition()
            assert found or not ended, self.output
            return found

        tiny.wait_for(holds, self._daemons, pause=0.2)


def test_two_tasks_save_before_the_time_limit_requeue_and_end_with_the_same_bits(
    daemons, training, corpus, unbroken, tmp_path
):
    run = tmp_path / "my run"
    launch = [*tiny.QUAKECD, "launch", "slurm", "1", "--gpus", "2", "--option=--time=60", "--"]
    job = Job([*launch, *training(corpus, run), *tiny.only("sft")], tmp_path, daemons)
    job.wait_for(lambda: tiny.log(run, "sft"))
    assert (job["NumTasks"], job["CPUs/Task"], job["MinMemoryNode"]) == ("2", "8", "128G")

    # The limit is brought near. Slurm looks at the clock every 30 s, and the tasks are paused until it has.
    call("scancel", "--signal=STOP", job.id)
    call("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")
    job.wait_for(lambda: "The time limit is near." in job.output)
    call("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    call("scancel", "--signal=CONT", job.id)
    job.wait_for(lambda: job["JobState"] == "PENDING")
    assert "Saved and stopped." in job.output
    [stopped] = tiny.saved_steps(run, "sft")
    assert stopped < 60

    # Or it waits for two minutes. A start within a second of the requeue would find its credential revoked.
    call("scontrol", "update", f"JobId={job.id}", "StartTime=now+10")
    job.wait_for(lambda: job["JobState"] == "COMPLETED")
    assert job["Restarts"] == "1"
    assert f"sft goes on from step {stopped}\n" in job.output
    assert job.output.count("Devices: 2 x cpu, in 2 processes.") == 2
    ours, theirs = ({key: at for key, at in tiny.outputs(folder).items() if "sft" in key} for folder in (run, unbroken))
    assert ours == theirs


def test_a_cancelled_job_has_time_to_save_and_is_not_queued_again(daemons, tmp_path):
    program = """if True:
        import signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print("ready", flush=True)
        signal.sigwait([signal.SIGTERM])
        time.sleep(3)
        print("saved")
    """
    options = ["--mem-per-gpu=1G", "--cpus-per-gpu=1"]  # Slurm would refuse these beside our own.
    job = Job(*launchers.slurm([sys.executable, "-c", program], 1, gpus=2, options=options).commands, tmp_path, daemons)
    job.wait_for(lambda: job.output.count("ready") == 2)
    call("scancel", job.id)
    job.wait_for(lambda: job["JobState"] == "CANCELLED")
    assert (job.output.count("saved"), job["Restarts"]) == (2, "0"), job.output


def test_a_job_that_fails_is_not_queued_again(daemons, tmp_path):
    job = Job(*launchers.slurm(["sh", "-c", "exit 2"], 1, gpus=1).commands, tmp_path, daemons)
    job.wait_for(lambda: job["JobState"] == "FAILED")
    assert (job["ExitCode"], job["Restarts"]) == ("2:0", "0")
