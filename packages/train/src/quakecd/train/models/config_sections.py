"""Reading one section of `config.json` into a dataclass."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from quakecd.data.errors import InputError


def flat_section(section: Mapping[str, Any], constants: Mapping[str, Any]) -> dict[str, Any]:
    """With its RoPE table merged in. Any of `constants` that it sets otherwise is refused."""
    flat = {**section, **(section.get("rope_scaling") or {}), **(section.get("rope_parameters") or {})}
    for key, supported in constants.items():
        if flat.get(key, supported) != supported:
            raise InputError(f"it sets {key} to {flat[key]!r}, and only {supported!r} is supported.")
    return {key: tuple(value) if isinstance(value, list) else value for key, value in flat.items() if value is not None}


def filled[T](kind: type[T], values: Mapping[str, Any]) -> T:
    """A dataclass from those of the values that it has fields for."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: values[name] for name in names & values.keys()})
