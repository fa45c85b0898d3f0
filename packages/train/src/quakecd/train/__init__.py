"""Train vision-language models to write change masks, and detect change with them. `docs/api.md` is the manual."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from quakecd.data.errors import InputError

if TYPE_CHECKING:
    from quakecd.train.api import (
        encode_answers,
        encode_prompts,
        encode_text,
        load_policy,
        log_probs,
        open_corpus,
        sample,
        save_policy,
        score_masks,
    )
    from quakecd.train.inference.detector import Detector
    from quakecd.train.method.grpo import group_advantages, grpo_loss
    from quakecd.train.method.reward_model import reward_model_loss
    from quakecd.train.method.rewards import RewardTerm, Rollout
    from quakecd.train.method.sft import sft_loss
    from quakecd.train.policy.parts import split_policy
    from quakecd.train.policy.policy import Policy
    from quakecd.train.policy.prompt import Prompt
    from quakecd.train.training.callbacks import Callback
    from quakecd.train.training.python_rewards import PythonReward
    from quakecd.train.training.trackers import WandbCallback
    from quakecd.train.workflows.recipe import Recipe
    from quakecd.train.workflows.train import train

__all__ = [
    "Callback",
    "Detector",
    "InputError",
    "Policy",
    "Prompt",
    "PythonReward",
    "Recipe",
    "RewardTerm",
    "Rollout",
    "WandbCallback",
    "encode_answers",
    "encode_prompts",
    "encode_text",
    "group_advantages",
    "grpo_loss",
    "load_policy",
    "log_probs",
    "open_corpus",
    "reward_model_loss",
    "sample",
    "save_policy",
    "score_masks",
    "sft_loss",
    "split_policy",
    "train",
]
_MODULES = {
    "api": (
        "encode_answers",
        "encode_prompts",
        "encode_text",
        "load_policy",
        "log_probs",
        "open_corpus",
        "sample",
        "save_policy",
        "score_masks",
    ),
    "inference.detector": ("Detector",),
    "method.grpo": ("group_advantages", "grpo_loss"),
    "method.reward_model": ("reward_model_loss",),
    "method.rewards": ("RewardTerm", "Rollout"),
    "method.sft": ("sft_loss",),
    "policy.parts": ("split_policy",),
    "policy.policy": ("Policy",),
    "policy.prompt": ("Prompt",),
    "training.callbacks": ("Callback",),
    "training.python_rewards": ("PythonReward",),
    "training.trackers": ("WandbCallback",),
    "workflows.recipe": ("Recipe",),
    "workflows.train": ("train",),
}

# transformers says this when it is imported. We use only its tokenizers.
logging.getLogger("transformers").addFilter(lambda record: not record.getMessage().startswith("PyTorch was not found"))


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the model and the steps can be had where grain and rasterio cannot.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
