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
from quakecd.data.io.grids import Grid
from quakecd.data.io.names import without_query
from quakecd.data.io.pairs import Finding, Pair
from quakecd.data.io.rasters import files_read_by
from quakecd.data.io.registration import Offset
from quakecd.data.work import Track
from quakecd.maps.features import Feature, Features, areas_of
from quakecd.maps.patches import MaskOptions, Model, Patch, predict_patches
from quakecd.maps.rasters import FORMAT, open_confidence, open_map
from quakecd.maps.regions import Region, RegionFinder

_MAP, _TRACES, _FEATURES, _SUMMARY = "map", "traces.jsonl", "features.jsonl", "summary.json"
_CONFIDENCE = "confidence.tif"
_FINDINGS: dict[str, type[Finding]] = {kind.__name__: kind for kind in (Fill, Offset)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Products:
    """What is made of each scene, besides its map and its traces."""

    mask_options: MaskOptions
    confidence: bool
    features: Features | None
    min_area: float


@dataclasses.dataclass(frozen=True)
class Scene:
    pair: Pair
    name: str
    """Of its map."""
    folder: Path
    """It exists once the scene is finished."""

    @property
    def map(self) -> Path:
        return self.folder / _MAP / self.name

    @property
    def confidence(self) -> Path:
        return self.folder / _CONFIDENCE

    def summary(self) -> tuple[Counter[str], list[Finding]]:
        """Counts of its windows by status, of its pixels and of its regions by kind; and what reading it showed."""
        tally, findings = json.loads((self.folder / _SUMMARY).read_bytes())
        return Counter(tally), [_FINDINGS[kind](*values) for kind, *values in findings]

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


def predict_scenes(model: Model, scenes: Sequence[Scene], products: Products, track: Track) -> None:
    pairs, findings = [scene.pair for scene in scenes], list[Finding]()
    with contextlib.closing(predict_patches(model, pairs, products.mask_options, findings.append, track)) as stream:
        windows = track(stream, sum(pair.count_windows(model.window) for pair in pairs), "predicting")
        for number, patches in itertools.groupby(windows, key=lambda item: item[0]):
            scene, pair = scenes[number], pairs[number]
            grain = model.grain * pair.grid.shape[1] / pair.model_grid.shape[1]
            names = without_query(pair.before.name), without_query(pair.after.name)
            with staged(scene.folder) as draft:
                tally = _write(dataclasses.replace(scene, folder=draft), (it for _, it in patches), products, grain)
                own = [(type(it).__name__, *it) for it in [*findings] if it.file in names]
                (draft / _SUMMARY).write_text(json.dumps([tally, own], default=float))


def _write(scene: Scene, patches: Iterable[Patch], products: Products, grain: float) -> Counter[str]:
    tally, grid, features, image = Counter[str](), scene.pair.grid, products.features, scene.map.stem
    finder = RegionFinder(grid.shape, outlined=features is not None)
    scene.map.parent.mkdir(parents=True)
    with (
        open_map(scene.map, grid) as raster,
        open_confidence(scene.confidence, grid)
        if products.confidence
        else contextlib.nullcontext() as write_confidence,
        (scene.folder / _TRACES).open("w", encoding="utf-8") as traces,
        (scene.folder / _FEATURES).open("w", encoding="utf-8") as rows,
    ):
        for patch in patches:
            if patch.failed:
                raster.write_failure(patch.place, patch.wanted)
            else:
                raster.write(patch.place, patch.change, patch.wanted)
                tally.update(changed=int(np.count_nonzero(patch.change)), answered=int(np.count_nonzero(patch.wanted)))
                if write_confidence and patch.confidence is not None:
                    write_confidence(patch.place, np.where(patch.wanted, patch.confidence, np.nan))
            tally.update({patch.status: 1, "tokens": patch.work[0], "positions": patch.work[1]})
            left, top, width, height = patch.place.flatten()
            place = {"format": FORMAT, "top": top, "left": left, "height": height, "width": width}
            said = {"status": patch.status, "trace": patch.trace, "trace_agrees": patch.trace_agrees}
            traces.write(json.dumps(place | said) + "\n")
            regions = _counted(finder.add(patch), grid, products.min_area, tally)
            if features:
                made = features.of_regions(image, grid, regions, grain) if regions else ()
                rows.writelines(json.dumps(row) + "\n" for row in (features.of_window(image, grid, patch), *made))
    return tally


def _counted(regions: Sequence[Region], grid: Grid, min_area: float, tally: Counter[str]) -> list[Region]:
    """Those that are large enough. An unknown area is NaN."""
    sized = zip(regions, areas_of(regions, grid).tolist() if regions else (), strict=True)
    kept = [(region, area) for region, area in sized if not area < min_area]
    for region, area in kept:
        tally.update({"regions": 1, region.kind: 1, f"{region.kind} pixels": region.pixels, f"{region.kind} m2": area})
    return [region for region, _ in kept]
