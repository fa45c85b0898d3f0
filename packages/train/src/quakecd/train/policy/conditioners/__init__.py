"""What a policy adds to its decoder's inputs and to its loss. Only this folder names a tile option."""

from flax import nnx

from quakecd.train.policy.conditioners.base import Conditioner, Conditioning, Labels, Layout
from quakecd.train.policy.conditioners.draft import DraftConditioner
from quakecd.train.policy.conditioners.feed import FeedConditioner
from quakecd.train.policy.conditioners.options import TileOptions

__all__ = ["Conditioner", "Conditioning", "Labels", "Layout", "TileOptions", "build_conditioner"]


def build_conditioner(options: TileOptions, layout: Layout, rngs: nnx.Rngs) -> Conditioner:
    if options.draft:
        return DraftConditioner(options, layout, rngs)
    return FeedConditioner(options, layout, rngs) if options.reads_tiles else Conditioner(options)
