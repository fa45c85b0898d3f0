"""From sources to a corpus: survey every scene, curate, then write. A rerun keeps the shards that are whole."""

import functools
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quakecd.data.corpus.curation import Candidate, Survey, curate
from quakecd.data.corpus.sources import Scene, find_scenes
from quakecd.data.corpus.storage import (
    FORMAT,
    INDEX,
    MANIFEST,
    TRACES,
    UNFINISHED,
    Corpus,
    Entry,
    Shards,
    Trace,
    write_lines,
)
from quakecd.data.corpus.tiling import WINDOW, LabelledWindow
from quakecd.data.errors import InputError, listing
from quakecd.data.io.files import replacing, require_unused
from quakecd.data.traces.template import template_trace
from quakecd.data.work import Track, in_parallel, quietly

if TYPE_CHECKING:
    from quakecd.data.corpus.mosaic import Mosaic

TILES_PER_SHARD = 256
SURVEY_CHUNKS = 128
MANY_SCENES = 256
"""From here on, processes repay their start: opening small files holds Python's lock."""

type Run = Callable[..., Iterator[Any]]


def build_corpus(
    sources: Sequence[Path],
    folder: Path,
    *,
    mosaic: "Mosaic | None" = None,
    side: int = WINDOW,
    seed: int = 0,
    change_values: Sequence[int] = (),
    skip_bad: bool = False,
    keep_leaks: bool = False,
    workers: int = min(os.cpu_count() or 1, 8),
    track: Track = quietly,
) -> Corpus:
    """The same sources and options give the same bytes. Nothing is written until every file has been checked."""
    if not Corpus.is_at(folder):
        require_unused(folder)
    found = find_scenes(sources, change_values)
    scenes = found.scenes + (mosaic.scenes(side, change_values) if mosaic else [])
    run = functools.partial(in_parallel, workers=workers, processes=len(scenes) >= MANY_SCENES)
    chunks = itertools.batched(scenes, max(1, len(scenes) // SURVEY_CHUNKS))
    results = itertools.chain.from_iterable(run(functools.partial(_survey, side), chunks))
    surveyed = list(track(results, len(scenes), "checking"))
    faults = list(dict.fromkeys([*found.faults, *(result for result in surveyed if isinstance(result, str))]))
    if faults and not skip_bad:
        raise InputError(f"Mend these files, or go on without them by `quakecd corpus --skip-bad`:{listing(faults)}")
    usable = [(scene, result) for scene, result in zip(scenes, surveyed, strict=True) if not isinstance(result, str)]
    candidates = [Candidate(scene, *survey, split=scene.split) for scene, tiles in usable for survey in tiles]
    if not candidates:
        raise InputError(f"No labelled ground is left to build from. Check the sources.{listing(faults)}")
    curate(candidates, side, seed, keep_leaks=keep_leaks)

    manifest = _manifest(candidates, faults, side, seed)
    if _claim(folder, manifest["fingerprint"]):
        _write(folder, [tile for tile in candidates if not tile.dropped], manifest, run, track)
    return Corpus(folder)


def _survey(side: int, scenes: Sequence[Scene]) -> list[list[Survey] | str]:
    """The tiles of each scene, or its fault."""

    def tiles(scene: Scene) -> list[Survey] | str:
        try:
            return [Survey.of(*placed) for placed in scene.tiles(side)]
        except InputError as error:
            return str(error)

    return [tiles(scene) for scene in scenes]


def _manifest(candidates: Sequence[Candidate], faults: Sequence[str], side: int, seed: int) -> dict[str, Any]:
    fingerprint = hashlib.sha256(f"{side} {seed}".encode())
    for tile in candidates:
        fingerprint.update(f"{tile.id} {tile.checksum} {tile.split} {tile.dropped}\n".encode())
    return {
        "format": FORMAT,
        "fingerprint": fingerprint.hexdigest(),
        "side": side,
        "seed": seed,
        "tiles": sum(not tile.dropped for tile in candidates),
        "skipped": list(faults),
        "dropped": [{"id": tile.id, "reason": tile.dropped} for tile in candidates if tile.dropped],
        "leaks": [
            {"id": tile.id, "split": tile.split, "copy_of": tile.copy_of, "kept": not tile.dropped}
            for tile in candidates
            if tile.copy_of
        ],
    }


def _claim(folder: Path, fingerprint: str) -> bool:
    """Marks the folder as this corpus's, and says whether there is anything left to write."""
    finished, marker = (folder / MANIFEST).exists(), folder / UNFINISHED
    if not Corpus.is_at(folder):
        folder.mkdir(parents=True, exist_ok=True)
        marker.touch()
    # An empty marker was cut off before any shard was begun.
    earlier = Corpus(folder).manifest["fingerprint"] if finished else marker.read_text() or fingerprint
    if earlier != fingerprint:
        raise InputError(f"{folder} was built from other files or options. Remove it, or choose another output.")
    if not finished and not marker.read_text():
        marker.write_text(fingerprint)
    return not finished


def _write(folder: Path, kept: Sequence[Candidate], manifest: dict[str, Any], run: Run, track: Track) -> None:
    for leftover in folder.glob(".*.partial"):
        leftover.unlink()
    groups = list(enumerate(_group(kept)))
    write_lines(folder / INDEX, (entry for group in groups for entry in _entries(*group)))
    traces = run(functools.partial(_write_shard, folder, manifest["side"], manifest["seed"]), groups)
    write_lines(folder / TRACES, track(itertools.chain.from_iterable(traces), len(kept), "writing"))
    with replacing(folder / MANIFEST) as partial:
        partial.write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
    (folder / UNFINISHED).unlink()


def _write_shard(folder: Path, side: int, seed: int, group: tuple[int, Sequence[Candidate]]) -> list[Trace]:
    """Writes it if it is missing, and gives its tiles' traces."""
    shards, (number, tiles) = Shards(folder, side), group
    if not shards.path(number).exists():
        shards.write(number, _read(tiles, side))
    return [template_trace(entry, shards.read(entry), seed) for entry in _entries(number, tiles)]


def _entries(shard: int, tiles: Sequence[Candidate]) -> Iterator[Entry]:
    for record, tile in enumerate(tiles):
        yield Entry(
            id=tile.id,
            source=tile.scene.source,
            scene=tile.scene.name,
            top=tile.top,
            left=tile.left,
            split=tile.split,
            rl=tile.rl,
            changed=tile.changed,
            shard=shard,
            record=record,
        )


def _group(tiles: Sequence[Candidate]) -> list[list[Candidate]]:
    """Tiles by shard. A scene stays in one, so that it is decoded once."""
    groups: list[list[Candidate]] = [[]]
    for _, members in itertools.groupby(tiles, lambda tile: id(tile.scene)):
        if len(groups[-1]) >= TILES_PER_SHARD:
            groups.append([])
        groups[-1] += members
    return groups


def _read(tiles: Sequence[Candidate], side: int) -> Iterator[LabelledWindow]:
    for _, group in itertools.groupby(tiles, lambda tile: id(tile.scene)):
        members = list(group)
        places = {(tile.top, tile.left) for tile in members}
        yield from (tile for top, left, tile in members[0].scene.tiles(side) if (top, left) in places)
