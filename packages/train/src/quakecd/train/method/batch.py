"""What the input pipeline hands to a step that trains or samples the policy."""

from typing import NamedTuple

from jaxtyping import ArrayLike, Bool, Int

from quakecd.train.policy.conditioners import Labels
from quakecd.train.policy.prompt import Prompt


class Batch(NamedTuple):
    prompt: Prompt
    labels: Labels
    traces: Int[ArrayLike, "*batch slots"] | None = None
    """Token ids, then NO_TOKEN, with one slot more than the trace's budget. None in a stage without traces."""
    own_trace: Bool[ArrayLike, "*batch"] | None = None
    """Whether the trace is about this window, and so is to be learned."""
