"""A frozen tower's features on disk. On a CPU, the tower would otherwise be most of every step."""

import hashlib
import io
import pathlib
import uuid
import zipfile

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import UInt8

from quakecd.data.io.files import cache_folder
from quakecd.train.distributed.batching import gathered
from quakecd.train.models.backbone import ImageFeatures, Images, Tower
from quakecd.train.models.compute import Compute
from quakecd.train.policy.policy import Policy

FORMAT = 1


class FeatureCache:
    """Each image's features, computed when first asked for. Runs that have the same tower share them.

    A file is named by the image's content, and its folder by the tower's, so it can never be stale.
    """

    def __init__(self, policy: Policy, layers: tuple[int, ...], mesh: Mesh) -> None:
        tower = gathered(policy.model.visual, mesh)
        self._options = policy.model.compute, layers
        self._tower = jax.device_put(tower, jax.local_devices()[0])  # Each host encodes the images that it reads.
        digest = hashlib.sha256(repr((FORMAT, policy.model.config.vision, self._options[0].dtype)).encode())
        for array in (np.array(layers), *jax.tree.leaves(tower)):
            digest.update(array.tobytes())
        self.folder = cache_folder("features") / digest.hexdigest()[:16]

    def __call__(self, images: UInt8[np.ndarray, "images side side 3"]) -> ImageFeatures:
        """With no batch axis."""
        with jax.set_mesh(None):
            return jax.tree.map(lambda *dates: np.concatenate(dates, axis=1)[0], *map(self._features, images))

    def _features(self, image: UInt8[np.ndarray, "side side 3"]) -> ImageFeatures:
        path, images = self.folder / f"{hashlib.sha256(image.tobytes()).hexdigest()}.npz", image[None, None]
        shapes, structure = jax.tree.flatten(_encode.eval_shape(self._tower, images, *self._options))
        try:
            with np.load(path) as stored:  # It checks each array's CRC.
                arrays = [stored[f"arr_{index}"].view(shape.dtype) for index, shape in enumerate(shapes)]
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):  # Missing or damaged.
            arrays = jax.tree.leaves(jax.device_get(_encode(self._tower, images, *self._options)))
            self._store(path, arrays)
        return jax.tree.unflatten(structure, arrays)

    def _store(self, path: pathlib.Path, arrays: list[np.ndarray]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        # As bytes, since NumPy's format has no bfloat16.
        np.savez(content := io.BytesIO(), *(np.ascontiguousarray(array).view(np.uint8) for array in arrays))
        partial = path.with_name(f".{uuid.uuid4().hex}")  # Another run may be storing the same image.
        partial.write_bytes(content.getbuffer())
        partial.replace(path)


@jax.jit(static_argnames=("compute", "layers"))
def _encode(tower: Tower, images: Images, compute: Compute, layers: tuple[int, ...]) -> ImageFeatures:
    return tower(images, compute, layers)
