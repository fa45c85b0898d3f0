"""A trained model as a method to evaluate."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from quakecd.eval.cases import Case
from quakecd.eval.methods import Method, answers_of
from quakecd.eval.representations import representation_of
from quakecd.maps.prediction import Prediction
from quakecd.maps.windows import DEFAULT_MASKS, MaskOptions
from quakecd.train.inference.loading import load_for_inference
from quakecd.train.inference.predictor import Predictor
from quakecd.train.models.hub import GENERAL


@dataclasses.dataclass(frozen=True)
class Asking:
    """A case is asked what the user says; or else its row's prompt; or else the target of its corpus's source."""

    model: Predictor
    find: str | None = None
    prompt: str | None = None

    @property
    def overrules(self) -> bool:
        return self.find is not None or self.prompt is not None

    def predictor_for(self, target: str | None, prompt: str | None) -> Predictor:
        if self.overrules:
            return self.model.asking(self.find, self.prompt)
        return self.model.asking(target if self.model.settings.targets and not prompt else None, prompt)

    def target_of(self, case: Case) -> int:
        return self.predictor_for(case.target, case.prompt).query.target


def load_method(
    model: str | Path | None,
    samples: int = 1,
    find: str | None = None,
    prompt: str | None = None,
    *,
    refine: bool = True,
    options: MaskOptions = DEFAULT_MASKS,
) -> Method:
    predictor = Predictor(*load_for_inference(model), samples, refine=refine, name=model)
    return method_of(Asking(predictor, find, prompt), options)


def method_of(asking: Asking, options: MaskOptions = DEFAULT_MASKS) -> Method:
    """Its oracle is that of its own dialect."""

    def answer(cases: Iterable[Case]) -> Iterator[Prediction]:
        # A target has its own calibration. Its prompts share batches.
        for _, alike in itertools.groupby(cases, asking.target_of):
            own = (case._replace(prompt=None) if asking.overrules else case for case in alike)
            first = next(own)
            predictor = asking.predictor_for(first.target, first.prompt)
            yield from answers_of(predictor, itertools.chain([first], own), options)

    dialect = asking.model.settings.dialect
    return Method(
        path=str(asking.model.name or GENERAL),
        representation=representation_of(dialect.codec()),
        answer=answer,
        side=dialect.window,
        images=asking.model.images,
        profile=lambda row: asking.predictor_for(row.target, row.prompt).profile,
        options=options,
        trained_ground=asking.model.trained_ground,
    )
