"""A trained model as a method to evaluate."""

from pathlib import Path

from quakecd.eval.methods import Method
from quakecd.eval.representations import Quadtree
from quakecd.train.inference.detector import Predictor
from quakecd.train.inference.loading import load_for_inference


def load_method(model: str | Path, samples: int = 1) -> Method:
    """Its oracle is that of its own dialect."""
    loaded, mesh = load_for_inference(model)
    dialect = loaded.policy.settings.dialect
    representation = Quadtree(dialect.leaf, dialect.compact, dialect.min_cover)
    predictor = Predictor(loaded, mesh, samples)
    return Method.of_predictor(str(model), predictor, representation, dialect.window, loaded.imagery)
