"""transformers and TRL, with `torch.compile`, a static cache, SDPA, fused AdamW, and logits for the answer alone."""

import time
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, StaticCache
from worker import GROUP, KL, LEARNING_RATE, Inputs, Work, serve

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TRL_MICROBATCH = 4


def load(inputs: Inputs, *compiled: str) -> torch.nn.Module:
    """Its tower is frozen. The layers of the `compiled` parts are compiled one by one, so that they share a program."""
    model = AutoModelForImageTextToText.from_pretrained(inputs.model, dtype="float32", attn_implementation="sdpa")
    model.generation_config.suppress_tokens = None  # It is spared that work.
    for name, weight in model.named_parameters():
        weight.requires_grad_(not any(part in name for part in ("vision_model", "connector", "visual")))
    for name, module in model.named_modules() if not inputs["is_toy"] else ():
        if name.rpartition(".")[0].endswith(".layers") and any(part in name for part in compiled):
            module.compile()
    return model.to(DEVICE)


def prompts(inputs: Inputs, count: int) -> dict[str, torch.Tensor]:
    as_quakecd_resizes = {} if inputs["is_toy"] else {"backend": "pil"}
    processor = AutoProcessor.from_pretrained(inputs.model, **as_quakecd_resizes)
    content = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": str(inputs["instruction"])}]
    turns = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    return dict(processor(images=images(inputs, count), text=[text] * count, return_tensors="pt").to(DEVICE))


def images(inputs: Inputs, count: int) -> list[list[Image.Image]]:
    return [[*map(Image.fromarray, pair)] for pair in inputs["pairs"][:count]]


def taught(inputs: Inputs, count: int) -> tuple[dict[str, Any], torch.Tensor]:
    """The model's arguments for a batch with its answers, and its targets, with -100 for padding."""
    batch, answers = prompts(inputs, count), torch.tensor(inputs["answers"][:count], device=DEVICE).long()
    token_mask = answers != inputs.generation["pad_token_id"]
    # Padding comes last, so the causal mask hides it, and attention can take its fastest path.
    for name, rest in (("input_ids", answers), ("attention_mask", 0 * answers + 1), ("mm_token_type_ids", 0 * answers)):
        if name in batch:
            batch[name] = torch.cat([batch[name], rest[:, :-1]], dim=1)
    return batch | {"logits_to_keep": answers.shape[1], "use_cache": False}, answers.where(token_mask, -100)


def log_probs(inputs: Inputs) -> Work:
    model, (batch, targets) = load(inputs), taught(inputs, 1)

    @torch.inference_mode()
    def work(seed: int) -> dict[str, Any]:
        logits = model(**batch).logits[0].double()  # In float32, its sum over the vocabulary would err by itself.
        logits[..., inputs.generation["suppress_tokens"]] = -torch.inf
        return {"values": (-torch.nn.functional.cross_entropy(logits, targets[0], reduction="none")).tolist()}

    return work


def tower(inputs: Inputs) -> Work:
    model, batch = load(inputs, "vision_model"), prompts(inputs, inputs.prompts)
    pictures = {name: value for name, value in batch.items() if name.startswith(("pixel", "image"))}

    @torch.no_grad()
    def work(seed: int) -> dict[str, Any]:
        model.get_image_features(**pictures)
        return {}

    return work


def stepping(model: torch.nn.Module, backward: Callable[[], dict[str, Any]]) -> Work:
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0, fused=True)

    def work(seed: int) -> dict[str, Any]:
        reply = backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        return reply

    return work


def sft(inputs: Inputs) -> Work:
    model, (batch, targets) = load(inputs, "vision_model", "text_model"), taught(inputs, inputs.batch)

    def backward() -> dict[str, Any]:
        torch.nn.functional.cross_entropy(model(**batch).logits.flatten(0, 1), targets.flatten()).backward()
        return {}

    return stepping(model, backward)


def grpo(inputs: Inputs) -> Work:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from quakecd.codec import Codec, Vocabulary, trl_reward

    model, processor, parts = (
        load(inputs),
        AutoProcessor.from_pretrained(inputs.model),
        inputs.prompts * GROUP // TRL_MICROBATCH,
    )
    config = GRPOConfig(
        inputs.folder / "trl",
        use_cpu=DEVICE == "cpu",
        bf16=False,
        gradient_checkpointing=True,
        per_device_train_batch_size=TRL_MICROBATCH,
        gradient_accumulation_steps=parts,
        num_generations=GROUP,
        max_completion_length=inputs.generation["max_new_tokens"],
        generation_kwargs={"suppress_tokens": inputs.generation["suppress_tokens"]},
        beta=KL,
        loss_type="grpo",
    )
    prompt = [{"role": "user", "content": str(inputs["instruction"])}]
    examples = [
        {"prompt": prompt, "images": pair, "mask": mask}
        for pair, mask in zip(images(inputs, inputs.prompts), inputs["masks"], strict=False)
    ]
    vocabulary = Vocabulary.from_tokens(processor.tokenizer.get_vocab(), pad_id=processor.tokenizer.pad_token_id)
    dataset = Dataset.from_list([{"prompt": prompt}] * inputs.prompts)
    trainer = GRPOTrainer(model, trl_reward(Codec(256, 256), vocabulary), config, dataset, None, processor)
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = parts
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = trainer.accelerator.prepare(model)

    def backward() -> dict[str, Any]:
        for _ in range(parts):  # The first of these samples for all.
            trainer.training_step(model, [dict(it) for it in examples for _ in range(GROUP)], None)
        length, tied = (
            trainer._metrics["train"][key][-1] for key in ("completions/mean_length", "frac_reward_zero_std")
        )
        return {"note": f"answer_length {length:.0f}, tied_groups {tied:.2f}"}

    return stepping(model, backward)


def rollouts(inputs: Inputs) -> Work:
    """With no grammar, which would only slow it. `generate` alone would encode each prompt once for each answer."""
    model, batch, longest = (
        load(inputs, "vision_model"),
        prompts(inputs, inputs.prompts),
        inputs.generation["max_new_tokens"],
    )
    if inputs["is_toy"]:
        options = {"do_sample": True, "num_return_sequences": GROUP, "max_new_tokens": longest}
        return lambda _: {"tokens": model.generate(**batch, **options)[:, -longest:].numel(), "prompt_seconds": 0}
    cache = StaticCache(config=model.config.text_config, max_cache_len=batch["input_ids"].shape[1] + longest)
    decode = torch.compile(lambda ids: model(input_ids=ids, past_key_values=cache, use_cache=True).logits)

    @torch.no_grad()
    def work(seed: int) -> dict[str, Any]:
        torch.manual_seed(seed)
        cache.reset()
        began, prefilled = time.perf_counter(), model(**batch, use_cache=True, logits_to_keep=1)
        for depth, layer in enumerate(prefilled.past_key_values.layers):
            cache.update(*(each.repeat_interleave(GROUP, 0) for each in (layer.keys, layer.values)), depth)
        logits, prompt_seconds = prefilled.logits.repeat_interleave(GROUP, 0), time.perf_counter() - began
        lengths, going = torch.zeros(len(logits), dtype=int, device=DEVICE), True
        for _ in range(longest):
            lengths += going
            ids = torch.multinomial(logits[:, -1].softmax(-1), 1)
            if not (going := going & (ids[:, 0] != inputs.generation["eos_token_id"])).any():
                break
            logits = decode(ids)
        return {"tokens": int(lengths.sum()), "prompt_seconds": prompt_seconds, "note": f"longest {lengths.max()}"}

    return work


if __name__ == "__main__":
    rows = [log_probs, tower, sft, rollouts, grpo]
    serve(rows, torch.cuda.max_memory_allocated if DEVICE == "cuda" else lambda: None)
