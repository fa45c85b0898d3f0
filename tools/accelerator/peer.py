"""The benchmark's LoRA step in transformers: each layer compiled, SDPA, fused AdamW, and no logits for padding.

It reads the model's config and the batch's lengths as JSON, and prints its timing as JSON.
"""

import json
import sys
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

DEVICE, REPEATS = "cuda" if torch.cuda.is_available() else "cpu", 8


class Adapted(torch.nn.Module):
    def __init__(self, base: torch.nn.Linear, rank: int) -> None:
        super().__init__()
        self.base, self.down = base, torch.nn.Linear(base.in_features, rank, bias=False)
        self.up = torch.nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x))


def build(config: Any, rank: int) -> torch.nn.Module:
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    layers = model.requires_grad_(False).model.language_model.layers
    for parent in [part for layer in layers for part in (layer.self_attn, layer.mlp)]:
        for name, child in list(parent.named_children()):
            if isinstance(child, torch.nn.Linear):
                setattr(parent, name, Adapted(child, rank))
    for layer in [*layers, *model.model.visual.blocks] if DEVICE == "cuda" else []:
        layer.compile()
    return model.train()


def inputs(config: Any, prompt: int, answers: list[int], side: int) -> tuple[dict[str, Any], torch.Tensor]:
    """Padded to the longest answer. Padding comes last, so the causal mask hides it and attention needs no other."""
    batch, patches = len(answers), (side // 16) ** 2
    image = [config.vision_start_token_id, *[config.image_token_id] * (patches // 4), config.vision_end_token_id]
    ids = torch.tensor(2 * image + [0] * (prompt - 1 + max(answers) - 2 * len(image))).repeat(batch, 1)
    places = torch.arange(ids.shape[1])[None] - (prompt - 1)
    arguments = {
        "input_ids": ids,
        "mm_token_type_ids": (ids == config.image_token_id).long(),
        "position_ids": torch.arange(ids.shape[1]).expand(3, batch, -1),  # Given, which spares a loop on the host.
        "pixel_values": torch.randn(2 * batch * patches, 3 * 2 * 16 * 16, dtype=torch.bfloat16),
        "image_grid_thw": torch.tensor([[1, side // 16, side // 16]] * 2 * batch),
    }
    return arguments, ((places >= 0) & (places < torch.tensor(answers)[:, None])).flatten().nonzero()[:, 0]


def main(task: dict[str, Any]) -> None:
    config = AutoConfig.for_model(**task["config"])
    with torch.device(DEVICE):
        model, (arguments, scored) = build(config, task["rank"]), inputs(config, *task["batch"])
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-5, fused=True)

    def seconds(steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            with torch.autocast(DEVICE, torch.bfloat16):
                hidden = model.model(**arguments, use_cache=False).last_hidden_state.flatten(0, 1)[scored]
                loss = torch.nn.functional.cross_entropy(model.lm_head(hidden), torch.zeros_like(scored))
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        norm.item()
        return (time.perf_counter() - began) / steps

    first, _, each = seconds(1), seconds(1), seconds(REPEATS if DEVICE == "cuda" else 1)
    memory = {"gib": torch.cuda.max_memory_allocated() / 2**30} if DEVICE == "cuda" else {}
    print(json.dumps({"seconds": each, "compile_seconds": first - each, **memory}))


if __name__ == "__main__":
    main(json.load(sys.stdin))
