"""The model's peers: transformers and TRL, with SDPA, fused AdamW, and logits for the answer alone."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoProcessor, GenerationConfig, Qwen3VLForConditionalGeneration
from worker import GROUP, KL, LEARNING_RATE, Inputs, Row, serve

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(inputs: Inputs, dtype: str) -> Qwen3VLForConditionalGeneration:
    model = Qwen3VLForConditionalGeneration.from_pretrained(inputs.model, dtype=dtype, attn_implementation="sdpa")
    model.generation_config.suppress_tokens = None  # It is spared that work.
    return model.to(DEVICE)


def prompts(inputs: Inputs, count: int) -> dict[str, torch.Tensor]:
    processor = AutoProcessor.from_pretrained(inputs.model)
    text = processor.apply_chat_template(conversation(inputs), add_generation_prompt=True, tokenize=False)
    return dict(processor(images=images(inputs, count), text=[text] * count, return_tensors="pt").to(DEVICE))


def conversation(inputs: Inputs) -> list[dict[str, Any]]:
    content = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": str(inputs["instruction"])}]
    return [{"role": "user", "content": content}]


def images(inputs: Inputs, count: int) -> list[list[Image.Image]]:
    return [[*map(Image.fromarray, pair)] for pair in inputs["batch_pairs"][:count]]


def taught(inputs: Inputs) -> tuple[dict[str, Any], torch.Tensor]:
    """The model's arguments for the SFT batch, and its targets, with -100 for padding."""
    batch, answers = prompts(inputs, inputs.size.batch), torch.tensor(inputs["answers"], device=DEVICE).long()
    token_mask = answers != GenerationConfig.from_pretrained(inputs.model).pad_token_id
    for name, rest in (("input_ids", answers), ("attention_mask", token_mask), ("mm_token_type_ids", 0 * answers)):
        batch[name] = torch.cat([batch[name], rest[:, :-1].long()], dim=1)
    return batch | {"logits_to_keep": answers.shape[1], "use_cache": False}, answers.where(token_mask, -100)


def precision(inputs: Inputs) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=inputs.size.dtype == "bfloat16")


def log_probs(inputs: Inputs) -> Row:
    model, (batch, targets) = load(inputs, inputs.size.dtype), taught(inputs)
    banned = GenerationConfig.from_pretrained(inputs.model).suppress_tokens

    @torch.inference_mode()
    def work() -> np.ndarray:
        logits = model(**batch).logits.float()
        logits[..., banned] = -torch.inf
        # In float32, its sum over the vocabulary would be a source of error itself.
        rows = zip(logits, targets, strict=True)
        losses = [torch.nn.functional.cross_entropy(row.double(), target, reduction="none") for row, target in rows]
        return -torch.stack(losses).cpu().numpy()

    return Row(work)


def stepping(model: torch.nn.Module, backward: Callable[[], torch.Tensor]) -> Row:
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0, fused=True)

    def work() -> float:
        loss = backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return Row(work)


def sft(inputs: Inputs) -> Row:
    model, (batch, targets) = load(inputs, "float32"), taught(inputs)

    def backward() -> torch.Tensor:
        with precision(inputs):
            loss = torch.nn.functional.cross_entropy(model(**batch).logits.flatten(0, 1), targets.flatten())
        loss.backward()
        return loss

    return stepping(model, backward)


def grpo(inputs: Inputs) -> Row:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from quakecd.codec import Codec, Vocabulary, trl_reward

    size, model, processor = inputs.size, load(inputs, "float32"), AutoProcessor.from_pretrained(inputs.model)
    model.model.visual.requires_grad_(False)
    placeholders = [model.config.image_token_id, model.config.video_token_id, model.config.vision_start_token_id]
    config = GRPOConfig(
        inputs.folder / "trl",
        use_cpu=DEVICE == "cpu",
        bf16=size.dtype == "bfloat16",
        gradient_checkpointing=False,
        per_device_train_batch_size=size.prompts * GROUP,
        num_generations=GROUP,
        max_completion_length=size.new_tokens,
        generation_kwargs={"min_new_tokens": size.new_tokens, "suppress_tokens": placeholders},
        beta=KL,
        loss_type="grpo",
    )
    prompt = [{"role": "user", "content": str(inputs["instruction"])}]
    examples = [
        {"prompt": prompt, "images": pair, "mask": mask}
        for pair, mask in zip(images(inputs, size.prompts), inputs["batch_masks"], strict=False)
    ]
    vocabulary = Vocabulary.from_tokens(processor.tokenizer.get_vocab(), pad_id=processor.tokenizer.pad_token_id)
    dataset = Dataset.from_list([{"prompt": prompt}] * size.prompts)
    trainer = GRPOTrainer(model, trl_reward(Codec(256, 256), vocabulary), config, dataset, None, processor)
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1
    model = trainer.accelerator.prepare(model)
    row = stepping(
        model, lambda: trainer.training_step(model, [dict(it) for it in examples for _ in range(GROUP)], None)
    )
    return row._replace(note=lambda _: f"TRL's length {trainer._metrics['train']['completions/mean_length'][0]:.0f}")


def sampling(inputs: Inputs, name: str) -> Row:
    model, batch = load(inputs, inputs.size.dtype), prompts(inputs, inputs.size.prompts)
    count = int(np.load(inputs.folder / f"{name}-jax.npy"))
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP}
    generate = torch.inference_mode()(model.generate)
    return Row(lambda: generate(**batch, **options, min_new_tokens=count, max_new_tokens=count).cpu().numpy())


def free_sampling(inputs: Inputs) -> Row:
    return sampling(inputs, "free_sampling")


def constrained_sampling(inputs: Inputs) -> Row:
    """It samples freely: a grammar of its own would only slow it."""
    return sampling(inputs, "constrained_sampling")


if __name__ == "__main__":
    rows = [log_probs, sft, grpo, free_sampling, constrained_sampling]
    serve("torch", rows, torch.cuda.max_memory_allocated if DEVICE == "cuda" else lambda: None)
