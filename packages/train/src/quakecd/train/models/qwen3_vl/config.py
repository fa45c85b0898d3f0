"""What a model is, read from Hugging Face's `config.json`, and how it is computed."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from quakecd.data.errors import InputError

PATCH = 16
MERGE = 2
FRAMES = 2
"""A still image is a clip of two equal frames."""

type Kernel = Literal["auto", "xla", "splash", "cudnn"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compute:
    """Choices that trade speed against memory or precision."""

    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of activations and matrix products. Trained weights stay float32."""
    remat: bool = False
    """Recompute each layer in the backward pass, instead of keeping its activations."""
    attention: Kernel = "auto"
    logit_chunk: int = 512
    """The most tokens on one device whose logits exist at once."""

    def __post_init__(self) -> None:
        if self.logit_chunk < 1:
            raise ValueError("logit_chunk must be 1 or more")


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionConfig:
    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    out_hidden_size: int
    num_position_embeddings: int
    deepstack_visual_indexes: tuple[int, ...]
    rope_theta: float = 10_000.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextConfig:
    vocab_size: int
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope_theta: float
    mrope_section: tuple[int, ...]
    rms_norm_eps: float = 1e-6


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    text: TextConfig
    vision: VisionConfig
    image_token_id: int
    tie_word_embeddings: bool

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "Config":
        """Reads `config.json` as transformers 4 or 5 writes it."""
        if config.get("model_type") != "qwen3_vl":
            raise InputError(
                f"its architecture is {config.get('model_type')!r}. Only the dense Qwen3-VL models ('qwen3_vl') "
                "are supported, such as Qwen/Qwen3-VL-2B-Instruct."
            )
        try:
            return cls(
                text=_read(TextConfig, config["text_config"], _TEXT_CONSTANTS),
                vision=_read(VisionConfig, config["vision_config"], _VISION_CONSTANTS),
                image_token_id=config["image_token_id"],
                tie_word_embeddings=config.get("tie_word_embeddings", False),
            )
        except (KeyError, TypeError) as error:
            raise InputError(f"it is incomplete ({error}). Restore it from the original checkpoint.") from error


_TEXT_CONSTANTS = {"hidden_act": "silu", "attention_bias": False, "rope_type": "default", "mrope_interleaved": True}
_VISION_CONSTANTS = {
    "hidden_act": "gelu_pytorch_tanh",
    "in_channels": 3,
    "patch_size": PATCH,
    "spatial_merge_size": MERGE,
    "temporal_patch_size": FRAMES,
}


def _read[T: (TextConfig, VisionConfig)](kind: type[T], section: Mapping[str, Any], constants: Mapping[str, Any]) -> T:
    flat = {**section, **(section.get("rope_scaling") or {}), **(section.get("rope_parameters") or {})}
    for key, supported in constants.items():
        if flat.get(key, supported) != supported:
            raise InputError(f"it sets {key} to {flat[key]!r}, and only Qwen3-VL's {supported!r} is supported.")
    names = {field.name for field in dataclasses.fields(kind)} & flat.keys()
    values: dict[str, Any] = {name: tuple(flat[name]) if isinstance(flat[name], list) else flat[name] for name in names}
    return kind(**values)
