"""Packs a run's policy into the package, as the shipped model. Its card, README.md, is then to be brought up to date.

uv run tools/ship.py RUN
"""

import shutil
import sys
from pathlib import Path

from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.checkpoints.packed import pack
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.models.hub import SHIPPED, locate
from quakecd.train.workflows.claim import RECIPE

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    run, folder = Path(sys.argv[1]), locate(SHIPPED)
    loaded = ModelAndTokenizer.load(run, MeshShape().build())
    folder.mkdir(exist_ok=True)
    loaded.save_metadata(folder)
    pack(loaded.policy, folder)
    shutil.copyfile(run / RECIPE, folder / RECIPE)
