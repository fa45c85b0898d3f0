"""Draws the README's picture: a generated scene, with the default model's map and trace just as they come.

uv run tools/draw_readme.py docs/example.png
"""

import sys
import textwrap

import numpy as np
from matplotlib.figure import Figure

from quakecd.data.corpus.generated import generate_scene
from quakecd.data.corpus.tiling import BUILT, REMOVED, LabelledWindow
from quakecd.data.traces.claims import agrees
from quakecd.train import Detector

SEED = 0
COLOURS = {BUILT: (255, 140, 0), REMOVED: (0, 150, 255)}

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    before, after, _ = generate_scene(np.random.default_rng(SEED))
    found = Detector.load()(before, after)
    figure, marked = Figure((9, 3.7), layout="constrained"), after.copy()
    [[trace]] = found.traces
    if not agrees(trace, LabelledWindow(np.stack([before, after]), found.change, found.answered, found.kinds)):
        sys.exit(f"This trace is not true of its mask: {trace}")
    for kind, colour in COLOURS.items():
        marked[found.kinds == kind] = 0.3 * after[found.kinds == kind] + 0.7 * np.array(colour)
    panels = {"before": before, "after": after, "built (orange) and removed (blue)": marked}
    for axes, (title, pixels) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.imshow(pixels)
        axes.set(title=title, xticks=[], yticks=[])
    figure.supxlabel(textwrap.fill(f'"{trace}"', 125), fontsize=9)
    figure.savefig(sys.argv[1], dpi=100)
