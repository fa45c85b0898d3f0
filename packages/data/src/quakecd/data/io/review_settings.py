"""The settings that polygons were predicted with. Each polygon holds them, since editors drop a file's metadata."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any, Literal, Self

import pydantic

from quakecd.data.errors import InputError
from quakecd.data.io.names import POLYGON_SUFFIXES, folded
from quakecd.data.io.options import ReadOptions

FIELD = "settings"
BUILDINGS = "buildings"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReviewSettings:
    model: str | None = None
    """A name, or a folder's whole path."""
    find: str | None = None
    prompt: str | None = None
    calibrated: bool = False
    bands: tuple[str, ...] = ()
    resolution: float | None = None
    nodata: float | Literal["none"] | None = None
    resample: bool = True
    register: bool = True

    @property
    def question(self) -> str:
        """What a verdict is about. A model with no targets looks for buildings."""
        return self.prompt or self.find or BUILDINGS

    def with_options(self, options: ReadOptions) -> Self:
        own = {name: getattr(options, name) for name in ("bands", "resolution", "nodata", "resample")}
        return dataclasses.replace(self, register=options.register is not False, **own)

    def filling(self, options: ReadOptions) -> ReadOptions:
        """The options that read the imagery as `predict` did, but for those that the user gave."""
        return dataclasses.replace(
            options,
            bands=options.bands or self.bands,
            resolution=options.resolution or self.resolution,
            nodata=self.nodata if options.nodata is None else options.nodata,
            resample=options.resample and self.resample,
            register=self.register if options.register is None else options.register,
        )

    def to_json(self, **of_scene: Any) -> str:
        """Defaults are left out, as a Shapefile cuts text at 254 bytes."""
        stated = {name: value for name, value in vars(self).items() if value != getattr(UNSTATED, name)}
        content = {"quakecd": 1, "calibrated": self.calibrated} | stated | of_scene
        return json.dumps(content, separators=(",", ":"), ensure_ascii=False)


UNSTATED = ReviewSettings()


def read_settings(path: Path | str) -> ReviewSettings | None:
    """None for a file that holds none, such as a raster, or polygons that were all drawn by hand."""
    texts = {
        text
        for columns in attribute_tables(path)
        for text in columns.get(FIELD, ())
        if text.lstrip("{ ").startswith('"quakecd"')
    }
    found = {_parsed(text, path) for text in texts}
    if len(found) > 1:
        raise InputError(f"{path} mixes polygons that were predicted with different settings. Give each its own file.")
    return next(iter(found), None)


def imagery_in(settings: str) -> str:
    """The scene's `imagery_id`. A polygon from an editor or from an earlier release has none."""
    return match[1] if (match := re.search(r'"imagery": ?"(\w+)"', settings)) else ""


def attribute_tables(path: Path | str) -> list[dict[str, list[str]]]:
    """Each layer's fields as text, by their folded names. There are none if the file does not open as polygons."""
    import pyogrio  # A model is loaded where there may be no vector library.

    if Path(path).suffix.lower() not in POLYGON_SUFFIXES:
        return []
    try:
        layers = [
            pyogrio.raw.read(path, name, read_geometry=False) for name, shape in pyogrio.list_layers(path) if shape
        ]
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError):
        return []
    return [
        {
            folded(name): ["" if it is None or it != it else str(it) for it in column]
            for name, column in zip(about["fields"], columns, strict=True)
        }
        for about, _, _, columns in layers
    ]


def _parsed(text: str, path: Path | str) -> ReviewSettings:
    try:
        if (version := json.loads(text)["quakecd"]) == 1:
            return pydantic.TypeAdapter(ReviewSettings).validate_json(text)
    except ValueError as error:
        raise InputError(
            f"The field {FIELD!r} of {path} is cut short or was edited. Save the review as GeoPackage or GeoJSON; "
            "or delete that field, and give the options that you predicted with."
        ) from error
    raise InputError(f"{path} has settings of format {version}, and this release reads 1. Upgrade it.")
