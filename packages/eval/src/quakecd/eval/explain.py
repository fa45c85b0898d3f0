"""Where a model looks as it writes a mask: a page, and how often that is the tile being written."""

import contextlib
import heapq
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from quakecd.codec.alphabet import BAR, BG, SPELLINGS, TILE
from quakecd.data.errors import InputError
from quakecd.data.io.dates import UnnamedBandsError
from quakecd.data.io.files import staged
from quakecd.data.io.names import match_dates
from quakecd.data.io.notes import notes_on_findings, notes_on_imagery
from quakecd.data.io.options import AS_IS, ReadOptions
from quakecd.data.io.pairs import Cutout, Finding, Pair
from quakecd.data.redaction import redacted
from quakecd.data.work import Tell, Track, quietly, tell_nobody
from quakecd.eval.page import write_page
from quakecd.maps.prediction import Attention, SceneWindow
from quakecd.maps.windows import DEFAULT_MASKS, MaskOptions, Model, predict_windows, require_images

WINDOWS_SHOWN = 16


def explain_files(
    load: Callable[[], Model],
    before: Path | str,
    after: Path | str | None,
    page: Path,
    options: ReadOptions = AS_IS,
    track: Track = quietly,
    tell: Tell = tell_nobody,
    mask_options: MaskOptions = DEFAULT_MASKS,
) -> dict[str, Any]:
    """Two dates, one image, or folders of either. Every window counts; the page shows those with the longest masks."""
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{page} is no name for a page. End it in .html.")
    names = match_dates(before, after)
    with contextlib.suppress(UnnamedBandsError):  # The model may name them.
        for dates in names:
            Pair.find(*dates, options)

    with staged(page) as draft:
        model, given = load(), [redacted(name) for name in (before, after) if name is not None]
        require_images(model.images, len(given), " with ".join(given))
        pairs = [
            Pair.find(*dates, options.registering().for_model(model.profile, model.review_settings.find))
            for dates in names
        ]
        shown, symbols, at_home, heads_at_home = list[SceneWindow[Cutout]](), [], [], []
        for each in predict_windows(model, _windows(pairs, model.window, track, tell), mask_options):
            if each.answer:
                symbols.append((attention := _attention(each)).symbols)
                at_home.append(_peaks_at_home(attention))
                heads_at_home.append((attention.peaks == attention.tiles[:, None, None])[_is_node(symbols[-1])].sum(0))
                shown = heapq.nlargest(WINDOWS_SHOWN, [*shown, each], _length)
        if not shown:
            raise InputError(
                f"No pixel has imagery in {'both ' * (len(given) - 1)}{' and '.join(given)}. Check the nodata values."
            )

        written, hits, columns = np.concatenate(symbols), np.concatenate(at_home), model.window // TILE
        nodes = _is_node(written).sum()
        result = {
            "page": str(page),
            "windows": len(symbols),
            "own_tile": _share(hits[_is_node(written)]),
            "own_tile_of_change": _share(hits[_is_node(written) & (written != BG)]),
            "own_tile_by_head": (np.sum(heads_at_home, axis=0) / nodes).tolist() if nodes else None,
            "chance": 1 / columns**2,
        }
        views = [_view(Path(pairs[int(each.scene)].before.name).stem, each) for each in shown]
        write_page(
            draft,
            "explain.html",
            result=result,
            given=given,
            prompt=model.review_settings.prompt,
            windows=views,
            columns=columns,
        )
    return result


def _windows(pairs: Sequence[Pair], side: int, track: Track, tell: Tell) -> Iterator[SceneWindow[Cutout]]:
    for note in notes_on_imagery(pairs):
        tell(note)
    findings = list[Finding]()
    for number, pair in enumerate(track(pairs, len(pairs), "explaining")):
        yield from (SceneWindow(number, cutout) for cutout in pair.cutouts(side, findings.append, track))
    for note in notes_on_findings(findings):
        tell(note)


def _attention(answered: SceneWindow[Cutout]) -> Attention:
    """Of the tokens of its mask."""
    assert answered.answer is not None
    attention = answered.answer.attention
    assert attention is not None
    return Attention._make(field[attention.tiles >= 0] for field in attention)


def _length(answered: SceneWindow[Cutout]) -> tuple[int, int]:
    """The tokens of its mask, and then the pixels."""
    return len(_attention(answered).symbols), answered.answer.mask.sum() if answered.answer else 0


def _peaks_at_home(attention: Attention) -> Bool[np.ndarray, "tokens"]:
    """Whether each token's attention, summed over the images, is highest on its own tile."""
    return attention.weights.sum(1).argmax(-1) == attention.tiles


def _is_node(symbols: Int[np.ndarray, "tokens"]) -> Bool[np.ndarray, "tokens"]:
    """Separators and counts say nothing of a tile's pixels."""
    return (symbols >= BG) & (symbols < BAR)


def _share(hits: Bool[np.ndarray, "tokens"]) -> dict[str, Any]:
    return {"tokens": len(hits), "share": float(hits.mean()) if len(hits) else None}


def _stretch(values: Float[np.ndarray, "*tiles"]) -> Float[np.ndarray, "*tiles"]:
    return (values - values.min()) / (np.ptp(values) or 1)


def _view(scene: str, answered: SceneWindow[Cutout]) -> dict[str, Any]:
    answer, seen, (top, left) = answered.answer, answered.window.seen, answered.window.corner
    assert answer is not None
    assert seen is not None
    symbols, tiles, attention, _ = of_mask = _attention(answered)
    nodes, at_home = _is_node(symbols), _peaks_at_home(of_mask)
    on_images = attention.sum((1, 2)).clip(1e-30)
    pooled = (attention.sum(1) / on_images[:, None])[nodes].sum(0)
    tokens = [
        {
            "text": SPELLINGS[symbol],
            "style": ("home" if home else "away") if node else "sign",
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
        "name": f"{scene}@{top},{left}",
        "pair": seen.images,
        "answer": answer,
        "agrees": answer.trace_agrees(*seen),
        "mask": np.repeat(255 * answer.mask[..., None], 3, axis=-1).astype(np.uint8),
        "tokens": tokens,
        "pooled": _stretch(pooled).round(3).tolist(),
        "own_tile": _share(at_home[nodes]),
    }
