"""A trained model as a method to evaluate."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from pathlib import Path

from quakecd.eval.cases import Case
from quakecd.eval.methods import Method, answers_of
from quakecd.eval.representations import Quadtree
from quakecd.maps.prediction import Prediction
from quakecd.maps.windows import DEFAULT_MASKS, MaskOptions
from quakecd.train.inference.detector import Predictor
from quakecd.train.inference.loading import load_for_inference
from quakecd.train.models.hub import GENERAL


def load_method(
    model: str | Path | None,
    samples: int = 1,
    find: str | None = None,
    *,
    refine: bool = True,
    options: MaskOptions = DEFAULT_MASKS,
) -> Method:
    """Its oracle is that of its own dialect. With no `find`, each source of a corpus is searched for its own target."""
    loaded, mesh = load_for_inference(model)
    dialect, targets = loaded.policy.settings.dialect, loaded.policy.settings.targets
    predictor = Predictor(loaded, mesh, samples, refine=refine).finding(find, model)

    def answer(cases: Iterable[Case]) -> Iterator[Prediction]:
        for target, alike in itertools.groupby(cases, operator.attrgetter("target")):
            own = predictor.finding(target, model) if targets and not find else predictor
            yield from answers_of(own, alike, options)

    return Method(
        path=str(model or GENERAL),
        representation=Quadtree(dialect.leaf, dialect.compact, dialect.min_cover),
        answer=answer,
        side=dialect.window,
        profile=predictor.profile,
    )
