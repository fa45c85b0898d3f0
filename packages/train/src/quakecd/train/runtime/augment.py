"""Random changes to a training pair. They come before the mask is encoded, so the answer always fits the images."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray, UInt8

from quakecd.train.runtime.stage import Share


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augment:
    turns: bool = False
    """Flips and quarter turns."""
    jitter: Share = 0.0
    """How far brightness, contrast, saturation and tint stray, for each date by itself."""

    def view(
        self,
        rng: np.random.Generator,
        pair: UInt8[np.ndarray, "2 side side 3"],
        mask: Bool[np.ndarray, "side side"],
        crop: int,
        *,
        on_change: bool,
    ) -> tuple[UInt8[np.ndarray, "2 crop crop 3"], Bool[np.ndarray, "crop crop"]]:
        """A crop, which holds a changed pixel if `on_change`, in one of the eight orientations."""
        side = len(mask)
        corner = rng.integers(side - crop + 1, size=2)
        if on_change and crop < side:
            pixel = np.array(divmod(rng.choice(np.flatnonzero(mask)), side))
            corner = (pixel - rng.integers(crop, size=2)).clip(0, side - crop)
        rows, columns = (slice(start, start + crop) for start in corner)
        # As one item, a pixel's three bytes are copied several times faster.
        pixels, mask = pair.view("V3")[:, rows, columns], mask[rows, columns]
        if self.turns:
            transposed, down, across = rng.choice([1, -1], 3)
            pixels, mask = pixels[:, ::down, ::across], mask[::down, ::across]
            if transposed < 0:
                pixels, mask = pixels.swapaxes(1, 2), mask.T
        return np.ascontiguousarray(pixels).view(np.uint8), mask


@jax.jit(static_argnames="strength")
def jitter_colours(
    pairs: UInt8[Array, "batch 2 side side 3"], key: PRNGKeyArray, strength: float
) -> UInt8[Array, "batch 2 side side 3"]:
    if not strength:
        return pairs
    draws = jax.random.uniform(key, (6, *pairs.shape[:2], 1, 1), minval=-strength, maxval=strength)
    brightness, contrast, saturation, *tints = draws
    channels = [pairs[..., index].astype(jnp.float32) for index in range(3)]
    grey = sum(channels) / 3
    shifted = [
        ((grey + (channel - grey) * (1 + saturation) - 128) * (1 + contrast) + 128) * (1 + brightness + tint / 3)
        for channel, tint in zip(channels, tints, strict=True)
    ]
    return jnp.stack([channel.round().clip(0, 255).astype(jnp.uint8) for channel in shifted], axis=-1)
