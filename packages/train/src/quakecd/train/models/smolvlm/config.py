"""SmolVLM's `config.json`, chat format and image processor."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from flax import nnx

from quakecd.train.models.backbone import Backbone, Tower
from quakecd.train.models.chat import ChatFormat
from quakecd.train.models.compute import Compute
from quakecd.train.models.config_sections import filled, flat_section
from quakecd.train.models.decoder import DecoderConfig
from quakecd.train.models.smolvlm.model import SmolVLM
from quakecd.train.models.smolvlm.vision import VisionConfig, VisionTower

PILLOW_LANCZOS = 1
_TEXT_CONSTANTS = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_type": "default",
}
_VISION_CONSTANTS = {"hidden_act": "gelu_pytorch_tanh", "num_channels": 3, "layer_norm_eps": 1e-6}
# The larger checkpoints leave out the values that equal transformers' defaults.
_TEXT_DEFAULTS = {"num_attention_heads": 32, "num_hidden_layers": 32, "rope_theta": 10_000.0}
_VISION_DEFAULTS = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}
_DECODER_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_PUBLISHED = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": (30, 576, 1536, 9, 3),
    "HuggingFaceTB/SmolVLM-500M-Instruct": (32, 960, 2560, 15, 5),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """`ModelConfig` documents each member."""

    family: ClassVar[str] = "SmolVLM"
    model_types: ClassVar[tuple[str, ...]] = ("idefics3", "smolvlm")
    supported: ClassVar[str] = "SmolVLM ('idefics3' or 'smolvlm'), such as HuggingFaceTB/SmolVLM-256M-Instruct"
    chat: ClassVar[ChatFormat] = ChatFormat(
        pad="<|im_end|>",
        end="<end_of_utterance>",
        image="<image>",
        image_frame="<fake_token_around_image><global-img>{}<fake_token_around_image>",
        has_trace_tags=False,
        reserved_prefix="<|reserved_special_token_",
    )

    text: DecoderConfig
    vision: VisionConfig
    image_token_id: int
    tie_word_embeddings: bool

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        text: dict[str, Any] = _TEXT_DEFAULTS | flat_section(config["text_config"], _TEXT_CONSTANTS)
        heads = text["num_attention_heads"]
        text = {"head_dim": text["hidden_size"] // heads, "num_key_value_heads": heads} | text
        text |= {"qk_norm": False, "rope_axes": (0,) * (text["head_dim"] // 2)}
        vision = _VISION_DEFAULTS | flat_section(config["vision_config"], _VISION_CONSTANTS)
        vision |= {"depth": vision["num_hidden_layers"], "num_heads": vision["num_attention_heads"]}
        vision |= {"scale_factor": config.get("scale_factor", 2), "out_hidden_size": text["hidden_size"]}
        return cls(
            text=filled(DecoderConfig, text),
            vision=filled(VisionConfig, vision),
            image_token_id=config["image_token_id"],
            tie_word_embeddings=config.get("tie_word_embeddings", False),  # The text section's own is not used.
        )

    @classmethod
    def published(cls, name: str) -> Mapping[str, Any] | None:
        if name not in _PUBLISHED:
            return None
        sizes = dict(zip(_DECODER_SIZES, _PUBLISHED[name], strict=True))
        return {
            "model_type": "idefics3",
            "image_token_id": 49190,
            "scale_factor": 4,
            "text_config": sizes | {"vocab_size": 49280, "rope_theta": 100_000, "rms_norm_eps": 1e-5},
            "vision_config": {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16},
        }

    def build(self, compute: Compute, rngs: nnx.Rngs, tower: Tower | None = None) -> Backbone:
        return SmolVLM(self, compute, tower or VisionTower(self.vision, rngs), rngs)

    def image_settings(self) -> dict[str, Any]:
        size = {"longest_edge": self.vision.image_size}
        return {"max_image_size": size, "resample": PILLOW_LANCZOS, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}

    def processor_files(self, side: int) -> dict[str, dict[str, Any]]:
        settings, processor = self.image_settings(), {"processor_class": "Idefics3Processor"}
        # By default, the processor enlarges an image further and cuts it into sixteen.
        settings |= {"do_image_splitting": False, "size": settings["max_image_size"]}
        return {
            "preprocessor_config.json": settings | processor | {"image_processor_type": "Idefics3ImageProcessor"},
            "processor_config.json": processor | {"image_seq_len": self.vision.tokens_per_side(side) ** 2},
        }
