"""From sources to a corpus: survey every scene, curate, then write. A rerun keeps the shards that are whole."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quakecd.data.corpus.curation import Candidate, curate
from quakecd.data.corpus.storage import FORMAT, INDEX, MANIFEST, TRACES, UNFINISHED, Corpus, Entry, Shards, write_lines
from quakecd.data.errors import InputError, listing
from quakecd.data.files import replacing, require_unused
from quakecd.data.sources import Scene, find_scenes
from quakecd.data.tiling import WINDOW, Tile
from quakecd.data.traces.template import template_trace
from quakecd.data.work import Track, in_parallel, quietly

if TYPE_CHECKING:
    from quakecd.data.mosaic import Mosaic

TILES_PER_SHARD = 256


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

    def survey(scene: Scene) -> list[Candidate] | str:
        try:
            return [Candidate.of(scene, *placed) for placed in scene.tiles(side)]
        except InputError as error:
            return str(error)

    surveyed = list(track(in_parallel(survey, scenes, workers), len(scenes), "checking"))
    faults = list(dict.fromkeys([*found.faults, *(result for result in surveyed if isinstance(result, str))]))
    if faults and not skip_bad:
        raise InputError(f"Mend these files, or go on without them by `quakecd corpus --skip-bad`:{listing(faults)}")
    candidates = [tile for result in surveyed if not isinstance(result, str) for tile in result]
    if not candidates:
        raise InputError(f"No labelled ground is left to build from. Check the sources.{listing(faults)}")
    curate(candidates, side, seed, keep_leaks=keep_leaks)

    manifest = _manifest(candidates, faults, side, seed)
    if _claim(folder, manifest["fingerprint"]):
        _write(folder, [tile for tile in candidates if not tile.dropped], manifest, workers, track)
    return Corpus(folder)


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


def _write(folder: Path, kept: Sequence[Candidate], manifest: dict[str, Any], workers: int, track: Track) -> None:
    for leftover in folder.glob(".*.partial"):
        leftover.unlink()
    shards, groups = Shards(folder, manifest["side"]), _group(kept)
    missing = [number for number in range(len(groups)) if not shards.path(number).exists()]
    written = in_parallel(lambda number: shards.write(number, _read(groups[number], shards.side)), missing, workers)
    for _ in track(written, len(missing), "writing"):
        pass

    def entries() -> Iterator[Entry]:
        for shard, group in enumerate(groups):
            for record, tile in enumerate(group):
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

    write_lines(folder / INDEX, entries())
    traces = in_parallel(lambda entry: template_trace(entry, shards.read(entry), manifest["seed"]), entries(), workers)
    write_lines(folder / TRACES, track(traces, len(kept), "describing"))
    with replacing(folder / MANIFEST) as partial:
        partial.write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
    (folder / UNFINISHED).unlink()


def _group(tiles: Sequence[Candidate]) -> list[list[Candidate]]:
    """Tiles by shard. A scene stays in one, so that it is decoded once."""
    groups: list[list[Candidate]] = [[]]
    for _, members in itertools.groupby(tiles, lambda tile: id(tile.scene)):
        if len(groups[-1]) >= TILES_PER_SHARD:
            groups.append([])
        groups[-1] += members
    return groups


def _read(tiles: Sequence[Candidate], side: int) -> Iterator[Tile]:
    for _, group in itertools.groupby(tiles, lambda tile: id(tile.scene)):
        members = list(group)
        places = {(tile.top, tile.left) for tile in members}
        yield from (tile for top, left, tile in members[0].scene.tiles(side) if (top, left) in places)
