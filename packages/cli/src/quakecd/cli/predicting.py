"""The command that maps change."""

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
    bool, Option("--overlap", help="Blend overlapping windows: no seams, in six to nine times as long.")
]


def predict(
    before: Annotated[
        str, Argument(help="The earlier image or its URL, a quoted glob of one file a band, or a folder of images.")
    ],
    after: Annotated[str, Argument(help="The later one. In a folder, the same names.")],
    maps: Annotated[Path, Option("--output", "-o", help="The map to write (.tif or .png), or a folder for them.")],
    model: Model = None,
    find: Find = None,
    no_refine: NoRefine = False,
    bands: Bands = None,
    resolution: Resolution = None,
    nodata: Nodata = None,
    no_register: NoRegister = False,
    aoi: Annotated[
        str | None,
        Option(metavar="AREA", help="Only here: a file of polygons, or XMIN,YMIN,XMAX,YMAX in the imagery's CRS."),
    ] = None,
    polygons: Annotated[Path | None, Option(help="Also write the change as polygons (.gpkg or .geojson).")] = None,
    min_area: Annotated[float, Option(metavar="M2", help="Leave out polygons of fewer square metres.")] = 0,
    simplify: Annotated[
        bool, Option("--simplify", help="Give polygons clean outlines, not the pixels' edges.")
    ] = False,
    confidence: Annotated[
        Path | None, Option(help="Also write each pixel's chance of change (.tif), or a folder of such rasters.")
    ] = None,
    threshold: Threshold = None,
    overlap: Overlap = False,
    page: Annotated[Path | None, Option(help="Also write a page on which to review the regions (.html).")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace outputs that exist.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write change maps: 255 for change, 0 for none, nodata for no answer. Beside each go its windows' traces."""
    from quakecd.maps.folders import predict_files
    from quakecd.train.distributed import hosts
    from quakecd.train.inference.detector import Predictor

    with output.clear_errors():
        hosts.join()
        result = predict_files(
            lambda: Predictor.load(model, find, refine=not no_refine),
            before,
            after,
            maps,
            options=ReadOptions.parse(bands=bands, resolution=resolution, nodata=nodata, register=not no_register),
            aoi=aoi,
            polygons=polygons,
            min_area=min_area,
            simplify=simplify,
            confidence=confidence,
            threshold=threshold,
            overlap=overlap,
            page=page,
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
    changed = f"{result['changed_share']:.2%} changed"
    return (
        f"{result['pairs']} map(s) in {result['output']}: {changed}.{polygons} Windows: {windows}.\n{in_words(result)}"
    )


COMMANDS = (predict,)
