"""Packs a run's policy into the package, as the shipped model. Its card, README.md, is then to be brought up to date.

uv run tools/ship.py RUN
"""

import shutil
import sys
from pathlib import Path

from quakecd.train.model.hub import SHIPPED, locate
from quakecd.train.pipeline.run_folder import RECIPE
from quakecd.train.policy.bundle import Bundle
from quakecd.train.policy.packed import pack
from quakecd.train.sharding import MeshShape

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    run, folder = Path(sys.argv[1]), locate(SHIPPED)
    bundle = Bundle.load(run, MeshShape().build())
    folder.mkdir(exist_ok=True)
    bundle.describe(folder)
    pack(bundle.policy, folder)
    shutil.copyfile(run / RECIPE, folder / RECIPE)
