"""Train Qwen3-VL to write change masks, and detect change with the result."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quakecd.train.pipeline.training import train
    from quakecd.train.policy.detector import Detector
    from quakecd.train.policy.rewards import RewardTerm, Rollout

__all__ = ["Detector", "RewardTerm", "Rollout", "train"]
_HOMES = {
    "Detector": "policy.detector",
    "RewardTerm": "policy.rewards",
    "Rollout": "policy.rewards",
    "train": "pipeline.training",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the model and the steps can be had where grain and rasterio cannot.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
