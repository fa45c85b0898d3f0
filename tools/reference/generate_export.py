"""The torch half of `compare_export.py`: it replaces a file of image pairs with their greedy answers."""

import sys

import numpy as np
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor


def main(export: str, instruction: str, file: str) -> None:
    processor = AutoProcessor.from_pretrained(export)
    model = AutoModelForImageTextToText.from_pretrained(export)
    images = [[{"type": "image", "image": Image.fromarray(image)} for image in pair] for pair in np.load(file)]
    conversations = [[{"role": "user", "content": [*pair, {"type": "text", "text": instruction}]}] for pair in images]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(conversations, **options)
    np.save(file, model.generate(**inputs)[:, inputs["input_ids"].shape[1] :].numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
