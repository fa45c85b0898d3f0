"""Finding a Hugging Face checkpoint, and reading its configuration."""

import re

from etils.epath import Path, PathLike

from quakecd.data.errors import InputError
from quakecd.train.distributed.folders import read_json
from quakecd.train.models.backbone import ModelConfig
from quakecd.train.models.families import parse_config

LEVIR, GENERAL, GENERAL_1 = "levir", "general", "general-1"
IN_WHEEL = {name: Path(__file__).parents[1] / name for name in (GENERAL, GENERAL_1, LEVIR)}
"""The models in this package, by name."""
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILES = ["*.json", "*.jinja", "merges.txt"]


def locate(model: PathLike | None, *, weights: bool = True) -> Path:
    """A folder as it is, or a Hub model's, downloaded once. The architecture is checked before any weight is.

    None is the default model. The names of those in this package give way to a user's model in a folder so named.
    """
    if model is None:
        return IN_WHEEL[GENERAL]
    if names_wheel_model(model):
        return IN_WHEEL[str(model)]
    if (path := Path(model).expanduser()).is_dir():
        return path
    read_config(folder := _download(model, _FILES))
    return _download(model, [*_FILES, "*.safetensors", "*.npz"]) if weights else folder


def names_wheel_model(model: PathLike) -> bool:
    if not isinstance(model, str) or model not in IN_WHEEL:
        return False
    return not any((Path(model) / name).exists() for name in ("config.json", "run.json"))


def wheel_model(name: str) -> str:
    """Its name; or its folder, where a user's model has taken that name."""
    return name if names_wheel_model(name) else str(IN_WHEEL[name])


def stored_base(base: str | None) -> str | None:
    """A run's or a recipe's `base`, which in format 1 may say `shipped` for the `levir` of this package."""
    return wheel_model(LEVIR) if base == "shipped" else base


def locate_weights(model: PathLike) -> Path:
    """The one safetensors file of a model of any architecture, in a folder or on the Hub."""
    path, name = Path(model).expanduser(), "model.safetensors"
    return (path if path.is_dir() else _download(model, [name])) / name


def _download(model: PathLike, patterns: list[str]) -> Path:
    if not _HUB_NAME.fullmatch(str(model)) or Path(model).parent.is_dir():
        raise InputError(
            f"{model} is not a folder. Give {', '.join(IN_WHEEL)}, a run or Hugging Face folder, or a Hub name."
        )

    import huggingface_hub  # Slow to import.
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        return Path(huggingface_hub.snapshot_download(str(model), allow_patterns=patterns))
    except GatedRepoError as error:
        raise InputError(
            f"{model} is gated. Accept its terms at https://huggingface.co/{model}, and then run `hf auth login`."
        ) from error
    except RepositoryNotFoundError as error:
        raise InputError(
            f"{model} is not a folder, and the Hugging Face Hub shows no such model. "
            "Check the name; or, if it is private, run `hf auth login`."
        ) from error
    except Exception as error:  # The client's errors share no base class.
        cause = str(error).strip().partition("\n")[0]
        is_on_disk = isinstance(error, OSError) and error.errno
        remedy = "Set HF_HOME to a folder that can hold it" if is_on_disk else "Check the name and the network"
        raise InputError(
            f"{model} is not a folder, and could not be fetched from the Hugging Face Hub ({cause}). "
            f"{remedy}, or download it elsewhere and give its folder."
        ) from error


def read_config(folder: PathLike) -> ModelConfig:
    content = read_json(path := Path(folder) / "config.json")
    try:
        return parse_config(content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def require_image_settings(folder: PathLike, config: ModelConfig) -> None:
    """The tower prepares images itself, so a checkpoint whose processor does otherwise would be misread."""
    path = Path(folder) / "preprocessor_config.json"
    settings = read_json(path) if path.exists() else {}
    for key, supported in config.image_settings().items():
        if settings.get(key, supported) != supported:
            raise InputError(
                f"{path} sets {key} to {settings[key]}, and only {config.family}'s {supported} is supported."
            )
