"""Low-rank adapters on the decoder, with a few whole rows of the token tables."""

import dataclasses

import jax.numpy as jnp
from flax import nnx

from quakecd.train.models.backbone import Backbone
from quakecd.train.models.layers import Linear, LowRank, RowUpdate, TokenTable


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lora:
    rank: int = 0
    """0 trains the decoder's own weights instead."""
    alpha: float = 32.0

    def __post_init__(self) -> None:
        if self.rank < 0 or not self.alpha > 0:
            raise ValueError("rank must be 0 or more, and alpha above 0")


def add_adapters(model: Backbone, lora: Lora, token_ids: tuple[int, ...], rngs: nnx.Rngs) -> None:
    """Adapts every projection of the decoder, and the rows of `token_ids`. The model's outputs do not change."""
    for _, module in list(nnx.iter_modules(model.language_model.layers)):
        if isinstance(module, Linear):
            module.adapter = LowRank(module.weight, lora.rank, lora.alpha, rngs)
    for table in model.token_tables:
        table.adapter = RowUpdate(table.weight, token_ids)


def adapters(model: Backbone) -> list[nnx.Module]:
    return [module for _, module in nnx.iter_graph(model) if isinstance(module, LowRank | RowUpdate)]


def merge_adapters(model: Backbone | nnx.Module) -> None:
    """Folds any adapters into the weights that they update, which become float32."""
    for _, module in list(nnx.iter_graph(model)):
        if not isinstance(module, Linear | TokenTable) or module.adapter is None:
            continue
        weight, adapter = module.weight[...].astype(jnp.float32), module.adapter
        if isinstance(adapter, LowRank):
            weight += adapter.scale * jnp.matmul(adapter.up[...], adapter.down[...], precision="highest")
        else:
            weight = weight.at[jnp.array(adapter.ids)].add(adapter.delta[...])
        module.weight, module.adapter = nnx.Param(weight, **module.weight.get_metadata()), None
