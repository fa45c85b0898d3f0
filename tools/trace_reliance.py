"""How far a model trusts its trace over the images: the loss of the true mask after a true trace and a false one.

uv run tools/trace_reliance.py CORPUS MODEL...
"""

import sys
from pathlib import Path

import jax
import numpy as np

from quakecd.data.corpus.storage import Corpus
from quakecd.data.traces.template import negative_trace
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.batching import in_batches
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.method.sft import encode_targets
from quakecd.train.method.stage import Batch
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.tokens import NO_TOKEN
from quakecd.train.training.data import TrainingData


@jax.jit
def mask_losses(policy: Policy, batch: Batch) -> jax.Array:
    grammar = policy.grammar(batch.pairs.shape[2])
    ids, is_mask = encode_targets(grammar, batch.masks, batch.traces, batch.own_trace)
    return -(policy.log_probs(policy.prefill(batch.pairs), ids[:, None], grammar)[:, 0] * is_mask).sum(-1)


def report(corpus: Corpus, model: str) -> None:
    mesh, stored = MeshShape().build(), corpus.read_traces()
    entries = TrainingData(corpus=corpus, traces=stored).validation
    loaded = ModelAndTokenizer.load(model, mesh)
    slots = loaded.policy.settings.decoding.trace_budget + 1
    true, false = [], []
    for entry, window in zip(entries, map(corpus.window, entries), strict=True):
        for examples, text in ((true, stored[entry.id].trace), (false, negative_trace(entry, window, 0))):
            ids = np.array((loaded.tokenize(text) + [NO_TOKEN] * slots)[:slots], np.int32)
            examples.append(Batch(window.pair, window.change, ids, False))
    losses = [in_batches(lambda batch: mask_losses(loaded.policy, batch), part, mesh).mean() for part in (true, false)]
    print(f"{model}: {losses[0]:.2f} nats a mask after its true trace, {losses[1]:.2f} after a false one")


if __name__ == "__main__":
    for model in sys.argv[2:]:
        report(Corpus(Path(sys.argv[1])), model)
