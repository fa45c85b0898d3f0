"""What a run makes of a corpus's sources: the target that each teaches, and how often each is drawn."""

import statistics

from quakecd.data.corpus.metadata import BUILDINGS
from quakecd.data.corpus.storage import Corpus
from quakecd.data.errors import InputError
from quakecd.train.policy.targets import Target
from quakecd.train.training.monitor import report
from quakecd.train.workflows.recipe import Recipe


def with_targets(recipe: Recipe, corpus: Corpus, find: str | None = None) -> tuple[Recipe, dict[str, int]]:
    """The recipe with the corpus's targets after its own, and the number of each source's target.

    `find` names that of the sources which have none.
    """
    if find and all(each.target not in (None, find) for each in corpus.sources.values()):
        raise InputError(f"{corpus.folder} names its own targets, and {find!r} is not one. Leave out --find.")
    targets, named = (
        {each.name: each for each in recipe.targets},
        {n: each.target or find for n, each in corpus.sources.items()},
    )
    if not targets and not any(named.values()):
        return recipe, dict.fromkeys(named, 0)
    default, training = next(iter(targets), BUILDINGS), corpus.training("all")
    if unnamed := [source for source, target in named.items() if not target]:
        report(
            f"The labels of {', '.join(unnamed)} are taught as --find {default}. If they mark more or less, name them."
        )
    names = {source: target or default for source, target in named.items()}
    for name in sorted({names[entry.source] for entry in training}, key=lambda name: (name != BUILDINGS, name)):
        meanings = [corpus.sources[entry.source] for entry in training if names[entry.source] == name]
        sizes, old = [each.pixel_size for each in meanings if each.pixel_size], targets.get(name, Target(name=name))
        size = statistics.median_low(sizes) if sizes else recipe.resolution or old.pixel_size
        targets[name] = Target(name=name, kinds=old.kinds or any(each.kind for each in meanings), pixel_size=size)
    if untaught := [source for source, name in names.items() if name not in targets]:
        raise InputError(f"{untaught[0]} is labelled for {names[untaught[0]]!r}, which no training window teaches.")
    return recipe.replace(targets=tuple(targets.values())), {s: list(targets).index(name) for s, name in names.items()}


def require_weighted(recipe: Recipe, corpus: Corpus) -> None:
    """A recipe weights every source that has training windows, or none."""
    present = dict.fromkeys(entry.source for entry in corpus.training("all"))
    if recipe.sources and (recipe.sources.keys() != present.keys() or not any(recipe.sources.values())):
        raise InputError(
            f"The recipe weights the sources {', '.join(recipe.sources)}, and the corpus trains on "
            f"{', '.join(present)}. Give each of those a weight, not all 0; or set sources={{}} to draw all alike."
        )
