"""What has no peer: the reward's part in a GRPO step, how costs grow, and how fast `predict` is.

alone.py FOLDER [NANO_RUN]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jax_side import CODEC, batch_of, endless
from worker import GROUP, Inputs

from quakecd.codec import Codec, mask_reward
from quakecd.train import Detector
from quakecd.train.method import rewards
from quakecd.train.policy.sampler import Samples, generate


def seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The median, once warm."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def codec_growth(inputs: Inputs) -> None:
    def cost(masks: np.ndarray) -> np.ndarray:
        codec, masks = Codec(*masks.shape[1:]), jax.device_put(masks)
        symbols = codec.encode(masks)
        symbols = symbols[:, : int((symbols != 0).sum(-1).max())]
        return np.array([seconds(lambda: codec.encode(masks)), seconds(lambda: mask_reward(codec, symbols, masks))])

    masks = inputs["masks"][: inputs.size.masks // 10 * 10]
    tenth = np.mean([cost(part) for part in np.split(masks, 10)[:3]], axis=0)
    for name, larger in (("batch", masks), ("area", masks.reshape(-1, 10 * CODEC.height, CODEC.width))):
        print(
            "At ten times the {}, encode takes {:.1f} x as long, and mask_reward {:.1f} x.".format(
                name, *cost(larger) / tenth
            )
        )


def reward_in_grpo(inputs: Inputs) -> None:
    policy = endless(inputs)
    batch, grammar = batch_of(inputs, inputs.size.prompts), policy.grammar(256)
    drawn = jax.jit(lambda policy: generate(policy, batch.pairs, key=jax.random.key(0), group=GROUP))(policy)

    @jax.jit
    def score(drawn: Samples, masks: jax.Array) -> tuple[jax.Array, ...]:
        samples = Samples.decode(grammar, drawn.ids, drawn.log_probs, drawn.entropy)
        return samples.masks, samples.status, rewards.mask_rewards(grammar, samples, masks)

    taken = seconds(lambda: score(drawn, batch.masks))
    print(f"Parsing and reward for the grpo row's rollouts take {taken * 1e3:.1f} ms.")


def predicting(inputs: Inputs, model: str) -> None:
    from quakecd.data.io.rasters import write_image

    def scene(rows: int) -> list[np.ndarray]:
        tiles = np.resize(inputs["scene_pairs"], (rows, 4, 2, 256, 256, 3))
        return list(tiles.transpose(2, 0, 3, 1, 4, 5).reshape(2, 256 * rows, 1024, 3))

    detector, small, large = Detector.load(model), scene(16), scene(160)
    times = seconds(lambda: detector(*small)), seconds(lambda: detector(*large), 1)
    print(
        f"predict: {64 / times[0]:.0f} windows a second; ten times the scene takes {times[1] / times[0]:.1f} x as long."
    )
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch) / name for name in ("before.png", "after.png", "change.png")]
        for file, image in zip(files, scene(4), strict=False):
            write_image(file, image)
        command = [Path(sys.executable).with_name("quakecd"), "predict", *files[:2], "-o", files[2], "--overwrite"]
        taken = seconds(lambda: subprocess.run([*command, "--model", model], check=True, capture_output=True), 3)
    print(f"A second `quakecd predict` on a 1024 px pair takes {taken:.1f} s, start-up included.")


if __name__ == "__main__":
    given = Inputs(Path(sys.argv[1]))
    codec_growth(given)
    if sys.argv[2]:
        predicting(given, sys.argv[2])
    reward_in_grpo(given)
