"""Qwen3-VL, the paper's model. Small ones are also what quakecd trains from scratch."""

from quakecd.train.models.qwen3_vl.config import Config
from quakecd.train.models.qwen3_vl.scratch import scratch_config, scratch_tokenizer

__all__ = ["Config", "scratch_config", "scratch_tokenizer"]
