"""A small Qwen3-VL with no pretraining."""

import dataclasses
from typing import Any

from quakecd.train.method.stage import Count
from quakecd.train.models.qwen3_vl.config import FRAMES, MERGE, PATCH
from quakecd.train.policy.tokens import IMAGE, VISION_END, VISION_START

ROPE_BASE = 100.0
"""Low, so that even the slowest rotation tells the tiles of one window apart."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scratch:
    vision_layers: Count = 2
    vision_width: Count = 64
    text_layers: Count = 2
    text_width: Count = 128
    head_dim: Count = 32
    tokenizer_size: Count = 512

    def __post_init__(self) -> None:
        if self.head_dim % 8 or self.vision_width % self.head_dim or self.text_width % (2 * self.head_dim):
            raise ValueError("8 must divide head_dim, head_dim vision_width, and twice head_dim text_width")

    def config(self, token_ids: dict[str, int]) -> dict[str, Any]:
        """The model's `config.json`."""
        frequencies = self.head_dim // 2
        return {
            "architectures": ["Qwen3VLForConditionalGeneration"],
            "model_type": "qwen3_vl",
            "tie_word_embeddings": True,
            "image_token_id": token_ids[IMAGE],
            "vision_start_token_id": token_ids[VISION_START],
            "vision_end_token_id": token_ids[VISION_END],
            "text_config": {
                "vocab_size": len(token_ids),
                "num_hidden_layers": self.text_layers,
                "hidden_size": self.text_width,
                "intermediate_size": 2 * self.text_width,
                "num_attention_heads": self.text_width // self.head_dim,
                "num_key_value_heads": self.text_width // self.head_dim // 2,
                "head_dim": self.head_dim,
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": ROPE_BASE,
                    "mrope_interleaved": True,
                    "mrope_section": [frequencies - frequencies // 3 * 2, frequencies // 3, frequencies // 3],
                },
            },
            "vision_config": {
                "depth": self.vision_layers,
                "hidden_size": self.vision_width,
                "intermediate_size": 2 * self.vision_width,
                "num_heads": self.vision_width // self.head_dim,
                "out_hidden_size": self.text_width,
                "num_position_embeddings": 4,
                "deepstack_visual_indexes": [0],
                "patch_size": PATCH,
                "spatial_merge_size": MERGE,
                "temporal_patch_size": FRAMES,
                "rope_parameters": {"rope_type": "axial", "rope_theta": ROPE_BASE},
            },
        }
