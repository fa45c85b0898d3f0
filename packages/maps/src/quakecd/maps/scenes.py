"""Finished scenes. Each is kept in a folder of its own until all are done, so that a killed command can go on."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import itertools
import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quakecd.data.io.files import staged
from quakecd.data.io.fill import Fill
from quakecd.data.io.pairs import Pair
from quakecd.data.io.rasters import files_read_by
from quakecd.data.work import Track
from quakecd.maps.patches import Model, Patch, predict_patches
from quakecd.maps.polygons import Feature, Features
from quakecd.maps.rasters import FORMAT, open_map
from quakecd.maps.regions import RegionFinder

_MAP, _TRACES, _FEATURES, _SUMMARY = "map", "traces.jsonl", "features.jsonl", "summary.json"


@dataclasses.dataclass(frozen=True)
class Scene:
    pair: Pair
    name: str
    """Of its map."""
    folder: Path
    """It exists once the scene is finished."""

    def summary(self) -> tuple[Counter[str], list[Fill]]:
        """Counts of its windows by status and of its changed and answered pixels, and what was taken for fill."""
        tally, fills = json.loads((self.folder / _SUMMARY).read_bytes())
        return Counter(tally), [Fill(*fill) for fill in fills]

    def features(self) -> Iterator[Feature]:
        with (self.folder / _FEATURES).open("rb") as lines:
            yield from map(json.loads, lines)

    def copy(self, map_folder: Path, traces: Path) -> None:
        """It is not moved, since a kill would then leave half a scene."""
        for file in (self.folder / _MAP).iterdir():  # A PNG has its place on the Earth in a sidecar.
            shutil.copyfile(file, map_folder / file.name)
        shutil.copyfile(self.folder / _TRACES, traces)


def scene_key(pair: Pair, name: str, settings: Any) -> str:
    """Changes with anything that the scene's outputs depend on: its files, the options, and `settings`."""
    files = {file for date in (pair.before, pair.after) for each in date.sources for file in files_read_by(each.file)}
    stamps = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files) if file.exists()]
    area = pair.area and [shape.wkb for shape in pair.area.geometries]
    dates = [[source.file for source in date.sources] for date in (pair.before, pair.after)]
    everything = importlib.metadata.version("quakecd"), name, dates, stamps, pair.options, area, settings
    return hashlib.sha256(repr(everything).encode()).hexdigest()[:32]


def predict_scenes(model: Model, scenes: Sequence[Scene], features: Features | None, track: Track) -> None:
    pairs, fills = [scene.pair for scene in scenes], list[Fill]()
    with contextlib.closing(predict_patches(model, pairs, fills.append, track)) as stream:
        windows = track(stream, sum(pair.count_windows(model.window) for pair in pairs), "predicting")
        for number, patches in itertools.groupby(windows, key=lambda item: item[0]):
            scene = scenes[number]
            with staged(scene.folder) as draft:
                tally = _write(draft, scene, (patch for _, patch in patches), features)
                own = [fill for fill in fills if fill.file in (scene.pair.before.name, scene.pair.after.name)]
                (draft / _SUMMARY).write_text(json.dumps([tally, [(file, float(value)) for file, value in own]]))


def _write(folder: Path, scene: Scene, patches: Iterable[Patch], features: Features | None) -> Counter[str]:
    tally, grid, path = Counter[str](), scene.pair.grid, folder / _MAP / scene.name
    finder = RegionFinder(grid.shape)
    path.parent.mkdir(parents=True)
    with (
        open_map(path, grid) as raster,
        (folder / _TRACES).open("w", encoding="utf-8") as traces,
        (folder / _FEATURES).open("w", encoding="utf-8") as rows,
    ):
        for patch in patches:
            if patch.failed:
                raster.write_failure(patch.place, patch.wanted)
            else:
                raster.write(patch.place, patch.change, patch.wanted)
                tally.update(changed=int(np.count_nonzero(patch.change)), answered=int(np.count_nonzero(patch.wanted)))
            tally[patch.status] += 1
            left, top, width, height = patch.place.flatten()
            place = {"format": FORMAT, "top": top, "left": left, "height": height, "width": width}
            traces.write(json.dumps(place | {"status": patch.status, "trace": patch.trace}) + "\n")
            if features:
                rows.writelines(
                    json.dumps(row) + "\n" for row in features.of(path.stem, grid, patch, finder.add(patch))
                )
    return tally
