"""What a prompt can ask a policy to find."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, Field

from quakecd.data.corpus.metadata import ANY, BUILDINGS, target_name
from quakecd.data.errors import InputError

PHRASES = {BUILDINGS: "buildings that were built or removed", ANY: "any change on the ground"}
"""Any other target is asked for by its own name."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    name: Annotated[str, AfterValidator(target_name)]
    kinds: bool = False
    """Whether its labels told built from removed."""
    pixel_size: Annotated[float, Field(gt=0)] | None = None
    """Of the imagery that it was taught on, in metres."""

    def prompt(self, instruction: str) -> str:
        return f"{instruction} Look for {PHRASES.get(self.name, self.name)}."


def target_index(targets: Sequence[Target], find: str | None, model: object = None) -> int:
    """A model's first target is its default. One whose labels had no name has one prompt, which `buildings` reaches."""
    names = [target.name for target in targets]
    if find is None:
        return 0
    if (name := target_name(find)) in (names or [BUILDINGS]):
        return names.index(name) if names else 0
    taught = f"It finds: {', '.join(names)}" if names else "It finds only what its own labels marked"
    raise InputError(
        f"{model or 'The model'} was not taught to find {name!r}. {taught}. "
        "To teach it, give --find to `quakecd corpus`, and tune it."
    )
