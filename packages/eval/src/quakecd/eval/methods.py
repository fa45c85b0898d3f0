"""What gives the answers: a model, or another method's masks or raw answers on disk."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import pydantic

from quakecd.data.corpus import leaks
from quakecd.data.corpus.sources import SPLITS, find_labels
from quakecd.data.errors import InputError, listing
from quakecd.data.io.lines import numbered_lines, parse_lines
from quakecd.data.io.names import folded, is_raster
from quakecd.data.io.options import ImageryProfile
from quakecd.eval.cases import Case, Row, Split, scored
from quakecd.eval.representations import Pixels, Representation, representation_named
from quakecd.maps.prediction import Prediction, SceneWindow
from quakecd.maps.windows import DEFAULT_MASKS, MaskOptions, Model, predict_windows, require_images

MOST_CHARACTERS = 1_000_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    path: str
    representation: Representation
    answer: Callable[[Iterable[Case]], Iterable[Prediction]]
    """Takes all the windows of some scenes, and answers those that are scored."""
    side: int | None = None
    """The size of window that it needs, if any."""
    images: int | None = None
    """How many it needs in a window."""
    profile: Callable[[Row], ImageryProfile | None] = lambda row: None
    """That of the imagery that it was trained on, for what a row asks."""
    options: MaskOptions | None = None
    trained_ground: leaks.Placed = dataclasses.field(default_factory=leaks.NO_GROUND.copy, compare=False)

    def profile_for(self, split: Split) -> ImageryProfile | None:
        """Raises InputError if it cannot answer that split."""
        require_images(self.images or split.images, split.images, split.data)
        return self.profile(next(iter(split.rows.values())))

    @classmethod
    def of_model(
        cls, path: str, model: Model, representation: Representation, options: MaskOptions = DEFAULT_MASKS
    ) -> "Method":
        answer = functools.partial(answers_of, model, options=options)
        return cls(
            path=path,
            representation=representation,
            answer=answer,
            side=model.window,
            images=model.images,
            profile=lambda row: model.profile,
            options=options,
        )

    @classmethod
    def on_disk(cls, argument: str, scenes: Sequence[str]) -> "Method":
        """`PATH` or `PATH@REPRESENTATION`. It must hold something for each scene; what else it holds is ignored."""
        name, _, named = argument.rpartition("@")
        if not name or Path(argument).exists() or not Path(name).exists():
            name, named = argument, Pixels.name
        path, representation = Path(name), representation_named(named)
        is_text = path.is_file() and not is_raster(path.name) and path.suffix.lower() != ".zip"
        answer = _raw_answers(path, scenes, representation) if is_text else _masks(path, scenes)
        return cls(path=name, representation=representation, answer=lambda cases: map(answer, scored(cases)))


def answers_of(model: Model, cases: Iterable[Case], options: MaskOptions = DEFAULT_MASKS) -> Iterator[Prediction]:
    """For the cases that are scored, just what `predict` would map."""
    windows = (SceneWindow(case.scene, case, case.prompt) for case in cases)
    return (each.answer for each in predict_windows(model, windows, options) if each.answer)


def answered_cases(cases: Iterable[Case], methods: Sequence[Method]) -> Iterator[tuple[Case, list[Prediction]]]:
    """Each case that is scored, with each method's answer. The cases are read once."""
    own, *copies = itertools.tee(cases, 1 + len(methods))
    by_method = (method.answer(copy) for method, copy in zip(methods, copies, strict=True))
    return ((case, answers) for case, *answers in zip(scored(own), *by_method, strict=True))


def trace_of(answer: str) -> str:
    """The text before the mask, without its tags.

    >>> trace_of("<think> A new roof. </think><seg><FG></seg>")
    'A new roof.'
    """
    return answer.partition("<seg>")[0].partition("</think>")[0].replace("<think>", "").strip()


def short_names(methods: Sequence[Method]) -> list[str]:
    """The least ends of their paths that tell them apart."""
    paths = [Path(method.path).parts or (method.path,) for method in methods]
    depth = next(depth for depth in itertools.count(1) if len({parts[-depth:] for parts in paths}) == len(set(paths)))
    return [str(Path(*parts[-depth:])) for parts in paths]


def _masks(path: Path, scenes: Sequence[str]) -> Callable[[Case], Prediction]:
    """A mask for each whole scene. Its nodata counts as no change."""
    from quakecd.eval.masks import SceneMasks

    files = [str(file) for file in find_labels(path)]
    matched = {scenes[0]: files[0]} if len(scenes) == 1 and is_raster(path.name) else _match(scenes, files, path)
    return SceneMasks(matched).answer


class _Line(pydantic.BaseModel, coerce_numbers_to_str=True):
    id: str
    answer: Annotated[str, pydantic.Field(max_length=MOST_CHARACTERS)]
    resolution: float | None = None


def _raw_answers(path: Path, scenes: Sequence[str], representation: Representation) -> Callable[[Case], Prediction]:
    """A text for each window."""
    if isinstance(representation, Pixels):
        raise InputError(
            f"{path} is no image. If it holds raw answers, name its representation, as in {path}@leaf8 or {path}@flat."
        )
    texts = _read_answers(path)
    matched = _match(scenes, texts, path)

    def answer(case: Case) -> Prediction:
        name = matched[case.scene]
        if (line := texts[name].get((case.top, case.left))) is None:
            raise InputError(f'{path} has no answer for "{name}@{case.top},{case.left}". Add one for each window.')
        if line.resolution and case.grid and line.resolution != case.resolution:
            raise InputError(f"{path} answers for resampled windows. Add --resolution {line.resolution:g}.")
        return Prediction(*representation.read(line.answer, len(case.window.known)), trace_of(line.answer))

    return answer


def _read_answers(path: Path) -> dict[str, dict[tuple[int, int], _Line]]:
    """By the scene's name, then by the window's top and left."""
    texts: dict[str, dict[tuple[int, int], _Line]] = collections.defaultdict(dict)
    faults: list[str] = []
    for number, line in parse_lines(numbered_lines(path), _Line, faults):
        place = re.fullmatch(r"(.*)@(\d{1,9}), ?(\d{1,9})", line.id.strip())
        name, window = (place[1], (int(place[2]), int(place[3]))) if place else (line.id.strip(), (0, 0))
        if texts[name].setdefault(window, line).answer != line.answer:
            faults.append(f"line {number}: {line.id!r} already has another answer")
    if faults:
        raise InputError(f'{path} needs one {{"id", "answer"}} object a line:{listing(faults)}')
    return texts


def _match(scenes: Sequence[str], offered: Iterable[str], path: Path) -> dict[str, str]:
    """For each scene, the one of its name, whatever the case and extension. Among namesakes, folders decide."""
    by_name = collections.defaultdict(list)
    for each in offered:
        by_name[_parts(each)[-1]].append(each)
    matched: dict[str, str] = {}
    faults = []
    for scene in scenes:
        parts = _parts(scene)
        shared = {each: len(set(parts) & set(_parts(each))) for each in by_name[parts[-1]] if _agree(scene, each)}
        best = [each for each, count in shared.items() if count == max(shared.values())]
        if len(best) != 1:
            faults.append(f"{scene}: {' and '.join(best) or 'none'}")
        elif matched.setdefault(best[0], scene) != scene:
            faults.append(f"{scene}: {best[0]} fits {matched[best[0]]} too; put each in a folder named for its source")
    if faults:
        raise InputError(f"{path} must hold one prediction for each scene, under its name:{listing(faults)}")
    return {scene: each for each, scene in matched.items()}


def _agree(*names: str) -> bool:
    """Names repeat across splits, so `val/1` is never the prediction for `test/1`."""
    return len({SPLITS[folder] for name in names for folder in _parts(name)[-2:-1] if folder in SPLITS}) < 2


def _parts(name: str) -> list[str]:
    name = folded(name)
    return (name.rpartition(".")[0] if is_raster(name.rpartition("/")[2]) else name).split("/")
