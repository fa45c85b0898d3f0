"""What each decoy, and each way of making pairs from single dates, is worth to the general model's tower.

    uv run tools/compare_decoys.py CORPUS [TRIAL...]

Each trial trains a narrow tower and its draft head for a short time, with one thing added to the real pairs. The head
is scored on validation as it is, and on validation pairs of the added kind. The frozen ResNet is most of the work, so
the trials share its features of fixed crops.
"""

import collections
import functools
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from quakecd.data.corpus.decoys import DECOYS
from quakecd.data.corpus.storage import Corpus, Entry
from quakecd.data.corpus.tiling import LabelledWindow, spread
from quakecd.train.method.leaves import Leaves, draft_losses
from quakecd.train.models.compute import Compute
from quakecd.train.models.hub import locate_weights
from quakecd.train.models.towers.convolutional import CELLS, ConvConfig
from quakecd.train.models.towers.resnet import load_trunk
from quakecd.train.policy.draft import Draft, DraftHead
from quakecd.train.training.augment import Augment
from quakecd.train.training.optimizer import build_optimizer

CONFIG, STAGE = ConvConfig(stages=3, width=48, depth=1), Leaves(batch=8, learning_rate=4e-3, optimizer="muon")
CROP, STEPS, PLAIN_CROPS, ADDED_CROPS, ADDED_IN_BATCH, SCORED = 128, 700, 2400, 400, 2, 120
SHARES = {"levir": 0.45, "clcd": 0.4, "sztaki": 0.15}
ADDITIONS: dict[str, dict[str, Any]] = {name: {"decoys": {name: 1.0}} for name in DECOYS} | {"zoom": {"zoom": 2.0}}
WAYS = ("remove", "paste", "places")
OPTIMIZER = build_optimizer(STAGE, STEPS)


class Example(NamedTuple):
    fine: Any
    coarse: Any
    find: Any
    change: Any
    kinds: Any
    known: Any


class Crops:
    """Views of a corpus, through the frozen ResNet."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus, tower = corpus, CONFIG.build(128, nnx.Rngs(0))
        load_trunk(tower.trunk, file=locate_weights(CONFIG.resnet))
        self._features = functools.partial(jax.jit(lambda tower, pairs: tower.frozen_features(pairs, Compute())), tower)

    def training(self, count: int, seed: int, name: str = "nothing") -> Iterator[Example]:
        rng, pools = np.random.default_rng(seed), collections.defaultdict(list)
        augment = Augment(turns=True, jitter=0.05, **ADDITIONS.get(name, {}))
        for entry in self._corpus.training("all"):
            if name not in WAYS or f"#{name}" in entry.id:
                pools[entry.source, False].append(entry)
                pools[entry.source, True] += [entry] * (entry.changed > 0)
        for _ in range(count):
            source = "footprints" if name in WAYS else rng.choice(list(SHARES), p=list(SHARES.values()))
            pool = pools[source, focused := rng.random() < 0.5]
            entry = pool[rng.integers(len(pool))]
            yield self._encoded(entry, augment.view(rng, self._corpus.window(entry), CROP, on_change=focused))

    def validation(self, source: str, count: int, **addition: Any) -> list[Example]:
        rng, augment = np.random.default_rng(2), Augment(**addition)
        entries = [entry for entry in self._corpus.entries if (entry.source, entry.split) == (source, "val")]
        return [
            self._encoded(entry, augment.view(rng, self._corpus.window(entry), self._corpus.side, on_change=False))
            for entry in spread(entries, count)
        ]

    def _encoded(self, entry: Entry, window: LabelledWindow) -> Example:
        fine, coarse = (np.asarray(maps[0].astype(jnp.float16)) for maps in self._features(window.pair[None]))
        find = int(self._corpus.sources[entry.source].target == "any")
        return Example(fine, coarse, find, window.change, window.kinds, window.known)


def draft_of(model: Any, batch: Example) -> Draft:
    tower, head = model
    return head(tower.encode(batch.fine.astype(jnp.float32), batch.coarse.astype(jnp.float32), CELLS), batch.find)


@jax.jit
def step(model: Any, state: optax.OptState, batch: Example) -> tuple[Any, optax.OptState]:
    graph, weights = nnx.split(model)

    def loss(weights: nnx.State) -> jax.Array:
        return draft_losses(
            draft_of(nnx.merge(graph, weights), batch), batch.change, batch.kinds, jnp.array([1.5])
        ).mean()

    updates, state = OPTIMIZER.update(jax.grad(loss)(weights), state, weights)
    return nnx.merge(graph, optax.apply_updates(weights, updates)), state


@jax.jit
def f1_terms(model: Any, batch: Example) -> jax.Array:
    chances = jax.image.resize(jax.nn.sigmoid(draft_of(model, batch).change), batch.change.shape, "linear")
    found = (chances > 0.5) & batch.known
    return jnp.stack([2 * (found & batch.change).sum(), found.sum() + batch.change.sum()])


def stacked(examples: Iterable[Example]) -> Example:
    return Example(*map(np.stack, zip(*examples, strict=True)))


def trained(plain: Sequence[Example], added: Sequence[Example]) -> Any:
    rng, tower = np.random.default_rng(0), CONFIG.build(128, rngs := nnx.Rngs(0))
    del tower.trunk
    model = nnx.List([tower, DraftHead(128, CELLS, 2, rngs)])
    state, pools = OPTIMIZER.init(nnx.state(model)), [added] * ADDED_IN_BATCH + [plain] * (STAGE.batch - ADDED_IN_BATCH)
    for _ in range(STEPS):
        model, state = step(model, state, stacked(pool[int(rng.random() * len(pool))] for pool in pools))
    return model


def f1(model: Any, examples: Sequence[Example]) -> float:
    hits, total = np.sum([f1_terms(model, stacked([example])) for example in examples], 0)
    return round(100 * float(hits / total), 1)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    crops = Crops(Corpus(sys.argv[1]))
    plain = list(crops.training(PLAIN_CROPS, 0))
    validation = {source: crops.validation(source, SCORED) for source in (*SHARES, "whu")}
    baseline = trained(plain, list(crops.training(ADDED_CROPS, 1)))
    print(json.dumps({"trial": "nothing"} | {source: f1(baseline, own) for source, own in validation.items()}))
    for name in sys.argv[2:] or [*ADDITIONS, *WAYS]:
        model = trained(plain, list(crops.training(ADDED_CROPS, 1, name)))
        alike = crops.validation("footprints" if name in WAYS else "levir", SCORED // 2, **ADDITIONS.get(name, {}))
        scores = {source: f1(model, own) for source, own in validation.items()}
        print(
            json.dumps({"trial": name, **scores, "alike": f1(model, alike), "before": f1(baseline, alike)}), flush=True
        )
