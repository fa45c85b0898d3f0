"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from quakecd.data.errors import InputError
from quakecd.data.io.options import SinglePair

AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Leaf = Annotated[int, Option(help="The side of the smallest block: 1, 2, 4, 8, 16 or 32.")]
Compact = Annotated[bool, Option("--compact", help="The dialect with no tokens for leaves.")]
MinCover = Annotated[float, Option(help="The share of a leaf's pixels that sets it. At 0, any one does.")]
Recipe = Annotated[str, Argument(help="A built-in recipe's name, such as nano, tune or paper, or a TOML file.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Recipe keys to change.")]
Init = Annotated[
    str | None, Option(help="Start from `general`, `general-1`, `levir`, or this run, Hugging Face folder or Hub name.")
]
Model = Annotated[
    str | None,
    Option(
        help="`general`, the faster `general-1`, `levir`, a run, or an export's folder or Hub name.  [default: general]"
    ),
]
Find = Annotated[
    str | None,
    Option(
        metavar="TARGET", help="What to look for: buildings, any, or what your model was taught.  [default: buildings]"
    ),
]
NoRefine = Annotated[bool, Option("--no-refine", help="Keep the square leaves that the tokens spell.")]

Bands = Annotated[str | None, Option(metavar="R,G,B", help="Numbers from 1, or names: 3,2,1 or B04,B03,B02.")]
Resolution = Annotated[float | None, Option(metavar="METRES", help="The model sees pixels of this size.")]
Nodata = Annotated[
    str | None, Option(metavar="V", help="A value that marks missing imagery; or none, to take nothing for fill.")
]
NoRegister = Annotated[bool, Option("--no-register", help="Do not measure or correct an offset between the dates.")]
Register = Annotated[
    bool | None,
    Option(
        "--register/--no-register",
        help="Correct an offset between the dates, as predict does.  [default: only for reviewed polygons]",
    ),
]
LabelsOn = Annotated[
    str | None,
    Option(metavar="DATE", help="before or after: the date that the labels fit. Registration moves the other one."),
]
ChangeValues = Annotated[
    list[str] | None,
    Option(
        "--change-value",
        metavar="V",
        help="What means change in the labels: 2, 1-99, red, 255,0,0, or a polygon attribute: kind=new. Repeatable.",
    ),
]
IgnoreValues = Annotated[
    list[str] | None, Option("--ignore-value", metavar="V", help="What marks unlabelled ground in them. Repeatable.")
]
Unchanged = Annotated[
    Path | None,
    Option(help="A mask of ground known to be unchanged, or a folder of them. What is in neither is unlabelled."),
]

Before = Annotated[str | None, Option(help="A single pair's earlier image, or a quoted glob of one file a band.")]
After = Annotated[str | None, Option(help="Its later image.")]
Labels = Annotated[Path | None, Option(help="Its change, as a raster or polygons in any CRS.")]
Labelled = Annotated[Path | None, Option(help="The area where those labels are complete.")]


def single_pair(before: Before, after: After, labels: Labels, labelled: Labelled) -> SinglePair | None:
    if before and after and labels:
        return SinglePair(before, after, labels, labelled)
    if before or after or labels or labelled:
        raise InputError("A single pair needs all of --before, --after and --labels.")
    return None


def one_of[T](name: str, data: T | None, pair: SinglePair | None) -> T | SinglePair:
    if data and not pair:
        return data
    if pair and not data:
        return pair
    raise InputError(f"Give either {name}, or a single pair by --before, --after and --labels.")
