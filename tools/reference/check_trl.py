"""The codec in torch: the logits processor under `generate`, and the TRL example. It runs in the torch environment.

.torch/bin/python tools/reference/check_trl.py TINY_CHECKPOINT
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer

from quakecd.codec import Codec, MaskLogitsProcessor, Status, Vocabulary

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import trl_grpo


def check_generate(checkpoint: str) -> None:
    """A mask of another size than the model has ever written, so that only the grammar can make it valid."""
    model, tokenizer = (
        AutoModelForImageTextToText.from_pretrained(checkpoint),
        AutoTokenizer.from_pretrained(checkpoint),
    )
    codec, vocabulary = Codec(96, 160), Vocabulary.from_tokens(tokenizer.get_vocab(), pad_id=tokenizer.pad_token_id)
    end = model.generation_config.eos_token_id
    grammar = MaskLogitsProcessor(codec, vocabulary, end_id=end, max_new_tokens=40, trace_budget=4)
    prompts = tokenizer(["What changed?", "Compare the two."], padding=True, padding_side="left", return_tensors="pt")
    for search in ({}, {"do_sample": True, "num_return_sequences": 4}, {"num_beams": 3}):
        for held in (True, False):
            ids = model.generate(**prompts, **search, max_new_tokens=40, logits_processor=[grammar] * held)
            _, status = codec.decode(vocabulary.to_symbols(ids.numpy()))
            assert ((status == Status.VALID) == held).all(), (search, held, status)


def check_example(checkpoint: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        rng, change = np.random.default_rng(0), np.tri(256, dtype=bool)
        dates = rng.integers(0, 256, (2, 256, 256, 3), np.uint8)
        for name, pixels in zip(("A", "B", "label"), (*dates, change), strict=True):
            Path(folder, name).mkdir()
            Image.fromarray(pixels).save(Path(folder, name, "0.png"))
        steps = trl_grpo.main(folder, checkpoint, 2).state.log_history[:-1]
    assert [step["rewards/valid/mean"] for step in steps] == [1, 1]
    assert max(step["rewards/quadtree_reward/std"] for step in steps) > 0
    assert max(step["grad_norm"] for step in steps) > 0


if __name__ == "__main__":
    torch.manual_seed(0)
    check_generate(sys.argv[1])
    check_example(sys.argv[1])
    print("The logits processor holds generate to the grammar, and TRL trains with it.")
