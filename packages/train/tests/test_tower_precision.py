"""The convolutional towers in bfloat16, at sizes where a CPU's compiler fuses whole stages."""

import jax
import numpy as np
import pytest
from flax import nnx

from quakecd.train.models.compute import Compute
from quakecd.train.models.towers.convolutional import ConvConfig


@pytest.mark.slow
@pytest.mark.parametrize(("stages", "dino_layers"), [(2, ()), (3, ()), (3, (1,))])
def test_a_batch_of_whole_windows_gives_the_features_of_float32(stages, dino_layers):
    tower = ConvConfig(stages=stages, dino_layers=dino_layers, depth=2).build(128, nnx.Rngs(0))
    images = np.random.default_rng(0).integers(256, size=(8, 2, 256, 256, 3), dtype=np.uint8)
    encode = jax.jit(lambda tower, images, dtype: tower(images, Compute(dtype=dtype))[0], static_argnums=2)

    exact, rounded = (np.asarray(encode(tower, images, dtype), np.float32) for dtype in ("float32", "bfloat16"))

    assert np.linalg.norm(rounded - exact) < 0.05 * np.linalg.norm(exact)
