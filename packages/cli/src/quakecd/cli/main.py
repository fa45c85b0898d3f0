"""The commands. Each imports what it needs when it runs, so that `--help` does not wait for JAX."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from quakecd.cli import output
from quakecd.data.errors import InputError
from quakecd.data.work import with_progress

app = typer.Typer(
    help="Show what changed between two satellite or aerial images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Leaf = Annotated[int, Option(help="The side of the smallest block: 1, 2, 4, 8, 16 or 32.")]
Compact = Annotated[bool, Option("--compact", help="The dialect with no tokens for leaves.")]
MinCover = Annotated[float, Option(help="The share of a leaf's pixels that sets it. At 0, any one does.")]
ChangeValues = Annotated[
    list[int] | None, Option("--change-value", help="A label value that means change, if that is unclear. Repeatable.")
]


@app.command()
def corpus(
    folder: Annotated[Path, Option("--output", "-o", help="The corpus. With no source, an existing one to update.")],
    sources: Annotated[list[Path] | None, Argument(help="Data sets: folders, zip files or CSV manifests.")] = None,
    before: Annotated[Path | None, Option(help="The earlier image of one huge pair.")] = None,
    after: Annotated[Path | None, Option(help="Its later image.")] = None,
    labels: Annotated[Path | None, Option(help="Its change, as a raster or polygons in any CRS.")] = None,
    labelled: Annotated[Path | None, Option(help="The area where those labels are complete.")] = None,
    change_values: ChangeValues = None,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Go on without the files that cannot be used.")] = False,
    keep_leaks: Annotated[bool, Option("--keep-leaks", help="Report leaks, but keep the sources' splits.")] = False,
    seed: Annotated[int, Option(min=0, help="For the RL subset, new validation splits and wording.")] = 0,
    teacher: Annotated[str | None, Option(help="A vision model to write the traces. Key: OPENAI_API_KEY.")] = None,
    teacher_url: Annotated[str | None, Option(help="Its OpenAI-compatible endpoint.")] = None,
    concurrency: Annotated[int, Option(min=1, max=256, help="Requests to the teacher at once.")] = 8,
    dry_run: Annotated[bool, Option("--dry-run", help="Count the teacher's requests, and send none.")] = False,
    import_traces: Annotated[Path | None, Option(help="Take traces from this JSONL file.")] = None,
    export_traces: Annotated[Path | None, Option(help="Write the traces to this JSONL file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Build a corpus of tiles, masks and traces, with its data card."""
    from quakecd.data.corpus.building import build_corpus
    from quakecd.data.corpus.storage import Corpus
    from quakecd.data.mosaic import Mosaic
    from quakecd.data.traces import exchange
    from quakecd.eval.card import write_card

    with output.clear_errors():
        mosaic = Mosaic(before, after, labels, labelled) if before and after and labels else None
        if not mosaic and (before or after or labels or labelled):
            raise InputError("One huge pair needs all of --before, --after and --labels.")
        if (teacher or teacher_url or dry_run) and not (teacher and teacher_url):
            raise InputError("A teacher, and a dry run of one, needs both --teacher and --teacher-url.")
        if sources or mosaic:
            built = build_corpus(
                sources or (),
                folder,
                mosaic=mosaic,
                seed=seed,
                change_values=change_values or (),
                skip_bad=skip_bad,
                keep_leaks=keep_leaks,
                track=with_progress,
            )
        else:
            built = Corpus(folder)
        result: dict[str, Any] = {}
        if import_traces:
            result["imported"] = exchange.import_traces(built, import_traces)
        if teacher and teacher_url:
            from quakecd.data.traces.teacher import Teacher

            asked = Teacher(model=teacher, url=teacher_url, concurrency=concurrency)
            result["teacher"] = asked.count_requests(built) if dry_run else asked.teach(built, with_progress)
        result |= write_card(built)
        if export_traces:
            exchange.export_traces(built, export_traces)
    output.show(result, as_json, output.describe_corpus)


@app.command()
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
    output.show(result, as_json, output.describe_run)


@app.command()
def predict(
    before: Annotated[Path, Argument(help="The earlier image, or a folder of them.")],
    after: Annotated[Path, Argument(help="The later image, or a folder with the same names.")],
    masks: Annotated[Path, Option("--output", "-o", help="The mask to write (.png or .tif), or a folder for them.")],
    model: Annotated[str, Option(help="A run folder, or an exported model's folder or Hub name.")],
    as_json: AsJson = False,
) -> None:
    """Write change masks: 255 for change, 0 for none. Beside each go its windows' traces."""
    from quakecd.eval.folders import predict_files
    from quakecd.train import Detector

    with output.clear_errors():
        result = predict_files(lambda: Detector.load(model), before, after, masks, with_progress)
    output.show(result, as_json, output.describe_prediction)


@app.command()
def score(
    predictions: Annotated[Path, Argument(help="A predicted mask, or a folder of them.")],
    labels: Annotated[Path, Argument(help="Its label, or a folder with the same names.")],
    change_values: ChangeValues = None,
    as_json: AsJson = False,
) -> None:
    """Score masks against labels."""
    from quakecd.eval.scoring import score_files

    with output.clear_errors():
        result = score_files(predictions, labels, change_values or ())
    output.show(result, as_json, output.describe_scores)


@app.command()
def oracle(
    labels: Annotated[list[Path], Argument(help="Labels, or folders and zip files to search for them.")],
    leaf: Leaf = 8,
    compact: Compact = False,
    min_cover: MinCover = 0.0,
    change_values: ChangeValues = None,
    as_json: AsJson = False,
) -> None:
    """Score labels against their own round trip: the best that a model could do in a dialect."""
    from quakecd.data.spelling import codec_for
    from quakecd.data.tiling import WINDOW
    from quakecd.eval.oracle import oracle_of_files

    with output.clear_errors():
        codec = codec_for((WINDOW, WINDOW), leaf, compact, min_cover)
        result = oracle_of_files(labels, codec, change_values or (), with_progress)
    output.show(result, as_json, output.describe_scores)


@app.command()
def encode(
    mask: Annotated[Path, Argument(help="A mask. Sides that 32 does not divide are padded with no change.")],
    leaf: Leaf = 8,
    compact: Compact = False,
    min_cover: MinCover = 0.0,
    change_values: ChangeValues = None,
    as_json: AsJson = False,
) -> None:
    """Print a mask as quadtree tokens."""
    from quakecd.data.spelling import encode_file

    with output.clear_errors():
        result = encode_file(mask, leaf, compact, min_cover, change_values or ())
    output.show(result, as_json, lambda result: result["text"])


@app.command()
def decode(
    text_file: Annotated[Path, Argument(help="UTF-8 text that holds one <seg>...</seg>.")],
    size: Annotated[str, Option(metavar="HxW", help="The mask's height and width, as in 256x256.")],
    mask: Annotated[Path, Option("--output", "-o", help="The mask to write (.png or .tif).")],
    leaf: Leaf = 8,
    compact: Compact = False,
    as_json: AsJson = False,
) -> None:
    """Write quadtree tokens as a mask, and print their status."""
    from quakecd.data.spelling import decode_file

    with output.clear_errors():
        if not (sides := re.fullmatch(r"\s*([1-9]\d{0,8})\s*[xX]\s*([1-9]\d{0,8})\s*", size)):
            raise InputError(f"--size must be a height and a width in pixels, as in 256x256, not {size!r}.")
        result = decode_file(text_file, (int(sides[1]), int(sides[2])), mask, leaf, compact)
    output.show(result, as_json, lambda result: f"{result['status']}: {result['meaning']}.")


@app.command()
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
