"""A trained model on arrays and rasters of any size."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from quakecd.data.errors import InputError
from quakecd.data.io.options import ReadOptions
from quakecd.data.work import tell_stderr, with_progress
from quakecd.maps.detection import Detection, cut_arrays, detect
from quakecd.maps.windows import MaskOptions, Model, choose_protocol, require_images
from quakecd.train.inference.predictor import Predictor


class Detector:
    """Draws masks with a trained model, by greedy decoding, on all the devices of this host.

    detector = Detector.load("run")
    detection = detector(before, after)
    detector.predict("before.tif", "after.tif", "change.tif", polygons="change.gpkg")
    """

    def __init__(self, predictor: Any, *, refine: bool = True) -> None:
        self._predictor, self._refine = predictor, refine

    @classmethod
    def load(
        cls, model: str | Path | None = None, *, find: str | None = None, prompt: str | None = None, refine: bool = True
    ) -> Self:
        """`model` is `"general"`, the default; `"general-1"`; `"levir"`; a run; or an export's folder or Hub name.

        `find` names a target that it was taught, such as `"buildings"` or `"any"`, and `prompt` is for a model that
        was trained on prompts. A call may give another. Without `refine`, a mask keeps its square leaves.
        """
        return cls(Predictor.load(model, find, prompt, refine=refine), refine=refine)

    def __call__(
        self,
        before: np.ndarray | str | Path,
        after: np.ndarray | str | Path | None = None,
        *,
        bands: str | Sequence[int | str] | None = None,
        nodata: float | str | None = None,
        find: str | None = None,
        prompt: str | None = None,
        register: bool = True,
        threshold: float | None = None,
        overlap: bool | None = None,
        paper_protocol: bool = False,
    ) -> Detection:
        """The mask for two dates or one image: `uint8[height, width, 3]` arrays, or rasters that fit in memory.

        Rasters give the map that `predict` would write. Arrays are not registered, resampled or stretched.
        """
        model, given = self._asking(find, prompt), [before] if after is None else [before, after]
        require_images(model.images, len(given), "the call")
        options = ReadOptions.parse(bands=bands, nodata=nodata, register=None if register else False)
        options, mask_options = choose_protocol(
            options, threshold=threshold, overlap=overlap, refine=self._refine, paper_protocol=paper_protocol
        )
        if isinstance(before, str | Path) and isinstance(after, str | Path | None):
            return _detect_in_files(model, before, after, options, mask_options)
        if nodata is not None:
            raise InputError("`nodata` applies to files. Black out what is missing in the arrays yourself.")
        if bands is not None:
            raise InputError("`bands` chooses among a file's bands. Index an array yourself: image[..., [2, 1, 0]].")
        images = [np.asarray(image) for image in given]
        shape = (*images[0].shape[:2], 3)
        if any(
            image.shape != shape or image.ndim != 3 or image.dtype != np.uint8 or not image.size for image in images
        ):
            found = " and ".join(f"{image.dtype}{list(image.shape)}" for image in images)
            raise InputError(f"Images must be uint8[height, width, 3] of one size, not {found}.")
        return detect(model, cut_arrays(images, model.window), mask_options)

    def predict(
        self,
        before: str | Path,
        after: str | Path | None = None,
        output: str | Path | None = None,
        *,
        bands: str | Sequence[int | str] | None = None,
        aoi: str | Path | Sequence[float] | None = None,
        resolution: float | None = None,
        nodata: float | str | None = None,
        polygons: str | Path | None = None,
        min_area: float = 0,
        overwrite: bool = False,
        find: str | None = None,
        prompt: str | None = None,
        register: bool = True,
        confidence: str | Path | None = None,
        threshold: float | None = None,
        overlap: bool | None = None,
        paper_protocol: bool = False,
        simplify: bool = False,
        page: str | Path | None = None,
    ) -> dict[str, Any]:
        """`quakecd predict`, for rasters of any size or folders of them. Returns what its `--json` prints.

        For one image, call `predict(image, output=path)`.
        """
        from quakecd.maps.folders import predict_files

        if output is None:
            raise InputError("Name the map to write: predict(before, after, output), or predict(image, output=path).")
        options, mask_options = choose_protocol(
            ReadOptions.parse(bands=bands, resolution=resolution, nodata=nodata, register=None if register else False),
            threshold=threshold,
            overlap=overlap,
            refine=self._refine,
            paper_protocol=paper_protocol,
        )
        return predict_files(
            lambda: self._asking(find, prompt),
            before,
            after,
            Path(output),
            options=options,
            mask_options=mask_options,
            aoi=aoi,
            polygons=Path(polygons) if polygons else None,
            min_area=min_area,
            simplify=simplify,
            confidence=Path(confidence) if confidence else None,
            page=Path(page) if page else None,
            overwrite=overwrite,
            track=with_progress,
            tell=tell_stderr,
        )

    def _asking(self, find: str | None, prompt: str | None) -> Model:
        return self._predictor if find is None and prompt is None else self._predictor.asking(find, prompt)


def _detect_in_files(
    model: Model, before: str | Path, after: str | Path | None, options: ReadOptions, mask_options: MaskOptions
) -> Detection:
    from quakecd.data.io.notes import notes_on_findings, notes_on_imagery
    from quakecd.data.io.pairs import Finding, Pair
    from quakecd.data.io.rasters import require_readable_size

    pair, findings = (
        Pair.find(before, after, options.registering().for_model(model.profile, model.review_settings.find)),
        list[Finding](),
    )
    require_readable_size(pair.grid.shape, pair.before.name)
    found = detect(model, pair.cutouts(model.window, findings.append), mask_options)
    warnings = (note for note in notes_on_imagery([pair]) if note.startswith("warning"))
    for note in (*warnings, *notes_on_findings(findings)):
        tell_stderr(note)
    return found
