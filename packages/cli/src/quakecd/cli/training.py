"""The commands that make a model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from quakecd.cli import output
from quakecd.cli.options import AsJson, ChangeValues


def train(
    recipe: Annotated[str, Argument(help="nano, qwen-2b-lora, paper, or a TOML file.")],
    data: Annotated[Path, Option(help="A corpus, or a data set's folder, zip file or CSV manifest.")],
    run: Annotated[Path, Option("--output", "-o", help="The run folder to write.")],
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Recipe keys to change.")] = None,
    init: Annotated[str | None, Option(help="Start from this run, Hugging Face folder or Hub name.")] = None,
    change_values: ChangeValues = None,
    as_json: AsJson = False,
) -> None:
    """Train a model by a recipe."""
    from quakecd.train import train

    with output.clear_errors():
        result = train(recipe, data, run, init=init, overrides=overrides or (), change_values=change_values or ())
    output.show(result, as_json, _describe_run)


def export(
    run: Annotated[Path, Argument(help="A run folder.")],
    folder: Annotated[Path, Option("--output", "-o", help="The folder to write.")],
    as_json: AsJson = False,
) -> None:
    """Write a trained model as a Hugging Face folder."""
    from quakecd.train.pipeline.export import export

    with output.clear_errors():
        result = export(run, folder)
    output.show(result, as_json, lambda result: f"The model is in {result['output']}, in {result['dtype']}.")


def _describe_run(result: dict[str, Any]) -> str:
    lines = [f"{'stage':12}{'steps':>8}{'seconds':>9}  on validation"]
    for name, stage in result["stages"].items():
        lines.append(f"{name:12}{stage['steps']:8}{stage['seconds']:9.0f}  {_outcome(stage)}")
    return "\n".join([*lines, f"The model is in {result['run']}."])


def _outcome(stage: dict[str, Any]) -> str:
    for key, title in (("f1", "F1"), ("head_f1", "leaf head's F1"), ("accuracy", "accuracy")):
        if key in stage:
            return f"{title} {100 * stage[key]:.2f}"
    return f"(mined {stage['pairs']} training pairs)" if "pairs" in stage else "not scored"


COMMANDS = (train, export)
