"""Draws the README's picture: a test scene of the demo, with the model's map and its first window's trace.

uv run tools/draw_demo.py DEMO docs/demo.png
"""

import json
import sys
import textwrap
from pathlib import Path

from matplotlib.figure import Figure

from quakecd.data.io.labels import read_label
from quakecd.data.io.pairs import Pair

SCENE = "00000"

if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    demo, figure = Path(sys.argv[1]), Figure((9, 3.9), layout="constrained")
    before, after = Pair.find(*(demo / "scenes" / "test" / date / f"{SCENE}.png" for date in "AB")).read_whole().images
    found = read_label(demo / "maps" / f"{SCENE}.png").change
    window = json.loads((demo / "maps" / f"{SCENE}.traces.jsonl").read_text().splitlines()[0])
    marked = after.copy()
    marked[found] = 0.4 * after[found] + (153, 0, 30)
    panels = {"before": before, "after": after, "what the model marks": marked}
    for axes, (title, pixels) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.imshow(pixels)
        axes.set(title=title, xticks=[], yticks=[])
    axes.plot([1, window["width"], window["width"], 1, 1], [1, 1, window["height"], window["height"], 1], "w--")
    figure.supxlabel(textwrap.fill(f'Of the dashed window it says: "{window["trace"]}"', 125), fontsize=9)
    figure.savefig(sys.argv[2], dpi=100)
