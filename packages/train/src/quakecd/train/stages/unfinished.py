"""Telling the user that a run's model is not the one that its recipe will end with."""

import pydantic
from etils.epath import Path, PathLike

from quakecd.train.checkpoints import run_folder
from quakecd.train.stages import StageSettings, build
from quakecd.train.stages.job import Artifact


def note_on_stage(model: PathLike) -> str | None:
    """A warning, if `model` is a run whose last stage that trains a policy is missing or unfinished."""
    if not (Path(model) / run_folder.RUN).exists():
        return None
    settings = run_folder.read_run(Path(model))["settings"]
    stages = pydantic.TypeAdapter(dict[str, StageSettings]).validate_python(settings["stages"])
    trained = [
        run_folder.stage_folder(Path(model), number, name)
        for number, name in enumerate(settings["stage_order"], 1)
        if stages[name].steps != 0 and build(stages[name]).makes is Artifact.POLICY
    ]
    loaded = run_folder.policy_folder(model)
    if not trained or (loaded == trained[-1] and (loaded / run_folder.RESULT).exists()):
        return None
    return f"warning: {model} has not finished its stage {trained[-1].name}, so the model is the one in {loaded}."
