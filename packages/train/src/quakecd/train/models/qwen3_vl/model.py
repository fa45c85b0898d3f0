"""What sets Qwen3-VL apart outside its tower: positions in three axes, and its tensors' names."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from quakecd.train.models.vlm import VisionLanguageModel


class Qwen3VL(VisionLanguageModel):
    @staticmethod
    def prompt_positions(
        is_image: Bool[Array, "batch length"], valid: Bool[Array, "batch length"], rows: int, columns: int
    ) -> Int[Array, "batch length 3"]:
        """Text advances time, row and column by one, an image by its longer side, and padding not at all."""
        tile = (jnp.cumsum(is_image, axis=1) - 1) % (rows * columns)
        advance = jnp.where(is_image, jnp.where(tile == rows * columns - 1, max(rows, columns), 0), valid.astype(int))
        time = jnp.cumsum(advance, axis=1) - advance
        offsets = jnp.stack([jnp.zeros_like(tile), tile // columns, tile % columns], axis=-1)
        return time[..., None] + jnp.where(is_image[..., None], offsets, 0)

    @staticmethod
    def tensor_name(path: str) -> str:
        return path if path.startswith("lm_head") else f"model.{path.replace('patch_embed', 'patch_embed.proj')}"
