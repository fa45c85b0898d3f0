"""`quakecd launch`, from a clone where nothing is installed. It needs only the standard library.

launch.py [--print] local PROCESSES [--cpu-devices N] -- train nano --data corpus -o run
launch.py [--print] slurm NODES --gpus N [--option=--time=24:00:00 ...] -- train paper --data corpus -o run
launch.py [--print] tpu NAME --zone ZONE [--install REQUIREMENT] -- train paper --data gs://b/corpus -o gs://b/run
"""

import argparse
import shlex
import sys
from pathlib import Path

sys.path.extend(map(str, Path(__file__).resolve().parents[1].glob("packages/*/src")))

from quakecd.train.distributed.launchers import local, slurm, tpu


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
    here.set_defaults(launcher=local)
    cluster.add_argument("nodes", type=count)
    cluster.add_argument("--gpus", type=count, required=True, help="on each node")
    cluster.add_argument("--option", dest="options", action="append", default=[], help="one more for sbatch")
    cluster.set_defaults(launcher=slurm)
    pod.add_argument("name")
    pod.add_argument("--zone", required=True)
    pod.add_argument("--install", help="as in 'quakecd[tpu] @ git+URL', if the workers lack it")
    pod.add_argument("--job", help="an earlier launch to follow again")
    pod.set_defaults(launcher=tpu)

    divide = arguments.index("--") if "--" in arguments else len(arguments)
    options, command = vars(parser.parse_args(arguments[:divide])), arguments[divide + 1 :]
    if not command:
        parser.error("put quakecd's arguments after --")
    launcher, only_print = options.pop("launcher"), options.pop("print")
    launch = launcher(["quakecd", *command], **options)
    if only_print:
        print(*map(shlex.join, launch.commands), sep="\n")
        return 0
    try:
        return launch.run()
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is not installed here")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
