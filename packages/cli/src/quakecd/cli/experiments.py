"""The commands that study a model."""

import functools
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from quakecd.cli import output, summaries
from quakecd.cli.options import (
    After,
    AsJson,
    Bands,
    Before,
    ChangeValues,
    Find,
    IgnoreValues,
    Init,
    Labelled,
    Labels,
    LabelsOn,
    Model,
    Nodata,
    NoRefine,
    NoRegister,
    Recipe,
    Resolution,
    Unchanged,
    one_of,
    single_pair,
)
from quakecd.cli.predicting import FirstImage, LaterImage, Overlap, PaperProtocol, Prompt, Threshold
from quakecd.data.errors import InputError
from quakecd.data.io.options import ReadOptions
from quakecd.data.work import tell_nobody, tell_stderr, with_progress

RERANKER = "cross-encoder/nli-MiniLM2-L6-H768"
_DATA = "A corpus, or a data set's folder, zip file or CSV manifest."


def evaluate(
    report: Annotated[Path, Option("--output", "-o", help="A folder for the page and the JSON, or NAME.html.")],
    data: Annotated[str | None, Argument(help=_DATA)] = None,
    model: Annotated[
        list[str] | None,
        Option(
            help="As for predict. Give it again to compare the last model with the others.  "
            "[default: general, or none if there are --predictions]"
        ),
    ] = None,
    find: Find = None,
    prompt: Prompt = None,
    no_refine: NoRefine = False,
    threshold: Threshold = None,
    overlap: Overlap = None,
    paper_protocol: PaperProtocol = False,
    samples: Annotated[
        int, Option(min=1, max=64, help="Sample so many answers, and keep the mask that overlaps most with the rest.")
    ] = 1,
    predictions: Annotated[
        list[str] | None,
        Option(
            metavar="PATH[@REPRESENTATION]",
            help="Another method's masks, or its raw answers as .jsonl. The representation is pixels, flat, or one "
            "like leaf8 or leaf4-compact-cover0.5. Repeatable.",
        ),
    ] = None,
    split: Annotated[
        str | None, Option(help="train, val, test or all.  [default: test, or all if the data is not divided]")
    ] = None,
    keep_leaks: Annotated[
        bool, Option("--keep-leaks", help="Also score ground that a model trained on, as --split train does.")
    ] = False,
    reranker: Annotated[str, Option(help=f"A cross-encoder to score the traces, such as {RERANKER}.")] = "none",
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
    no_register: NoRegister = False,
    labels_on: LabelsOn = None,
    as_json: AsJson = False,
) -> None:
    """Score and compare models and other methods' predictions, and write a report."""
    from quakecd.eval.methods import Method
    from quakecd.eval.report import evaluate_files
    from quakecd.eval.reranker import Reranker
    from quakecd.maps.windows import choose_protocol
    from quakecd.train.distributed import hosts

    def load(name: str | None) -> Method:
        from quakecd.train.inference.evaluation import load_method

        return load_method(name, samples, find, prompt, refine=not no_refine, options=mask_options)

    names: list[str | None] = [*model] if model else [] if predictions else [None]
    loaders = [functools.partial(load, name) for name in names]
    with output.clear_errors():
        if samples > 1 and not names:
            raise InputError("--samples needs a model to sample from. Add --model.")
        hosts.join()
        options = ReadOptions.parse(
            bands,
            resolution,
            nodata,
            change_values,
            ignore_values,
            unchanged,
            False if no_register else None,
            labels_on,
        )
        options, mask_options = choose_protocol(
            options, threshold=threshold, overlap=overlap, refine=not no_refine, paper_protocol=paper_protocol
        )
        result = evaluate_files(
            one_of("DATA", _data_path(data) if data else None, single_pair(before, after, labels, labelled)),
            report,
            load=loaders[-1] if loaders else None,
            load_others=loaders[:-1],
            predictions=predictions or (),
            split=split,
            keep_leaks=keep_leaks,
            rerank=None if reranker == "none" else Reranker(reranker),
            options=options.for_model(None, find),
            track=with_progress,
            tell=tell_stderr if hosts.is_lead() else tell_nobody,
            team=hosts.team(),
        )
    output.show(result, as_json, summaries.describe_evaluation)


def explain(
    before: FirstImage,
    page: Annotated[Path, Option("--output", "-o", help="The page to write (.html).")],
    after: LaterImage = None,
    model: Model = None,
    find: Find = None,
    prompt: Prompt = None,
    no_refine: NoRefine = False,
    threshold: Threshold = None,
    overlap: Overlap = None,
    paper_protocol: PaperProtocol = False,
    bands: Bands = None,
    resolution: Resolution = None,
    nodata: Nodata = None,
    no_register: NoRegister = False,
    as_json: AsJson = False,
) -> None:
    """Show where a model looks as it writes each token of a mask."""
    from quakecd.eval.explain import explain_files
    from quakecd.maps.windows import choose_protocol
    from quakecd.train.inference.predictor import Explainer

    with output.clear_errors():
        options, mask_options = choose_protocol(
            ReadOptions.parse(
                bands=bands, resolution=resolution, nodata=nodata, register=False if no_register else None
            ),
            threshold=threshold,
            overlap=overlap,
            refine=not no_refine,
            paper_protocol=paper_protocol,
        )
        load = functools.partial(Explainer.load, model, find, prompt, refine=not no_refine)
        result = explain_files(load, before, after, page, options, with_progress, tell_stderr, mask_options)
    output.show(result, as_json, summaries.describe_attention)


def calibrate(
    model: Annotated[str, Argument(help="A run or an export; or, with -o, `general`, `levir` or a name on the Hub.")],
    data: Annotated[list[str], Argument(help=f"{_DATA} Its val split is read, or all of it if it is not divided.")],
    copy: Annotated[
        Path | None, Option("--output", "-o", help="Write a calibrated copy here, and leave the model as it is.")
    ] = None,
    find: Find = None,
    prompt: Prompt = None,
    bands: Bands = None,
    resolution: Resolution = None,
    nodata: Nodata = None,
    change_values: ChangeValues = None,
    ignore_values: IgnoreValues = None,
    unchanged: Unchanged = None,
    no_register: NoRegister = False,
    as_json: AsJson = False,
) -> None:
    """Fit a model's confidence to how often it is right, on labelled scenes that it did not train on."""
    from quakecd.train.inference.calibrating import calibrate

    with output.clear_errors():
        register = False if no_register else None
        options = ReadOptions.parse(bands, resolution, nodata, change_values, ignore_values, unchanged, register)
        sources = [_data_path(each) for each in data]
        result = calibrate(
            model, sources, copy, find=find, prompt=prompt, options=options, track=with_progress, tell=tell_stderr
        )
    output.show(result, as_json, summaries.describe_calibration)


def sweep(
    recipe: Recipe,
    settings: Annotated[
        list[str],
        Argument(
            metavar="KEY=A,B,C...",
            help="Recipe keys and their values. KEY:KEY=A:B,C:D moves keys together. One value holds for every run.",
        ),
    ],
    data: Annotated[str, Option(metavar="PATH", help=_DATA)],
    folder: Annotated[Path, Option("--output", "-o", help="The folder to write, or an earlier sweep's to resume.")],
    init: Init = None,
    split: Annotated[str, Option(help="What to score on. Choose on val; test is for reporting.")] = "val",
    reranker: Annotated[str, Option(help="A cross-encoder to score the traces, or none.")] = RERANKER,
    bands: Bands = None,
    resolution: Resolution = None,
    nodata: Nodata = None,
    change_values: ChangeValues = None,
    ignore_values: IgnoreValues = None,
    unchanged: Unchanged = None,
    as_json: AsJson = False,
) -> None:
    """Train and score a run for each combination of values, and write a table and a plot."""
    from quakecd.train.workflows.sweep import sweep

    with output.clear_errors():
        options = ReadOptions.parse(bands, resolution, nodata, change_values, ignore_values, unchanged)
        result = sweep(
            recipe,
            _data_path(data),
            folder,
            settings,
            init=init,
            split=split,
            reranker=None if reranker == "none" else reranker,
            options=options,
        )
    output.show(result, as_json, summaries.describe_sweep)


def _data_path(text: str) -> Any:
    """pathlib would read gs://b/corpus as a folder named `gs:`."""
    from etils import epath

    return epath.Path(text) if "://" in text else Path(text)


COMMANDS = (evaluate, explain, calibrate, sweep)
