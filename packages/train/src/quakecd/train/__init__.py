"""Train Qwen3-VL to write change masks, and detect change with the result."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quakecd.train.inference.detector import Detector
    from quakecd.train.method.rewards import RewardTerm, Rollout
    from quakecd.train.workflows.train import train

__all__ = ["Detector", "RewardTerm", "Rollout", "train"]
_HOMES = {
    "Detector": "inference.detector",
    "RewardTerm": "method.rewards",
    "Rollout": "method.rewards",
    "train": "workflows.train",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the model and the steps can be had where grain and rasterio cannot.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
