"""What each decoy, and each way of making pairs from single dates, is worth to the general model's tower.

    uv run tools/compare_decoys.py CORPUS [TRIAL...]

Each trial trains a narrow tower and its draft head for a short time, with one thing added to the real pairs, and
scores the head on validation. The frozen ResNet is most of the work, so the trials share its features of fixed crops.
"""

import collections
import functools
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from quakecd.data.corpus.decoys import DECOYS
from quakecd.data.corpus.storage import Corpus
from quakecd.data.corpus.tiling import spread
from quakecd.train.method.leaves import Leaves, draft_losses
from quakecd.train.models.compute import Compute
from quakecd.train.models.hub import locate_weights
from quakecd.train.models.towers.convolutional import CELLS, ConvConfig
from quakecd.train.models.towers.resnet import load_trunk
from quakecd.train.policy.draft import DraftHead
from quakecd.train.training.augment import Augment
from quakecd.train.training.optimizer import build_optimizer

CONFIG, STAGE = ConvConfig(stages=3, width=48, depth=1), Leaves(batch=8, learning_rate=4e-3, optimizer="muon")
CROP, STEPS, PLAIN_CROPS, ADDED_CROPS, ADDED_IN_BATCH, SCORED = 128, 700, 2400, 400, 2, 120
SHARES = {"levir": 0.45, "clcd": 0.4, "sztaki": 0.15}
PLAIN = {"turns": True, "jitter": 0.05}
AUGMENTS = {name: Augment(**PLAIN, decoys={name: 1.0}) for name in DECOYS} | {"zoom": Augment(**PLAIN, zoom=2.0)}
WAYS = ("remove", "paste", "places")

corpus, frozen_tower = Corpus(sys.argv[1]), CONFIG.build(128, nnx.Rngs(0))
load_trunk(frozen_tower.trunk, file=locate_weights(CONFIG.resnet))
features_of = jax.jit(lambda tower, pairs: [x.astype(jnp.float16) for x in tower.frozen_features(pairs, Compute())])


def encoded(entry, window):
    fine, coarse = features_of(frozen_tower, window.pair[None])
    find = int(corpus.meanings[entry.source].target == "any")
    return np.asarray(fine[0]), np.asarray(coarse[0]), find, window.change, window.kinds, window.known


def crops(count, augment, seed, way=None):
    rng, pools = np.random.default_rng(seed), collections.defaultdict(list)
    for entry in corpus.training("all"):
        if way is None or f"#{way}" in entry.id:
            pools[entry.source, False].append(entry)
            pools[entry.source, True] += [entry] * (entry.changed > 0)
    for _ in range(count):
        source, focused = "footprints" if way else rng.choice(list(SHARES), p=list(SHARES.values())), rng.random() < 0.5
        entry = pools[source, focused][rng.integers(len(pools[source, focused]))]
        yield encoded(entry, augment.view(rng, corpus.window(entry), CROP, on_change=focused))


def draft_of(model, fine, coarse, find):
    return model[1](model[0].encode(fine.astype(jnp.float32), coarse.astype(jnp.float32), CELLS), find)


def fresh(seed):
    tower = CONFIG.build(128, rngs := nnx.Rngs(seed))
    del tower.trunk
    return nnx.split(nnx.List([tower, DraftHead(128, 4, 2, rngs)]))


graph, optimizer = fresh(0)[0], build_optimizer(STAGE, STEPS)


@jax.jit
def step(weights, state, batch):
    def loss(weights):
        return draft_losses(draft_of(nnx.merge(graph, weights), *batch[:3]), *batch[3:5]).mean()

    updates, state = optimizer.update(jax.grad(loss)(weights), state, weights)
    return optax.apply_updates(weights, updates), state


@jax.jit
def counts(weights, batch):
    logits, change = draft_of(nnx.merge(graph, weights), *batch[:3]).change, batch[3]
    found = (jax.image.resize(jax.nn.sigmoid(logits), change.shape, "linear") > 0.5) & batch[5]
    return jnp.stack([2 * (found & change).sum(), found.sum() + change.sum()])


def stacked(examples):
    return [np.stack(column) for column in zip(*examples, strict=True)]


def trial(added, seed):
    rng, weights = np.random.default_rng(seed), fresh(seed)[1]
    state, pools = optimizer.init(weights), [added] * ADDED_IN_BATCH + [plain] * (STAGE.batch - ADDED_IN_BATCH)
    for _ in range(STEPS):
        weights, state = step(weights, state, stacked(pool[int(rng.random() * len(pool))] for pool in pools))
    totals = {name: np.sum([counts(weights, stacked([one])) for one in own], 0) for name, own in validation.items()}
    return {name: round(100 * float(hits / total), 1) for name, (hits, total) in totals.items()}


plain = list(crops(PLAIN_CROPS, Augment(**PLAIN), 0))
held_out = functools.partial(filter, lambda entry: entry.split == "val")
validation = {
    name: [
        encoded(entry, corpus.window(entry))
        for entry in spread([entry for entry in held_out(corpus.entries) if entry.source == name], SCORED)
    ]
    for name in (*SHARES, "whu")
}
for name in sys.argv[2:] or ["nothing", *AUGMENTS, *WAYS]:
    added = list(crops(ADDED_CROPS, AUGMENTS.get(name, Augment(**PLAIN)), 1, name if name in WAYS else None))
    for seed in range(2):
        print(json.dumps({"trial": name, "seed": seed, **trial(added, seed)}), flush=True)
