"""A recipe's real programs, lowered from shapes, and what a compiler makes of them."""

import math
import re

import jax

from quakecd.train.distributed.batching import WINDOWS_PER_DEVICE
from quakecd.train.distributed.sharding import batch_sharding, shards, weight_shardings
from quakecd.train.policy.sampler import DECODE_LOOP, generate
from quakecd.train.stages.preferences import roll_out
from quakecd.train.training.optimizer import build_optimizer
from quakecd.train.workflows.stand_ins import random_arguments, random_policy, random_prompt


def lower(recipe, config, name, mesh, platform):
    """A stage's step at the longest answers, and its arguments."""
    stage, shapes = recipe.stages[name], jax.eval_shape(lambda: random_arguments(recipe, config, name))

    def step(learner, frozen, batch):
        if not (make_step := recipe.jobs[name].step):
            return learner, roll_out(stage, frozen.model(learner.weights), batch, jax.random.key(0))
        made = make_step(build_optimizer(stage, 100))
        return getattr(made, "at_longest", made)(learner, frozen, batch, jax.random.key(0))

    return _lowered(jax.jit(step, donate_argnums=0), shapes[:2], shapes.batch, mesh, platform)


def lower_inference(recipe, config, mesh, platform):
    policy, side = jax.eval_shape(lambda: random_policy(recipe, config)), recipe.dialect.window
    prompt = jax.eval_shape(lambda: random_prompt(policy, WINDOWS_PER_DEVICE * shards("batch", mesh), side))
    return _lowered(jax.jit(generate), (policy,), prompt, mesh, platform)


def _lowered(function, weights, batch, mesh, platform):
    shardings = *weight_shardings(weights, mesh), jax.tree.map(lambda _: batch_sharding(mesh), batch)
    arguments = jax.tree.map(
        lambda at, on: jax.ShapeDtypeStruct(at.shape, at.dtype, sharding=on), (*weights, batch), shardings
    )
    with jax.sharding.use_abstract_mesh(getattr(mesh, "abstract_mesh", mesh)):
        return function.trace(*arguments).lower(lowering_platforms=(platform,)), arguments


def peak_bytes(compiled):
    memory = compiled.memory_analysis()
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + outputs


def planned_for_step(shape, parts):
    """In a stage whose step does not sample, the sampler's copy belongs to validation, which is another program."""
    return parts["total"] - (0 if shape.samples else parts["sampling_copy"])


def gathered_for_each_token(compiled):
    """The shape of each array that is all-gathered inside the decode loop, largest first."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", compiled.as_text(), re.M | re.S))
    loops = (line for body in bodies.values() for line in body.splitlines() if f'{DECODE_LOOP}/while"' in line)
    waiting, reached = [name for line in loops for name in re.findall(r"body=%([\w.-]+)", line)], set()
    assert waiting, "The program has no decode loop."
    while waiting:
        reached.add(name := waiting.pop())
        waiting += {*re.findall(r"%([\w.-]+)", bodies[name])} & (bodies.keys() - reached)
    results = (found for name in reached for found in re.findall(r"= (.*?) all-gather(?:-start)?\(", bodies[name]))
    shapes = [tuple(map(int, sizes.split(","))) for found in results for sizes in re.findall(r"\[([\d,]+)\]", found)]
    return sorted(shapes, key=math.prod, reverse=True)


def weights_among(shapes, config, tensor):
    """Those that have the model's width as an axis, and the size of its smallest matrix or more."""
    text = config.text
    least = text.hidden_size * text.num_key_value_heads * text.head_dim // tensor
    return [shape for shape in shapes if text.hidden_size in shape and math.prod(shape) >= least]
