"""The commands that start another on many hosts."""

import shutil
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from quakecd.cli import output
from quakecd.cli.options import AsJson
from quakecd.data.errors import InputError
from quakecd.train.distributed import launchers
from quakecd.train.distributed.gke import gke as job_set

Command = Annotated[list[str], Argument(metavar="-- COMMAND...", help="quakecd's arguments, as in -- train paper ...")]
OnlyPrint = Annotated[bool, Option("--print", help="Print the commands, and run nothing.")]

app = typer.Typer(help="Start a command on many GPUs or hosts.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def local(
    processes: Annotated[int, Argument(min=1, help="One for each GPU.")],
    command: Command,
    cpu_devices: Annotated[int | None, Option(min=1, help="For each process, in place of a GPU.")] = None,
    only_print: OnlyPrint = False,
    as_json: AsJson = False,
) -> None:
    """Start processes on this machine."""
    _start(launchers.local([sys.argv[0], *command], processes, cpu_devices=cpu_devices), only_print, as_json)


@app.command()
def slurm(
    nodes: Annotated[int, Argument(min=1, help="How many nodes.")],
    command: Command,
    gpus: Annotated[int, Option(min=1, help="On each node.")],
    option: Annotated[list[str] | None, Option(help="For sbatch, as in --option=--time=24:00:00. Repeatable.")] = None,
    only_print: OnlyPrint = False,
    as_json: AsJson = False,
) -> None:
    """Submit a Slurm job, which saves before its time limit and queues itself again."""
    _start(launchers.slurm([sys.argv[0], *command], nodes, gpus=gpus, options=option or ()), only_print, as_json)


@app.command()
def tpu(
    name: Annotated[str, Argument(help="A TPU VM or pod that is running.")],
    command: Command,
    zone: Annotated[str, Option(help="Its zone.")],
    install: Annotated[str | None, Option(help="As in 'quakecd[tpu] @ git+URL', if the workers lack it.")] = None,
    job: Annotated[str | None, Option(help="The name of an earlier launch, to follow it again.")] = None,
    option: Annotated[list[str] | None, Option(help="For gcloud, as in --option=--project=mine. Repeatable.")] = None,
    only_print: OnlyPrint = False,
    as_json: AsJson = False,
) -> None:
    """Start a job on every worker of a TPU pod, and follow its output."""
    launch = launchers.tpu(["quakecd", *command], name, zone=zone, install=install, job=job, options=option or ())
    _start(launch, only_print, as_json)


@app.command()
def gke(
    name: Annotated[str, Argument(help="For the JobSet.")],
    command: Command,
    accelerator: Annotated[str, Option(help="v4, v5e, v5p, v6e or tpu7x.")],
    topology: Annotated[str, Option(help="Of each slice's node pool, as in 4x8 or 2x2x4.")],
    image: Annotated[str, Option(help="A container image that has quakecd with its tpu extra.")],
    slices: Annotated[int, Option(min=1, help="How many. mesh.data must be a multiple of it.")] = 1,
    node: Annotated[
        list[str] | None, Option(help="A label that its nodes must have, as KEY=VALUE. Repeatable.")
    ] = None,
    service_account: Annotated[str | None, Option(help="Kubernetes', with access to your bucket.")] = None,
    option: Annotated[
        list[str] | None, Option(help="For kubectl, as in --option=--namespace=mine. Repeatable.")
    ] = None,
    only_print: OnlyPrint = False,
    as_json: AsJson = False,
) -> None:
    """Submit a job for TPU slices to a GKE cluster, which starts it again after a failure."""
    with output.clear_errors():
        launch = job_set(
            ["quakecd", *command],
            name,
            accelerator=accelerator,
            topology=topology,
            image=image,
            slices=slices,
            nodes=node or (),
            service_account=service_account,
            options=option or (),
        )
    _start(launch, only_print, as_json)


def _start(launch: launchers.Launch, only_print: bool, as_json: bool) -> None:
    status = None
    if not only_print:
        with output.clear_errors():
            if not shutil.which(program := launch.commands[0][0]):
                raise InputError(f"{program} is not installed here. Launch from a machine that has it, or use --print.")
            status = launch.run(stdout=sys.stderr if as_json else None)
    if only_print or as_json:
        result = {"commands": launch.commands, "input": launch.given, "status": status}
        output.show(result, as_json, lambda _: launch.as_shell())
    raise typer.Exit(status or 0)
