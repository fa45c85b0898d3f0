"""The commands that study a model."""

import functools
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
from quakecd.cli.tables import percent, table
from quakecd.data.errors import InputError
from quakecd.data.io.options import ReadOptions
from quakecd.data.work import tell_nobody, tell_stderr, with_progress

RERANKER = "cross-encoder/nli-MiniLM2-L6-H768"
MOST_PROMPTS, PROMPT_WIDTH = 20, 60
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
    output.show(result, as_json, _describe_evaluation)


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
    output.show(result, as_json, _describe_attention)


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
    output.show(result, as_json, _describe_calibration)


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
    output.show(result, as_json, _describe_sweep)


def _data_path(text: str) -> Any:
    """pathlib would read gs://b/corpus as a folder named `gs:`."""
    from etils import epath

    return epath.Path(text) if "://" in text else Path(text)


def _describe_evaluation(result: dict[str, Any]) -> str:
    def row(method: dict[str, Any]) -> list[str]:
        windows = method["tiles"]
        interval = " to ".join(map(percent, windows["intervals"]["accumulated"]["f1"])) if windows["intervals"] else "-"
        scores = [percent(windows["accumulated"][name]) for name in ("precision", "recall", "f1")]
        others = windows["per_image"], windows["oracle"]["accumulated"], windows["normalised"]["accumulated"]
        return [method["name"], *scores, interval, *(percent(each["f1"]) for each in others)]

    titles = ["", "precision", "recall", "F1", "95% interval", "F1 per window", "oracle F1", "normalised"]
    lines = [table(titles, [row(method) for method in result["methods"]])]
    for method in result["methods"]:
        lines += [_describe_prompts(method)] if method["prompts"] else []
        if faults := [f"{n} {status}" for status, n in (method["statuses"] or {}).items() if n and status != "VALID"]:
            lines.append(f"Answers of {method['name']} that are not valid: {', '.join(faults)}.")
        if reranked := method["traces"] and method["traces"]["reranker"]:
            floor = "" if reranked["mismatched"] is None else f" ({reranked['mismatched']:.2f} if mismatched)"
            lines.append(f"The reranker gives the traces of {method['name']} {reranked['score']:.2f}{floor}.")
        if changed := method["captions"] and method["captions"]["changed"]:
            lines.append(
                f"Against the captions of windows with change, {method['name']} has BLEU-4 {changed['bleu_4']:.3f} "
                f"and CIDEr-D {changed['cider_d']:.3f} ({changed['mismatched']:.3f} if mismatched, and "
                f"{changed['constant']:.3f} for the best constant caption)."
            )
        if (agreement := method["traces"] and method["traces"]["agreement"]) and agreement["changed"] is not None:
            lines.append(
                f"Where the label is not empty, the traces of {method['name']} "
                f"have an agreement of {agreement['changed']:.1%}."
            )
    lines += [result["summary"], *filter(None, (each["no_interval"] for each in result["comparisons"][:1]))]
    scope = f"The split is {result['split']}. Scores are accumulated, in percent: {result['protocol']}."
    return "\n".join([*lines, scope, f"The report is {result['page']}, and its numbers are in {result['json']}."])


def _describe_prompts(method: dict[str, Any]) -> str:
    from quakecd.eval.summary import prompts_shown

    def row(title: str, scores: dict[str, float]) -> list[str]:
        return [title, *(percent(scores[name]) for name in ("precision", "recall", "f1", "iou"))]

    scores, shown = method["prompts"], prompts_shown(method, MOST_PROMPTS)
    # `repr` keeps a prompt's newlines and escape codes off the terminal.
    rows = [row(repr(text[:PROMPT_WIDTH]) + "..." * (len(text) > PROMPT_WIDTH), scores[text]) for text in shown]
    rows.append(row(f"mean of {len(scores):,} prompt(s)", method["prompt_mean"]))
    title = f"{method['name']} by prompt" + ", the best and the worst" * (len(shown) < len(scores))
    return table([title, "precision", "recall", "F1", "IoU"], rows)


def _describe_calibration(result: dict[str, Any]) -> str:
    def row(target: dict[str, Any]) -> list[str]:
        errors = (target[f"error_{key}"] for key in ("before", "after", "across_halves"))
        return [target["target"] or "-", str(target["scenes"]), *("-" if it is None else f"{it:.3f}" for it in errors)]

    titles = ["expected calibration error", "scenes", "before", "after", "across halves"]
    return (
        f"{table(titles, [row(target) for target in result['targets']])}\n"
        f"{result['model']} is calibrated. On other scenes like these, expect the error across halves."
    )


def _describe_attention(result: dict[str, Any]) -> str:
    rows = [
        [title, str(result[key]["tokens"]), percent(result[key]["share"])]
        for key, title in (("own_tile", "describe a tile"), ("own_tile_of_change", "mark something"))
    ]
    layers = [[str(number), *map(percent, heads)] for number, heads in enumerate(result["own_tile_by_head"] or (), 1)]
    by_head = table(["layer \\ head", *map(str, range(1, len(layers[0])))], layers) + "\n" if layers else ""
    return (
        f"{table(['tokens that', 'count', 'peak in their own tile, %'], rows)}\n{by_head}"
        f"{result['windows']} window(s); chance is {result['chance']:.2%}. The page is {result['page']}."
    )


def _describe_sweep(result: dict[str, Any]) -> str:
    columns = {"precision": "precision", "recall": "recall", "f1": "F1", "oracle_f1": "oracle F1"}
    columns |= {"normalised_f1": "normalised", "valid_share": "valid"}
    rows = [
        [
            *row["values"].values(),
            *(percent(row[key]) for key in columns),
            "-" if row["reranker"] is None else f"{row['reranker']:.2f}",
        ]
        for row in result["rows"]
    ]
    return (
        f"{table([*result['keys'], *columns.values(), 'reranker'], rows)}\n"
        f"{_describe_settings(result)}"
        f"Accumulated on the split {result['split']}. The table is {result['table']}, and the plot {result['plot']}."
    )


def _describe_settings(result: dict[str, Any]) -> str:
    if not (settings := result["settings_compared"]):
        return ""
    titles = {"precision": "precision", "recall": "recall", "f1": "F1", "normalised_f1": "normalised"}
    titles |= {"changed_reward": "R_q on change", "tokens": "tokens"}
    if any(row["reranker"] is not None for row in result["rows"]):
        titles |= {"changed_agreement": "agreement", "reranker": "reranker"}

    def cell(setting: dict[str, Any], key: str) -> str:
        scale = 1 if key in ("tokens", "reranker") else 100
        deviation, difference, ends = setting["deviation"], setting["difference"], setting["intervals"]
        text = f"{scale * setting['mean'][key]:.2f}" + (f" ± {scale * deviation[key]:.2f}" if deviation else "")
        text += f", {scale * difference[key]:+.2f}" if difference else ""
        return text + (" ({:+.2f} to {:+.2f})".format(*(scale * end for end in ends[key])) if ends else "")

    names = [",".join(setting["values"].values()) or "all" for setting in settings]
    rows = [[title, *(cell(setting, key) for setting in settings)] for key, title in titles.items()]
    return (
        f"\n{table(['', *names], rows)}\nThe mean over {settings[0]['seeds']} seed(s) and its standard deviation; "
        "then the difference from the first column, and its paired 95% interval.\n"
    )


COMMANDS = (evaluate, explain, calibrate, sweep)
