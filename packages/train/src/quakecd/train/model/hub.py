"""Finding a Hugging Face checkpoint, and reading its JSON files."""

import json
import re
from pathlib import Path
from typing import Any

from quakecd.data.errors import InputError
from quakecd.data.files import replacing
from quakecd.train.model.config import Config

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILES = ["*.json", "*.jinja", "merges.txt"]


def locate(model: str | Path) -> Path:
    """A folder as it is, or a Hub model's, downloaded once. The architecture is checked before any weight is."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if not _HUB_NAME.fullmatch(str(model)) or path.parent.is_dir():
        raise InputError(f"{model} is not a folder. Give a run folder, a Hugging Face folder, or a name on the Hub.")

    import huggingface_hub  # Slow to import.

    try:
        read_config(Path(huggingface_hub.snapshot_download(str(model), allow_patterns=_FILES)))
        return Path(huggingface_hub.snapshot_download(str(model), allow_patterns=[*_FILES, "*.safetensors"]))
    except InputError:
        raise
    except Exception as error:  # The client's errors share no base class.
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"{model} is not a folder, and could not be fetched from the Hugging Face Hub ({cause}). "
            "Check the name and the network, or download it elsewhere and give its folder."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read ({error}). Is {path.parent} a whole model's folder?") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore it from the original.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_config(folder: Path) -> Config:
    content = read_json(folder / "config.json")
    try:
        return Config.from_dict(content)
    except InputError as error:
        raise InputError(f"{folder / 'config.json'}: {error}") from error
