"""Claiming a run folder: a new one, or one that the same run left unfinished."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from etils.epath import Path

from quakecd.data.corpus.storage import TRACES, Corpus
from quakecd.data.errors import InputError, listing
from quakecd.train.checkpoints import run_folder, saving
from quakecd.train.checkpoints.lock import LOCK, locked
from quakecd.train.distributed import hosts
from quakecd.train.distributed.folders import PARTIAL, children, write_json, write_whole
from quakecd.train.stages.job import Objective
from quakecd.train.training.trackers import RUN_ID
from quakecd.train.workflows.recipe import Recipe

RECIPE = "recipe.toml"
_MAY_CHANGE = {
    "mesh",
    "save_seconds",
    "cache_features",
    "workers",
    "remat",
    "keep_products",
    "attention",
    "logit_chunk",
    "sampling_weights",
    "unroll_decoding",
    "tokens_per_pass",
    "microbatches",
    "profile",
    "instruction_tokens",  # A run that has begun keeps its own.
}
"""Keys that fit a run to its machines, and change nothing that it learns."""
_NOT_KEYS = ("stage_order", "rewards", "loss", "advantages")
"""What else a run stores among its settings."""


@contextlib.contextmanager
def claimed(folder: Path, recipe: Recipe, objective: Objective) -> Iterator[None]:
    """Holds the folder against a second run. If the run fails before any stage begins, nothing is left."""
    with contextlib.ExitStack() as stack:

        def claim() -> None:
            saving.require_plain_path(folder)
            _require_run_or_unused(folder)
            was_there = folder.exists()
            stack.enter_context(locked(folder))
            stack.callback(_remove_if_not_begun, folder, was_there)
            _record(folder, recipe, objective)

        hosts.on_lead(claim)
        yield


def require_same_corpus(folder: Path, corpus: Corpus, find: str | None = None) -> None:
    """Notes the corpus at the start, and refuses another later."""
    traces = hashlib.sha256((corpus.folder / TRACES).read_bytes()).hexdigest()
    now = {"tiles": len(corpus.entries), "fingerprint": corpus.manifest["fingerprint"], "traces_sha256": traces}
    now |= {"find": find} if find else {}
    run = run_folder.read_run(folder)
    _refuse_differences(folder, "other data", {"corpus": run.get("corpus", now)}, {"corpus": now})
    write_json(folder / run_folder.RUN, run | {"corpus": now})


def stored_recipe(folder: Path) -> Recipe:
    """Read again as a recipe, so that a key added by a later release stands at its default."""
    stored = run_folder.read_run(folder)["settings"]
    stages = {name: stored["stages"][name] for name in stored["stage_order"]}
    return Recipe.from_dict(
        {key: stored[key] for key in stored if key not in _NOT_KEYS} | {"stages": stages}, f"of {folder}"
    )


def identity(recipe: Recipe) -> dict[str, Any]:
    """Its keys, less what a later release or a tuned base may spell otherwise to the same effect."""
    return recipe.to_dict() | {
        "images": recipe.policy.images,
        "wording": recipe.policy.wording,
        "targets": [it.name for it in recipe.targets],
    }


def _name_of(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def _require_run_or_unused(folder: Path) -> None:
    foreign = [path for path in children(folder) if path.name != LOCK and not path.name.endswith(PARTIAL)]
    if not (folder / run_folder.RUN).exists() and (foreign or folder.is_file()):
        raise InputError(f"{folder} already exists, and is not a run. Remove it, or choose another output.")


def _record(folder: Path, recipe: Recipe, objective: Objective) -> None:
    functions = {
        name: _name_of(it) for name, it in (("loss", objective.loss), ("advantages", objective.advantages)) if it
    }
    given = {
        "stage_order": list(recipe.stages),
        "rewards": {it.name: it.weight for it in objective.rewards},
    } | functions
    if (folder / run_folder.STAGES).exists():
        stored = run_folder.read_run(folder)["settings"]
        earlier = identity(stored_recipe(folder)) | {key: stored[key] for key in _NOT_KEYS if key in stored}
        _refuse_differences(folder, "another recipe", earlier, identity(recipe) | given)
    else:
        settings = recipe.to_dict() | given
        write_json(folder / run_folder.RUN, {"format": run_folder.FORMAT, "base": recipe.base, "settings": settings})
    write_whole(folder / RECIPE, recipe.to_toml().encode())


def _refuse_differences(folder: Path, what: str, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    was, wanted = dict(_flat(earlier)), dict(_flat(now))
    changed = [key for key in was | wanted if was.get(key) != wanted.get(key)]
    if changed := [key for key in changed if key[0] not in _MAY_CHANGE and key[-1] not in _MAY_CHANGE]:
        lines = [f"{'.'.join(key)} was {was.get(key, 'unset')}, and is {wanted.get(key, 'unset')}" for key in changed]
        raise InputError(
            f"{folder} was begun with {what}. Put that back to go on, or choose another output:{listing(lines)}"
        )


def _flat(tree: Mapping[str, Any], prefix: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in tree.items():
        yield from _flat(value, (*prefix, key)) if isinstance(value, Mapping) else [((*prefix, key), value)]


def _remove_if_not_begun(folder: Path, was_there: bool) -> None:
    if not (folder / run_folder.STAGES).exists():
        for name in (RECIPE, RUN_ID, run_folder.RUN, LOCK):
            (folder / name).unlink(missing_ok=True)
        if not was_there and folder.is_dir() and not children(folder):  # In a bucket it went with its last file.
            folder.rmdir()
