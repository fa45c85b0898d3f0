"""The data card: one self-contained page about a corpus."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from quakecd.codec import Codec
from quakecd.data.corpus.storage import Corpus, Entry
from quakecd.data.files import replacing
from quakecd.data.labels import Label
from quakecd.data.rasters import png_url
from quakecd.data.tiling import spread
from quakecd.eval.oracle import oracle

CARD = "card.html"
MEASURED_TILES = 256
SAMPLES = 6
DIALECTS = [
    *({"leaf": leaf} for leaf in (32, 16, 8, 4)),
    *({"leaf": n, "compact": True, "min_cover": 0.5} for n in (8, 4)),
]

_PAGES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("pages")), autoescape=True, undefined=jinja2.StrictUndefined
)


def write_card(corpus: Corpus) -> dict[str, Any]:
    """Writes the page into the corpus's folder, and gives its headline counts. No test tile is measured or shown."""
    traces, manifest = corpus.read_traces(), corpus.manifest
    summary = {
        "corpus": str(corpus.folder),
        "card": str(corpus.folder / CARD),
        "tiles": {split: sum(entry.split == split for entry in corpus.entries) for split in ("train", "val", "test")},
        "rl": sum(entry.rl for entry in corpus.entries),
        "dropped": collections.Counter(tile["reason"] for tile in manifest["dropped"]),
        "leaks": len(manifest["leaks"]),
        "skipped": len(manifest["skipped"]),
        "traces": collections.Counter(trace.origin for trace in traces.values()),
        "flagged": sum(trace.flag is not None for trace in traces.values()),
    }
    open_entries = [entry for entry in corpus.entries if entry.split != "test"]
    changed, unchanged = ([entry for entry in open_entries if bool(entry.changed) == has] for has in (True, False))
    samples = [*spread([entry for entry in changed if entry.rl], 2), *spread(changed, SAMPLES - 3), *unchanged[:1]]
    measured = [Label(*corpus.tile(entry)[1:]) for entry in spread(open_entries, MEASURED_TILES)]
    codecs = [Codec(corpus.side, corpus.side, **dialect) for dialect in DIALECTS if measured]  # type: ignore[arg-type]
    page = _PAGES.get_template(CARD).render(
        name=corpus.folder.resolve().name,
        summary=summary,
        manifest=manifest,
        splits=_splits(corpus),
        words=np.percentile([len(trace.trace.split()) for trace in traces.values()], [0, 50, 100]),
        flagged=[trace for trace in traces.values() if trace.flag],
        measured=len(measured),
        oracles=[(codec, oracle(measured, codec)) for codec in codecs],
        samples=[(traces[entry.id], _pictures(corpus, entry)) for entry in dict.fromkeys(samples)],
    )
    with replacing(corpus.folder / CARD) as partial:
        partial.write_text(page, encoding="utf-8")
    return summary


def _splits(corpus: Corpus) -> list[dict[str, Any]]:
    groups: dict[tuple[str, str], list[Entry]] = collections.defaultdict(list)
    for entry in corpus.entries:
        groups[entry.source, entry.split].append(entry)
    return [
        {
            "source": source,
            "split": split,
            "tiles": len(entries),
            "rl": sum(entry.rl for entry in entries),
            "with_change": np.mean([entry.changed > 0 for entry in entries]),
            "change": np.mean([entry.changed for entry in entries]) / corpus.side**2,
        }
        for source in dict.fromkeys(source for source, _ in groups)
        for split in ("train", "val", "test")
        if (entries := groups.get((source, split)))
    ]


def _pictures(corpus: Corpus, entry: Entry) -> Sequence[tuple[str, str]]:
    tile = corpus.tile(entry)
    label = np.where(tile.known, 255 * tile.change, 127).astype(np.uint8)[..., None].repeat(3, axis=-1)
    return list(zip(("before", "after", "label"), map(png_url, [*tile.pair, label]), strict=True))
