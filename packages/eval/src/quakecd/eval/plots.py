"""Figures for a paper. A file's extension sets its format."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quakecd.data.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")
_STYLE: Any = {
    "text.parse_math": False,  # A label is the user's text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "savefig.dpi": 150,
}


def require_known_format(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"{path} is no name for a plot. End it in {', '.join(FORMATS)}.")


def fidelity(path: Path, curves: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """Each oracle's F1 against its mean length. A point on a curve is marked with its leaf size."""
    from matplotlib import ticker

    with _figure(path, 6.4, 4.2) as figure:
        axes = figure.subplots()
        for name, oracles in curves.items():
            points = [(oracle["tokens_per_window"]["mean"], 100 * oracle["accumulated"]["f1"]) for oracle in oracles]
            (line,) = axes.plot(*zip(*points, strict=True), "o-" if len(points) > 1 else "s", label=name)
            for oracle, point in zip(oracles, points, strict=True):
                leaf = oracle["representation"].removeprefix("leaf").removeprefix("flat").partition("-")[0]
                axes.annotate(leaf, point, (-4, 5), textcoords="offset points", ha="right", color=line.get_color())
        axes.set(xscale="log", xlabel="mean tokens a window", ylabel="oracle F1, %")
        axes.set_title("Fidelity against length, by leaf size")
        axes.xaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), minor_locator=ticker.NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
        axes.margins(0.08)
        axes.legend(loc="lower right")


def sweep(path: Path, keys: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> None:
    """The masks' scores for each run, with the interval of F1; beside them the reranker's, if there are any."""
    places, reranked = range(len(rows)), any(row["reranker"] is not None for row in rows)

    def column(key: str, scale: float = 100) -> list[float]:
        return [float("nan") if row[key] is None else scale * row[key] for row in rows]

    with _figure(path, (1 + reranked) * min(max(5.2, 0.7 * len(rows)), 20), 4.2) as figure:
        panels = figure.subplots(1, 1 + reranked, squeeze=False)[0]
        panels[0].fill_between(
            places, column("f1_low"), column("f1_high"), alpha=0.15, linewidth=0, label="95% interval"
        )
        for key, label, style in (("f1", "F1", "o-"), ("precision", "precision", "^:"), ("recall", "recall", "v:")):
            panels[0].plot(places, column(key), style, label=label)
        panels[0].plot(places, column("oracle_f1"), "_--", color="grey", label="oracle F1")
        panels[0].set_ylabel("accumulated score, %")
        if reranked:
            panels[1].plot(places, column("reranker", 1), "o-", color="C4", label="reranker")
            panels[1].set_ylabel("mean score of the traces")
        for axes in panels:
            axes.set_xticks(places, ["\n".join(row["values"][key][:24] for key in keys) for row in rows])
            axes.set(xlabel="\n".join(keys), xlim=(-0.4, len(rows) - 0.6))
        figure.legend(loc="outside upper center", ncols=3 + 3 * reranked, columnspacing=1)


@contextlib.contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    import matplotlib  # Slow to import.
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        figure = Figure((width, height), layout="constrained")
        yield figure
        figure.savefig(path)
