"""The QUAKE-CD mask language as batched array operations. Needs only jax and numpy."""

from quakecd.codec.alphabet import TOKENS, Status
from quakecd.codec.automaton import Automaton
from quakecd.codec.codec import Codec
from quakecd.codec.grammar import gbnf
from quakecd.codec.logits import MaskLogitsProcessor
from quakecd.codec.reward import leaf_reward, mask_reward
from quakecd.codec.trainers import text_reward, trl_reward
from quakecd.codec.vocabulary import Vocabulary

__all__ = [
    "TOKENS",
    "Automaton",
    "Codec",
    "MaskLogitsProcessor",
    "Status",
    "Vocabulary",
    "gbnf",
    "leaf_reward",
    "mask_reward",
    "text_reward",
    "trl_reward",
]
