"""The files that a prediction writes: their names, what they may replace, and their assembly from finished scenes."""

import dataclasses
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from quakecd.data.errors import InputError
from quakecd.data.io import verdicts
from quakecd.data.io.names import is_raster, is_remote
from quakecd.data.io.pairs import Pair
from quakecd.data.io.rasters import files_read_by, mask_driver
from quakecd.data.io.review_settings import attribute_tables
from quakecd.maps.polygons import GEOJSON, open_polygons, require_polygon_format
from quakecd.maps.provenance import Provenance
from quakecd.maps.scenes import Scene
from quakecd.maps.styles import Look, write_styles

TRACES = ".traces.jsonl"


@dataclasses.dataclass(frozen=True)
class Outputs:
    maps: Path
    polygons: Path | None
    confidence: Path | None
    page: Path | None
    in_folders: bool
    """Whether `maps` and `confidence` are folders, with a file for each pair."""

    @property
    def paths(self) -> list[Path]:
        traces = None if self.in_folders else _traces_of(self.maps)
        return [path for path in (self.maps, traces, self.polygons, self.confidence, self.page) if path]

    def map_of(self, pair: Pair) -> Path:
        name = Path(pair.before.name).stem + (".tif" if pair.grid.is_placed else ".png")
        return self.maps / name if self.in_folders else self.maps

    def require_folders(self, before: str | Path) -> None:
        for path in filter(None, (self.maps, self.confidence) if self.in_folders else ()):
            if is_raster(path.name):
                raise InputError(
                    f"A folder of images gives a folder of maps, and {path} is named as one map. "
                    "Choose another output, or, if each folder is "
                    f"one date with a file for each band, give quoted globs: '{Path(before) / '*'}'."
                )
            if path.is_file():
                raise InputError(
                    f"{path} already exists as a file, and several maps need a folder. Choose another output."
                )

    def require_right_formats(self) -> None:
        rasters = [path for path in (self.maps, self.confidence) if path]
        if not self.in_folders:
            mask_driver(self.maps)
            if self.confidence and self.confidence.suffix.lower() not in (".tif", ".tiff"):
                raise InputError(f"{self.confidence}: the confidence is written as a GeoTIFF. End its name in .tif.")
        if self.polygons:
            require_polygon_format(self.polygons)
        if self.page and self.page.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"{self.page} is no name for a page. End it in .html.")
        for path in filter(None, (*(() if self.in_folders else rasters), self.polygons, self.page)):
            if path.is_dir():
                raise InputError(f"{path} is a folder. Give the name of a file.")
        if len({path.resolve() for path in rasters}) < len(rasters):
            raise InputError(f"{self.maps} cannot be both the map and the confidence. Give them two names.")

    def require_inputs_kept(self, pairs: Sequence[Pair], others: Iterable[Path]) -> None:
        """No output may replace anything that is read, such as the source of a VRT, or be the folder of a date."""
        each = [path for pair in pairs for path in (self.map_of(pair), self._confidence_of(pair)) if path]
        if not (existing := [path for path in (*self.paths, *each) if path.exists()]):
            return
        dates = [source.file for pair in pairs for date in pair.dates for source in date.sources]
        inputs = {file for date in dates for file in files_read_by(date)}
        inputs |= {path.resolve() for path in (*others, *(Path(date).parent for date in dates if not is_remote(date)))}
        if clash := next((path for path in existing if path.resolve() in inputs), None):
            raise InputError(f"{clash} already exists, and is an input. Choose another output.")

    def require_verdicts_kept(self) -> None:
        """Not even `--overwrite` replaces a reviewer's work."""
        if self.polygons and self.polygons.is_file() and _holds_verdicts(self.polygons):
            raise InputError(
                f"{self.polygons} holds a reviewer's verdicts or drawn polygons, which are never overwritten. "
                "Choose another name for --polygons, or move that file."
            )

    def write(
        self,
        drafts: Mapping[Path, Path],
        scenes: Sequence[Scene],
        provenance: Provenance,
    ) -> None:
        """`drafts` has where to write each of `paths`."""

        def draft_of(path: Path) -> Path:
            draft = drafts.get(path) or drafts[path.parent] / path.name
            draft.parent.mkdir(exist_ok=True)
            return draft

        looks, crs = dict[tuple[Path, Path], Look](), scenes[0].pair.grid.crs
        for scene in scenes:
            path = self.map_of(scene.pair)
            scene.copy(draft_of(path).parent, draft_of(_traces_of(path)))
            if mask_driver(path) == "GTiff" or scene.pair.grid.is_placed:
                looks[draft_of(path), path] = "map"
            if confidence := self._confidence_of(scene.pair):
                shutil.copyfile(scene.confidence, draft_of(confidence))
                looks[draft_of(confidence), confidence] = "confidence"
        if self.polygons:
            with open_polygons(drafts[self.polygons], crs, provenance.metadata(scenes)) as vectors:
                for scene in scenes:
                    for feature in scene.features():
                        vectors.add(*feature)
            if self.polygons.suffix.lower() in GEOJSON:
                looks[drafts[self.polygons], self.polygons] = "polygons"
        write_styles(looks)
        if self.page:
            from quakecd.maps.page import write_page

            write_page(drafts[self.page], scenes, crs, provenance)

    def _confidence_of(self, pair: Pair) -> Path | None:
        in_folder = self.confidence and self.confidence / f"{self.map_of(pair).stem}.tif"
        return in_folder if self.in_folders else self.confidence


def _holds_verdicts(path: Path) -> bool:
    try:
        layers = [verdicts.read_verdicts(columns, path) or () for columns in attribute_tables(path)]
    except InputError:  # A mistyped verdict is someone's work too.
        return True
    return any(verdict != verdicts.UNREVIEWED for layer in layers for verdict in layer)


def _traces_of(path: Path) -> Path:
    return path.parent / f"{path.stem}{TRACES}"
