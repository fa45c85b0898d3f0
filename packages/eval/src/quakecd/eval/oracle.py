"""The oracle of a representation: the score of the labels' own round trip, which a flawless model would get."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quakecd.codec.codec import LEAF_SIDES
from quakecd.data.corpus.sources import find_labels
from quakecd.data.corpus.storage import Corpus
from quakecd.data.corpus.tiling import WINDOW, cut, grid
from quakecd.data.errors import InputError
from quakecd.data.io.files import require_unused, staged
from quakecd.data.io.labels import Label, LabelSet
from quakecd.data.work import Track, quietly
from quakecd.eval import plots
from quakecd.eval.cases import ALL, find_split
from quakecd.eval.metrics import Counts, summarise
from quakecd.eval.representations import Flat, Quadtree, Representation


def oracle_of_files(
    paths: Sequence[Path],
    dialect: Quadtree,
    *,
    split: str | None = None,
    flat: bool = False,
    plot: Path | None = None,
    change_values: Sequence[int] = (),
    track: Track = quietly,
) -> dict[str, Any]:
    """The oracle of all the labels found in files, folders, zip files and corpora, each counted once.

    It is the dialect's, or the `flat` baseline's. `"fidelity"` sets those two side by side, and with a `plot` it holds
    every leaf size too, in this dialect and in the paper's.
    """
    curves: dict[str, Sequence[Representation]] = {"quadtree": [dialect]}
    if plot:
        plots.require_known_format(plot)
        require_unused(plot)
        curves = {
            "quadtree" + family.name.removeprefix(f"leaf{family.leaf}").replace("-", ", ").replace("cover", "cover "): [
                dataclasses.replace(family, leaf=leaf) for leaf in reversed(LEAF_SIDES)
            ]
            for family in (Quadtree(), dialect)
        }
    if plot or flat:
        curves["flat"] = [Flat()]

    labels = _labels(paths, split, change_values, track)
    scores = oracles(labels, [member for curve in curves.values() for member in curve])
    if plot:
        with staged(plot) as target:
            plots.fidelity(target, {name: [scores[member] for member in curve] for name, curve in curves.items()})
    return scores[Flat() if flat else dialect] | ({"fidelity": list(scores.values())} if len(scores) > 1 else {})


def _labels(paths: Sequence[Path], split: str | None, change_values: Sequence[int], track: Track) -> Iterator[Label]:
    """Files whole; a corpus, or a `split` of a data set, tile by tile."""
    found: dict[Path, LabelSet] = {}
    splits = []
    for path in dict.fromkeys(path.resolve() for path in paths):
        if split or Corpus.is_at(path):
            splits.append(find_split(path, split or ALL, change_values))
        else:
            files = find_labels(path)
            found |= dict.fromkeys(files, LabelSet(files, change_values))
    yield from (labels.read(file) for file, labels in track(found.items(), len(found), "encoding"))
    for tiles in splits:
        yield from (Label(case.tile.change, case.tile.known) for case in tiles.cases(tiles.side or WINDOW, track))


def oracles(
    labels: Iterable[Label], representations: Sequence[Representation], side: int = WINDOW
) -> dict[Representation, dict[str, Any]]:
    """Scores each label whole, after a round trip window by window, as a model would write it."""
    counts: dict[Representation, list[Counts]] = {each: [] for each in representations}
    lengths: dict[Representation, list[int]] = {each: [] for each in representations}
    for label in labels:
        for each in counts:
            decoded = np.zeros_like(label.change)
            for window in grid(decoded.shape, side):
                mask, length = each.round_trip(cut(label.change, window))
                height, width = decoded[window].shape
                decoded[window] = mask[:height, :width]
                lengths[each].append(length)
            counts[each].append(Counts.of(decoded, label.change, label.known))
    if not any(lengths.values()):
        raise InputError("No pixel has both imagery and a label. Check their nodata.")
    return {
        each: {"representation": each.name}
        | summarise(counts[each])
        | {"tokens_per_window": {"mean": float(np.mean(lengths[each])), "max": max(lengths[each])}}
        for each in counts
    }
