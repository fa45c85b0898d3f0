"""quakecd's side of each row."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from worker import GROUP, KL, LEARNING_RATE, Inputs, Row, serve

import quakecd.codec
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.method.grpo import Grpo
from quakecd.train.method.sft import Sft
from quakecd.train.method.stage import Batch, PolicyTraining
from quakecd.train.method.update import Frozen, Learner
from quakecd.train.method.workload import Workload
from quakecd.train.planning.accelerators import peak_flops
from quakecd.train.policy.parts import split_policy
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.sampler import generate
from quakecd.train.policy.settings import Decoding
from quakecd.train.training.optimizer import build_optimizer

CODEC = quakecd.codec.Codec(256, 256)


def leaf_reward(inputs: Inputs) -> Row:
    symbols, counts = jax.device_put((inputs["symbols"], inputs["counts"]))
    note = f"{np.count_nonzero(symbols) / len(symbols):.0f} symbols an answer"
    return Row(lambda: quakecd.codec.leaf_reward(CODEC, symbols, counts).block_until_ready(), note=lambda _: note)


def mask_reward(inputs: Inputs) -> Row:
    symbols, truths = jax.device_put((inputs["symbols"], inputs["truths"]))
    return Row(lambda: quakecd.codec.mask_reward(CODEC, symbols, truths).block_until_ready())


def encode(inputs: Inputs) -> Row:
    masks = jax.device_put(inputs["masks"])
    return Row(lambda: CODEC.encode(masks).block_until_ready())


def load(inputs: Inputs) -> Policy:
    jax.set_mesh(mesh := MeshShape().build())
    return ModelAndTokenizer.load(inputs.model, mesh).policy


def endless(inputs: Inputs) -> Policy:
    """The end token is banned, and a spare row stands in for it, so every answer is as long as the peer's."""
    policy = load(inputs)
    tokens, decoding = policy.tokens, Decoding(constrained=False, mask_budget=inputs.size.new_tokens - 1)
    policy.tokens = dataclasses.replace(tokens, end=tokens.used, banned=(*tokens.banned, tokens.end))
    policy.settings = dataclasses.replace(policy.settings, decoding=decoding, writes_trace=False)
    return policy


def batch_of(inputs: Inputs, count: int) -> Batch:
    return jax.device_put(Batch(*(inputs[f"batch_{field}"][:count] for field in Batch._fields[:4])))


def log_probs(inputs: Inputs) -> Row:
    policy, pairs, answers = load(inputs), inputs["batch_pairs"], inputs["answers"][:, None]
    grammar = dataclasses.replace(policy.grammar(256, False), writes_trace=False, mask_limit=answers.shape[-1])
    score = jax.jit(lambda policy, pairs, answers: policy.log_probs(policy.prefill(pairs), answers, grammar)[:, 0])
    note = f"{(answers == policy.tokens.pad).mean():.0%} of {answers.size} answer tokens are padding"
    return Row(lambda: score(policy, pairs, answers).block_until_ready(), note=lambda _: note)


def training(stage: PolicyTraining, policy: Policy, batch: Batch) -> Row:
    optimizer, (graph, weights, rest) = build_optimizer(stage, 10**6), split_policy(policy, stage.trains)
    weights = jax.tree.map(lambda weight: weight.astype(jnp.float32), weights)
    frozen = Frozen(graph, rest, jax.tree.map(jnp.copy, weights) if stage.keeps_reference else None)
    step, workload = stage.step(optimizer), Workload.of(policy)
    learner = jax.jit(lambda weights: Learner(weights, optimizer.init(weights)), donate_argnums=0)(weights)

    def work() -> dict[str, jax.Array]:
        nonlocal learner
        learner, metrics = jax.block_until_ready(step(learner, frozen, batch, jax.random.key(0)))
        return metrics

    def note(metrics: dict[str, jax.Array]) -> str:
        shown = [
            f"{key} {metrics[key]:.2f}" for key in ("answer_length", "status/VALID", "tied_groups") if key in metrics
        ]
        flops, peak = stage.batch * stage.work(workload, float(metrics["answer_length"])).flops, peak_flops()
        return ", ".join(shown) + (f", {flops / peak * 1e3:.1f} ms at an MFU of 100%" if peak else "")

    return Row(work, lambda metrics: metrics["loss"], note)


def sft(inputs: Inputs) -> Row:
    stage = Sft(batch=inputs.size.batch, target="trace_and_mask", learning_rate=LEARNING_RATE, warmup=0)
    return training(stage, load(inputs), batch_of(inputs, stage.batch))


def grpo(inputs: Inputs) -> Row:
    options = {"group": GROUP, "kl": KL, "learning_rate": LEARNING_RATE, "warmup": 0, "trains": ("decoder",)}
    return training(Grpo(batch=inputs.size.prompts, **options), endless(inputs), batch_of(inputs, inputs.size.prompts))


def sampling(inputs: Inputs, policy: Policy, decoding: Decoding) -> Row:
    """Its result is the number of tokens in the longest answer, which the peer is then asked for."""
    policy.settings = dataclasses.replace(policy.settings, decoding=decoding, writes_trace=False)
    pairs = batch_of(inputs, inputs.size.prompts).pairs
    draw = jax.jit(lambda policy, pairs, key: generate(policy, pairs, key=key, group=GROUP).ids)

    decoder_bytes = sum(weight.nbytes for weight in jax.tree.leaves(policy.model.language_model))

    def steps(ids: jax.Array) -> int:
        return int((ids != policy.tokens.pad).sum(-1).max())

    return Row(
        lambda: draw(policy, pairs, jax.random.key(0)).block_until_ready(),
        steps,
        lambda ids: f"{ids[..., 0].size} x {steps(ids)} tokens; the decoder is {decoder_bytes / 1e9:.2f} GB",
    )


def free_sampling(inputs: Inputs) -> Row:
    policy = endless(inputs)
    return sampling(inputs, policy, policy.settings.decoding)


def constrained_sampling(inputs: Inputs) -> Row:
    return sampling(inputs, load(inputs), Decoding(mask_budget=inputs.size.new_tokens - 1))


if __name__ == "__main__":
    rows = [leaf_reward, mask_reward, encode, log_probs, sft, grpo, free_sampling, constrained_sampling]
    serve("jax", rows, lambda: (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"))
