"""A cross-encoder that scores a trace against its reference, read from Hugging Face weights with no torch."""

import functools
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from jaxtyping import Array, Bool, Float, Int

from quakecd.data.errors import InputError

FILES = ("config.json", "tokenizer.json", "model.safetensors")
BATCH = 8
LENGTH_STEP = 64
"""Lengths are padded to a multiple of this, so that few are compiled."""

type Hidden = Float[Array, "batch length width"]


class _Family(NamedTuple):
    """BERT and RoBERTa differ only in these."""

    body: str
    pooler: str
    head: str
    first_position: int


_FAMILIES = {
    "BertForSequenceClassification": _Family("bert", "bert.pooler.dense", "classifier", 0),
    "RobertaForSequenceClassification": _Family("roberta", "classifier.dense", "classifier.out_proj", 2),
}
_SIGNS = {"entailment": 1, "contradiction": -1}


class Reranker:
    """`model` is a folder or a Hub name."""

    def __init__(self, model: str) -> None:
        def fetch(file: str) -> Path:
            return Path(model, file) if Path(model).is_dir() else Path(huggingface_hub.hf_hub_download(model, file))

        try:
            config = json.loads(fetch("config.json").read_bytes())
            family, labels = _FAMILIES.get("".join(config.get("architectures", ""))), config.get("id2label", {})
            signs = [_SIGNS.get(labels[key].casefold(), 0) for key in sorted(labels)] if len(labels) != 1 else [1]
            if not family or config.get("hidden_act") != "gelu" or 1 not in signs:
                raise ValueError("it is not a BERT or RoBERTa cross-encoder with one score, or one for entailment")
            self._tokenizer = tokenizers.Tokenizer.from_file(str(fetch("tokenizer.json")))
            weights = safetensors.numpy.load_file(fetch("model.safetensors"))
        except Exception as error:  # The errors of these three libraries share no base class.
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"The reranker {model} cannot be loaded ({cause}). Check the name and the network, give a folder with "
                f"{', '.join(FILES)}, or go without by --reranker none."
            ) from error
        self.name = model
        self._tokenizer.enable_truncation(config["max_position_embeddings"] - family.first_position)
        self._tokenizer.enable_padding(pad_to_multiple_of=LENGTH_STEP)
        self._weights = {name: jnp.asarray(weight, jnp.float32) for name, weight in weights.items()}
        self._shape = family, config["num_hidden_layers"], config["num_attention_heads"], config["layer_norm_eps"]
        self._signs = np.array(signs)

    def __call__(self, references: Sequence[str], traces: Sequence[str]) -> Float[np.ndarray, "pairs"]:
        """The model's one logit; or the log-odds that the reference entails the trace and does not contradict it."""
        given = list(zip(references, traces, strict=True))
        pairs = list(dict.fromkeys(given))  # Windows with no change share a few traces.
        order = np.argsort([len(reference) + len(trace) for reference, trace in pairs])
        scores = np.zeros(len(pairs))
        for some in itertools.batched(order.tolist(), BATCH):
            encoded = self._tokenizer.encode_batch([pairs[index] for index in np.resize(some, BATCH)])
            ids, types, valid = np.array([(each.ids, each.type_ids, each.attention_mask) for each in encoded]).swapaxes(
                0, 1
            )
            with jax.default_matmul_precision("float32"):
                logits = np.asarray(_logits(self._weights, ids, types, valid > 0, *self._shape))
            scores[list(some)] = logits[: len(some)] @ self._signs
        return np.array([*map(dict(zip(pairs, scores, strict=True)).get, given)])


@functools.partial(jax.jit, static_argnames=("family", "layers", "heads", "epsilon"))
def _logits(
    weights: dict[str, Array],
    ids: Int[Array, "batch length"],
    types: Int[Array, "batch length"],
    valid: Bool[Array, "batch length"],
    family: _Family,
    layers: int,
    heads: int,
    epsilon: float,
) -> Float[Array, "batch labels"]:
    def linear(name: str, x: Hidden) -> Float[Array, "batch length outputs"]:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"][None, None]

    def norm(name: str, x: Hidden) -> Hidden:
        scale, shift = (weights[f"{name}.LayerNorm.{part}"][None, None] for part in ("weight", "bias"))
        return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + epsilon) * scale + shift

    body, pooler, head, first_position = family
    indices = {"word": ids, "token_type": types, "position": first_position + jnp.arange(ids.shape[1])[None]}
    embeddings = (weights[f"{body}.embeddings.{table}_embeddings.weight"][index] for table, index in indices.items())
    x = norm(f"{body}.embeddings", functools.reduce(jnp.add, embeddings))
    for layer in (f"{body}.encoder.layer.{depth}" for depth in range(layers)):
        queries, keys, values = (
            linear(f"{layer}.attention.self.{part}", x).reshape(*ids.shape, heads, -1)
            for part in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(queries, keys, values, mask=valid[:, None, None]).reshape(x.shape)
        x = norm(f"{layer}.attention.output", x + linear(f"{layer}.attention.output.dense", mixed))
        wide = jax.nn.gelu(linear(f"{layer}.intermediate.dense", x), approximate=False)
        x = norm(f"{layer}.output", x + linear(f"{layer}.output.dense", wide))
    return linear(head, jnp.tanh(linear(pooler, x[:, :1])))[:, 0]
