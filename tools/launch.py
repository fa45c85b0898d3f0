"""Starts one quakecd command on many hosts. It needs only the standard library.

launch.py [--print] local PROCESSES [--cpu-devices N] -- train nano --data corpus -o run
launch.py [--print] slurm NODES --gpus N [--option=--time=24:00:00 ...] -- train paper --data corpus -o run
launch.py [--print] tpu NAME --zone ZONE [--install REQUIREMENT] -- train paper --data gs://b/corpus -o gs://b/run
"""

import argparse
import shlex
import signal
import socket
import subprocess
import sys
import time

type Command = list[str]

SAVE_SECONDS = 300
"""How long before its time limit a Slurm job is told to save."""


def local(options: argparse.Namespace, command: Command) -> list[Command]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = [f"QUAKECD_COORDINATOR=127.0.0.1:{free.getsockname()[1]}", f"QUAKECD_PROCESSES={options.processes}"]

    def devices(index: int) -> list[str]:
        on_cpu = ["JAX_PLATFORMS=cpu", f"JAX_NUM_CPU_DEVICES={options.cpu_devices}"]
        return on_cpu if options.cpu_devices else [f"JAX_LOCAL_DEVICE_IDS={index}"]

    return [
        ["env", *shared, f"QUAKECD_PROCESS_ID={index}", *devices(index), *command] for index in range(options.processes)
    ]


def slurm(options: argparse.Namespace, command: Command) -> list[Command]:
    """A task for each GPU, as JAX expects. A job that is preempted is queued again, and resumes."""
    job = shlex.join(["srun", "--kill-on-bad-exit", "env", "QUAKECD_COORDINATOR=auto", *command])
    size = [f"--nodes={options.nodes}", f"--ntasks-per-node={options.gpus}", f"--gpus-per-node={options.gpus}"]
    habits = ["--job-name=quakecd", "--requeue", f"--signal=TERM@{SAVE_SECONDS}"]
    return [["sbatch", *size, *habits, *options.option, f"--wrap={job}"]]


def tpu(options: argparse.Namespace, command: Command) -> list[Command]:
    """uv must be on each worker."""
    program = ["uvx", "--python=3.12", f"--from={options.install}"] if options.install else []
    job = shlex.join(["env", "QUAKECD_COORDINATOR=auto", *program, *command])
    ssh = ["gcloud", "compute", "tpus", "tpu-vm", "ssh", options.name, f"--zone={options.zone}", "--worker=all"]
    return [[*ssh, f"--command={shlex.join(['bash', '--login', '-c', job])}"]]


def run(commands: list[Command]) -> int:
    """Passes SIGTERM on. If one process fails, the others would wait for it, so they are killed."""
    processes = [
        subprocess.Popen(command, stdout=subprocess.DEVNULL if index else None)
        for index, command in enumerate(commands)
    ]
    signal.signal(signal.SIGTERM, lambda *_: [process.terminate() for process in processes])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to them as well.
    while None in (codes := [process.poll() for process in processes]):
        time.sleep(5 if any(codes) else 0.1)
        if failed := next(filter(None, codes), 0):
            for process in processes:
                process.kill()
            return failed
    return next(filter(None, codes), 0)


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--print", action="store_true", help="print the commands, and run nothing")
    kinds = parser.add_subparsers(required=True)
    here, cluster, pod = (kinds.add_parser(kind.__name__) for kind in (local, slurm, tpu))
    here.add_argument("processes", type=count)
    here.add_argument("--cpu-devices", type=count, help="for each process, in place of a GPU")
    here.set_defaults(commands=local)
    cluster.add_argument("nodes", type=count)
    cluster.add_argument("--gpus", type=count, required=True, help="on each node")
    cluster.add_argument("--option", action="append", default=[], help="one more for sbatch")
    cluster.set_defaults(commands=slurm)
    pod.add_argument("name")
    pod.add_argument("--zone", required=True)
    pod.add_argument("--install", help="as in 'quakecd[tpu] @ git+URL', if the workers lack it")
    pod.set_defaults(commands=tpu)

    divide = arguments.index("--") if "--" in arguments else len(arguments)
    options, command = parser.parse_args(arguments[:divide]), arguments[divide + 1 :]
    if not command:
        parser.error("put quakecd's arguments after --")
    commands = options.commands(options, ["quakecd", *command])
    if options.print:
        print(*map(shlex.join, commands), sep="\n")
        return 0
    try:
        return run(commands)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is not installed here")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
