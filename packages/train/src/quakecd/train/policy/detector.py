"""A trained policy as a function from image pairs to masks."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np

from quakecd.data.errors import InputError
from quakecd.eval.windows import Detection, Windows, detect_scene
from quakecd.train.model.hub import locate
from quakecd.train.policy.batching import in_batches
from quakecd.train.policy.bundle import Bundle
from quakecd.train.policy.policy import Pairs, Policy
from quakecd.train.policy.sampler import sample
from quakecd.train.sharding import MeshShape

if TYPE_CHECKING:
    from jax.sharding import Mesh
    from jaxtyping import Array, Bool, Int, UInt8


class Detector:
    """Finds change with a trained model, by greedy decoding, on all the devices of this host.

    detection = Detector.load("run")(before, after)
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    @classmethod
    def load(cls, model: str | Path) -> Detector:
        """`model` is a run folder, or an exported model's folder or name on the Hugging Face Hub."""
        mesh = MeshShape().build()
        return cls(Predictor(Bundle.load(locate(model), mesh), mesh))

    def __call__(
        self, before: UInt8[np.ndarray, "height width 3"], after: UInt8[np.ndarray, "height width 3"]
    ) -> Detection:
        """The change between two co-registered RGB images of any size. They are cut into windows, never resized."""
        before, after = np.asarray(before), np.asarray(after)
        dtypes = {before.dtype.name, after.dtype.name}
        if before.shape != after.shape or before.shape[2:] != (3,) or dtypes != {"uint8"} or not before.size:
            raise InputError(
                "Both images must be uint8[height, width, 3] of one size, "
                f"not {before.dtype}{list(before.shape)} and {after.dtype}{list(after.shape)}."
            )
        return detect_scene(self._predictor, before, after, self._predictor.window)


class Predictor:
    """A policy's greedy answers for windows."""

    def __init__(self, bundle: Bundle, mesh: Mesh) -> None:
        self._bundle, self._mesh = bundle, mesh
        self.window = bundle.policy.settings.dialect.window

    def __call__(self, pairs: UInt8[np.ndarray, "windows 2 side side 3"]) -> Windows:
        masks, status, answers = in_batches(lambda batch: _detect(self._bundle.policy, batch), pairs, self._mesh)
        return Windows(masks, status, [self._trace(answer) for answer in answers.tolist()])

    def _trace(self, answer: list[int]) -> str:
        """The text before the mask, without its tags."""
        tokens = self._bundle.policy.tokens
        ends = (tokens.end_think, tokens.new[0], tokens.end, tokens.pad)
        ids = [token for token in itertools.takewhile(lambda token: token not in ends, answer) if token != tokens.think]
        return str(self._bundle.tokenizer.decode(ids)).strip()


@jax.jit
def _detect(
    policy: Policy, pairs: Pairs
) -> tuple[Bool[Array, "batch side side"], Int[Array, "batch"], Int[Array, "batch length"]]:
    phases = policy.phases(pairs.shape[2], policy.settings.decoding)
    ids = sample(policy, policy.read(pairs), phases).ids[:, 0]
    return *phases.codec.decode(policy.tokens.vocabulary.to_symbols(ids)), ids
