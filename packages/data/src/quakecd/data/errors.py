"""The errors that are the user's to mend."""

from collections.abc import Iterable

from quakecd.data.redaction import redacted

MOST_LISTED = 20


class InputError(ValueError):
    """Bad input. The message names the file, the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(redacted(message))


class WriteError(OSError):
    """A library failed to write, and does not pass on the system's reason."""


class OutputError(OSError):
    """An output could not be written whole."""

    @classmethod
    def of(cls, output: object, cause: OSError) -> "OutputError":
        remedy = (
            "Check the disk's space, limits and permissions" if isinstance(cause, WriteError) else "Free some space"
        )
        return cls(
            f"{output} could not be written ({cause.strerror or cause}). Nothing was replaced. "
            f"{remedy}, or choose another output."
        )


def listing(items: Iterable[object]) -> str:
    """Indented lines for an error message."""
    lines = [str(item) for item in items]
    if len(lines) > MOST_LISTED:
        lines[MOST_LISTED:] = [f"and {len(lines) - MOST_LISTED} more"]
    return "".join(f"\n  {line}" for line in lines)
