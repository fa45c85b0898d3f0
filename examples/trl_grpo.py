"""GRPO in TRL, on torch, with only the codec: its grammar holds the rollouts, and its reward scores them.

pip install trl torchvision ./packages/codec
python examples/trl_grpo.py LEVIR-CD/val [MODEL] [STEPS]

The folder has A, B and label, with images of 256 px. MODEL may be an export of yours.
"""

import functools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import GRPOConfig, GRPOTrainer

from quakecd.codec import TOKENS, Codec, MaskLogitsProcessor, Status, Vocabulary, trl_reward

CODEC = Codec(256, 256)
MAX_NEW_TOKENS = 96
PROMPT = [{"role": "user", "content": "Write the mask of what changed between these two images."}]


def changed_pairs(folder: str) -> Iterator[dict[str, Any]]:
    for files in zip(*(sorted(Path(folder, name).iterdir()) for name in ("A", "B", "label")), strict=True):
        before, after, label = map(Image.open, files)
        if (mask := np.asarray(label.convert("L")) > 127).any():
            yield {"prompt": PROMPT, "images": [before, after], "mask": Image.fromarray(mask)}


def main(folder: str, name: str = "HuggingFaceTB/SmolVLM-256M-Instruct", steps: int | str = 3) -> GRPOTrainer:
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    model, tokenizer = AutoModelForImageTextToText.from_pretrained(name, dtype="float32"), processor.tokenizer
    if tokenizer.add_tokens(list(TOKENS)):
        model.resize_token_embeddings(len(tokenizer))
    vocabulary = Vocabulary.from_tokens(tokenizer.get_vocab(), pad_id=tokenizer.pad_token_id)

    # GRPOTrainer has no argument for a logits processor, and calls the model's own `generate`.
    grammar = MaskLogitsProcessor(CODEC, vocabulary, end_id=tokenizer.eos_token_id, max_new_tokens=MAX_NEW_TOKENS)
    model.generate = functools.partial(model.generate, logits_processor=[grammar])

    def valid(completion_ids: list[list[int]], **_: Any) -> list[float]:
        padded = (np.array(ids + [tokenizer.pad_token_id] * (MAX_NEW_TOKENS - len(ids))) for ids in completion_ids)
        return [float(CODEC.decode(vocabulary.to_symbols(ids))[1] == Status.VALID) for ids in padded]

    with tempfile.TemporaryDirectory() as output:
        settings = GRPOConfig(
            output,
            max_steps=int(steps),
            per_device_train_batch_size=2,
            num_generations=2,
            max_completion_length=MAX_NEW_TOKENS,
            reward_weights=[1.0, 0.0],  # Validity is only logged.
            learning_rate=1e-5,
            bf16=False,
            logging_steps=1,
            save_strategy="no",
        )
        trainer = GRPOTrainer(
            model,
            reward_funcs=[trl_reward(CODEC, vocabulary), valid],
            args=settings,
            train_dataset=Dataset.from_list(list(changed_pairs(folder))),
            processing_class=processor,
        )
        trainer.train()
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
