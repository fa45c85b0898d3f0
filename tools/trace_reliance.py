"""How far a model trusts its trace over the images: the loss of the true mask after a true trace and a false one.

uv run tools/trace_reliance.py CORPUS MODEL...
"""

import sys
from pathlib import Path

import jax
import numpy as np

from quakecd.data.corpus.storage import Corpus
from quakecd.data.traces.template import negative_trace
from quakecd.train.checkpoints.model_folder import Bundle
from quakecd.train.distributed.batching import in_batches
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.method.sft import write_answers
from quakecd.train.method.stage import Batch
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.tokens import NO_TOKEN
from quakecd.train.training.validation import validation_entries


@jax.jit
def mask_losses(policy: Policy, batch: Batch) -> jax.Array:
    phases = policy.phases(batch.pairs.shape[2], policy.settings.decoding)
    ids, is_mask = write_answers(phases, batch)
    return -(policy.log_probs(policy.read(batch.pairs), ids[:, None], phases)[:, 0] * is_mask).sum(-1)


def report(corpus: Corpus, model: str) -> None:
    mesh, entries, stored = MeshShape().build(), validation_entries(corpus, 512), corpus.read_traces()
    bundle = Bundle.load(model, mesh)
    slots = bundle.policy.settings.decoding.trace_budget + 1
    true, false = [], []
    for entry, tile in zip(entries, map(corpus.window, entries), strict=True):
        for examples, text in ((true, stored[entry.id].trace), (false, negative_trace(entry, tile, 0))):
            ids = np.array((bundle.tokenize(text) + [NO_TOKEN] * slots)[:slots], np.int32)
            examples.append(Batch(tile.pair, tile.change, ids, False))
    losses = [in_batches(lambda batch: mask_losses(bundle.policy, batch), part, mesh).mean() for part in (true, false)]
    print(f"{model}: {losses[0]:.2f} nats a mask after its true trace, {losses[1]:.2f} after a false one")


if __name__ == "__main__":
    for model in sys.argv[2:]:
        report(Corpus(Path(sys.argv[1])), model)
