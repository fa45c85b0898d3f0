"""Checks the results of this machine's accelerators, with no data and no downloads. Run it on every host.

uv run tools/check_accelerator.py

It checks parity with transformers, fused attention against plain, and the codec's vectors.
"""

import json
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quakecd.codec import Codec, Status
from quakecd.train.distributed import hosts
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.models.attention import KeyValues, attend_after_prompts, best_kernel
from quakecd.train.models.cache import Cache, FusedCache, Prefix, SharedCache
from quakecd.train.models.compute import Compute
from quakecd.train.models.packing import Packing
from quakecd.train.models.weights import load_model

PACKAGES = Path(__file__).parents[1] / "packages"
FIXTURE = PACKAGES / "train" / "tests" / "fixtures" / "untied"


def parity_error() -> float:
    reference, mesh = np.load(FIXTURE / "reference.npz"), MeshShape().build()
    ids, images = reference["ids"], reference["images"]
    with jax.set_mesh(mesh), jax.default_matmul_precision("highest"):
        run = jax.jit(
            lambda model: model.logits(
                model.prefill(model.embed_prompts(ids, ids != 0, model.encode_images(images)))[0]
            )
        )
        logits = run(load_model(FIXTURE, Compute(attention="xla"), mesh))
    return float(np.abs(np.asarray(logits) - reference["logits"])[ids != 0].max())


def attention_errors(padded: bool) -> dict[str, float]:
    """Relative errors in bfloat16, of the result and its gradients, against float32: for each kernel."""
    rng = np.random.default_rng(0)
    shapes = [(2, group, length, heads, 128) for group, length in ((1, 151), (2, 70)) for heads in (4, 2, 2)]
    arrays = [jnp.asarray(rng.normal(size=shape), jnp.bfloat16) for shape in shapes]
    valid, lengths = np.arange(151) < [[151], [114]] if padded else None, jnp.array([[70, 9], [33, 1]])
    packing = Packing.of(lengths, 70)

    @jax.jit(static_argnames="kernel")
    def results(arrays: list[jax.Array], kernel: Any) -> jax.Array:
        def run(*arrays: jax.Array) -> jax.Array:
            answers = [packing.unpack(packing.pack(array)) for array in arrays[3:]]
            prompts, rest = attend_after_prompts(arrays[:3], answers, valid, lengths, kernel)
            return packing.after_prompts(prompts, packing.pack(rest))

        mixed, backward = jax.vjp(run, *arrays)
        gradients = backward(packing.after_prompts(arrays[0], packing.pack(arrays[3])))
        return jnp.concatenate([array.ravel().astype(jnp.float32) for array in (mixed, *gradients)])

    with jax.default_matmul_precision("highest"):
        exact = results([array.astype(jnp.float32) for array in arrays], "xla")
    fused = "splash" if jax.default_backend() == "cpu" else best_kernel(arrays[0])  # Interpreted, on a CPU.
    return {
        kernel: float(jnp.linalg.norm(results(arrays, kernel) - exact) / jnp.linalg.norm(exact))
        for kernel in ("xla", fused)
    }


def cache_error() -> float:
    """Of the cache that cuDNN reads against the plain one, over two passes, between which answers go back unevenly."""
    rng = np.random.default_rng(0)
    prompt, queries, new = (
        jnp.asarray(rng.normal(size=shape), jnp.bfloat16)
        for shape in [(2, 1, 2, 151, 2, 128), (2, 2, 3, 4, 6, 128), (2, 2, 2, 3, 4, 2, 128)]
    )
    prefix = Prefix(*prompt, jnp.arange(151) < jnp.array([[151], [114]]))

    @jax.jit
    def second_pass(cache: Cache) -> jax.Array:
        _, parts = cache.layer(0).attend(queries[0], KeyValues(*new[0]))
        cache = cache.extended(parts, 4)._replace(filled=jnp.array([[1, 4, 2], [3, 0, 4]]))
        return cache.layer(0).attend(queries[1], KeyValues(*new[1]))[0].astype(jnp.float32)

    fused, plain = (second_pass(kind.after(prefix, 3, 200)) for kind in (FusedCache, SharedCache))
    return float(jnp.linalg.norm(fused - plain) / jnp.linalg.norm(plain))


def wrong_vectors() -> list[str]:
    wrong = []
    for vector in map(json.loads, (PACKAGES / "codec" / "tests" / "vectors.jsonl").read_text().splitlines()):
        codec = Codec(*(vector[key] for key in ("height", "width", "leaf", "compact")))
        symbols = codec.from_text(vector["text"])
        mask, status = codec.decode(np.pad(symbols, (0, -len(symbols) % 2048)))
        leaves = ["".join(".#"[bit] for bit in row) for row in np.asarray(mask)[:: codec.leaf, :: codec.leaf].tolist()]
        spelled = codec.to_text(codec.encode(mask))
        if (Status(int(status)).name, leaves, spelled) != (vector["status"], vector["leaves"], vector["canonical"]):
            wrong.append(vector["name"])
    return wrong


def report(name: str, passed: bool, detail: str) -> bool:
    print(f"{'ok    ' if passed else 'FAILED'} {name}: {detail}", flush=True)
    return passed


def main() -> None:
    hosts.join()
    print(f"{jax.device_count()} x {jax.devices()[0].device_kind}, jax {jax.__version__}")
    passed = [report("parity", (error := parity_error()) < 1e-4, f"logits within {error:.1e} of transformers'")]
    errors = [attention_errors(padded) for padded in (False, True)]
    close = all(max(each.values()) <= 2 * each["xla"] < 0.02 for each in errors)
    passed.append(report("attention", close, f"relative errors {errors[0]}, and after padding {errors[1]}"))
    if "cudnn" in errors[0]:
        passed.append(report("cache", (error := cache_error()) < 0.01, f"relative error {error:.4f}"))
    passed.append(report("codec", not (wrong := wrong_vectors()), f"{len(wrong)} vectors wrong {wrong or ''}"))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
