"""Qwen3-VL's `config.json`, chat format and image processor."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from flax import nnx

from quakecd.train.models.backbone import Backbone, Tower
from quakecd.train.models.chat import ChatFormat
from quakecd.train.models.compute import Compute
from quakecd.train.models.config_sections import filled, flat_section
from quakecd.train.models.decoder import DecoderConfig
from quakecd.train.models.qwen3_vl.model import Qwen3VL
from quakecd.train.models.qwen3_vl.vision import FRAMES, MERGE, PATCH, VisionConfig, VisionTower

CONFIGS = Path(__file__).with_name("configs")
_TEXT_CONSTANTS = {"hidden_act": "silu", "attention_bias": False, "rope_type": "default", "mrope_interleaved": True}
_VISION_CONSTANTS = {
    "hidden_act": "gelu_pytorch_tanh",
    "in_channels": 3,
    "patch_size": PATCH,
    "spatial_merge_size": MERGE,
    "temporal_patch_size": FRAMES,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """`ModelConfig` documents each member."""

    family: ClassVar[str] = "Qwen3-VL"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl",)
    supported: ClassVar[str] = "the dense Qwen3-VL models ('qwen3_vl'), such as Qwen/Qwen3-VL-2B-Instruct"
    chat: ClassVar[ChatFormat] = ChatFormat(pad="<|endoftext|>", end="<|im_end|>", image="<|image_pad|>")

    text: DecoderConfig
    vision: VisionConfig
    image_token_id: int
    tie_word_embeddings: bool

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        text = flat_section(config["text_config"], _TEXT_CONSTANTS)
        text |= {"qk_norm": True, "rope_axes": _interleaved_axes(text["mrope_section"], text["head_dim"] // 2)}
        return cls(
            text=filled(DecoderConfig, text),
            vision=filled(VisionConfig, flat_section(config["vision_config"], _VISION_CONSTANTS)),
            image_token_id=config["image_token_id"],
            tie_word_embeddings=config.get("tie_word_embeddings", False),
        )

    @classmethod
    def published(cls, name: str) -> Mapping[str, Any] | None:
        files = {f"Qwen/{path.stem}": path for path in CONFIGS.glob("*.json")}
        return json.loads(files[name].read_bytes()) if name in files else None

    def build(self, compute: Compute, rngs: nnx.Rngs, tower: Tower | None = None) -> Backbone:
        return Qwen3VL(self, compute, tower or VisionTower(self.vision, rngs), rngs)

    def image_settings(self) -> dict[str, Any]:
        sizes = {"patch_size": PATCH, "merge_size": MERGE, "temporal_patch_size": FRAMES}
        return sizes | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}

    def processor_files(self, side: int) -> dict[str, dict[str, Any]]:
        shared = self.image_settings() | {"processor_class": "Qwen3VLProcessor"}
        # The processor enlarges an image below its least area, and tiles would then no longer match tokens.
        size = {"shortest_edge": min(side, 256) ** 2, "longest_edge": 4096**2}
        return {
            "preprocessor_config.json": shared | {"image_processor_type": "Qwen2VLImageProcessor", "size": size},
            "video_preprocessor_config.json": shared | {"video_processor_type": "Qwen3VLVideoProcessor"},
        }


def _interleaved_axes(sections: tuple[int, ...], frequencies: int) -> tuple[int, ...]:
    """Interleaved M-RoPE: the frequencies follow time, row and column in turn; those left over follow time."""
    return tuple(index % 3 if index < 3 * sections[index % 3] else 0 for index in range(frequencies))
