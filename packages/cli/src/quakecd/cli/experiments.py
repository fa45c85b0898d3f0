"""The commands that study a model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from quakecd.cli import output
from quakecd.cli.options import AsJson, ChangeValues, Init, Model, Recipe
from quakecd.cli.tables import percent, table
from quakecd.data.work import with_progress

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_DATA = "A corpus, or a data set's folder, zip file or CSV manifest."


def evaluate(
    data: Annotated[str, Argument(help=_DATA)],
    report: Annotated[Path, Option("--output", "-o", help="A folder for the page and the JSON, or NAME.html.")],
    model: Annotated[
        str | None, Option(help="As for predict.  [default: shipped, or none if there are --predictions]")
    ] = None,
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
    reranker: Annotated[str, Option(help=f"A cross-encoder to score the traces, such as {RERANKER}.")] = "none",
    change_values: ChangeValues = None,
    as_json: AsJson = False,
) -> None:
    """Score a model, other methods' predictions or both, and write a report."""
    from quakecd.eval.methods import Method
    from quakecd.eval.report import evaluate_files
    from quakecd.eval.reranker import Reranker
    from quakecd.train.distributed import hosts

    def load() -> Method:
        from quakecd.train.inference.evaluation import load_method

        return load_method(model or "shipped")

    with output.clear_errors():
        hosts.join()
        result = evaluate_files(
            _data_path(data),
            report,
            load=load if model or not predictions else None,
            predictions=predictions or (),
            split=split,
            rerank=None if reranker == "none" else Reranker(reranker),
            change_values=change_values or (),
            track=with_progress,
            writes=hosts.is_lead(),
        )
    output.show(result, as_json, _describe_evaluation)


def explain(
    before: Annotated[Path, Argument(help="The earlier image, or a folder of them.")],
    after: Annotated[Path, Argument(help="The later image, or a folder with the same names.")],
    page: Annotated[Path, Option("--output", "-o", help="The page to write (.html).")],
    model: Model = "shipped",
    as_json: AsJson = False,
) -> None:
    """Show where a model looks as it writes each token of a mask."""
    from quakecd.eval.explain import explain_files
    from quakecd.train.inference.explainer import Explainer

    with output.clear_errors():
        result = explain_files(lambda: Explainer.load(model), before, after, page, with_progress)
    output.show(result, as_json, _describe_attention)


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
    change_values: ChangeValues = None,
    as_json: AsJson = False,
) -> None:
    """Train and score a run for each combination of values, and write a table and a plot."""
    from quakecd.train.workflows.sweep import sweep

    with output.clear_errors():
        result = sweep(
            recipe,
            _data_path(data),
            folder,
            settings,
            init=init,
            split=split,
            reranker=None if reranker == "none" else reranker,
            change_values=change_values or (),
        )
    output.show(result, as_json, _describe_sweep)


def _data_path(text: str) -> Any:
    """pathlib would read gs://b/corpus as a folder named `gs:`."""
    from etils import epath

    return epath.Path(text) if "://" in text else Path(text)


def _describe_evaluation(result: dict[str, Any]) -> str:
    def row(method: dict[str, Any]) -> list[str]:
        tiles = method["tiles"]
        interval = " to ".join(map(percent, tiles["intervals"]["accumulated"]["f1"])) if tiles["intervals"] else "-"
        scores = [percent(tiles["accumulated"][name]) for name in ("precision", "recall", "f1")]
        others = tiles["per_image"], tiles["oracle"]["accumulated"], tiles["normalised"]["accumulated"]
        return [method["name"], *scores, interval, *(percent(each["f1"]) for each in others)]

    titles = ["", "precision", "recall", "F1", "95% interval", "F1 per tile", "oracle F1", "normalised"]
    lines = [table(titles, [row(method) for method in result["methods"]])]
    for method in result["methods"]:
        if faults := [f"{n} {status}" for status, n in (method["statuses"] or {}).items() if n and status != "VALID"]:
            lines.append(f"Answers of {method['name']} that are not valid: {', '.join(faults)}.")
        if reranked := method["traces"] and method["traces"]["reranker"]:
            floor = "" if reranked["mismatched"] is None else f" ({reranked['mismatched']:.2f} if mismatched)"
            lines.append(f"The reranker gives the traces of {method['name']} {reranked['score']:.2f}{floor}.")
    scope = (
        f"{result['images']} scene(s) of the split {result['split']}, accumulated, in percent: {result['protocol']}."
    )
    return "\n".join([*lines, scope, f"The report is {result['page']}, and its numbers are in {result['json']}."])


def _describe_attention(result: dict[str, Any]) -> str:
    rows = [
        [title, str(result[key]["tokens"]), percent(result[key]["share"])]
        for key, title in (("own_tile", "describe a tile"), ("own_tile_of_change", "mark change"))
    ]
    return (
        f"{table(['tokens that', 'count', 'peak in their own tile, %'], rows)}\n"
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
        f"Accumulated on the split {result['split']}. The table is {result['table']}, and the plot {result['plot']}."
    )


COMMANDS = (evaluate, explain, sweep)
