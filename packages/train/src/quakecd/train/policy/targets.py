"""What a policy can be asked for. A target is a prompt with a name."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

from quakecd.data.corpus.metadata import ANY, BUILDINGS, target_name
from quakecd.data.errors import InputError
from quakecd.data.io.options import ImageryProfile, PixelRange

PROMPTED = "*"
"""The target of all examples that bring their own prompt."""
PHRASES = {BUILDINGS: "buildings that were built or removed", ANY: "any change on the ground"}
"""For two dates. Any other target is asked for by its own name."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    name: Annotated[str, AfterValidator(lambda name: name if name == PROMPTED else target_name(name))]
    kinds: bool = False
    """Whether its labels told built from removed."""
    pixel_size: Annotated[float, Field(gt=0)] | None = None
    """Of the imagery that it was taught on, in metres."""
    pixel_range: PixelRange | None = None
    """The sizes that it was found to work at. If None, a range around `pixel_size`."""
    change_weight: Annotated[float, Field(gt=0)] = 1.0
    """Of a set leaf against an unset one in a head's loss. More buys recall with precision."""
    default: bool = False
    """Whether it is what a model looks for unless told. If no target is, the first is."""
    examples: tuple[str, ...] = ()
    """For PROMPTED, the commonest prompts in training, and the longest."""
    padding: Annotated[int, Field(ge=0)] = 0
    """Pad tokens that it was taught to attend to, after its text. Models of format 1 have them."""

    def imagery(self, shared: ImageryProfile) -> ImageryProfile:
        """The model's profile, with this target's pixel sizes."""
        if not self.pixel_size:
            return shared
        return dataclasses.replace(shared, pixel_size=self.pixel_size, pixel_range=self.pixel_range)

    def prompt(self, instruction: str, images: int) -> str:
        if self.name == PROMPTED:
            return self.examples[0] if self.examples else instruction
        return f"{instruction} Look for {PHRASES.get(self.name, self.name) if images == 2 else self.name}."


class Query(NamedTuple):
    """What is asked of a window."""

    target: int
    text: str


def target_index(targets: Sequence[Target], find: str | None, model: object = None) -> int:
    """A model whose labels had no name has one prompt, which `buildings` reaches."""
    names = [target.name for target in targets]
    if find is None:
        return next((index for index, target in enumerate(targets) if target.default), 0)
    if (name := target_name(find)) in (names or [BUILDINGS]):
        return names.index(name) if names else 0
    raise InputError(
        f"{model or 'The model'} was not taught to find {name!r}. {what_it_takes(targets)}. "
        "To teach it, give --find to `quakecd corpus`, and tune it."
    )


def what_it_takes(targets: Sequence[Target]) -> str:
    named = ", ".join(target.name for target in targets if target.name != PROMPTED)
    sentences = [f"It finds: {named}"] if named else []
    sentences += [f"It takes a --prompt, such as {text!r}" for target in targets for text in target.examples[:1]]
    return ". ".join(sentences) or "It finds only what its own labels marked"
