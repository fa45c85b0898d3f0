"""From sources to a corpus. Each file is decoded once: its windows go into shards, and curation picks among them."""

import dataclasses
import functools
import hashlib
import itertools
import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quakecd.data.corpus import storage
from quakecd.data.corpus.curation import Candidate, Survey, curate
from quakecd.data.corpus.metadata import NO_SOURCE_OPTIONS, SourceMetadata, SourceOptions
from quakecd.data.corpus.scenes import MANY_SCENES, LabelledPair, Opened, open_scenes
from quakecd.data.corpus.sources import Found, find_scenes
from quakecd.data.corpus.storage import Corpus, Entry, Shards, Trace
from quakecd.data.corpus.synthetic import synthetic_pairs
from quakecd.data.corpus.tiling import KINDS, LabelledWindow
from quakecd.data.errors import InputError, listing
from quakecd.data.io.files import require_unused, staged
from quakecd.data.io.notes import notes_on_findings, notes_on_imagery, profile_of
from quakecd.data.io.options import AS_IS, Footprints, ReadOptions, Source
from quakecd.data.io.pairs import Finding, OnFinding
from quakecd.data.io.rasters import gdal_settings
from quakecd.data.io.windows import WINDOW
from quakecd.data.traces.template import template_trace
from quakecd.data.work import WORKERS, Tell, Track, in_parallel, quietly, tell_nobody

WINDOWS_PER_SHARD = 256


class _Shard(NamedTuple):
    """What was found as one shard was written."""

    candidates: list[Candidate]
    faults: dict[str, str]
    findings: list[Finding]


def build_corpus(
    sources: Sequence[Source | Footprints],
    folder: Path,
    *,
    options: ReadOptions = AS_IS,
    stated: SourceOptions = NO_SOURCE_OPTIONS,
    side: int = WINDOW,
    seed: int = 0,
    skip_bad: bool = False,
    keep_leaks: bool = False,
    workers: int = WORKERS,
    track: Track = quietly,
    tell: Tell = tell_nobody,
) -> Corpus:
    """The same sources and options give the same bytes.

    If `folder` holds that very corpus already, it keeps its traces, and whatever is damaged in it is replaced.
    """
    if not Corpus.is_at(folder):
        require_unused(folder)
    found = find_scenes(sources, options.unchanged)
    stated.require_known(dict.fromkeys(scene.source for scene in found.scenes))
    with staged(folder, overwrite=Corpus.is_at(folder)) as draft:
        opened = open_scenes(found.scenes, options, workers, track, tell)
        for note in notes_on_imagery([each.pair for each in opened.pairs]):
            tell(note)
        draft.mkdir()
        run = functools.partial(in_parallel, workers=workers, processes=len(opened.pairs) >= MANY_SCENES)
        groups = list(enumerate(_group(opened.pairs, side)))
        meanings = _meanings(opened.pairs, stated)
        write = functools.partial(_write_shard, draft, side, seed, meanings)
        shards = list(track(run(write, groups), len(groups), "writing"))
        for note in notes_on_findings([finding for shard in shards for finding in shard.findings]):
            tell(note)

        faults = _faults(found, opened, shards)
        if faults and not skip_bad:
            raise InputError(f"Mend these files, or leave them out by `quakecd corpus --skip-bad`:{listing(faults)}")
        if faults:
            tell(f"warning: these files are left out:{listing(faults)}")
        if not (candidates := [candidate for shard in shards for candidate in shard.candidates]):
            raise InputError(f"No labelled ground is left to build from. Check the sources.{listing(faults)}")
        curate(
            candidates,
            side,
            seed,
            keep_leaks=keep_leaks,
            reviewed=[name for name, it in meanings.items() if it.reviewed],
        )

        kept = [[_entry(each) for each in shard.candidates if not each.dropped] for shard in shards]
        traces = run(functools.partial(_template_traces, draft, side, seed), kept)
        storage.write_lines(draft / storage.TRACES, itertools.chain.from_iterable(track(traces, len(kept), "tracing")))
        storage.write_lines(draft / storage.INDEX, itertools.chain.from_iterable(kept))
        manifest = _manifest(candidates, opened, meanings, faults, side, seed)
        manifest["index_checksum"] = storage.index_checksum(draft)
        (draft / storage.MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
        _reconcile(draft, folder)
    storage.remove_strays(folder, len(shards))
    return Corpus(folder)


def _group(pairs: Sequence[LabelledPair], side: int) -> Iterator[list[LabelledPair]]:
    """Scenes by shard. A scene stays in one, so that it is decoded once."""
    group, windows = [], 0
    for each in pairs:
        group.append(each)
        windows += each.pair.count_windows(side)
        if windows >= WINDOWS_PER_SHARD or each is pairs[-1]:
            yield group
            group, windows = [], 0


def _meanings(pairs: Sequence[LabelledPair], stated: SourceOptions) -> dict[str, SourceMetadata]:
    def of(source: str) -> SourceMetadata:
        own = [each for each in pairs if each.scene.source == source]
        measured = profile_of([each.pair for each in own]).pixel_size
        meaning = stated.of(source, measured, single_date=own[0].scene.single_date)
        return dataclasses.replace(meaning, reviewed=any(each.truth.is_review for each in own))

    return {source: of(source) for source in dict.fromkeys(each.scene.source for each in pairs)}


def _write_shard(
    folder: Path,
    side: int,
    seed: int,
    meanings: Mapping[str, SourceMetadata],
    group: tuple[int, Sequence[LabelledPair]],
) -> _Shard:
    """Every window with labelled ground is stored. The few that curation drops are left out of the index."""
    (number, pairs), shard, records = group, _Shard([], {}, []), itertools.count()
    with gdal_settings(), Shards(folder, side).writing(number) as write:
        for each in pairs:
            candidates, meaning = [], meanings[each.scene.source]
            try:
                for corner, variant, seen in _windows(each, meaning, side, seed, shard.findings.append):
                    write(window := seen if meaning.reviewed else seen.blacked_out())
                    place = each.scene, *corner, number, next(records)
                    candidates.append(Candidate(*place, Survey.of(window), each.scene.split, variant))
            except InputError as error:
                shard.faults[each.scene.id] = str(error)
            else:
                shard.candidates.extend(candidates)
    return shard


def _windows(
    each: LabelledPair, meaning: SourceMetadata, side: int, seed: int, on_finding: OnFinding
) -> Iterator[tuple[tuple[int, int], str, LabelledWindow]]:
    """Each with its corner, and a name if it is one of several that are made from the same ground."""
    labelled = ((cutout.corner, window) for cutout, window in each.windows(side, on_finding) if window.known.any())
    if each.scene.single_date:
        return synthetic_pairs(labelled, np.random.default_rng([seed, *each.scene.id.encode()]))
    sign = np.int8(KINDS[meaning.kind] if meaning.kind else 0)
    return ((corner, "", window._replace(kinds=sign * window.change)) for corner, window in labelled)


def _faults(found: Found, opened: Opened, shards: Sequence[_Shard]) -> list[str]:
    """Each once, in the order of the scenes, at whichever step it showed."""
    by_scene = opened.faults | {scene: fault for shard in shards for scene, fault in shard.faults.items()}
    return list(dict.fromkeys([*found.faults, *filter(None, (by_scene.get(scene.id) for scene in found.scenes))]))


def _entry(window: Candidate) -> Entry:
    return Entry(
        id=window.id,
        source=window.scene.source,
        scene=window.scene.name,
        top=window.top,
        left=window.left,
        split=window.split,
        rl=window.rl,
        changed=window.survey.changed,
        shard=window.shard,
        record=window.record,
        checksum=window.survey.checksum,
    )


def _template_traces(folder: Path, side: int, seed: int, entries: Sequence[Entry]) -> list[Trace]:
    """Reading the windows back also proves that they were written."""
    shards = Shards(folder, side)
    return [template_trace(entry, shards.read(entry), seed) for entry in entries]


def _manifest(
    candidates: Sequence[Candidate],
    opened: Opened,
    meanings: Mapping[str, SourceMetadata],
    faults: Sequence[str],
    side: int,
    seed: int,
) -> dict[str, Any]:
    fingerprint = hashlib.sha256(f"{side} {seed}".encode())
    for window in candidates:
        fingerprint.update(f"{window.id} {window.survey.checksum} {window.split} {window.dropped}\n".encode())
    fingerprint.update("".join(f"{name} {each.target}\n" for name, each in meanings.items() if each.target).encode())
    is_plain = not any(each.kind or each.reviewed for each in meanings.values())
    imagery = profile_of([each.pair for each in opened.pairs])
    if all(sizes := [meanings[each.scene.source].pixel_size or 0 for each in opened.pairs]):
        imagery = dataclasses.replace(imagery, pixel_size=statistics.median_low(sizes))
    return {
        "format": storage.FORMAT if is_plain else storage.FORMAT_WITH_KINDS,
        "fingerprint": fingerprint.hexdigest(),
        "side": side,
        "seed": seed,
        "tiles": sum(not window.dropped for window in candidates),
        "imagery": dataclasses.asdict(imagery),
        "labels": {source: legend.stored() for source, legend in opened.legends.items()},
        "sources": {name: dataclasses.asdict(meaning) for name, meaning in meanings.items()},
        "skipped": [fault.encode(errors="backslashreplace").decode() for fault in faults],  # A name may not be UTF-8.
        "dropped": [{"id": window.id, "reason": window.dropped} for window in candidates if window.dropped],
        "leaks": [
            {"id": window.id, "split": window.split, "copy_of": window.copy_of, "kept": not window.dropped}
            for window in candidates
            if window.copy_of
        ],
    }


def _reconcile(draft: Path, folder: Path) -> None:
    """Refuses to replace another corpus, and spares the traces of this one, which a teacher may have written."""
    if not (folder / storage.MANIFEST).exists():
        return
    built = Corpus(draft)
    if storage.stored_fingerprint(folder) not in (None, built.manifest["fingerprint"]):
        raise InputError(f"{folder} was built from other files or options. Remove it, or choose another output.")
    if storage.has_whole_traces(folder, {entry.id for entry in built.entries}):
        (draft / storage.TRACES).unlink()
