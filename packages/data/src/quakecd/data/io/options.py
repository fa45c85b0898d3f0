"""Which files the user wants read and how, and how imagery was prepared. This imports no raster library."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Literal, NamedTuple, Self

from quakecd.data.errors import InputError
from quakecd.data.redaction import redacted

type BandChoice = str | Sequence[int | str]
"""`"3,2,1"`, `(3, 2, 1)` or `"B04,B03,B02"`."""


class SinglePair(NamedTuple):
    """One labelled pair of any size, named file by file. A date may be a glob of one file a band."""

    before: Path | str
    after: Path | str
    labels: Path | str
    labelled: Path | str | None = None
    """Where the labels are complete. Ground outside it is neither trained on nor scored."""

    def __str__(self) -> str:
        return f"{redacted(self.before)} and {redacted(self.after)}"


class Footprints(NamedTuple):
    """The outlines of an image's buildings. With no image, a folder in which each file of them has one of its name."""

    outlines: Path
    image: Path | str | None = None


type Source = Path | SinglePair
"""A path is a folder, a zip file or a manifest."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PixelRange:
    """The pixel sizes that a model works at, in metres. Imagery beyond them is resampled to the nearer end."""

    finest: float
    coarsest: float
    limit: float
    """Coarser imagery than this lacks the detail that the model needs, however it is resampled."""

    def __post_init__(self) -> None:
        if not 0 < self.finest <= self.coarsest <= self.limit < math.inf:
            raise InputError(f"{self} must have sizes above 0, each at least the one before.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageryProfile:
    """How imagery became a model's input. A corpus stores it, and so does a model that is trained on the corpus."""

    bands: tuple[str, ...] = ()
    """What `--bands` named, if anything."""
    band_count: int | None = None
    """How many bands they were chosen from. It is 1 where each band had a file of its own."""
    resolution: float | None = None
    """What it was resampled to, if anything."""
    pixel_size: float | None = None
    """The size in metres of the finest detail that the model saw, if the imagery had a CRS."""
    stretched: bool = False
    pixel_range: PixelRange | None = None
    """If it was measured."""

    @property
    def working_range(self) -> PixelRange | None:
        """Where none was measured, one around what the model saw, in the proportions of those that were."""
        if self.pixel_range or not (seen := self.resolution or self.pixel_size):
            return self.pixel_range
        limit = max(6 * seen, 1.5 * (self.pixel_size or 0))
        return PixelRange(finest=self.resolution or round(0.7 * seen, 6), coarsest=seen, limit=round(limit, 6))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options that every command shares."""

    bands: tuple[str, ...] = ()
    resolution: float | None = None
    resample: bool = True
    """Whether imagery is brought to a pixel size that the model works at. `resolution` is obeyed either way."""
    nodata: float | Literal["none"] | None = None
    """A value that marks missing imagery. With `"none"`, nothing is taken for fill unless the file tags it."""
    change_values: tuple[str, ...] = ()
    ignore_values: tuple[str, ...] = ()
    unchanged: Path | None = None
    """Masks of ground that is known not to have changed. What is in neither them nor the labels is unlabelled."""
    register: bool | None = None
    """Whether an offset between the dates is corrected. None leaves it to the command."""
    labels_on: Literal["before", "after"] = "before"
    """The date that stays in place when it is."""
    trained: ImageryProfile | None = None
    """The model's own, which supplies the bands and the resolution that the user leaves out."""
    target: str | None = None
    """What the model is asked to find, for the command that a refusal gives."""
    training: bool = False
    """Whether the model is to learn from this imagery. What it cannot read yet is then kept as it is, not refused."""

    @classmethod
    def parse(
        cls,
        bands: BandChoice | None = None,
        resolution: float | None = None,
        nodata: float | str | None = None,
        change_values: Iterable[float | str] | None = None,
        ignore_values: Iterable[float | str] | None = None,
        unchanged: PathLike[str] | str | None = None,
        register: bool | None = None,
        labels_on: str | None = None,
    ) -> Self:
        """From options as they are typed, or passed in Python. To name the labels' date asks for registration."""
        if labels_on not in (None, "before", "after"):
            raise InputError(f"--labels-on is {labels_on!r}. Give before or after.")
        return cls(
            bands=_band_names(bands),
            resolution=resolution,
            nodata=_nodata(nodata),
            change_values=tuple(str(value).strip() for value in change_values or ()),
            ignore_values=tuple(str(value).strip() for value in ignore_values or ()),
            unchanged=None if unchanged is None else Path(unchanged),
            register=True if labels_on and register is None else register,
            labels_on="after" if labels_on == "after" else "before",
        )

    def registering(self) -> Self:
        """Unless the user said not to."""
        return dataclasses.replace(self, register=self.register is not False)

    def for_model(self, trained: ImageryProfile | None, target: str | None = None) -> Self:
        return dataclasses.replace(self, trained=trained, target=target or self.target)

    def notes_on_corpus(self, corpus: object) -> list[str]:
        """A corpus holds pixels that are already read, so these options cannot apply to it."""
        given = dataclasses.replace(self, trained=None, target=None, training=False, resample=True)
        if dataclasses.replace(given, register=self.register or None) == AS_IS:
            return []
        return [f"warning: {corpus} is already built, so the options for imagery and labels have no effect on it."]


AS_IS = ReadOptions()


def _band_names(bands: BandChoice | None) -> tuple[str, ...]:
    names = tuple(str(band).strip() for band in (bands.split(",") if isinstance(bands, str) else bands or ()))
    if len(names) not in (0, 1, 3) or not all(names):
        raise InputError(f"--bands is {bands!r}. Name red, green and blue, as in 3,2,1, or one band for grey.")
    return names


def _nodata(value: float | str | None) -> float | Literal["none"] | None:
    if value is None:
        return None
    try:
        return "none" if str(value).casefold() == "none" else float(value)
    except ValueError as error:
        raise InputError(f"--nodata is {value!r}. Give a number, as in 255 or -999, or none.") from error
