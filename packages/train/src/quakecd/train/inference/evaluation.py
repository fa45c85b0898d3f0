"""A trained model as a method to evaluate."""

from pathlib import Path

from quakecd.eval.methods import Method
from quakecd.eval.representations import Quadtree
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.inference.detector import Predictor


def load_method(model: str | Path) -> Method:
    """Its oracle is that of its own dialect."""
    mesh = MeshShape().build()
    loaded = ModelAndTokenizer.open(model, mesh)
    dialect = loaded.policy.settings.dialect
    representation = Quadtree(dialect.leaf, dialect.compact, dialect.min_cover)
    return Method.of_predictor(str(model), Predictor(loaded, mesh), representation, dialect.window)
