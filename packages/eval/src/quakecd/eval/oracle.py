"""The oracle of a representation: the score of the labels' own round trip, which a flawless model would get."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quakecd.codec.codec import LEAF_SIDES
from quakecd.data.corpus.sources import find_labels
from quakecd.data.corpus.storage import Corpus
from quakecd.data.errors import InputError
from quakecd.data.io.files import require_unused, staged
from quakecd.data.io.options import AS_IS, ReadOptions
from quakecd.data.io.windows import WINDOW, Label, cut, grid
from quakecd.data.work import Tell, Track, quietly, tell_nobody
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
    options: ReadOptions = AS_IS,
    track: Track = quietly,
    tell: Tell = tell_nobody,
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

    labels = _labels(paths, split, options, track, tell)
    scores = oracles(labels, [member for curve in curves.values() for member in curve])
    if plot:
        with staged(plot) as target:
            plots.fidelity(target, {name: [scores[member] for member in curve] for name, curve in curves.items()})
    return scores[Flat() if flat else dialect] | ({"fidelity": list(scores.values())} if len(scores) > 1 else {})


def _labels(
    paths: Sequence[Path], split: str | None, options: ReadOptions, track: Track, tell: Tell
) -> Iterator[Label]:
    """Files whole; a corpus, or a `split` of a data set, window by window."""
    paths = list({path.resolve(): path for path in paths}.values())
    in_windows = [path for path in paths if split or Corpus.is_at(path)]
    splits = [find_split(path, split or ALL, options, track, tell) for path in in_windows]
    if whole := [path for path in paths if path not in in_windows]:
        yield from _whole_labels(whole, options, track, tell)
    for each in splits:
        cases = each.open(each.side or WINDOW, None, each.scenes).each
        yield from (Label(case.window.change, case.window.known) for case in cases)


def _whole_labels(paths: Sequence[Path], options: ReadOptions, track: Track, tell: Tell) -> Iterator[Label]:
    """The labels of each folder or zip file are a set, and so are the files that are named one by one."""
    from quakecd.data.io.labels import Layer, label_set  # A corpus needs none of the libraries that these do.
    from quakecd.data.io.marks import Marks

    found = {path: find_labels(path) for path in paths}
    sets = {str(path): files for path, files in found.items() if files != [path]}
    if loose := [path for path, files in found.items() if files == [path]]:
        sets[str(loose[0]) if len(loose) == 1 else f"{len(loose)} files"] = loose
    layers: dict[Path, Layer] = {}
    for name, files in sets.items():
        marks = [Marks.read(file, options=options, whole=True) for file in track(files, len(files), "checking")]
        layers |= dict(zip(map(Path.resolve, files), label_set(marks, name, options, tell).layers, strict=True))
    yield from (layer.whole() for layer in track(layers.values(), len(layers), "encoding"))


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
