"""A trained policy as a function from image pairs to masks."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from quakecd.codec import Status
from quakecd.codec.alphabet import BAR, BG, NEWLINE
from quakecd.data.errors import InputError
from quakecd.data.work import with_progress
from quakecd.maps.windows import Detection, Windows, detect_scene
from quakecd.train.checkpoints.model_folder import Bundle
from quakecd.train.distributed.batching import WINDOWS_PER_DEVICE, in_batches
from quakecd.train.distributed.sharding import MeshShape, shards
from quakecd.train.policy.policy import Pairs, Policy
from quakecd.train.policy.sampler import sample

if TYPE_CHECKING:
    from jax.sharding import Mesh
    from jaxtyping import Array, Bool, Float, Int, UInt8

    from quakecd.train.policy.grammar import Phases


class Detector:
    """Finds change with a trained model, by greedy decoding, on all the devices of this host.

    detector = Detector.load("run")
    detection = detector(before, after)
    detector.predict("before.tif", "after.tif", "change.tif", polygons="change.gpkg")
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    @classmethod
    def load(cls, model: str | Path = "shipped") -> Detector:
        """`model` is `"shipped"`, a run folder, or an exported model's folder or name on the Hugging Face Hub."""
        return cls(Predictor.load(model))

    def __call__(
        self,
        before: UInt8[np.ndarray, "height width 3"] | str | Path,
        after: UInt8[np.ndarray, "height width 3"] | str | Path,
        *,
        bands: str | Sequence[int | str] | None = None,
    ) -> Detection:
        """The change between two co-registered RGB arrays, or two rasters that fit in memory. Neither is resized.

        Rasters are read as `predict` reads them. Where either lacks imagery, `answered` is false.
        """
        if isinstance(before, str | Path) and isinstance(after, str | Path):
            from quakecd.data.io.pairs import Pair

            images, seen = Pair.find(before, after, bands=bands).read_whole()
            found = self(*images)
            return dataclasses.replace(found, change=found.change & seen, answered=found.answered & seen)
        if bands is not None:
            raise InputError("`bands` chooses among a file's bands. Index an array yourself: image[..., [2, 1, 0]].")
        before, after = np.asarray(before), np.asarray(after)
        dtypes = {before.dtype.name, after.dtype.name}
        if before.shape != after.shape or before.shape[2:] != (3,) or dtypes != {"uint8"} or not before.size:
            raise InputError(
                "Both images must be uint8[height, width, 3] of one size, "
                f"not {before.dtype}{list(before.shape)} and {after.dtype}{list(after.shape)}."
            )
        return detect_scene(self._predictor, before, after, self._predictor.window)

    def predict(
        self,
        before: str | Path,
        after: str | Path,
        output: str | Path,
        *,
        bands: str | Sequence[int | str] | None = None,
        aoi: str | Path | Sequence[float] | None = None,
        resolution: float | None = None,
        polygons: str | Path | None = None,
        min_area: float = 0,
        overwrite: bool = False,
    ) -> dict[str, Any]:
        """`quakecd predict`, for rasters of any size or folders of them. Returns what its `--json` prints."""
        from quakecd.maps.folders import predict_files

        return predict_files(
            lambda: self._predictor,
            before,
            after,
            Path(output),
            bands=bands,
            aoi=aoi,
            resolution=resolution,
            polygons=Path(polygons) if polygons else None,
            min_area=min_area,
            overwrite=overwrite,
            track=with_progress,
            tell=lambda note: print(note, file=sys.stderr),
        )


class Predictor:
    """A policy's greedy answers for windows."""

    def __init__(self, bundle: Bundle, mesh: Mesh) -> None:
        self._bundle, self._mesh = bundle, mesh
        self.window = bundle.policy.settings.dialect.window
        self.batch = shards("batch", mesh) * WINDOWS_PER_DEVICE
        self.resolution = bundle.policy.settings.resolution

    @classmethod
    def load(cls, model: str | Path) -> Predictor:
        mesh = MeshShape().build()
        return cls(Bundle.open(model, mesh), mesh)

    def __call__(self, pairs: UInt8[np.ndarray, "windows 2 side side 3"]) -> Windows:
        policy = self._bundle.policy
        masks, status, answers, probabilities = in_batches(lambda batch: _detect(policy, batch), pairs, self._mesh)
        return Windows(masks, status, [self._trace(answer) for answer in answers.tolist()], probabilities)

    def _trace(self, answer: list[int]) -> str:
        """The text before the mask, without its tags."""
        tokens = self._bundle.policy.tokens
        ends = (tokens.end_think, tokens.new[0], tokens.end, tokens.pad)
        ids = [token for token in itertools.takewhile(lambda token: token not in ends, answer) if token != tokens.think]
        return str(self._bundle.tokenizer.decode(ids)).strip()


@jax.jit
def _detect(
    policy: Policy, pairs: Pairs
) -> tuple[
    Bool[Array, "batch side side"], Int[Array, "batch"], Int[Array, "batch length"], Float[Array, "batch rows columns"]
]:
    phases = policy.phases(pairs.shape[2], policy.settings.decoding)
    answers = sample(policy, policy.read(pairs), phases)
    ids = answers.ids[:, 0]
    masks, status = phases.codec.decode(policy.tokens.vocabulary.to_symbols(ids))
    return masks, status, ids, tile_probabilities(phases, ids, answers.log_probs[:, 0], status)


def tile_probabilities(
    phases: Phases,
    ids: Int[Array, "batch length"],
    log_probs: Float[Array, "batch length"],
    status: Int[Array, "batch"],
) -> Float[Array, "batch rows columns"]:
    """The mean probability of each tile's nodes and run count. The tiles of a run share theirs.

    Separators are left out: the grammar mostly forces them. Past a fault that decoding repaired, it is NaN.
    """
    codec, symbols = phases.codec, phases.tokens.vocabulary.to_symbols(ids)
    tiles = jnp.arange(codec.rows * codec.columns)[None]
    written = jnp.where((symbols >= BG) & (symbols != BAR) & (symbols != NEWLINE), phases.tile(phases.follow(ids)), -1)
    writes = written[..., None] == tiles[None]
    means = jnp.mean(jnp.broadcast_to(jnp.exp(log_probs)[..., None], writes.shape), axis=1, where=writes)
    run_starts = jax.lax.cummax(jnp.where(writes.any(1), tiles, 0), axis=1)
    reached = (status == Status.VALID)[:, None] | (tiles <= run_starts[:, -1:])
    shared = jnp.where(reached, jnp.take_along_axis(means, run_starts, axis=1), jnp.nan)
    return shared.reshape(-1, codec.rows, codec.columns)
