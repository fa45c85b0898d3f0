"""What the values of a set of labels mean. It is decided once, from all of the files, and never file by file."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from quakecd.data.errors import InputError
from quakecd.data.io.options import ReadOptions
from quakecd.data.io.values import (
    NODATA,
    OUTSIDE,
    POLYGONS,
    TRANSPARENT,
    Value,
    in_words,
    name_of,
    names_of,
    number_named,
    values_named,
)
from quakecd.data.io.verdicts import ACCEPTED, DRAWN, NEVER_REVIEWED, UNREVIEWED
from quakecd.data.io.windows import WINDOW

BLACK, WHITE = 0.0, 255.0
MOST_CHANGE = 2 / 3
MOST_STRAYS = 4
"""So few grey pixels in otherwise empty labels are slips of a brush."""


class Census(NamedTuple):
    """What one label file holds."""

    file: str
    pixels: dict[Value, int]
    solid: frozenset[Value]
    """The values that may be a class of their own: some square of 3 x 3 pixels holds nothing else."""
    palette: dict[int, Value]
    """The colour of each index that is used, if the file has a colour table."""
    nodata: float | None = None
    """The number that the file tags as nodata. Its pixels are counted under `NODATA`."""
    is_review: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Legend:
    """Any value that is neither change nor ignored means no change."""

    change: frozenset[Value]
    ignored: frozenset[Value]
    pixels: Counter[Value]
    unmatched: tuple[str, ...] = ()
    """The options that named no value."""
    is_named: bool = False
    """Whether the user said what means change."""

    @property
    def unchanged(self) -> set[Value]:
        return set(self.pixels) - self.change - self.ignored

    @property
    def changed_share(self) -> float:
        """Of the pixels that are not ignored."""
        changed, unchanged = (sum(self.pixels[value] for value in values) for values in (self.change, self.unchanged))
        return changed / max(changed + unchanged, 1)

    @property
    def may_be_inverted(self) -> bool:
        is_drawn = any(isinstance(it, str) for it in self.change | self.unchanged)  # Polygons, or on a clear ground.
        return not (self.is_named or is_drawn) and self.changed_share > 0.5

    def require_upright(self, labels: object) -> None:
        """One window may well be mostly change. More ground than that is as likely to be inverted."""
        if self.may_be_inverted and MOST_CHANGE < self.changed_share < 1 and self.pixels.total() > WINDOW**2:
            ground = name_of(max(self.unchanged, key=self.pixels.__getitem__))
            raise InputError(
                f"{self.changed_share:.0%} of the labels of {labels} would be change, so they may be inverted. "
                f"If they are, add --change-value {ground}; if not, --change-value 'not {ground}'."
            )

    def stored(self) -> dict[str, Any]:
        classes = {"change": self.change, "no_change": self.unchanged, "ignored": self.ignored}
        return {key: names_of(values) for key, values in classes.items()} | {"changed_share": self.changed_share}

    def notes(self, labels: str) -> Iterator[str]:
        """What was decided of the `labels`, and whatever in that looks like a mistake."""
        ignored = f"; ignored: {in_words(self.ignored)}" if self.ignored else ""
        yield (
            f"Labels of {labels}: change: {in_words(self.change)}, {self.changed_share:.1%} of pixels; "
            f"no change: {in_words(self.unchanged)}{ignored}."
        )
        for option in self.unmatched:
            yield f"warning: {option} matches nothing in the labels of {labels}."
        if not self.change:
            yield f"warning: the labels of {labels} are all empty. If a value means change, give --change-value."
        elif self.may_be_inverted:
            yield f"warning: the labels of {labels} are mostly change. If they are inverted, set --change-value."


def decide(censuses: Sequence[Census], options: ReadOptions | None, named_by: str = "--change-value") -> Legend:
    """The meaning of labels that belong together. With no `options`, they are masks that no option applies to.

    `named_by` is where the user gave the options' change values.

    Raises:
        InputError: If the values leave it unclear, or if `--change-value` names none of them.
    """
    survey, unmatched = _Survey(censuses, options), list[str]()
    if options and (unjudged := next((it.file for it in censuses if NEVER_REVIEWED in it.pixels), None)):
        raise InputError(
            f"No polygon of {unjudged} has a verdict yet. Accept, reject or draw some, and save the edits; or, to take "
            "them all for change and all else for none, add --change-value polygons."
        )
    if any(census.is_review for census in censuses):
        if plain := next((it.file for it in censuses if not it.is_review), None):
            raise InputError(f"{plain} has no verdicts, and other labels of its source have. Give them as two sources.")
        change, ignored = (survey.pixels.keys() & values for values in ({ACCEPTED, DRAWN}, {UNREVIEWED, NODATA}))
        return Legend(change=frozenset(change), ignored=frozenset(ignored), pixels=survey.pixels)

    def named(option: str, words: Sequence[str]) -> set[Value]:
        try:
            found = {word: survey.named(word) for word in words}
        except InputError as error:
            raise InputError(f"{option}: {error}") from error
        unmatched.extend(f"{option} {word}" for word, values in found.items() if not values)
        return set().union(*found.values())

    change = named(named_by, options.change_values if options else ())
    if options and options.change_values and not change:
        raise InputError(
            f"{' and '.join(unmatched)} matches nothing: {survey.holdings()}. Name one of those; or, for polygons, an "
            "attribute, as in kind=new."
        )
    unlabelled = named("--ignore-value", options.ignore_values if options else ())
    if options and any(word.casefold().startswith("not ") for word in options.change_values):
        change -= unlabelled
    if both := change & unlabelled:
        raise InputError(f"{in_words(both)} cannot be both change and ignored. Drop {named_by} or --ignore-value.")
    is_named, ignored = bool(change), (unlabelled | ({NODATA, OUTSIDE} & set(survey.pixels))) - change
    if TRANSPARENT not in change and any(_has_holes(census, ignored) for census in censuses):
        ignored.add(TRANSPARENT)
    change = change or survey.find_change(set(survey.pixels) - ignored)
    if options and NODATA in ignored - unlabelled:
        if not change:
            survey.require_no_change_in_nodata()
        elif set(survey.pixels) <= change | ignored:  # Nothing else says "no change", so it is the background.
            ignored.remove(NODATA)
    if change and unlabelled and set(survey.pixels) <= change | ignored:
        raise InputError(
            f"{survey.holdings()}. With {in_words(unlabelled)} ignored, none means no change, so marking everything "
            "would be right. Drop that --ignore-value; if some ground is known not to have changed, give --unchanged."
        )
    return Legend(
        change=frozenset(change),
        ignored=frozenset(ignored),
        pixels=survey.pixels,
        unmatched=tuple(unmatched),
        is_named=is_named,
    )


def _has_holes(census: Census, ignored: set[Value]) -> bool:
    """Transparency is the ground that change is drawn on, unless the file has a ground of its own as well."""
    drawn = set(census.pixels) - ignored - {TRANSPARENT}
    return TRANSPARENT in census.pixels and BLACK in drawn and len(drawn) > 1


class _Survey:
    """The censuses of a set of labels, added up."""

    def __init__(self, censuses: Sequence[Census], options: ReadOptions | None) -> None:
        self._censuses, self._has_options = censuses, options is not None
        self.pixels: Counter[Value] = Counter()
        self.indexed: dict[int, set[Value]] = defaultdict(set)
        for census in censuses:
            self.pixels.update(census.pixels)
            for index, value in census.palette.items():
                self.indexed[index].add(value)

    def named(self, word: str) -> set[Value]:
        """A file's nodata goes by its number too."""
        tagged = {census.nodata for census in self._censuses if NODATA in census.pixels} - {None}
        return values_named(word, self.pixels, self.indexed) or ({NODATA} if number_named(word) in tagged else set())

    def require_no_change_in_nodata(self) -> None:
        """For labels that seem empty. Some tools tag the very number that means change."""
        for file, pixels, _, _, nodata, _ in self._censuses:
            if NODATA in pixels and nodata in (1, WHITE):
                raise InputError(
                    f"{file} holds no change, unless its nodata, {nodata:g}, means that. If so, add --change-value "
                    f"{nodata:g}; if it is unlabelled, add --ignore-value {nodata:g}."
                )

    def find_change(self, values: set[Value]) -> set[Value]:
        """By the conventions that leave no doubt."""
        if values - {BLACK} and all(value == POLYGONS or "=" in name_of(value) for value in values - {BLACK}):
            return values - {BLACK}
        if NODATA in self.pixels and len(values) == 1 and values.isdisjoint({BLACK, TRANSPARENT}):
            return values
        if TRANSPARENT in values:
            drawn = values - {TRANSPARENT}
            if len(drawn) == 1 and (drawn != {BLACK} or self._is_rarer(BLACK, TRANSPARENT)):
                return drawn
            values = drawn if drawn != {BLACK} else self._refuse(values)
        if values <= {BLACK, WHITE}:
            if len(values) == 2 and WHITE in self.indexed.get(0, ()) and self._is_rarer(BLACK, WHITE):
                self._refuse(values)  # The colours say that white is change, and the indexes that black is.
            return values - {BLACK}
        if values in ({0, 1}, {1, 2}, {2}):
            return {2.0 if 2 in values else 1.0}
        if (bright := self._bright_side_of_edges(values)) is not None:
            return bright
        if len(values) == 2 and (ground := BLACK if BLACK in values else WHITE) in values:
            (drawn_value,) = values - {ground}
            if isinstance(drawn_value, tuple) and (ground == BLACK or self._is_rarer(drawn_value, ground)):
                return {drawn_value}
            if isinstance(drawn_value, float) and ground == BLACK and drawn_value > 0:
                return {drawn_value}
        self._refuse(values)

    def holdings(self) -> str:
        """The values, and a file that shows the rarest of them."""
        if len(self._censuses) == 1:
            return f"{self._censuses[0].file} holds the values {in_words(self.pixels)}"
        files = Counter(value for census in self._censuses for value in census.pixels)
        rarest = min(files, key=files.__getitem__)
        example = next(census.file for census in self._censuses if rarest in census.pixels)
        return (
            f"{len(self._censuses)} files hold the values {in_words(self.pixels)} ({name_of(rarest)} is in {example})"
        )

    def _bright_side_of_edges(self, values: set[Value]) -> set[Value] | None:
        """If the values are black, white and the greys of smoothed edges, those that are nearer white."""
        numbers = {value for value in values if isinstance(value, float)}
        if numbers != values or min(numbers) != BLACK:
            return None
        white = max(numbers) if max(numbers) in (1, 65535) else WHITE
        greys = numbers - {BLACK, white}
        if max(numbers) > white or any(census.solid & greys for census in self._censuses):
            return None
        may_be_classes = len(greys) <= 2 and 1 in greys
        are_strays = sum(self.pixels[grey] for grey in greys) <= MOST_STRAYS
        if may_be_classes or not (white in numbers or are_strays):
            return None
        return {number for number in numbers if number > white / 2}

    def _is_rarer(self, value: Value, other: Value) -> bool:
        return self.pixels[value] < self.pixels[other]

    def _refuse(self, values: set[Value]) -> NoReturn:
        unclear = f"{self.holdings()}, so what means change is unclear."
        if not self._has_options:
            raise InputError(f"{unclear} Save each mask as 0 and 255.")
        numbers = sorted(value for value in values if isinstance(value, float) and value > 0)
        rarest = min(values, key=self.pixels.__getitem__)
        example = f"{name_of(numbers[0])}-{name_of(numbers[-1])}" if len(numbers) > 2 else name_of(rarest)
        raise InputError(
            f"{unclear} Name the values that do, as in --change-value {'black' if rarest == BLACK else example}, and "
            "any that mark unlabelled ground with --ignore-value."
        )
