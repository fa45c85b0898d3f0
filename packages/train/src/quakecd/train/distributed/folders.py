"""Small files in a folder that may be a bucket's."""

import json
from typing import Any

from etils.epath import Path, PathLike

from quakecd.data.errors import InputError
from quakecd.data.io.files import reporting_no_room

PARTIAL = ".partial"


def in_bucket(path: PathLike) -> bool:
    return "://" in str(path)


def children(folder: PathLike) -> list[Path]:
    """By name; none if there is no such folder. A glob would misread brackets in the folder's own name."""
    return sorted(Path(folder).iterdir()) if Path(folder).is_dir() else []


def read_json(path: PathLike) -> dict[str, Any]:
    try:
        content = json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({error}). Is {Path(path).parent} a whole model's folder?") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore it from the original.")
    return content


def write_json(path: PathLike, content: dict[str, Any]) -> None:
    write_whole(path, (json.dumps(content, indent=2) + "\n").encode())


def write_whole(path: PathLike, content: bytes) -> None:
    """A reader finds the old content or the new, whenever the writer is killed."""
    target = Path(path)
    partial = target.with_name(f".{target.name}{PARTIAL}")
    with reporting_no_room(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
        except OSError:
            partial.unlink(missing_ok=True)
            raise
        partial.replace(target)
