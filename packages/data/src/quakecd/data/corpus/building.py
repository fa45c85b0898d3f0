"""From sources to a corpus. Each file is decoded once: its windows go into shards, and curation picks among them."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quakecd.data.corpus import ground, leaks, storage
from quakecd.data.corpus.curation import FEWEST_SCENES, Candidate, Place, Survey, curate, held_out
from quakecd.data.corpus.metadata import NO_SOURCE_OPTIONS, SourceMetadata, SourceOptions
from quakecd.data.corpus.scenes import MANY_SCENES, LabelledPair, Opened, open_scenes, sharing_pixels
from quakecd.data.corpus.sources import Found, Scene, find_scenes
from quakecd.data.corpus.storage import Corpus, Entry, Shards, Trace
from quakecd.data.corpus.synthetic import synthetic_pairs
from quakecd.data.corpus.tiling import KINDS, LabelledWindow
from quakecd.data.errors import InputError, listing
from quakecd.data.io.files import require_unused, staged
from quakecd.data.io.notes import notes_on_findings, notes_on_imagery, profile_of
from quakecd.data.io.options import AS_IS, Footprints, ReadOptions, Source
from quakecd.data.io.pairs import Finding
from quakecd.data.io.rasters import gdal_settings
from quakecd.data.io.windows import WINDOW
from quakecd.data.traces.template import measure, template_trace
from quakecd.data.work import WORKERS, Tell, Track, in_parallel, quietly, tell_nobody

WINDOWS_PER_SHARD = 256
TILE, LARGEST_WINDOW = 32, 1024


class _Shard(NamedTuple):
    """What was found as one shard was written."""

    candidates: list[Candidate]
    faults: dict[str, str]
    findings: list[Finding]


type _Rows = Sequence[LabelledPair]
"""Scenes that share their pixels. Outside a manifest, there is one."""


def build_corpus(
    sources: Sequence[Source | Footprints],
    folder: Path,
    *,
    options: ReadOptions = AS_IS,
    source_options: SourceOptions = NO_SOURCE_OPTIONS,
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
    _require_usable(folder, side)
    found = find_scenes(sources, options.unchanged)
    source_options.require_known(dict.fromkeys(scene.source for scene in found.scenes))
    images = max((scene.images for scene in found.scenes), default=2)
    if images == 1 and source_options.kinds:
        raise InputError("--kind says whether change was built or removed, and these rows have one image. Drop it.")
    with staged(folder, overwrite=Corpus.is_at(folder)) as draft:
        for note in found.notes:
            tell(note)
        opened = open_scenes(found.scenes, options, workers, track, tell)
        sharing = sharing_pixels(opened.pairs)
        for note in notes_on_imagery([rows[0].pair for rows in sharing]):
            tell(note)
        draft.mkdir()
        run = functools.partial(in_parallel, workers=workers, processes=len(sharing) >= MANY_SCENES)
        groups, metadata = list(enumerate(_by_shard(sharing, side))), _metadata(opened.pairs, source_options)
        build = _Build(draft, side, images, seed, metadata, _held_out_ground(opened.pairs, side, seed))
        shards = list(track(run(build.write_shard, groups), len(groups), "writing"))
        for note in notes_on_findings([finding for shard in shards for finding in shard.findings]):
            tell(note)

        faults = _faults(found, opened, shards)
        if faults and not skip_bad:
            raise InputError(f"Mend these files, or leave them out by `quakecd corpus --skip-bad`:{listing(faults)}")
        if faults:
            tell(f"warning: these files are left out:{listing(faults)}")
        if not (candidates := [candidate for shard in shards for candidate in shard.candidates]):
            raise InputError(f"No labelled ground is left to build from. Check the sources.{listing(faults)}")
        curate(candidates, side, seed, keep_leaks=keep_leaks, reviewed=[it for it in metadata if metadata[it].reviewed])

        kept = [[_entry(each) for each in shard.candidates if not each.dropped] for shard in shards]
        traces = run(build.template_traces, kept)
        storage.write_lines(draft / storage.TRACES, itertools.chain.from_iterable(track(traces, len(kept), "tracing")))
        storage.write_lines(draft / storage.INDEX, itertools.chain.from_iterable(kept))
        (draft / ground.FILE).write_bytes(_training_ground(candidates))
        manifest = _manifest(build, candidates, opened, faults)
        manifest["index_checksum"] = storage.index_checksum(draft)
        (draft / storage.MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
        _reconcile(draft, folder)
    storage.remove_strays(folder, len(shards))
    return Corpus(folder)


def _require_usable(folder: Path, side: int) -> None:
    if side % TILE or not 0 < side <= LARGEST_WINDOW:
        raise InputError(f"A window cannot be {side} px. Give a multiple of {TILE}, up to {LARGEST_WINDOW}.")
    if not Corpus.is_at(folder):
        require_unused(folder)
    elif (stored := storage.stored_manifest(folder).get("side", side)) != side:
        raise InputError(
            f"{folder} has windows of {stored} px, not {side}. Give --window {stored}, or choose another output."
        )


def _by_shard(sharing: Sequence[_Rows], side: int) -> Iterator[list[_Rows]]:
    """Imagery stays in one shard, so that it is decoded once."""
    group, windows = [], 0
    for rows in sharing:
        group.append(rows)
        windows += rows[0].pair.count_windows(side)
        if windows >= WINDOWS_PER_SHARD or rows is sharing[-1]:
            yield group
            group, windows = [], 0


def _metadata(pairs: Sequence[LabelledPair], options: SourceOptions) -> dict[str, SourceMetadata]:
    def of(source: str) -> SourceMetadata:
        own = [each for each in pairs if each.scene.source == source]
        measured = profile_of([each.pair for each in own]).pixel_size
        metadata = options.of(source, measured, single_date=own[0].scene.single_date)
        targets = {metadata.target} if metadata.target else {each.scene.target for each in own} - {None}
        if len(targets) > 1:
            raise InputError(
                f"{source} has reviews of {' and '.join(sorted(map(str, targets)))}. Give each as a source."
            )
        reviewed = any(each.truth.is_review for each in own)
        return dataclasses.replace(metadata, target=next(iter(targets), None), reviewed=reviewed)

    return {source: of(source) for source in dict.fromkeys(each.scene.source for each in pairs)}


def _held_out_ground(pairs: Sequence[LabelledPair], side: int, seed: int) -> set[Place]:
    """A single date's windows lend each other ground. So one that is divided by blocks is divided before they do."""
    held = set[Place]()
    for source in {each.scene.source for each in pairs if each.scene.single_date}:
        own = [each for each in pairs if each.scene.source == source and each.scene.split != "test"]
        if len(own) >= FEWEST_SCENES or any(each.scene.split == "val" for each in own):
            continue
        places = list[Place]()
        for each in own:
            with gdal_settings(), contextlib.suppress(InputError):  # The fault is listed when the scene is written.
                windows = each.windows(side, lambda finding: None)
                places += [(each.scene.id, *cutout.corner) for cutout, window in windows if window.known.any()]
        held |= held_out(places, side, seed)
    return held


@dataclasses.dataclass(frozen=True)
class _Build:
    """What a worker needs to write a shard, or its traces."""

    folder: Path
    side: int
    images: int
    seed: int
    sources: Mapping[str, SourceMetadata]
    held_out: Collection[Place]
    """Ground of single dates that is for validation, by its scene's id."""

    def write_shard(self, group: tuple[int, Sequence[_Rows]]) -> _Shard:
        """Every window with labelled ground is stored. The few that curation drops are left out of the index."""
        (number, sharing), shard = group, _Shard([], {}, [])
        with gdal_settings(), Shards(self.folder, self.side, self.images).writing(number) as append:
            for rows in sharing:
                by_scene: dict[Scene, list[Candidate]] = {each.scene: [] for each in rows}
                digest = hashlib.sha256()
                try:
                    for corner, variant, windows in self._windows(rows, shard.findings):
                        digest.update(next(iter(windows.values())).pair.tobytes())
                        for scene, (record, image_record, survey) in _store(windows, append):
                            place = scene, *corner, number, record, image_record
                            split = "val" if (scene.id, *corner) in self.held_out else scene.split
                            by_scene[scene].append(Candidate(*place, survey, split, variant))
                except InputError as error:
                    shard.faults.update({scene.id: str(error) for scene in by_scene})
                    continue
                for candidate in itertools.chain.from_iterable(by_scene.values()):
                    candidate.digest = digest.hexdigest()
                    shard.candidates.append(candidate)
        return shard

    def template_traces(self, entries: Sequence[Entry]) -> list[Trace]:
        """Reading the windows back also proves that they were written."""
        shards, distinct = Shards(self.folder, self.side, self.images), {entry.record: entry for entry in entries}
        facts = {record: measure(shards.read(entry)) for record, entry in distinct.items()}
        return [template_trace(entry, facts[entry.record], self.side, self.seed) for entry in entries]

    def _windows(
        self, rows: _Rows, findings: list[Finding]
    ) -> Iterator[tuple[tuple[int, int], str, dict[Scene, LabelledWindow]]]:
        """A corner, a name if several pairs are made from that ground, and the window of each row that labels it."""
        first = rows[0]
        cutouts = (cutout for cutout in first.pair.cutouts(self.side, findings.append) if cutout.seen)
        if first.scene.single_date:
            places = ((it.corner, window) for it in cutouts if (window := first.labelled(it)).known.any())
            rng = np.random.default_rng([self.seed, *first.scene.id.encode()])
            held = {(top, left) for scene, top, left in self.held_out if scene == first.scene.id}
            for corner, name, made in synthetic_pairs(places, rng, held):
                yield corner, name, {first.scene: made}
            return
        distinct = {each.truth: each for each in rows}  # Several wordings may ask for one mask.
        for cutout in cutouts:
            windows, by_truth = {}, {truth: each.labelled(cutout) for truth, each in distinct.items()}
            for each in rows:
                if (window := by_truth[each.truth]).known.any():
                    sign = np.int8(KINDS.get(self.sources[each.scene.source].kind or "", 0))
                    windows[each.scene] = window._replace(kinds=sign * window.change)
            if windows:
                yield cutout.corner, "", windows


def _store(
    windows: Mapping[Scene, LabelledWindow], append: Callable[[bytes], int]
) -> Iterator[tuple[Scene, tuple[int, int | None, Survey]]]:
    """Writes the images once, and each distinct mask once. Gives each scene's record, image record and survey."""
    first = next(iter(windows.values()))
    whole = first._replace(known=np.any([it.known for it in windows.values()], axis=0))
    labelled = leaks.landmarks(whole.pair, whole.known)
    landmarks = labelled, leaks.landmarks(whole.pair, whole.has_imagery) if whole.has_unknown_ground else labelled
    image_record = append(first.to_bytes())
    stored: dict[bytes, tuple[int, int | None, Survey]] = {
        first.packed_masks(): (image_record, None, Survey.of(first, landmarks))
    }
    for scene, window in windows.items():
        if (masks := window.packed_masks()) not in stored:
            stored[masks] = append(masks), image_record, Survey.of(window, landmarks)
        yield scene, stored[masks]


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
        prompt=window.scene.prompt,
        image_record=window.image_record,
    )


def _training_ground(candidates: Sequence[Candidate]) -> bytes:
    """Stored now, so that a run on a pod need not read every window before its first step."""
    training = [it for it in candidates if it.split == "train" and not (it.dropped and it.copy_of)]
    kept = {ground.record_of(_entry(it)) for it in training if not it.dropped}
    distinct = {ground.record_of(_entry(it)): it.placed(it.survey.all_landmarks) for it in training}
    each = list(distinct.values())
    records = np.repeat([it if it in kept else ground.NOISE for it in distinct], [len(it) for it in each] or 0)
    return ground.to_bytes(np.concatenate([leaks.NO_GROUND, *each]), records=records)


def _fingerprint(build: _Build, candidates: Sequence[Candidate]) -> str:
    """Runs and preference sets store this, so it is the same in every format.

    Formats 1 and 2 blacked out unknown ground, except in a review. So a source that they could hold is hashed so.
    """
    digest = hashlib.sha256(f"{build.side} {build.seed}".encode())
    for window in candidates:
        is_whole = window.scene.shared or build.sources[window.scene.source].reviewed
        checksum = window.survey.checksum if is_whole else window.survey.labelled_checksum
        digest.update(f"{window.id} {checksum} {window.split} {window.dropped}\n{window.scene.prompt or ''}".encode())
    digest.update("".join(f"{name} {each.target}\n" for name, each in build.sources.items() if each.target).encode())
    return digest.hexdigest()


def _manifest(build: _Build, candidates: Sequence[Candidate], opened: Opened, faults: Sequence[str]) -> dict[str, Any]:
    imagery = profile_of([each.pair for each in opened.pairs])
    if all(sizes := [build.sources[each.scene.source].pixel_size or 0 for each in opened.pairs]):
        imagery = dataclasses.replace(imagery, pixel_size=statistics.median_low(sizes))
    training = (window for window in candidates if window.split == "train" and not window.dropped)
    return {
        "format": storage.FORMAT,
        "fingerprint": _fingerprint(build, candidates),
        "side": build.side,
        "images": build.images,
        "seed": build.seed,
        "unknown_ground": any(window.survey.has_unknown_ground for window in training),
        "tiles": sum(not window.dropped for window in candidates),
        "imagery": dataclasses.asdict(imagery),
        "labels": {source: legend.stored() for source, legend in opened.legends.items()},
        "sources": {name: dataclasses.asdict(metadata) for name, metadata in build.sources.items()},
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
    if storage.stored_manifest(folder).get("fingerprint") not in (None, built.manifest["fingerprint"]):
        raise InputError(
            f"{folder} was built from other files or options, or by a release that read them otherwise. "
            "Remove it, or choose another output."
        )
    if storage.has_whole_traces(folder, {entry.id for entry in built.entries}):
        (draft / storage.TRACES).unlink()
