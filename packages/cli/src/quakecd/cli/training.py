"""The commands that make a model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from quakecd.cli import output
from quakecd.cli.options import (
    After,
    AsJson,
    Bands,
    Before,
    ChangeValues,
    IgnoreValues,
    Init,
    Labelled,
    Labels,
    LabelsOn,
    Nodata,
    Overrides,
    Recipe,
    Register,
    Resolution,
    Unchanged,
    one_of,
    single_pair,
)


def demo(
    overrides: Overrides = None,
    folder: Annotated[Path, Option("--output", "-o", help="The folder to write, or to go on with.")] = Path("demo"),
    as_json: AsJson = False,
) -> None:
    """See it all work in a few minutes, with no data and no download: generate scenes, train, predict and report."""
    from quakecd.train.workflows.demo import demo

    with output.clear_errors():
        result = demo(folder, overrides or ())
    output.show(result, as_json, _describe_demo)


def train(
    recipe: Recipe,
    run: Annotated[str, Option("--output", "-o", metavar="RUN", help="The run folder to write, or to go on with.")],
    overrides: Overrides = None,
    data: Annotated[
        str | None, Option(metavar="PATH", help="A corpus, or a data set's folder, zip file or CSV manifest.")
    ] = None,
    init: Init = None,
    find: Annotated[
        str | None, Option(metavar="TARGET", help="What a data set's labels mark: buildings, any, or your own words.")
    ] = None,
    before: Before = None,
    after: After = None,
    labels: Labels = None,
    labelled: Labelled = None,
    bands: Bands = None,
    resolution: Resolution = None,
    nodata: Nodata = None,
    change_values: ChangeValues = None,
    ignore_values: IgnoreValues = None,
    unchanged: Unchanged = None,
    register: Register = None,
    labels_on: LabelsOn = None,
    wandb: Annotated[
        str | None, Option(metavar="PROJECT", help="Log to this Weights & Biases project. Needs the wandb extra.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train a model by a recipe."""
    from quakecd.train import WandbCallback, train

    with output.clear_errors():
        result = train(
            recipe,
            one_of("--data", data, single_pair(before, after, labels, labelled)),
            run,
            init=init,
            find=find,
            overrides=overrides or (),
            bands=bands,
            resolution=resolution,
            nodata=nodata,
            change_values=change_values or (),
            ignore_values=ignore_values or (),
            unchanged=unchanged,
            register=register,
            labels_on=labels_on,
            callbacks=[WandbCallback(project=wandb)] if wandb else [],
        )
    output.show(result, as_json, _describe_run)


def plan(
    recipe: Recipe,
    accelerator: Annotated[str, Option(help="A chip and a number, as in v5e-64 or h100-8.")],
    overrides: Overrides = None,
    data: Annotated[
        str | None, Option(metavar="PATH", help="A corpus or a data set, for its number of images and longest prompt.")
    ] = None,
    slices: Annotated[int, Option(min=1, help="The TPU slices that those devices are divided into.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Say whether a recipe fits an accelerator, without the accelerator or the weights."""
    from quakecd.train.workflows.plan import plan

    with output.clear_errors():
        result = plan(recipe, accelerator, overrides or (), data, slices)
    output.show(result, as_json, _describe_plan)


def export(
    run: Annotated[str, Argument(help="A run folder.")],
    folder: Annotated[str, Option("--output", "-o", metavar="PATH", help="The folder to write.")],
    as_json: AsJson = False,
) -> None:
    """Write a trained model as a Hugging Face folder."""
    from etils import epath

    from quakecd.train.inference.export import export

    with output.clear_errors():
        result = export(epath.Path(run), epath.Path(folder))
    output.show(result, as_json, lambda result: f"The model is in {result['output']}, in {result['dtype']}.")


def _describe_demo(result: dict[str, Any]) -> str:
    return (
        f"{_describe_run(result)}\n"
        f"On {result['images']} scenes that it never saw, its F1 is {result['accumulated']['f1']:.2%}. "
        f"Open {result['page']}."
    )


def _describe_run(result: dict[str, Any]) -> str:
    lines = [f"{'stage':12}{'steps':>8}{'seconds':>9}  on validation"]
    for name, stage in result["stages"].items():
        lines.append(f"{name:12}{stage['steps']:8}{stage['seconds']:9.0f}  {_outcome(stage)}")
    return "\n".join([*lines, *_gain(list(result["stages"].values())), f"The model is in {result['run']}."])


def _gain(stages: list[dict[str, Any]]) -> list[str]:
    if not (scored := [stage for stage in stages if "f1" in stage and "f1" in stage.get("start", {})]):
        is_scored = any(stage.get("start") for stage in stages)
        return [] if is_scored else ["No window was held out, so it is not known whether training helped."]
    if scored[-1].get("true_change") == 1:  # To mark more could only raise F1.
        return ["No held-out ground is labelled as unchanged, so it is not known whether training helped."]
    start, end = (round(100 * f1, 2) for f1 in (scored[0]["start"]["f1"], scored[-1]["f1"]))
    if end == start:
        return [f"Training did not help: on the windows that were held out, F1 in percent is still {start:.2f}."]
    verdict = "Training helped" if end > start else "Training did not help"
    return [f"{verdict}: on the windows that were held out, F1 in percent went from {start:.2f} to {end:.2f}."]


def _describe_plan(result: dict[str, Any]) -> str:
    stages = result["stages"].values()
    rows = {"GiB a device": list(result["stages"])}
    rows |= {part: [f"{stage['bytes'][part] / 2**30:.2f}" for stage in stages] for part in next(iter(stages))["bytes"]}
    rows["fits"] = ["yes" if stage["fits"] else "no" for stage in stages]
    rows["TFLOPs a step"] = [f"{stage['flops_per_step'] / 1e12:.4g}" for stage in stages]
    rows["least seconds"] = [f"{stage['seconds_per_step']:.3g}" for stage in stages]
    rows["mostly in"], rows["bound by"] = (
        [stage["bound_by"][key] for stage in stages] for key in ("phase", "resource")
    )
    rows["samples from"] = [stage["sampling_weights"] if "sampling" in stage["seconds"] else "" for stage in stages]
    inference = result["inference"]
    mesh, inference_mesh = (
        ", ".join(f"{axis} {size}" for axis, size in of["mesh"].items()) for of in (result, inference)
    )
    lines = [f"{result['accelerator']} as {mesh}, counting on {result['usable_bytes'] / 2**30:.1f} GiB a device."]
    lines += [f"{title.replace('_', ' '):14}" + "".join(f"{cell:>13}" for cell in row) for title, row in rows.items()]
    verdict = "fits" if inference["fits"] else "does not fit"
    size = inference["bytes"]["total"] / 2**30
    lines.append(f"Inference {verdict}, as {inference_mesh} on each host: {size:.1f} GiB a device.")
    if result["fits"] and result["would_gather"]:
        lines.append(f"Sampling gathers weights for every token. It would not with: {' '.join(result['would_gather'])}")
    if result["fits"]:
        return "\n".join([*lines, "It fits, with every answer as long as its budgets allow."])
    if result["would_fit"]:
        return "\n".join([*lines, f"It does not fit. It would with: {' '.join(result['would_fit'])}"])
    return "\n".join([*lines, "No mesh fits. Use more devices, LoRA, or smaller batches or budgets."])


def _outcome(stage: dict[str, Any]) -> str:
    for key, title in (("f1", "F1"), ("head_f1", "leaf head's F1"), ("accuracy", "accuracy")):
        if key in stage:
            return f"{title} {stage[key]:.2%}"
    return f"(mined {stage['pairs']} training pairs)" if "pairs" in stage else "not scored"


COMMANDS = (demo, plan, train, export)
