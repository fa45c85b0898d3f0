"""What a run makes of a corpus: its number of images, the target that each window teaches, and sources' weights."""

import collections
import dataclasses
import statistics
from collections.abc import Sequence

from quakecd.data.corpus.metadata import BUILDINGS
from quakecd.data.corpus.storage import Corpus, Entry
from quakecd.data.errors import InputError
from quakecd.train.policy.targets import PROMPTED, Target, target_index
from quakecd.train.training.monitor import report
from quakecd.train.workflows.recipe import Recipe

MOST_EXAMPLES = 8


def with_targets(recipe: Recipe, corpus: Corpus, find: str | None = None) -> tuple[Recipe, dict[str, int]]:
    """The recipe with the corpus's targets after its own, and the index of each source's target.

    `find` names that of the sources which have none. Windows with a prompt of their own teach PROMPTED instead.
    """
    if recipe.base and recipe.images not in (None, corpus.images):
        report(f"The data has {corpus.images} image(s) a window, so the targets of {recipe.base} are not kept.")
        recipe = recipe.replace(targets=())
    recipe, training = recipe.replace(images=corpus.images), corpus.training("all")
    known = {each.name: each for each in recipe.targets}
    named = {entry.source: corpus.sources[entry.source].target for entry in corpus.entries if entry.prompt is None}
    if find and all(target not in (None, find) for target in named.values()):
        raise InputError(
            f"{corpus.folder} names its own targets or prompts, and {find!r} is not one. Leave out --find."
        )
    if not (known or find or any(named.values()) or any(entry.prompt for entry in corpus.entries)):
        return recipe, dict.fromkeys(named, 0)

    default = recipe.targets[target_index(recipe.targets, None)].name if known else BUILDINGS
    default = find or (BUILDINGS if default == PROMPTED else default)
    if not find and (unnamed := [source for source, target in named.items() if not target]):
        report(
            f"The labels of {', '.join(unnamed)} are taught as --find {default}. If they mark more or less, name them."
        )
    names = {source: target or default for source, target in named.items()}
    taught = collections.defaultdict(list)
    for entry in training:
        taught[PROMPTED if entry.prompt else names[entry.source]].append(entry)
    order = sorted(taught, key=lambda name: (name != BUILDINGS, name == PROMPTED, name))
    targets = known | {
        name: _taught(known.get(name, Target(name=name)), taught[name], corpus, recipe) for name in order
    }
    wanted = names | {entry.source: PROMPTED for entry in corpus.entries if entry.prompt and PROMPTED not in targets}
    if untaught := next((source for source, name in wanted.items() if name not in targets), None):
        what = "has prompts" if wanted[untaught] == PROMPTED else f"is labelled for {wanted[untaught]!r}"
        raise InputError(f"{untaught} {what}, which no training window teaches.")
    return recipe.replace(targets=_with_default(targets, order)), {s: [*targets].index(it) for s, it in names.items()}


def _taught(target: Target, entries: Sequence[Entry], corpus: Corpus, recipe: Recipe) -> Target:
    sources = [corpus.sources[entry.source] for entry in entries]
    sizes = [each.pixel_size for each in sources if each.pixel_size]
    prompts = collections.Counter(entry.prompt for entry in entries if entry.prompt)
    size = statistics.median_low(sizes) if sizes else recipe.resolution or target.pixel_size
    is_seen_alike = size == target.pixel_size and not (corpus.profile and corpus.profile.resolution)
    return dataclasses.replace(
        target,
        kinds=target.kinds or any(each.kind for each in sources),
        pixel_size=size,
        pixel_range=target.pixel_range if is_seen_alike else None,
        examples=tuple(dict.fromkeys([*dict(prompts.most_common(MOST_EXAMPLES)), *sorted(prompts, key=len)[-1:]])),
    )


def _with_default(targets: dict[str, Target], taught: Sequence[str]) -> tuple[Target, ...]:
    """A model looks for what it was just taught, unless its default is among those already."""
    each = tuple(targets.values())
    if not taught or each[target_index(each, None)].name in taught:
        return each
    return tuple(dataclasses.replace(target, default=target.name == taught[0]) for target in each)


def note_unknown_targets(recipe: Recipe) -> None:
    """No refusal, since one recipe serves corpora that teach only some of its targets."""
    named = {*recipe.tiles.named_targets, *(name for job in recipe.jobs.values() for name in job.named_targets)}
    known = [target.name for target in recipe.targets]
    if unknown := sorted(named - {*known}):
        report(
            f"The recipe has settings for {', '.join(unknown)}, to no effect. "
            f"The model's targets are: {', '.join(known) or 'unnamed'}."
        )


def require_weighted(recipe: Recipe, corpus: Corpus) -> None:
    """A recipe weights every source that has training windows, or none."""
    present = dict.fromkeys(entry.source for entry in corpus.training("all"))
    if recipe.sources and (present.keys() - recipe.sources.keys() or not any(map(recipe.sources.get, present))):
        raise InputError(
            f"The recipe weights the sources {', '.join(recipe.sources)}, and the corpus trains on "
            f"{', '.join(present)}. Give each of those a weight, not all 0; or set sources={{}} to draw all alike."
        )
    if absent := [name for name in recipe.sources if name not in present]:
        report(f"The corpus has no training window of {', '.join(absent)}, so the other sources take that share.")
