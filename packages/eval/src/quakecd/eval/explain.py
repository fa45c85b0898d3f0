"""Where a model looks as it writes a mask: a page, and how often that is the tile being written."""

import contextlib
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from quakecd.codec.alphabet import BAR, BG, SPELLINGS, TILE
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.errors import InputError
from quakecd.data.io.dates import UnnamedBandsError
from quakecd.data.io.files import staged
from quakecd.data.io.names import match_dates
from quakecd.data.io.notes import notes_on_findings, notes_on_imagery
from quakecd.data.io.options import AS_IS, ReadOptions
from quakecd.data.io.pairs import Finding, Pair
from quakecd.data.traces.claims import agrees
from quakecd.data.work import Tell, Track, quietly, tell_nobody
from quakecd.eval.answers import Explain, Explanation
from quakecd.eval.page import write_page

WINDOWS_AT_ONCE = 64
WINDOWS_SHOWN = 16


class _Window(NamedTuple):
    name: str
    pair: UInt8[np.ndarray, "2 side side 3"]


def explain_files(
    load: Callable[[], Explain],
    before: Path | str,
    after: Path | str,
    page: Path,
    options: ReadOptions = AS_IS,
    track: Track = quietly,
    tell: Tell = tell_nobody,
) -> dict[str, Any]:
    """Two dates, or two folders. Every window counts; the page shows those with the longest masks."""
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{page} is no name for a page. End it in .html.")
    names = match_dates(before, after)
    with contextlib.suppress(UnnamedBandsError):  # The model may name them.
        for dates in names:
            Pair.find(*dates, options)

    with staged(page) as draft:
        explain = load()
        pairs = [Pair.find(*dates, options.for_model(explain.profile)) for dates in names]
        shown: list[tuple[_Window, Explanation]] = []
        symbols, at_home = [], []
        for some in itertools.batched(_windows(pairs, explain.window, track, tell), WINDOWS_AT_ONCE):
            explanations = explain(np.stack([window.pair for window in some]))
            symbols += [explanation.symbols for explanation in explanations]
            at_home += [_peaks_at_home(explanation) for explanation in explanations]
            shown += zip(some, explanations, strict=True)
            shown = heapq.nlargest(WINDOWS_SHOWN, shown, lambda it: (len(it[1].symbols), it[1].answer.mask.sum()))
        if not shown:
            raise InputError(f"No pixel has imagery in both {before} and {after}. Check their nodata.")

        written, hits, columns = np.concatenate(symbols), np.concatenate(at_home), explain.window // TILE
        result = {
            "page": str(page),
            "windows": len(symbols),
            "own_tile": _share(hits[_is_node(written)]),
            "own_tile_of_change": _share(hits[_is_node(written) & (written != BG)]),
            "chance": 1 / columns**2,
        }
        views = [_view(*each) for each in shown]
        write_page(draft, "explain.html", result=result, before=before, after=after, windows=views, columns=columns)
    return result


def _windows(pairs: Sequence[Pair], side: int, track: Track, tell: Tell) -> Iterator[_Window]:
    """Those that have any imagery."""
    for note in notes_on_imagery(pairs):
        tell(note)
    findings = list[Finding]()
    for pair in track(pairs, len(pairs), "explaining"):
        for cutout in pair.cutouts(side, findings.append, track):
            if cutout.seen:
                top, left = cutout.corner
                yield _Window(f"{Path(pair.before.name).stem}@{top},{left}", cutout.seen.images)
    for note in notes_on_findings(findings):
        tell(note)


def _peaks_at_home(explanation: Explanation) -> Bool[np.ndarray, "tokens"]:
    """Whether each token's attention, summed over the two dates, is highest on its own tile."""
    return explanation.attention.sum(1).argmax(-1) == explanation.tiles


def _is_node(symbols: Int[np.ndarray, "tokens"]) -> Bool[np.ndarray, "tokens"]:
    """Separators and counts say nothing of a tile's pixels."""
    return (symbols >= BG) & (symbols < BAR)


def _share(hits: Bool[np.ndarray, "tokens"]) -> dict[str, Any]:
    return {"tokens": len(hits), "share": float(hits.mean()) if len(hits) else None}


def _stretch(values: Float[np.ndarray, "*tiles"]) -> Float[np.ndarray, "*tiles"]:
    return (values - values.min()) / (np.ptp(values) or 1)


def _view(window: _Window, explanation: Explanation) -> dict[str, Any]:
    answer, symbols, tiles, attention = explanation
    nodes, at_home = _is_node(symbols), _peaks_at_home(explanation)
    on_images = attention.sum((1, 2)).clip(1e-30)
    pooled = (attention.sum(1) / on_images[:, None])[nodes].sum(0)
    tokens = [
        {
            "text": SPELLINGS[symbol],
            "kind": ("home" if home else "away") if node else "sign",
            "tile": tile,
            "peak": looks.sum(0).argmax(),
            "images": share,
            "on_peak": looks.sum(0).max() / share,
            "heat": np.round(255 * _stretch(looks)).astype(np.uint8).tobytes().hex(),
        }
        for symbol, node, home, tile, looks, share in zip(
            symbols, nodes, at_home, tiles, attention, on_images, strict=True
        )
    ]
    return {
        "name": window.name,
        "pair": window.pair,
        "answer": answer,
        "agrees": agrees(
            answer.trace, LabelledWindow(window.pair, answer.mask, np.ones_like(answer.mask), answer.kinds)
        ),
        "mask": np.repeat(255 * answer.mask[..., None], 3, axis=-1).astype(np.uint8),
        "tokens": tokens,
        "pooled": _stretch(pooled).round(3).tolist(),
        "own_tile": _share(at_home[nodes]),
    }
