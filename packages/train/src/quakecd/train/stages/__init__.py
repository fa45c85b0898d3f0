"""The kinds of stage. Each has a file with its settings and its `build`, and nothing else knows one from another."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from quakecd.train.stages import grpo, leaves, preferences, reward, sft
from quakecd.train.stages.job import Job

_BUILDERS: dict[type, Callable[[Any], Job]] = {
    leaves.Leaves: leaves.build,
    sft.Sft: sft.build,
    preferences.Preferences: preferences.build,
    reward.Reward: reward.build,
    grpo.Grpo: grpo.build,
}
STAGE_TYPES = tuple(_BUILDERS)
StageSettings = Annotated[
    leaves.Leaves | sft.Sft | preferences.Preferences | reward.Reward | grpo.Grpo, Field(discriminator="kind")
]


def build(settings: StageSettings) -> Job:
    return _BUILDERS[type(settings)](settings)
