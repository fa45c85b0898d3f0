"""Train Qwen3-VL to write change masks, and detect change with the result."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quakecd.train.pipeline.training import train
    from quakecd.train.policy.detector import Detector

__all__ = ["Detector", "train"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the model and the steps can be had where grain and rasterio cannot.
    if name == "train":
        from quakecd.train.pipeline.training import train

        return train
    if name == "Detector":
        from quakecd.train.policy.detector import Detector

        return Detector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
