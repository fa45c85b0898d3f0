"""The errors that are the user's to mend."""

from collections.abc import Iterable

MOST_LISTED = 20


class InputError(ValueError):
    """Bad input. The message names the file, the cause and the remedy."""


class OutputError(OSError):
    """An output could not be written whole."""

    @classmethod
    def of(cls, output: object, cause: object) -> "OutputError":
        return cls(
            f"{output} could not be written ({cause}). Nothing was replaced. Free some space, or choose another output."
        )


def listing(items: Iterable[object]) -> str:
    """Indented lines for an error message."""
    lines = [str(item) for item in items]
    if len(lines) > MOST_LISTED:
        lines[MOST_LISTED:] = [f"and {len(lines) - MOST_LISTED} more"]
    return "".join(f"\n  {line}" for line in lines)
