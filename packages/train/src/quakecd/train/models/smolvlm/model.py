"""What sets SmolVLM apart outside its tower: plain positions, and its tensors' names."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from quakecd.train.models.vlm import VisionLanguageModel

_PREFIXES = {
    "visual.patch_embedding": "model.vision_model.embeddings.patch_embedding",
    "visual.position_embedding": "model.vision_model.embeddings.position_embedding.weight",
    "visual.layers": "model.vision_model.encoder.layers",
    "visual.post_layernorm": "model.vision_model.post_layernorm",
    "visual.connector": "model.connector.modality_projection.proj",
    "language_model": "model.text_model",
    "lm_head": "lm_head",
}


class SmolVLM(VisionLanguageModel):
    @staticmethod
    def prompt_positions(
        is_image: Bool[Array, "batch length"], valid: Bool[Array, "batch length"], rows: int, columns: int
    ) -> Int[Array, "batch length 1"]:
        """Visual tokens count as words do, and padding does not count."""
        return (jnp.cumsum(valid, axis=1) - valid)[..., None]

    @staticmethod
    def tensor_name(path: str) -> str:
        return next(theirs + path.removeprefix(ours) for ours, theirs in _PREFIXES.items() if path.startswith(ours))
