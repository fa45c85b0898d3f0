"""From `config.json` to its family. Each folder here that exports a `Config` is one."""

import functools
import importlib
import pkgutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from quakecd.data.errors import InputError
from quakecd.train.models.backbone import ModelConfig
from quakecd.train.models.scratch import Scratch


@functools.cache
def _exported(name: str) -> list[Any]:
    folders = (found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)]) if found.ispkg)
    modules = (importlib.import_module(f"{__package__}.{folder}") for folder in sorted(folders))
    return [getattr(module, name) for module in modules if hasattr(module, name)]


def families() -> list[type[ModelConfig]]:
    return _exported("Config")


def parse_config(content: Mapping[str, Any]) -> ModelConfig:
    """Reads `config.json` as transformers 4 or 5 writes it."""
    model_type = content.get("model_type")
    for family in families():
        if model_type in family.model_types:
            try:
                return family.from_dict(content)
            except (KeyError, TypeError) as error:
                raise InputError(f"it is incomplete ({error}). Restore it from the original checkpoint.") from error
    supported = ", and ".join(family.supported for family in families())
    raise InputError(f"its architecture is {model_type!r}. Only {supported}, are supported.")


def published_config(name: str) -> ModelConfig | None:
    """That of a well-known checkpoint, by its name on the Hub, with no network."""
    return next((parse_config(content) for family in families() if (content := family.published(name))), None)


def scratch_config(sizes: Scratch, token_ids: Mapping[str, int]) -> dict[str, Any]:
    """The `config.json` of a model with no pretraining, from the one family that defines such models."""
    (build,) = _exported("scratch_config")
    return build(sizes, token_ids)


def scratch_tokenizer(texts: Iterable[str], size: int) -> Any:
    """A tokenizer for such a model, trained on `texts`."""
    (train,) = _exported("scratch_tokenizer")
    return train(texts, size)
