"""What a stored corpus and run hold, as this release reads them."""

import zlib

import jax
import numpy as np
from etils import epath

from quakecd.data.corpus.storage import Corpus
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.checkpoints.preference_set import read_preferences
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.method.reward_model import RewardModel

ANSWER = "<think>I find change.</think><seg><BG>|<FG>\n<Q1000><FG>|<BG></seg>"


def contents(folder):
    """`exact` must come back equal, and `computed` within rounding."""
    corpus, stages, mesh = Corpus(folder / "corpus"), epath.Path(folder) / "run" / "stages", MeshShape().build()
    traces, (_, preferences) = corpus.read_traces(), read_preferences(stages / "02-preferences" / "preferences.jsonl")
    loaded = ModelAndTokenizer.load(folder / "run", mesh)
    reward_model = ModelAndTokenizer.load(stages / "03-reward", mesh, model_class=RewardModel).policy
    pair, answer = (
        corpus.window(corpus.entries[0]).pair[None],
        np.array([[loaded.tokenizer.encode(ANSWER, add_special_tokens=False)]]),
    )

    @jax.jit
    def log_probs(policy):
        return policy.log_probs(policy.context(policy.prompt(pair)), answer, policy.grammar(corpus.side))

    return {
        "exact": {
            "tiles": [[at.id, at.split, at.rl, zlib.crc32(corpus.window(at).to_bytes())] for at in corpus.entries],
            "traces": [[traces[at.id].trace, traces[at.id].negative] for at in corpus.entries],
            "preferences": [[each.tile, each.ranks, each.chosen, each.rejected] for each in preferences],
        },
        "computed": {
            "log_probs": log_probs(loaded.policy).ravel().tolist(),
            "reward_model": [sum(np.abs(weight, dtype=float).sum() for weight in jax.tree.leaves(reward_model))],
        },
    }
