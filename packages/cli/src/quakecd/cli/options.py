"""Options that several commands share."""

from typing import Annotated

from typer import Argument, Option

AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Leaf = Annotated[int, Option(help="The side of the smallest block: 1, 2, 4, 8, 16 or 32.")]
Compact = Annotated[bool, Option("--compact", help="The dialect with no tokens for leaves.")]
MinCover = Annotated[float, Option(help="The share of a leaf's pixels that sets it. At 0, any one does.")]
ChangeValues = Annotated[
    list[int] | None, Option("--change-value", help="A label value that means change, if that is unclear. Repeatable.")
]
Recipe = Annotated[str, Argument(help="A built-in recipe's name, such as nano, tune or paper, or a TOML file.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Recipe keys to change.")]
Init = Annotated[str | None, Option(help="Start from `shipped`, or from this run, Hugging Face folder or Hub name.")]
Model = Annotated[str, Option(help="`shipped`, a run folder, or an exported model's folder or Hub name.")]
