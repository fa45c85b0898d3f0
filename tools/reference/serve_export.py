"""The torch half of `check_export.py`: compares an export under transformers with what quakecd recorded."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoProcessor, Qwen3VLForConditionalGeneration

from quakecd.codec import Status


def main(folder: Path) -> None:
    exported, ours = folder / "exported", np.load(folder / "ours.npz")
    pairs = [[Image.fromarray(image) for image in pair] for pair in ours["pairs"]]
    model, report = Qwen3VLForConditionalGeneration.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values()), report
    model.generation_config.save_pretrained(folder / "saved")  # It refuses settings that contradict each other.

    ids, valid = torch.tensor(ours["ids"]).long(), ours["valid"]
    with torch.no_grad():
        logits = model(
            input_ids=ids,
            attention_mask=torch.tensor(valid).long(),
            mm_token_type_ids=(ids == model.config.image_token_id).long(),
            **AutoProcessor.from_pretrained(exported).image_processor(pairs, return_tensors="pt"),
        ).logits.numpy()
    error = np.abs(logits - ours["logits"])[valid].max()
    assert error < 1e-4, f"the logits differ by {error}"

    # The masks come from the model card's own example.
    (folder / "example.py").write_text(re.findall(r"```python(.*?)```", (exported / "README.md").read_text(), re.S)[0])
    detect = runpy.run_path(str(folder / "example.py"))["detect"]
    for index, (pair, expected) in enumerate(zip(pairs, ours["masks"], strict=True)):
        mask, status = detect(exported, *pair, *ours["prompts"][index : index + 1].tolist())
        assert status == Status.VALID
        np.testing.assert_array_equal(mask, expected)
    print(f"{folder.name}: logits within {error:.1e}, and generate writes the same masks")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
