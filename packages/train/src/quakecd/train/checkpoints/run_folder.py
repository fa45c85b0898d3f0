"""Finding what a run has made. Each stage has a folder, `stages/NUMBER-NAME`, that holds all of its output."""

from collections.abc import Iterator
from typing import Any

from etils.epath import Path, PathLike

from quakecd.data.errors import InputError
from quakecd.train.checkpoints.saving import saved_steps
from quakecd.train.distributed.folders import absolute, children, read_json
from quakecd.train.models.hub import GENERAL, GENERAL_1, IN_WHEEL, stored_base, wheel_model

FORMAT = 2
RUN, STAGES = "run.json", "stages"
POLICY, REWARD_MODEL, PREFERENCES = "quakecd.json", "reward.json", "preferences.jsonl"
"""The file that tells what a stage's folder holds."""
RESULT = "result.json"
"""Written last, when a stage is finished."""


def read_run(folder: Path) -> dict[str, Any]:
    """In format 1, `general` is the model that is now `general-1`."""
    content = read_json(folder / RUN)
    if content.get("format") not in (1, FORMAT):
        raise InputError(f"{folder} has format {content.get('format')}, and this release reads 1 and 2. Upgrade it.")
    if content["format"] == 1 and content.get("base") in (GENERAL, GENERAL_1):
        return content | {"base": GENERAL_1, "settings": content["settings"] | {"base": wheel_model(GENERAL_1)}}
    return content | {"base": stored_base(content.get("base"))}


def knows_general_1_as_general(folder: Path) -> bool:
    run = read_run(folder) if (folder / RUN).exists() else {}
    return (run.get("format"), run.get("base")) == (1, GENERAL_1)


def stage_folder(run: Path, number: int, name: str) -> Path:
    return run / STAGES / f"{number:02}-{name}"


def own_output(run: Path, marker: str) -> Path | None:
    """The folder of the run's last finished stage that holds `marker`."""
    return next((folder for folder in reversed(holding(run, marker)) if (folder / RESULT).exists()), None)


def find_output(model: PathLike, marker: str) -> Path | None:
    """The same, from the run that `model` belongs to, or else from the runs that it started from."""
    return next(filter(None, (own_output(run, marker) for run, _ in _lineage(Path(model)))), None)


def first_base(model: PathLike) -> str | None:
    """The model outside any run that this one descends from. None if it began from scratch."""
    return [str(model), *(base for _, base in _lineage(Path(model)))][-1]


def policy_folder(model: PathLike) -> Path:
    """For a run, the folder of its latest policy, finished or not. Any other folder as it is."""
    folder = Path(model)
    if not (folder / RUN).exists():
        return folder
    base, begun = read_run(folder)["base"], holding(folder, POLICY)
    if saved := [stage for stage in begun if saved_steps(stage)]:
        return saved[-1]
    if begun or base is None:
        raise InputError(f"{folder} has no checkpoint yet. Wait for one, or run its training command again.")
    if base in IN_WHEEL:  # A folder is stored by its whole path.
        return IN_WHEEL[base]
    if not Path(base).is_dir():
        raise InputError(f"{folder} trained no policy of its own, and its base, {base}, is gone. Give that model.")
    return policy_folder(base)


def holding(run: Path, marker: str) -> list[Path]:
    """The run's own stages that hold `marker`, finished or not."""
    return [folder for folder in children(run / STAGES) if (folder / marker).exists()]


def _lineage(folder: Path) -> Iterator[tuple[Path, str | None]]:
    """Each run, newest first, and what it started from."""
    run = absolute(folder).parent.parent if absolute(folder).parent.name == STAGES else folder
    if (run / RUN).exists():
        yield run, (base := read_run(run)["base"])
        if base and base not in IN_WHEEL:
            yield from _lineage(Path(base))
