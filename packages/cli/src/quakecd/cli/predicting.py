"""The command that writes maps."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from quakecd.cli import output
from quakecd.cli.options import (
    AsJson,
    Bands,
    Find,
    Model,
    Nodata,
    NoRefine,
    NoRegister,
    Resolution,
)
from quakecd.data.io.options import ReadOptions
from quakecd.data.work import tell_nobody, tell_stderr, with_progress

Threshold = Annotated[
    float | None, Option(metavar="P", help="Mark what has more confidence than this. A lower one finds more.")
]
Overlap = Annotated[
    bool | None,
    Option(
        "--overlap/--no-overlap",
        help="Blend overlapping windows, so that the map has no seams.  [default: unless --no-refine]",
    ),
]
PaperProtocol = Annotated[
    bool, Option("--paper-protocol", help="Cut scenes as the paper does: no overlap, registration or resampling.")
]
Prompt = Annotated[str | None, Option(metavar="TEXT", help="What to ask of a model that was trained on prompts.")]
FirstImage = Annotated[
    str, Argument(help="The earlier or the only image: a file, a URL, a quoted glob of one file a band, or a folder.")
]
LaterImage = Annotated[str | None, Argument(help="The later one. In a folder, the same names.")]


def predict(
    before: FirstImage,
    maps: Annotated[Path, Option("--output", "-o", help="The map to write (.tif or .png), or a folder for them.")],
    after: LaterImage = None,
    model: Model = None,
    find: Find = None,
    prompt: Prompt = None,
    no_refine: NoRefine = False,
    bands: Bands = None,
    resolution: Resolution = None,
    nodata: Nodata = None,
    no_register: NoRegister = False,
    aoi: Annotated[
        str | None,
        Option(metavar="AREA", help="Only here: a file of polygons, or XMIN,YMIN,XMAX,YMAX in the imagery's CRS."),
    ] = None,
    polygons: Annotated[Path | None, Option(help="Also write the regions as polygons (.gpkg or .geojson).")] = None,
    min_area: Annotated[float, Option(metavar="M2", help="Leave out polygons of fewer square metres.")] = 0,
    simplify: Annotated[
        bool, Option("--simplify", help="Give polygons clean outlines, and buildings square corners.")
    ] = False,
    confidence: Annotated[
        Path | None, Option(help="Also write each pixel's confidence (.tif), or a folder of such rasters.")
    ] = None,
    threshold: Threshold = None,
    overlap: Overlap = None,
    paper_protocol: PaperProtocol = False,
    page: Annotated[Path | None, Option(help="Also write a page on which to review the regions (.html).")] = None,
    verdicts: Annotated[
        Path | None, Option(metavar="FILE", help="Carry this review's verdicts over to the regions that they overlap.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace outputs that exist, unless they hold verdicts.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write maps: 255 for change or what was asked for, 0 for none, nodata for no answer. Traces go beside each."""
    from quakecd.maps.folders import predict_files
    from quakecd.maps.windows import choose_protocol
    from quakecd.train.distributed import hosts
    from quakecd.train.inference.predictor import Predictor

    with output.clear_errors():
        hosts.join()
        options, mask_options = choose_protocol(
            ReadOptions.parse(
                bands=bands, resolution=resolution, nodata=nodata, register=False if no_register else None
            ),
            threshold=threshold,
            overlap=overlap,
            refine=not no_refine,
            paper_protocol=paper_protocol,
        )
        result = predict_files(
            lambda: Predictor.load(model, find, prompt, refine=not no_refine),
            before,
            after,
            maps,
            options=options,
            aoi=aoi,
            polygons=polygons,
            min_area=min_area,
            simplify=simplify,
            confidence=confidence,
            mask_options=mask_options,
            page=page,
            verdicts=verdicts,
            overwrite=overwrite,
            model_files=Path(model).rglob("*.json") if model else (),
            track=with_progress,
            tell=tell_stderr if hosts.is_lead() else tell_nobody,
            team=hosts.team(),
        )
    output.show(result, as_json, _describe_prediction)


def _describe_prediction(result: dict[str, Any]) -> str:
    from quakecd.maps.summary import in_words

    windows = ", ".join(f"{count} {status}" for status, count in result["windows"].items() if count)
    polygons = "" if result["polygons"] is None else f" {result['polygons']} polygon(s)."
    share, verb = result["changed_share"], "changed" if result["dates"] == 2 else "marked"
    changed = "no pixel answered" if share is None else f"{share:.2%} {verb}"
    return (
        f"{result['pairs']} map(s) in {result['output']}: {changed}.{polygons} Windows: {windows}.\n{in_words(result)}"
    )


COMMANDS = (predict,)
