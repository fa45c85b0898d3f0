"""A trained policy's answers, with where it looked as it wrote them."""

from jax.sharding import Mesh

from quakecd.codec.alphabet import TILE
from quakecd.data.errors import InputError
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.inference.detector import Predictor


class Explainer(Predictor):
    """Its answers hold the attention of each token."""

    with_attention = True

    def __init__(self, model: ModelAndTokenizer, mesh: Mesh, *, refine: bool = True) -> None:
        super().__init__(model, mesh, refine=refine)
        if (tokens := model.policy.model.config.vision.tokens_per_side(self.window)) != self.window // TILE:
            raise InputError(
                f"This model's {tokens} x {tokens} visual tokens do not match the tiles of {self.window} px, "
                f"so attention cannot be shown tile by tile. Train it with dialect.window={tokens * TILE}."
            )
