"""Packs a run's policy into the package, under a name. Its card, README.md, is then to be brought up to date.

uv run tools/ship.py RUN general|general-1|levir
"""

import dataclasses
import shutil
import sys
from pathlib import Path

from quakecd.train.checkpoints.manifest import TERMS
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.checkpoints.packed import pack
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.models.compute import Compute
from quakecd.train.models.hub import IN_WHEEL
from quakecd.train.workflows.claim import RECIPE

if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[2] not in IN_WHEEL:
        sys.exit(__doc__)
    run, folder = Path(sys.argv[1]), IN_WHEEL[sys.argv[2]]
    loaded = ModelAndTokenizer.load(run, MeshShape().build(), Compute(dtype="float32"))  # Many CPUs lack bfloat16.
    folder.mkdir(exist_ok=True)
    dataclasses.replace(loaded, terms=TERMS.get(sys.argv[2])).save_metadata(folder)
    pack(loaded.policy, folder)
    shutil.copyfile(run / RECIPE, folder / RECIPE)
