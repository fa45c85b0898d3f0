"""Tables as plain text."""

from collections.abc import Sequence


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.2f}"


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column lies to the left, and the rest to the right."""
    first, *rest = (max(map(len, column)) for column in zip(titles, *rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, rest)]) for name, *cells in [titles, *rows])
