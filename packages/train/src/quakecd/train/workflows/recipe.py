"""A recipe: a TOML file read into frozen, validated dataclasses."""

import dataclasses
import difflib
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import pydantic
import tomli_w
from pydantic import Field

from quakecd.data.errors import InputError, listing
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.method.grpo import Grpo
from quakecd.train.method.leaves import Leaves
from quakecd.train.method.preferences import Preferences
from quakecd.train.method.reward_model import Reward
from quakecd.train.method.sft import Sft
from quakecd.train.method.stage import Count, Positive, Weight
from quakecd.train.models.lora import Lora
from quakecd.train.models.qwen3_vl.config import Compute
from quakecd.train.models.qwen3_vl.scratch import Scratch
from quakecd.train.models.towers.convolutional import ConvConfig
from quakecd.train.policy.settings import INSTRUCTION, Decoding, Dialect, PolicySettings, TileOptions
from quakecd.train.training.augment import Augment

BUILT_IN = Path(__file__).with_name("recipes")
STAGES = Leaves | Sft | Preferences | Reward | Grpo


@pydantic.with_config(pydantic.ConfigDict(extra="forbid", allow_inf_nan=False))
@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """`docs/recipes.md` explains each key."""

    format: Literal[1] = 1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    base: str | None = None
    scratch: Scratch | None = None
    tower: ConvConfig | None = None
    instruction: str = INSTRUCTION
    resolution: Positive | None = None
    validation_tiles: Count = 512
    save_seconds: Weight = 600.0
    dialect: Dialect = dataclasses.field(default_factory=Dialect)
    tiles: TileOptions = dataclasses.field(default_factory=TileOptions)
    decoding: Decoding = dataclasses.field(default_factory=Decoding)
    lora: Lora = dataclasses.field(default_factory=Lora)
    compute: Compute = dataclasses.field(default_factory=Compute)
    mesh: MeshShape = dataclasses.field(default_factory=MeshShape)
    augment: Augment = dataclasses.field(default_factory=Augment)
    stages: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], Annotated[STAGES, Field(discriminator="kind")]]

    @property
    def policy(self) -> PolicySettings:
        return PolicySettings(
            instruction=self.instruction,
            dialect=self.dialect,
            tiles=self.tiles,
            tower=self.tower,
            decoding=self.decoding,
            resolution=self.resolution,
        )

    @property
    def active_stages(self) -> dict[str, STAGES]:
        return {name: stage for name, stage in self.stages.items() if stage.steps != 0}

    def check(self) -> None:
        """What no single key can show. It comes after a tuned model has brought its own dialect."""
        try:
            policy = self.policy
        except ValueError as error:
            raise InputError(f"{error}.") from error
        if not self.active_stages:
            raise InputError("The recipe has no stage to run. Give one more than 0 steps.")
        for name, stage in self.active_stages.items():
            try:
                stage.check(policy)
            except ValueError as error:
                raise InputError(f"stages.{name}: {error}.") from error

    @staticmethod
    def from_dict(content: Mapping[str, Any], source: object) -> "Recipe":
        try:
            return _VALIDATOR.validate_python(content)
        except pydantic.ValidationError as error:
            raise InputError(f"The recipe {source} needs mending:{listing(map(_explain, error.errors()))}") from error

    def to_dict(self) -> dict[str, Any]:
        return _VALIDATOR.dump_python(self, mode="json", exclude_none=True)

    def to_toml(self) -> str:
        return tomli_w.dumps(self.to_dict())


_VALIDATOR = pydantic.TypeAdapter(Recipe)


def load_recipe(source: str | PathLike[str], overrides: Iterable[str] = ()) -> Recipe:
    """A built-in recipe by name, or a file, with each `key=value` applied."""
    built_in = {path.stem: path for path in sorted(BUILT_IN.glob("*.toml"))}
    path = built_in.get(str(source), Path(source))
    if not path.is_file():
        raise InputError(f"{source} is not a recipe. Give a TOML file, or one of: {', '.join(built_in)}.")
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from error
    for override in overrides:
        _apply(override, content)
    return Recipe.from_dict(content, source)


def _apply(override: str, content: dict[str, Any]) -> None:
    """A value is read as TOML, or else as plain text."""
    if not (match := re.fullmatch(r"\s*([\w.-]+)\s*=\s*(.+?)\s*", override, re.DOTALL)):
        raise InputError(f"{override!r} is not key=value, as in stages.masks.steps=100.")
    *tables, key = match[1].split(".")
    if len(tables) > 1 and tables[0] == "stages" and tables[1] not in content.get("stages", {}):
        raise InputError(f"{match[1]}: the recipe's stages are {', '.join(content.get('stages', {}))}.")
    for table in tables:
        content = content.setdefault(table, {})
        if not isinstance(content, dict):
            raise InputError(f"{match[1]}: {table} is a value, and has no keys of its own.")
    try:
        content[key] = tomllib.loads(f"value = {match[2]}")["value"]
    except tomllib.TOMLDecodeError:
        content[key] = match[2]


def _explain(error: Mapping[str, Any]) -> str:
    path = [str(part) for part in error["loc"]]
    if path[:1] == ["stages"]:
        del path[2:3]  # The stage's kind, which is no part of a key.
    if error["type"] != "unexpected_keyword_argument":
        return f"{'.'.join(path)}: {error['msg'].removeprefix('Value error, ')}"
    known = {key.rpartition(".")[2]: key for key in _keys()}
    close = [known[name] for name in difflib.get_close_matches(path[-1], known, n=1)]
    return f"{'.'.join(path)}: no such key" + (f"; did you mean {close[0]}?" if close else "")


def _keys() -> Iterator[str]:
    """Every key that a recipe can hold."""
    for field in dataclasses.fields(Recipe):
        yield field.name
        kinds = get_args(STAGES) if field.name == "stages" else (field.type, *get_args(field.type))
        table = "stages.NAME" if field.name == "stages" else field.name
        for kind in filter(dataclasses.is_dataclass, kinds):
            yield from (f"{table}.{key.name}" for key in dataclasses.fields(kind))
