"""The commands that start one program on many hosts: here, under Slurm, or on a TPU pod."""

import dataclasses
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import IO

COORDINATOR, PROCESSES, PROCESS_ID = "QUAKECD_COORDINATOR", "QUAKECD_PROCESSES", "QUAKECD_PROCESS_ID"
SLURM_JOB, TPU_JOB = (Path(__file__).resolve().with_name(name) for name in ("slurm_job.sh", "tpu_job.sh"))
SAVE_SECONDS = 300
"""How long before its time limit a Slurm job is told to save."""
CPUS_PER_GPU, GIB_PER_GPU = 8, 64
GRACE_SECONDS = 5
"""How long the other local processes have to end, once one has failed."""
LIBTPU = "LIBTPU_INIT_ARGS"
OVERLAPPING = (
    "xla_enable_async_all_gather",
    "xla_tpu_enable_async_collective_fusion",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather",
    "xla_tpu_enable_async_collective_fusion_multiple_steps",
    "xla_tpu_overlap_compute_collective_tc",
)
"""The flags that gather one layer's weights while another's products run, as `plan` assumes."""

type Command = list[str]


@dataclasses.dataclass(frozen=True)
class Launch:
    commands: list[Command]
    """They run side by side."""
    stop: Command | None = None
    """What carries Ctrl-C or SIGTERM to a job that runs elsewhere."""
    note: str | None = None
    given: str | None = None
    """What the one command reads from its standard input."""

    def as_shell(self) -> str:
        pipe = "" if self.given is None else f"printf '%s\\n' {shlex.quote(self.given)} | "
        return "\n".join(pipe + shlex.join(command) for command in self.commands)

    def run(self, stdout: IO[str] | None = None) -> int:
        """Gives the first exit status that is not 0. Only the first command's standard output is shown."""
        if self.note:
            print(self.note, file=sys.stderr)
        if self.given is not None:
            [command] = self.commands
            return subprocess.run(command, input=self.given, text=True, stdout=stdout, check=False).returncode
        processes = [
            subprocess.Popen(command, stdout=subprocess.DEVNULL if index else stdout)
            for index, command in enumerate(self.commands)
        ]
        caught = []

        def pass_on(number: int, _: object) -> None:
            caught.append(number)
            if number == signal.SIGTERM or self.stop:  # The terminal sends Ctrl-C to them as well.
                for process in processes:
                    process.terminate()

        handlers = {number: signal.signal(number, pass_on) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            status = _wait_for(processes)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        return subprocess.call(self.stop, stdout=stdout) if caught and self.stop else status


def _wait_for(processes: Sequence[subprocess.Popen]) -> int:
    """If one fails, the others would wait for it, so they are killed."""
    while None in (codes := [process.poll() for process in processes]) and not any(codes):
        time.sleep(0.1)
    deadline = time.monotonic() + GRACE_SECONDS
    for process in processes:
        try:
            process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
    status = next(filter(None, codes), 0)
    return 128 - status if status < 0 else status  # A death by a signal, as a shell reports it.


def libtpu_settings(accelerator: str | None = None) -> dict[str, str]:
    """The user's own flags stand. TPU7x overlaps collectives on its SparseCores, and is given none."""
    ours = "" if accelerator == "tpu7x" else " ".join(f"--{flag}=true" for flag in OVERLAPPING)
    return {LIBTPU: flags} if (flags := os.environ.get(LIBTPU, ours)) else {}


def local(command: Command, processes: int, *, cpu_devices: int | None = None) -> Launch:
    """A process for each GPU of this machine, or processes with `cpu_devices` each."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = [f"{COORDINATOR}=127.0.0.1:{free.getsockname()[1]}", f"{PROCESSES}={processes}"]

    def devices(index: int) -> list[str]:
        on_cpu = ["JAX_PLATFORMS=cpu", f"JAX_NUM_CPU_DEVICES={cpu_devices}"]
        return on_cpu if cpu_devices else [f"JAX_LOCAL_DEVICE_IDS={index}"]

    return Launch([["env", *shared, f"{PROCESS_ID}={index}", *devices(index), *command] for index in range(processes)])


def slurm(command: Command, nodes: int, *, gpus: int, options: Sequence[str] = ()) -> Launch:
    """A task for each GPU, as JAX expects. Near its time limit the job saves, and queues itself again."""
    size = [f"--nodes={nodes}", f"--ntasks-per-node={gpus}", f"--gpus-per-node={gpus}"]
    # A later option replaces an earlier one, but Slurm refuses two ways of asking for the same resource.
    if not any(option.startswith("--cpus-per-gpu") for option in options):
        size.append(f"--cpus-per-task={CPUS_PER_GPU}")
    if not any(option.startswith("--mem-per-") for option in options):
        size.append(f"--mem={gpus * GIB_PER_GPU}G")
    restarts = ["--requeue", "--open-mode=append", f"--signal=B:USR1@{SAVE_SECONDS}"]
    job = [str(SLURM_JOB), "env", f"{COORDINATOR}=slurm", *command]
    return Launch([["sbatch", "--job-name=quakecd", *size, *restarts, *options, *job]])


def tpu(
    command: Command,
    name: str,
    *,
    zone: str,
    install: str | None = None,
    job: str | None = None,
    options: Sequence[str] = (),
) -> Launch:
    """A process on each worker, which outlives its connection. With `install`, uv must be on each worker."""
    job = job or uuid.uuid4().hex[:8]
    installer = ["uvx", "--python=3.12", f"--from={install}"] if install else []
    flags = map("=".join, libtpu_settings().items())

    def on_workers(*action: str) -> Command:
        shell = ["bash", "--login", "-c", TPU_JOB.read_text(encoding="utf-8"), TPU_JOB.name, job, *action]
        ssh = ["gcloud", "compute", "tpus", "tpu-vm", "ssh", name, f"--zone={zone}", "--worker=all"]
        return [*ssh, f"--command={shlex.join(shell)}", *options]

    return Launch(
        [on_workers("start", "env", f"{COORDINATOR}=auto", *flags, *installer, *command)],
        stop=on_workers("stop"),
        note=f"Ctrl-C saves and stops the job. If this terminal closes, it goes on, and --job {job} follows it again.",
    )
