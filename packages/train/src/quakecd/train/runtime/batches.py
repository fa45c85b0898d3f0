"""The global batch as a pure function of seed, stage and step. Each host reads only its own rows."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import grain
import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from quakecd.codec import Codec
from quakecd.data.datasets import Tiles
from quakecd.train.runtime.augment import Augment
from quakecd.train.runtime.stage import Batch, Stage
from quakecd.train.sharding import batch_sharding


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batches:
    tiles: Tiles
    stage: Stage
    augment: Augment
    codec: Codec
    seed: tuple[int, int]
    """The run's seed and the stage's number."""

    def __len__(self) -> int:
        return self.stage.step_count(len(self.tiles))

    def at(self, step: int, rows: slice = slice(None)) -> Batch:
        """Some rows of the global batch, on the host."""
        views = []
        for row in range(self.stage.batch)[rows]:
            index, focused = self._plan[step * self.stage.batch + row]
            rng = np.random.default_rng([*self.seed, step, row])
            crop = self.stage.crop or self.codec.height
            views.append(
                self.augment.view(rng, self.tiles.pairs[index], self.tiles.change[index], crop, on_change=focused)
            )
        return Batch(*map(np.stack, zip(*views, strict=True)))  # type: ignore[arg-type]

    def on(self, mesh: Mesh) -> Iterator[Batch]:
        """Every batch in turn, read ahead in a thread."""
        sharding = batch_sharding(mesh)
        local = sharding.addressable_devices_indices_map((self.stage.batch,)).values()
        owned = [range(self.stage.batch)[index[0]] for index in local if index]
        rows = slice(min(part.start for part in owned), max(part.stop for part in owned))
        steps = grain.MapDataset.range(len(self)).map(lambda step: self.at(step, rows))
        for batch in steps.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)):
            yield jax.make_array_from_process_local_data(sharding, batch)

    @functools.cached_property
    def _plan(self) -> Int[np.ndarray, "examples 2"]:
        """For each example of the stage, its tile, and whether its crop must hold change."""
        rng, count = np.random.default_rng(self.seed), len(self) * self.stage.batch

        def epochs(indices: Int[np.ndarray, "tiles"]) -> Int[np.ndarray, "examples"]:
            return np.concatenate([rng.permutation(indices) for _ in range(-(-count // len(indices)))])[:count]

        chosen, changed = epochs(np.arange(len(self.tiles))), np.flatnonzero(self.tiles.has_change)
        focused = (rng.random(count) < self.stage.focus) & (len(changed) > 0)
        if focused.any():
            chosen = np.where(focused, epochs(changed), chosen)
        plan = np.stack([chosen, focused], axis=-1)
        if self.stage.order == "shortest_first":
            plan = plan[np.argsort(self._lengths()[chosen], kind="stable")]
        return plan

    def _lengths(self) -> Int[np.ndarray, "tiles"]:
        chunks = itertools.batched(self.tiles.change, 256)
        return np.concatenate(
            [np.count_nonzero(np.asarray(self.codec.encode(np.stack(masks))), -1) for masks in chunks]
        )
