"""The torch half of `check_pretrained.py`."""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

NEW_TOKENS = 40


@torch.no_grad()
def main(folder: Path, instruction: str, *lower_precisions: str) -> None:
    processor = AutoProcessor.from_pretrained(folder, backend="pil")
    content = [{"type": "image", "image": Image.fromarray(image)} for image in np.load(folder / "pair.npy")]
    conversation = [{"role": "user", "content": [*content, {"type": "text", "text": instruction}]}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = dict(processor.apply_chat_template(conversation, **options))
    prompt = inputs["input_ids"][0]

    model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    answer = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)[0, len(prompt) :]
    for name, filler in (("attention_mask", 1), ("mm_token_type_ids", 0)):
        if name in inputs:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(answer)), value=filler)
    inputs["input_ids"] = torch.cat([prompt, answer])[None]
    found = {"prompt": prompt, "answer": answer, "logits": model(**inputs).logits[0]}
    for dtype in lower_precisions:
        model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
        found[f"{dtype}_logits"] = model(**inputs).logits[0].float()
    np.savez(folder / "reference.npz", **{name: tensor.numpy() for name, tensor in found.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
