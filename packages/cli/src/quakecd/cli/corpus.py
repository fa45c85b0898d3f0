"""The command that builds a corpus."""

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
    Labelled,
    Labels,
    LabelsOn,
    Nodata,
    Register,
    Resolution,
    Unchanged,
    single_pair,
)
from quakecd.data.errors import InputError
from quakecd.data.io.files import require_unused
from quakecd.data.io.options import Footprints, ReadOptions
from quakecd.data.work import tell_stderr, with_progress


def corpus(
    folder: Annotated[Path, Option("--output", "-o", help="The corpus. With no source, an existing one to update.")],
    sources: Annotated[list[Path] | None, Argument(help="Data sets: folders, zip files or CSV manifests.")] = None,
    before: Before = None,
    after: After = None,
    labels: Labels = None,
    labelled: Labelled = None,
    footprints: Annotated[
        list[Path] | None,
        Option(
            help="Make pairs from single dates: a folder in which each image has a file of its buildings' outlines "
            "under the same name, or such a file for each --image. Repeatable."
        ),
    ] = None,
    image: Annotated[list[str] | None, Option(help="The image that a file of --footprints outlines.")] = None,
    find: Annotated[
        list[str] | None,
        Option(
            metavar="[SOURCE=]TARGET", help="What the labels mark: buildings, any, or words of your own. Repeatable."
        ),
    ] = None,
    pixel_size: Annotated[
        list[str] | None, Option(metavar="[SOURCE=]METRES", help="Of imagery that has no CRS. Repeatable.")
    ] = None,
    kind: Annotated[
        list[str] | None,
        Option(metavar="[SOURCE=]KIND", help="built or removed, if nearly all of the change is. Repeatable."),
    ] = None,
    window: Annotated[
        int | None, Option(metavar="N", help="A window's side in pixels: a multiple of 32, up to 1024.  [default: 256]")
    ] = None,
    bands: Bands = None,
    resolution: Resolution = None,
    nodata: Nodata = None,
    change_values: ChangeValues = None,
    ignore_values: IgnoreValues = None,
    unchanged: Unchanged = None,
    register: Register = None,
    labels_on: LabelsOn = None,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Go on without the files that cannot be used.")] = False,
    keep_leaks: Annotated[bool, Option("--keep-leaks", help="Report leaks, but keep the sources' splits.")] = False,
    seed: Annotated[int, Option(min=0, help="For the RL subset, new validation splits and wording.")] = 0,
    teacher: Annotated[str | None, Option(help="A vision model to write the traces. Key: OPENAI_API_KEY.")] = None,
    teacher_url: Annotated[str | None, Option(help="Its OpenAI-compatible endpoint.")] = None,
    concurrency: Annotated[int, Option(min=1, max=256, help="Requests to the teacher at once.")] = 8,
    dry_run: Annotated[bool, Option("--dry-run", help="Count the teacher's requests, and send none.")] = False,
    captions: Annotated[
        Path | None, Option(help="Take people's captions as traces: LEVIR-CC's .json, or a .jsonl of windows.")
    ] = None,
    import_traces: Annotated[Path | None, Option(help="Take traces from this JSONL file.")] = None,
    export_traces: Annotated[Path | None, Option(help="Write the traces to this JSONL file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Build a corpus of windows, masks and traces, with its data card."""
    from quakecd.data.corpus.building import build_corpus
    from quakecd.data.corpus.metadata import NO_SOURCE_OPTIONS, SourceOptions
    from quakecd.data.corpus.storage import Corpus
    from quakecd.data.io.windows import WINDOW
    from quakecd.data.traces import exchange
    from quakecd.data.traces.captions import import_captions
    from quakecd.eval.card import write_card

    with output.clear_errors():
        pair = single_pair(before, after, labels, labelled)
        options = ReadOptions.parse(
            bands, resolution, nodata, change_values, ignore_values, unchanged, register, labels_on
        )
        source_options = SourceOptions.parse(find or (), pixel_size or (), kind or ())
        single_dates = _single_dates(footprints or [], image or [])
        if (teacher or teacher_url or dry_run) and not (teacher and teacher_url):
            raise InputError("A teacher, and a dry run of one, needs both --teacher and --teacher-url.")
        if export_traces:
            require_unused(export_traces)
        for file in filter(None, (captions, import_traces)):  # Before a build that may take hours.
            if not file.exists():
                raise InputError(f"{file} is not a file. Check its name.")
        if sources or pair or single_dates:
            built = build_corpus(
                [*(sources or ()), *([pair] if pair else []), *single_dates],
                folder,
                options=options,
                source_options=source_options,
                side=WINDOW if window is None else window,
                seed=seed,
                skip_bad=skip_bad,
                keep_leaks=keep_leaks,
                track=with_progress,
                tell=tell_stderr,
            )
        elif source_options != NO_SOURCE_OPTIONS:
            raise InputError("--find, --pixel-size and --kind describe sources. Name them, and build the corpus anew.")
        else:
            built = Corpus(folder)
            if window not in (None, built.side):
                raise InputError(
                    f"{folder} has windows of {built.side} px, not {window}. Name its sources, and another output."
                )
            for note in options.notes_on_corpus(folder):
                tell_stderr(note)
        result: dict[str, Any] = {}
        if captions:
            result["captions"] = import_captions(built, captions)
        if import_traces:
            result["imported"] = exchange.import_traces(built, import_traces)
        if teacher and teacher_url:
            from quakecd.data.traces.teacher import Teacher

            asked = Teacher(model=teacher, url=teacher_url, concurrency=concurrency)
            result["teacher"] = asked.count_requests(built) if dry_run else asked.teach(built, with_progress)
        result |= write_card(built)
        if export_traces:
            exchange.export_traces(built, export_traces)
    output.show(result, as_json, _describe_corpus)


def _single_dates(footprints: list[Path], images: list[str]) -> list[Footprints]:
    files = [path for path in footprints if not path.is_dir()]
    if len(files) != len(images):
        raise InputError("Each --footprints must be a folder, or a file with an --image of its own. Check the paths.")
    return [*(Footprints(path) for path in footprints if path.is_dir()), *map(Footprints, files, images)]


def _describe_corpus(result: dict[str, Any]) -> str:
    def counts(of: dict[str, int]) -> str:
        return ", ".join(f"{count} {name}" for name, count in of.items()) or "none"

    lines = [
        f"Windows: {counts(result['tiles'])}. The RL subset is {result['rl']} of the training windows.",
        f"Dropped: {counts(result['dropped'])}. Leaks found: {result['leaks']}. Files skipped: {result['skipped']}.",
        f"Traces: {counts(result['traces'])}. Flagged: {result['flagged']}.",
    ]
    if targets := [f"{each['target']} in {name}" for name, each in result["sources"].items() if each["target"]]:
        lines.append(f"Targets: {', '.join(targets)}.")
    if result["prompts"]:
        lines.append(f"Prompts: {result['prompts']} different ones.")
    if taken := result.get("captions"):
        lines.append(f"Captions: {taken['windows']} window(s) have them. {taken['unplaced']} are of no window here.")
    if "imported" in result:
        lines.append(f"The import changed {result['imported']} window(s).")
    if "requests" in (teacher := result.get("teacher", {})):
        lines.append(f"The teacher would get {teacher['requests']} request(s); {teacher['cached']} are cached.")
    elif teacher:
        lines.append(
            f"The teacher's replies: {teacher['accepted']} accepted. Rejected: {counts(teacher['rejected'])}. "
            f"Failed, and asked again on a rerun: {teacher['failed']}."
        )
    return "\n".join([*lines, f"The data card is {result['card']}."])


COMMANDS = (corpus,)
