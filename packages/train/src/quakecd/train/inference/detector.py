"""A trained policy as a function from image pairs to masks."""

import copy
import dataclasses
import functools
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int, UInt8, UInt32

from quakecd.data.errors import InputError
from quakecd.data.io.options import ImageryProfile, ReadOptions
from quakecd.data.work import tell_stderr, with_progress
from quakecd.maps.calibration import UNCALIBRATED, Calibration
from quakecd.maps.detection import Detection, cut_arrays, detect
from quakecd.maps.prediction import Attention, Prediction
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.batching import WINDOWS_PER_DEVICE, Lazy, in_batches
from quakecd.train.distributed.sharding import shards
from quakecd.train.inference.loading import load_for_inference
from quakecd.train.policy.confidence import leaf_confidence, refine_edges
from quakecd.train.policy.image_attention import image_attention
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.prompt import Prompt
from quakecd.train.policy.sampler import generate_after
from quakecd.train.policy.targets import Query, target_index


class Detector:
    """Finds change with a trained model, by greedy decoding, on all the devices of this host.

    detector = Detector.load("run")
    detection = detector(before, after)
    detector.predict("before.tif", "after.tif", "change.tif", polygons="change.gpkg")
    """

    def __init__(self, predictor: Any) -> None:
        self._predictor = predictor

    @classmethod
    def load(cls, model: str | Path | None = None, *, find: str | None = None, refine: bool = True) -> Self:
        """`model` is `"general"`, the default; `"levir"`; a run folder; or an export's folder or name on the Hub.

        `find` is what to look for, unless a call says otherwise: `"buildings"`, `"any"`, or another target that the
        model was taught. Without `refine`, a mask keeps the square leaves that its tokens spell.
        """
        return cls(Predictor.load(model, find, refine=refine))

    def __call__(
        self,
        before: np.ndarray | str | Path,
        after: np.ndarray | str | Path,
        *,
        bands: str | Sequence[int | str] | None = None,
        nodata: float | str | None = None,
        find: str | None = None,
        register: bool = True,
    ) -> Detection:
        """The change between two co-registered `uint8[height, width, 3]` arrays, or two rasters that fit in memory.

        Neither is resized. Rasters are read and registered as by `predict`. Where either lacks imagery, `answered` is
        false.
        """
        if find is not None:
            return Detector(self._predictor.finding(find))(before, after, bands=bands, nodata=nodata, register=register)
        if isinstance(before, str | Path) and isinstance(after, str | Path):
            return self._detect_in_files(
                before, after, ReadOptions.parse(bands=bands, nodata=nodata, register=register)
            )
        if nodata is not None:
            raise InputError("`nodata` applies to files. Black out what is missing in both arrays yourself.")
        if bands is not None:
            raise InputError("`bands` chooses among a file's bands. Index an array yourself: image[..., [2, 1, 0]].")
        before, after = np.asarray(before), np.asarray(after)
        dtypes = {before.dtype.name, after.dtype.name}
        if before.shape != after.shape or before.shape[2:] != (3,) or dtypes != {"uint8"} or not before.size:
            raise InputError(
                "Both images must be uint8[height, width, 3] of one size, "
                f"not {before.dtype}{list(before.shape)} and {after.dtype}{list(after.shape)}."
            )
        return detect(self._predictor, cut_arrays([before, after], self._predictor.window))

    def predict(
        self,
        before: str | Path,
        after: str | Path,
        output: str | Path,
        *,
        bands: str | Sequence[int | str] | None = None,
        aoi: str | Path | Sequence[float] | None = None,
        resolution: float | None = None,
        nodata: float | str | None = None,
        polygons: str | Path | None = None,
        min_area: float = 0,
        overwrite: bool = False,
        find: str | None = None,
        register: bool = True,
        confidence: str | Path | None = None,
        threshold: float | None = None,
        overlap: bool = False,
        simplify: bool = False,
        page: str | Path | None = None,
    ) -> dict[str, Any]:
        """`quakecd predict`, for rasters of any size or folders of them. Returns what its `--json` prints."""
        from quakecd.maps.folders import predict_files

        return predict_files(
            lambda: self._predictor if find is None else self._predictor.finding(find),
            before,
            after,
            Path(output),
            options=ReadOptions.parse(bands=bands, resolution=resolution, nodata=nodata, register=register),
            aoi=aoi,
            polygons=Path(polygons) if polygons else None,
            min_area=min_area,
            simplify=simplify,
            confidence=Path(confidence) if confidence else None,
            threshold=threshold,
            overlap=overlap,
            page=Path(page) if page else None,
            overwrite=overwrite,
            track=with_progress,
            tell=tell_stderr,
        )

    def _detect_in_files(self, before: str | Path, after: str | Path, options: ReadOptions) -> Detection:
        from quakecd.data.io.notes import notes_on_findings, notes_on_imagery
        from quakecd.data.io.pairs import Finding, Pair
        from quakecd.data.io.rasters import require_readable_size

        never_resampled = dataclasses.replace(self._predictor.profile, resolution=None)
        pair, findings = Pair.find(before, after, options.for_model(never_resampled)), list[Finding]()
        require_readable_size(pair.grid.shape, pair.before.name)
        found = detect(self._predictor, pair.cutouts(self._predictor.window, findings.append))
        warnings = (note for note in notes_on_imagery([pair]) if note.startswith("warning"))
        for note in (*warnings, *notes_on_findings(findings)):
            tell_stderr(note)
        return found


class Predictor:
    """A policy's answer for each window: the greedy one, or the consensus of several `samples`."""

    with_attention = False

    def __init__(self, model: ModelAndTokenizer, mesh: Mesh, samples: int = 1, *, refine: bool = True) -> None:
        self._model, self._mesh, self._samples, settings = model, mesh, samples, model.policy.settings
        self.window, self.refines = settings.dialect.window, refine and settings.decoding.refine_edges
        self.batch = shards("batch", mesh) * WINDOWS_PER_DEVICE
        self.grain, self._find = settings.dialect.leaf / (2 if self.refines else 1), 0

    @property
    def profile(self) -> ImageryProfile:
        return self._model.imagery_for(self._find)

    @property
    def calibration(self) -> Calibration:
        return self._model.calibrations[self._find] if self._model.calibrations else UNCALIBRATED

    @classmethod
    def load(cls, model: str | Path | None, find: str | None = None, *, refine: bool = True) -> Self:
        return cls(*load_for_inference(model), refine=refine).finding(find, model)

    def finding(self, find: str | None, name: object = None) -> Self:
        """The same model, asked for that target. `name` is the model's, for a refusal."""
        other = copy.copy(self)
        other._find = target_index(self._model.policy.settings.targets, find, name)
        return other

    @property
    def fingerprint(self) -> str:
        policy = self._model.policy
        return repr(
            (
                policy.settings,
                policy.model.compute.dtype,
                self._find,
                self.refines,
                self.calibration,
                _checksums(policy).tolist(),
            )
        )

    def __call__(
        self, pairs: UInt8[np.ndarray, "windows images side side 3"], prompts: Sequence[str | None] = ()
    ) -> Prediction:
        options = {"samples": self._samples, "refine": self.refines, "with_attention": self.with_attention}
        predict = functools.partial(_predict, self._model.policy, **options)
        query = Query(self._find, self._model.policy.settings.instructions[self._find])
        prompt = self._model.prompts(pairs, [query] * len(pairs))
        rows = Lazy(range(len(pairs)), lambda row: jax.tree.map(operator.itemgetter(row), prompt))
        per_device = max(WINDOWS_PER_DEVICE // self._samples, 1)  # The cache stays as large as was planned for.
        found = in_batches(predict, rows, self._mesh, per_device)
        return found._replace(trace=[self._model.detokenize(ids).strip() for ids in found.trace])


@jax.jit
def _checksums(policy: Policy) -> UInt32[Array, "weights"]:
    return jnp.stack([weight.astype(jnp.float32).view(jnp.uint32).sum() for weight in jax.tree.leaves(policy)])


@jax.jit(static_argnames=("samples", "refine", "with_attention"))
def _predict(policy: Policy, prompt: Prompt, *, samples: int, refine: bool, with_attention: bool) -> Prediction:
    context, grammar = policy.prefill(prompt), policy.grammar(prompt.side)
    key = jax.random.key(0) if samples > 1 else None
    answers = generate_after(policy, context, grammar, key=key, group=samples, with_probs=True)
    chosen = consensus(policy.codec.leaves(answers.masks), answers.parsed)
    answer = jax.tree.map(lambda array: jax.vmap(operator.getitem)(array, chosen), answers)
    leaves = grammar.codec.leaves(answer.masks)
    confidence: Any = leaf_confidence(grammar, answer.ids, answer.symbol_probs, leaves)
    mask: Any = refine_edges(leaves, confidence, prompt.side) if refine else answer.masks
    work: Any = jnp.stack([answer.token_mask.sum(-1), answer.positions_run], axis=-1)
    attention = None
    if with_attention:
        tiles = grammar.tile(grammar.follow(answer.ids))
        weights = image_attention(policy, context, answer.ids[:, None], tiles[:, None])[:, 0]
        tiles = jnp.where(answer.token_mask & (answer.ids != policy.tokens.end), tiles, -1)
        attention = Attention._make([policy.vocabulary.to_symbols(answer.ids), tiles, weights])
    return Prediction(mask, answer.status, answer.traces, confidence, answer.built, work, attention)


def consensus(
    masks: Bool[Array, "batch group rows columns"], parsed: Bool[Array, "batch group"]
) -> Int[Array, "batch"]:
    """The answer with the highest mean IoU against those of its group that parse: minimum Bayes risk decoding.

    >>> masks = jnp.array([[1, 0, 0], [1, 1, 0], [0, 1, 0]], bool)
    >>> consensus(masks[None, :, None], jnp.ones((1, 3), bool)).tolist()
    [1]
    """
    own, other = masks[:, :, None], masks[:, None]
    both, either = (own & other).sum((3, 4)), (own | other).sum((3, 4))
    iou = jnp.where(either > 0, both / jnp.maximum(either, 1), 1)
    return jnp.where(parsed, (iou * parsed[:, None]).sum(-1), -1).argmax(-1)
