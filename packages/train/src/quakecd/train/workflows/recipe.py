"""A recipe: everything that a run is told, from a TOML file or from code."""

import dataclasses
import difflib
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import pydantic
import tomli_w
from pydantic import AfterValidator, Field

from quakecd.data.errors import InputError, listing
from quakecd.data.traces.wording import Wording
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.models.backbone import ModelConfig
from quakecd.train.models.compute import Compute
from quakecd.train.models.hub import stored_base
from quakecd.train.models.lora import Lora
from quakecd.train.models.scratch import Scratch
from quakecd.train.models.towers.convolutional import ConvConfig
from quakecd.train.planning.work import StepShape
from quakecd.train.policy.conditioners import TileOptions
from quakecd.train.policy.parts import Part
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.settings import INSTRUCTION, INSTRUCTIONS, Decoding, Dialect, PolicySettings
from quakecd.train.policy.targets import Target
from quakecd.train.stages import STAGE_TYPES, StageSettings, build
from quakecd.train.stages.job import Job
from quakecd.train.training.augment import THICK_CLOUD, Augment
from quakecd.train.training.bounds import Count, Positive, Weight

BUILT_IN = Path(__file__).with_name("recipes")


class Recipe(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """`docs/recipes.md` explains each key. A table is a dict, and a mistake raises `InputError`.

    >>> recipe = Recipe(scratch={}, stages={"masks": {"kind": "sft", "batch": 8, "learning_rate": 1e-3}})
    >>> recipe.override("stages.masks.batch=4").to_dict()["stages"]["masks"]["batch"]
    4
    """

    format: Literal[1] = 1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    base: Annotated[str | None, AfterValidator(stored_base)] = None
    scratch: Scratch | None = None
    tower: ConvConfig | None = None
    images: Literal[1, 2] | None = None
    instruction: str = INSTRUCTION
    instruction_tokens: bool = False
    wording: Wording | None = None
    targets: tuple[Target, ...] = ()
    sources: dict[str, Weight] = Field(default_factory=dict)
    resolution: Positive | None = None
    training_windows: Count | None = None
    validation_tiles: Count = 512
    cache_features: bool = False
    workers: Annotated[int, Field(ge=0, le=256)] | None = None
    save_seconds: Weight = 600.0
    dialect: Dialect = Field(default_factory=Dialect)
    tiles: TileOptions = Field(default_factory=TileOptions)
    decoding: Decoding = Field(default_factory=Decoding)
    lora: Lora = Field(default_factory=Lora)
    compute: Compute = Field(default_factory=Compute)
    mesh: MeshShape = Field(default_factory=MeshShape)
    augment: Augment = Field(default_factory=Augment)
    stages: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], StageSettings]

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except pydantic.ValidationError as error:
            raise InputError(f"The recipe needs mending:{listing(map(_explain, error.errors()))}") from error

    @classmethod
    def load(cls, source: str | PathLike[str], overrides: Iterable[str] = ()) -> Self:
        """A built-in recipe by name, or a TOML file, with each `key=value` applied."""
        return cls.from_dict(_overridden(_read(source), overrides), source)

    @classmethod
    def from_dict(cls, content: Mapping[str, Any], source: object) -> Self:
        try:
            return cls(**content)
        except InputError as error:
            raise InputError(str(error).replace("The recipe", f"The recipe {source}", 1)) from error

    def override(self, *overrides: str) -> Self:
        """A copy with each `key=value` applied, as on the command line."""
        return type(self)(**_overridden(self.to_dict(), overrides))

    def replace(self, **keys: Any) -> Self:
        return self.model_copy(update=keys)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def to_toml(self) -> str:
        return tomli_w.dumps(self.to_dict())

    @property
    def policy(self) -> PolicySettings:
        return PolicySettings(
            images=(images := self.images or 2),
            instruction_tokens=self.instruction_tokens,
            instruction=INSTRUCTIONS[images] if self.instruction in INSTRUCTIONS.values() else self.instruction,
            wording=self.wording or self.tiles.default_wording,
            dialect=self.dialect,
            tiles=self.tiles,
            tower=self.tower,
            decoding=self.decoding,
            resolution=self.resolution,
            targets=self.targets,
        )

    @property
    def names_no_model(self) -> bool:
        return self.base is None and self.scratch is None

    @property
    def jobs(self) -> dict[str, Job]:
        """Of the stages that are not skipped."""
        return {name: build(stage) for name, stage in self.stages.items() if stage.steps != 0}

    @property
    def shapes(self) -> dict[str, StepShape]:
        return {name: job.shape for name, job in self.jobs.items()}

    def trained_parts(self, model: type[Policy] = Policy) -> tuple[Part, ...]:
        """What some stage trains of the policy, or of the reward model."""
        return tuple(sorted({part for job in self.jobs.values() if job.model is model for part in job.shape.trains}))

    def check(self) -> None:
        """What no single key can show. It comes after a tuned model has brought its own dialect."""
        try:
            policy = self.policy
        except ValueError as error:
            raise InputError(f"{error}.") from error
        if not self.jobs:
            raise InputError("The recipe has no stage to run. Give one more than 0 steps.")
        for name, job in self.jobs.items():
            try:
                job.check(policy)
            except ValueError as error:
                raise InputError(f"stages.{name}: {error}.") from error

        if self.cache_features:
            self._require_repeating_features()

    def check_model(self, config: ModelConfig) -> None:
        """What depends on the model's architecture."""
        try:
            self.policy.check(config)
        except ValueError as error:
            raise InputError(f"{error}.") from error
        if config.vision.resizes and (cropping := self._cropping):
            raise InputError(f"stages.{cropping}.crop cannot be used: {config.family} would enlarge a crop. Remove it.")

    def augment_in(self, stage: str) -> Augment:
        """The recipe's keys, under the stage's. A model that finds hidden ground is shown cloud, or it would forget."""
        augment = dataclasses.replace(self.augment, **getattr(self.stages[stage], "augment", None) or {})
        is_default = augment.thick_cloud is None and self.tiles.finds_hidden_ground
        return dataclasses.replace(augment, thick_cloud=THICK_CLOUD) if is_default else augment

    @property
    def _cropping(self) -> str | None:
        """A stage that takes crops, if any does."""
        window = self.dialect.window
        return next((name for name, shape in self.shapes.items() if shape.side(window) < window), None)

    def _require_repeating_features(self) -> None:
        trains_tower = any("vision" in shape.trains for shape in self.shapes.values())
        never_repeats = any(self.augment_in(name).never_repeats for name in self.jobs)
        if trains_tower or self.tower or self._cropping or never_repeats:
            raise InputError(
                "cache_features needs the model's own tower, frozen, and the same images in each epoch. Take 'vision' "
                "out of each stage's `trains`, and remove any crop, and all of `augment` but turns and reverse. "
                "Or set cache_features=false."
            )


def _read(source: str | PathLike[str], folder: Path = Path(), extending: tuple[Path, ...] = ()) -> dict[str, Any]:
    """With the keys of the recipe that it `extends` under its own."""
    built_in = {path.stem: path for path in sorted(BUILT_IN.glob("*.toml"))}
    path = built_in.get(str(source), folder / source)
    if not path.is_file():
        raise InputError(f"{path} is not a recipe. Give a TOML file, or one of: {', '.join(built_in)}.")
    if path.resolve() in extending:
        raise InputError(f"{path} extends itself, at one remove or none. Remove its `extends`.")
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be a recipe. Give another file.") from error
    if "extends" not in content:
        return content
    return _merged(_read(str(content.pop("extends")), path.parent, (*extending, path.resolve())), content)


def _merged(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: _merged(under.get(key), value) for key, value in over.items()}


def _overridden(content: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    for override in overrides:
        _apply(override, content)
    return content


def _apply(override: str, content: dict[str, Any]) -> None:
    """A value is read as TOML, or else as plain text."""
    if not (match := re.fullmatch(r"\s*([\w.-]+)\s*=\s*(.+?)\s*", override, re.DOTALL)):
        raise InputError(f"{override!r} is not key=value, as in stages.masks.steps=100.")
    *tables, key = match[1].split(".")
    if tables[:1] == ["stages"] and not isinstance(content.get("stages", {}), dict):
        raise InputError(f"{match[1]}: the recipe's stages must be tables with names, as in [stages.masks].")
    if len(tables) > 1 and tables[0] == "stages" and tables[1] not in content.get("stages", {}):
        raise InputError(f"{match[1]}: the recipe's stages are {', '.join(content.get('stages', {}))}.")
    for table in tables:
        content = content.setdefault(table, {})
        if not isinstance(content, dict):
            raise InputError(f"{match[1]}: {table} is a value, and has no keys of its own.")
    try:
        content[key] = tomllib.loads(f"value = {match[2]}")["value"]
    except (ValueError, RecursionError):
        content[key] = match[2]


def _explain(error: Mapping[str, Any]) -> str:
    path = [str(part) for part in error["loc"]]
    if path[:1] == ["stages"]:
        del path[2:3]  # The stage's kind, which is no part of a key.
    if error["type"] not in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"{'.'.join(path)}: {error['msg'].removeprefix('Value error, ')}"
    known = {key.rpartition(".")[2]: key for key in _keys()}
    close = [known[name] for name in difflib.get_close_matches(path[-1], known, n=1)]
    return f"{'.'.join(path)}: no such key" + (f"; did you mean {close[0]}?" if close else "")


def _keys() -> Iterator[str]:
    """Every key that a recipe can hold."""
    yield "extends"
    for name, field in Recipe.model_fields.items():
        yield name
        types: Any = STAGE_TYPES if name == "stages" else (field.annotation, *get_args(field.annotation))
        table = "stages.NAME" if name == "stages" else name
        for each in filter(dataclasses.is_dataclass, types):
            yield from (f"{table}.{key.name}" for key in dataclasses.fields(each))
