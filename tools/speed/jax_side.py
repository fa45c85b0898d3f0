"""quakecd's side of each row, and the limits of this machine."""

import dataclasses
import time
import timeit
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from worker import GROUP, KL, LEARNING_RATE, Inputs, Work, serve

from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.method.batch import Batch
from quakecd.train.method.update import Frozen, Learner
from quakecd.train.models.compute import Compute
from quakecd.train.planning.work import Workload
from quakecd.train.policy.conditioners import Labels
from quakecd.train.policy.parts import split_policy
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.sampler import generate_after
from quakecd.train.stages import StageSettings, build
from quakecd.train.stages.grpo import Grpo
from quakecd.train.stages.sft import Sft
from quakecd.train.training.optimizer import build_optimizer

TRAINING = {"trains": ("decoder",), "learning_rate": LEARNING_RATE, "warmup": 0}


def limits(inputs: Inputs) -> Work:
    square, large = jnp.ones((2048, 2048)), jnp.ones((2**14, 2**13))

    def best(function: Any, array: jax.Array) -> float:
        compiled = jax.jit(function)
        return min(timeit.repeat(lambda: compiled(array).block_until_ready(), number=1, repeat=10))

    return lambda _: {
        "flops": 2 * len(square) ** 3 / best(lambda it: it @ it, square),
        "bytes": large.nbytes / best(lambda it: it.sum(1), large),
    }


def load(inputs: Inputs, **compute: Any) -> Policy:
    jax.set_mesh(mesh := MeshShape().build())
    return ModelAndTokenizer.load(inputs.model, mesh, Compute(**compute)).policy


def log_probs(inputs: Inputs) -> Work:
    policy, pairs, answers = load(inputs), inputs["pairs"][:1], inputs["answers"][:1, None]
    grammar = dataclasses.replace(policy.grammar(256, False), mask_limit=answers.shape[-1])
    score = jax.jit(
        lambda policy, pairs, answers: policy.log_probs(policy.context(policy.prompt(pairs)), answers, grammar)[0, 0]
    )
    return lambda _: {"values": score(policy, pairs, answers).tolist()}


def tower(inputs: Inputs) -> Work:
    policy, encode = load(inputs), jax.jit(lambda policy, pairs: policy.model.encode_images(pairs))

    def work(seed: int) -> dict[str, Any]:
        jax.block_until_ready(encode(policy, inputs["pairs"][: inputs.prompts]))
        return {"flops": 2 * inputs.prompts * policy.model.config.vision.flops(256)}

    return work


def training(stage: StageSettings, policy: Policy, inputs: Inputs) -> Work:
    pairs, masks, job = inputs["pairs"][: stage.batch], inputs["masks"][: stage.batch], build(stage)
    batch = jax.device_put(Batch(policy.prompt(pairs), Labels(masks)))
    optimizer, (graph, weights, rest) = build_optimizer(stage, 10**6), split_policy(policy, stage.trains)
    frozen = Frozen(graph, rest, jax.tree.map(jnp.copy, weights) if job.shape.keeps_reference else None)
    step, workload = job.step(optimizer), Workload.of(policy)
    learner = jax.jit(lambda weights: Learner(weights, optimizer.init(weights)), donate_argnums=0)(weights)

    def work(seed: int) -> dict[str, Any]:
        nonlocal learner
        learner, metrics = jax.block_until_ready(step(learner, frozen, batch, jax.random.key(seed)))
        shown = [key for key in ("answer_length", "status/VALID", "tied_groups", "useful_share") if key in metrics]
        return {
            "flops": stage.batch * workload.step(job.shape, float(metrics["answer_length"])).flops,
            "note": ", ".join(f"{key} {metrics[key]:.2f}" for key in shown),
        }

    return work


def sft(inputs: Inputs) -> Work:
    return training(
        Sft(batch=inputs.batch, steps=1000, **TRAINING), load(inputs, remat=True, keep_products=10**6), inputs
    )


def grpo(inputs: Inputs) -> Work:
    stage = Grpo(batch=inputs.prompts, group=GROUP, kl=KL, microbatches=inputs.prompts, **TRAINING)
    return training(stage, load(inputs, remat=True), inputs)


def rollouts(inputs: Inputs) -> Work:
    policy, prefill = (
        load(inputs, unroll_decoding=True),
        jax.jit(lambda policy, pairs: policy.context(policy.prompt(pairs))),
    )
    draw = jax.jit(lambda policy, at, key: generate_after(policy, at, policy.grammar(256), key=key, group=GROUP))

    def work(seed: int) -> dict[str, Any]:
        began = time.perf_counter()
        context = jax.block_until_ready(prefill(policy, inputs["pairs"][: inputs.prompts]))
        prompt_seconds, samples = time.perf_counter() - began, draw(policy, context, jax.random.key(seed))
        lengths = np.asarray(samples.token_mask).sum(-1)
        return {
            "prompt_seconds": prompt_seconds,
            "tokens": int(lengths.sum()),
            "flops": inputs.prompts * Workload.of(policy).forward(GROUP, lengths.mean(), head=False).flops,
            "note": f"longest {lengths.max()}, useful_share {lengths.sum() / np.sum(samples.positions_run):.2f}",
        }

    return work


if __name__ == "__main__":
    rows = [limits, log_probs, tower, sft, rollouts, grpo]
    serve(rows, lambda: (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"))
