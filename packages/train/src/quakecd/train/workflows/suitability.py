"""Whether a corpus suits a recipe, told before the first stage starts."""

from quakecd.data.errors import InputError
from quakecd.data.traces import template
from quakecd.train.training.data import TrainingData
from quakecd.train.training.monitor import report
from quakecd.train.workflows.recipe import Recipe

CHANGED_EXAMPLES = 10_000
"""About what a plain decoder needs to learn where it is in a mask. Until then its loss lies on a plateau."""


def require_suitable(recipe: Recipe, data: TrainingData, *, is_tuned: bool) -> None:
    """Refuses a corpus that the recipe cannot use, and says what the run will train on."""
    corpus = data.corpus
    if corpus.side != recipe.dialect.window:
        raise InputError(f"{corpus.folder} has windows of {corpus.side} px. Set dialect.window to that.")
    for name, job in recipe.jobs.items():
        if data.has_reviews and not job.takes_reviews:
            raise InputError(
                f"stages.{name} needs labels for whole windows, and a review leaves ground unknown. "
                f"Use the recipe tune, or set stages.{name}.steps=0."
            )
        if job.reads and not data.training(job.reads):
            raise InputError(
                f"The data has no training window in the subset {job.reads!r}, which stages.{name} reads. "
                f"Give more training data, or set stages.{name}.subset=all."
            )
    validation = sum(entry.split == "val" for entry in corpus.entries)
    report(
        f"{len(data.training('sft'))} windows for SFT, {len(data.training('rl'))} for RL and {validation} for "
        f"validation; {len(corpus.manifest['dropped'])} dropped as leaks or noise"
    )
    templated = sum(data.traces[entry.id].origin == template.ORIGIN for entry in data.training("all"))
    if templated and any(job.expects_teacher for job in recipe.jobs.values()):
        report(
            f"warning: {templated} training traces are the template's, and the paper's came from a teacher "
            "model. See `quakecd corpus --teacher`."
        )
    seen = sum(job.changed_examples(data.training(job.reads)) for job in recipe.jobs.values() if job.reads)
    if 0 < seen < CHANGED_EXAMPLES / 2 and not (is_tuned or recipe.tiles.used_in_decoding):
        report(
            f"warning: SFT will show about {seen:,.0f} masks that are not empty. A decoder with no tile options needs "
            f"about {CHANGED_EXAMPLES:,} to learn where it is in a mask, so expect it to mark nothing. Raise its "
            "stages' steps or focus, or start from the recipe `plain` or `nano`."
        )
