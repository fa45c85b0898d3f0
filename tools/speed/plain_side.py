"""The codec's peer: the plain recursive Python of the tests, on lists."""

import sys
from pathlib import Path

import numpy as np
from worker import Inputs, Row, serve

from quakecd.codec import Codec

sys.path.insert(0, str(Path(__file__).parents[2] / "packages" / "codec" / "tests"))
import plain_codec

CODEC = Codec(256, 256)


def answers(inputs: Inputs) -> list[list[int]]:
    return [answer[answer != 0].tolist() for answer in inputs["symbols"]]


def leaf_reward(inputs: Inputs) -> Row:
    pairs = list(zip(answers(inputs), inputs["counts"], strict=True))
    return Row(lambda: [plain_codec.leaf_reward(CODEC, *pair) for pair in pairs])


def mask_reward(inputs: Inputs) -> Row:
    pairs = list(zip(answers(inputs), inputs["truths"], strict=True))
    return Row(lambda: [plain_codec.mask_reward(CODEC, *pair) for pair in pairs])


def encode(inputs: Inputs) -> Row:
    masks = inputs["masks"]
    return Row(
        lambda: [plain_codec.encode(CODEC, mask) for mask in masks],
        lambda spelt: [np.pad(symbols, (0, CODEC.max_length - len(symbols))) for symbols in spelt],
    )


if __name__ == "__main__":
    serve("plain", [leaf_reward, mask_reward, encode])
