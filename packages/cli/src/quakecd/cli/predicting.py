"""The command that maps change."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from quakecd.cli import output
from quakecd.cli.options import AsJson
from quakecd.data.work import with_progress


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
    output.show(result, as_json, _describe_prediction)


def _describe_prediction(result: dict[str, Any]) -> str:
    windows = ", ".join(f"{count} {status}" for status, count in result["windows"].items() if count)
    return (
        f"{result['pairs']} mask(s) in {result['output']}: {result['changed_share']:.2%} changed. Windows: {windows}."
    )


COMMANDS = (predict,)
