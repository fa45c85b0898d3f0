"""Compares two dates at three scales. What it finds is the same whichever date comes first.

A single image stands for both dates.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from quakecd.train.models.layers import LayerNorm, Linear
from quakecd.train.models.towers.pair_encoder import Cells, Mixer
from quakecd.train.models.vit import space_to_depth

Dates = Float[Array, "batch images rows columns width"]
WIDER = 4 / 3
"""The coarse levels, against the fine one."""


class Pyramid(nnx.Module):
    def __init__(self, fine: int, coarse: int, width: int, depth: int, outputs: int, rngs: nnx.Rngs) -> None:
        """It reads `fine` channels of each cell, and `coarse` of each square of four. It gives `outputs` a cell."""
        wide = _wide(width)
        self.read_fine, self.read_coarse = (
            Linear(*sizes, ("embed", "mlp"), rngs) for sizes in ((fine, width), (coarse, wide))
        )
        self.lend = Linear(wide, width, ("mlp", "embed"), rngs, bias=False)
        self.compare_fine, self.compare_coarse = Comparison(width, rngs), Comparison(wide, rngs)
        self.down = Linear(4 * width, wide, ("mlp", "embed"), rngs, bias=False)
        self.up = Linear(wide, 4 * width, ("embed", "mlp"), rngs, bias=False)
        self.fine, self.coarse, self.context = (
            nnx.List([Mixer(channels, rngs) for _ in range(depth)]) for channels in (width, wide, wide)
        )
        self.norm = LayerNorm(width)
        self.shared = Linear(width, outputs, ("embed", None), rngs)
        self.own = Linear(width, outputs, ("embed", None), rngs, bias=False)

    def encode(
        self,
        fine: Float[Array, "batch images rows columns fine"],
        coarse: Float[Array, "batch images rows//2 columns//2 coarse"],
        cells: int,
    ) -> Float[Array, "batch images rows//{cells} columns//{cells} channels"]:
        """One vector for each date and each square of `cells` x `cells`. Swapping the dates swaps them."""
        coarse = jax.nn.gelu(self.read_coarse(standardised(coarse)))
        fine = jax.nn.gelu(self.read_fine(standardised(fine)) + _enlarged(self.lend(coarse)))
        (x, each_date), (y, _) = self.compare_fine(fine), self.compare_coarse(coarse)
        y = _mixed(self.coarse[:1], y + self.down(space_to_depth(x, 2)))
        context = _mixed(self.context, nnx.avg_pool(y, (2, 2), (2, 2)))
        y = _mixed(self.coarse[1:], y + _enlarged(context))
        x = _mixed(self.fine, x + 0.5 * _depth_to_space(self.up(y)))
        shared = self.shared(self.norm(x))
        return jnp.stack([space_to_depth(shared + own, cells) for own in jnp.unstack(self.own(each_date), axis=1)], 1)


class Comparison(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.sides = Linear(width, 2 * width, ("embed", "mlp"), rngs)
        self.output = Linear(2 * width, width, ("mlp", "embed"), rngs)

    def __call__(self, dates: Dates) -> tuple[Cells, Dates]:
        """How the dates differ, in either order; and what each has that the other lacks."""
        own, other = jnp.split(self.sides(dates), 2, axis=-1)
        each = jax.nn.gelu(own + other[:, ::-1])
        return self.output(jnp.concatenate([each[:, 0] + each[:, -1], abs(dates[:, 0] - dates[:, -1])], axis=-1)), each


def pyramid_products(fine: int, coarse: int, width: int, depth: int) -> float:
    """The multiply-adds for each fine cell of a pair."""
    wide = _wide(width)
    each_coarse = 2 * coarse * wide + 10 * wide * width + (6 + 9 * depth * 1.25) * wide**2
    return 2 * fine * width + (6 + 9 * depth) * width**2 + each_coarse / 4


def _wide(width: int) -> int:
    return round(WIDER * width)


def _mixed(mixers: Iterable[Mixer], x: Cells) -> Cells:
    for mixer in mixers:
        x += mixer(x)
    return x


def standardised(features: Dates) -> Dates:
    """With no weights of its own, so that no gradient has to reach the frozen features."""
    return jax.nn.standardize(features.astype(jnp.float32)).astype(features.dtype)


def _enlarged(x: Float[Array, "*batch rows columns width"]) -> Float[Array, "*batch 2*rows 2*columns width"]:
    return x.repeat(2, -3).repeat(2, -2)


def _depth_to_space(x: Float[Array, "batch rows columns depth"]) -> Float[Array, "batch 2*rows 2*columns depth//4"]:
    batch, rows, columns, _ = x.shape
    return x.reshape(batch, rows, columns, 2, 2, -1).swapaxes(2, 3).reshape(batch, 2 * rows, 2 * columns, -1)
