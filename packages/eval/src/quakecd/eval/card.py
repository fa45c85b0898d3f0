"""The data card: one self-contained page about a corpus."""

import collections
import dataclasses
import re
import statistics
from typing import Any

import numpy as np

from quakecd.data.corpus.storage import Corpus, Entry, Trace
from quakecd.data.corpus.tiling import spread
from quakecd.data.io.files import replacing
from quakecd.data.io.windows import Label
from quakecd.data.traces import template
from quakecd.eval.oracle import oracles
from quakecd.eval.page import write_page
from quakecd.eval.representations import Flat, Quadtree, Representation

CARD = "card.html"
MEASURED_WINDOWS = 256
SAMPLES = 6
MOST_PROMPTS = 50
UNKNOWN_GREY = 127
_PIECE = re.compile(r"(?i:'(?:[stmd]|re|ve|ll))|[^\r\n\w]?[^\W\d]+|\d| ?[^\s\w]+[\r\n]*|\s+")
REPRESENTATIONS: list[Representation] = [
    Flat(),
    *(Quadtree(leaf) for leaf in (16, 8, 4)),
    *(Quadtree(leaf, compact=True, min_cover=0.5) for leaf in (8, 4)),
]


def write_card(corpus: Corpus) -> dict[str, Any]:
    """Writes the page into the corpus's folder, and gives its headline counts. Test windows are only counted."""
    traces, manifest = corpus.read_traces(), corpus.manifest
    summary = {
        "corpus": str(corpus.folder),
        "card": str(corpus.folder / CARD),
        "tiles": {split: sum(entry.split == split for entry in corpus.entries) for split in ("train", "val", "test")},
        "rl": sum(entry.rl for entry in corpus.entries),
        "window": corpus.side,
        "images": corpus.images,
        "prompts": len({entry.prompt for entry in corpus.entries} - {None}),
        "dropped": collections.Counter(window["reason"] for window in manifest["dropped"]),
        "leaks": len(manifest["leaks"]),
        "skipped": len(manifest["skipped"]),
        "traces": collections.Counter(trace.origin for trace in traces.values()),
        "trace_lengths": _trace_lengths([text for trace in traces.values() for text in trace.texts]),
        "labels": manifest.get("labels"),
        "sources": {name: dataclasses.asdict(metadata) for name, metadata in corpus.sources.items()},
        "flagged": sum(trace.flag is not None for trace in traces.values()),
    }
    open_entries = [entry for entry in corpus.entries if entry.split != "test"]
    changed, unchanged = ([entry for entry in open_entries if bool(entry.changed) == has] for has in (True, False))
    samples = [*spread([entry for entry in changed if entry.rl], 2), *spread(changed, SAMPLES - 3), *unchanged[:1]]
    measured = [Label(*corpus.window(entry)[1:3]) for entry in spread(open_entries, MEASURED_WINDOWS)]
    with replacing(corpus.folder / CARD) as draft:
        write_page(
            draft,
            CARD,
            name=corpus.folder.resolve().name,
            summary=summary,
            manifest=manifest,
            splits=_splits(corpus),
            prompts=_prompts(corpus),
            flagged=[trace for trace in traces.values() if trace.flag],
            oracles=list(oracles(measured, REPRESENTATIONS, corpus.side).values()) if measured else [],
            samples=[_sample(corpus, entry, traces[entry.id]) for entry in dict.fromkeys(samples)],
        )
    return summary


def least_tokens(text: str) -> int:
    """The pieces that the paper's tokenizer splits a text into. A common one is a token, and a rare one is more.

    >>> least_tokens("It's 12% of the area.")
    10
    """
    return len(_PIECE.findall(text))


def _trace_lengths(texts: list[str]) -> dict[str, dict[str, float]]:
    counts = {"words": [len(text.split()) for text in texts], "tokens": [*map(least_tokens, texts)]}
    return {
        unit: {"least": min(each), "median": statistics.median(each), "mean": statistics.mean(each), "most": max(each)}
        for unit, each in counts.items()
    }


def _splits(corpus: Corpus) -> list[dict[str, Any]]:
    groups: dict[tuple[str, str], list[Entry]] = collections.defaultdict(list)
    for entry in corpus.entries:
        groups[entry.source, entry.split].append(entry)
    return [
        {"source": source, "split": split} | _counts(entries, corpus.side)
        for source in dict.fromkeys(source for source, _ in groups)
        for split in ("train", "val", "test")
        if (entries := groups.get((source, split)))
    ]


def _prompts(corpus: Corpus) -> list[dict[str, Any]]:
    """The commonest first."""
    groups = collections.defaultdict(list)
    for entry in corpus.entries:
        if entry.prompt:
            groups[entry.prompt].append(entry)
    commonest = sorted(groups, key=lambda prompt: -len(groups[prompt]))[:MOST_PROMPTS]
    return [{"prompt": prompt} | _counts(groups[prompt], corpus.side) for prompt in commonest]


def _counts(entries: list[Entry], side: int) -> dict[str, Any]:
    return {
        "tiles": len(entries),
        "rl": sum(entry.rl for entry in entries),
        "with_change": np.mean([entry.changed > 0 for entry in entries]),
        "change": np.mean([entry.changed for entry in entries]) / side**2,
    }


def _sample(corpus: Corpus, entry: Entry, stored: Trace) -> dict[str, Any]:
    window, text = corpus.window(entry), stored.trace
    if stored.origin == template.ORIGIN:  # An older corpus stores shares of the known ground alone.
        text = template.template_trace(entry, template.measure(window), corpus.side, corpus.manifest["seed"]).trace
    label = np.where(window.known, 255 * window.change, UNKNOWN_GREY).astype(np.uint8)[..., None].repeat(3, axis=-1)
    titles = ("image",) if corpus.images == 1 else ("before", "after")
    return {
        "prompt": entry.prompt,
        "stored": stored,
        "trace": text,
        "images": dict(zip(titles, window.pair, strict=True)),
        "label": label,
        "changed": window.change.mean(),
        "unknown": 1 - window.known.mean(),
    }
