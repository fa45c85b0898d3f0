"""Records what TRL's GRPOTrainer computes on fixed rollouts, and trains with `trl_reward`. Needs the torch environment.

make_grpo_fixture.py [FOLDER]     by default, the committed fixture
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from datasets import Dataset
from PIL import Image
from trl import GRPOConfig, GRPOTrainer

from quakecd.codec import TOKENS, Codec, Vocabulary, trl_reward

FIXTURES = Path(__file__).parents[2] / "packages" / "train" / "tests" / "fixtures"
CONTROL = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "<pad>", "<end>"]
WORDS = [*"|*0123456789\n", *TOKENS]
IDS = {token: index for index, token in enumerate([*WORDS, *(f"w{n}" for n in range(90 - len(WORDS))), *CONTROL])}
CODEC, VOCABULARY = Codec(64, 64), Vocabulary.from_tokens(IDS, pad_id=IDS["<pad>"])
TEMPERATURE, GROUP = 1.3, 4
ANSWERS = [  # Valid, repaired, failed and cut off, and of many lengths.
    "<seg><FG>|<BG>\n<BG>*2</seg>",
    "<seg><Q1100><FG><Q1000><FG>|<FG>\n<BG>*2</seg>",
    "<seg><FG>*3\n<BG>|<BG></seg>",
    "<seg><FG>|<BG>\n<Q1111><FG><FG>",
    "<seg><BG>*2\n<FG>*2</seg>",
    "<seg><BG>|<BG>\n<BG>|<Q0011><FG><FG></seg>",
    "<seg>|</seg>",
    "<seg><FG>*2\n<FG>*2</seg>",
]
CASES: dict[str, dict[str, Any]] = {
    "grpo": {"loss_type": "grpo"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "grpo_finished": {"loss_type": "grpo", "epsilon_high": 0.28, "mask_truncated_completions": True},
    "dapo_finished": {"loss_type": "dapo", "mask_truncated_completions": True},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "entropy": {"loss_type": "grpo", "entropy_coef": 0.3},
}


def processor() -> transformers.Qwen3VLProcessor:
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(IDS, unk_token="w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(CONTROL)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")
    size = {"shortest_edge": 1024, "longest_edge": 2**24}
    images = transformers.Qwen2VLImageProcessor(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3, size=size)
    template = "w1 " + "<|vision_start|><|image_pad|><|vision_end|>" * 2 + " w2 w3"
    return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(), template)


def load(name: str) -> transformers.Qwen3VLForConditionalGeneration:
    return transformers.Qwen3VLForConditionalGeneration.from_pretrained(FIXTURES / name, dtype=torch.float32)


def trainer_for(examples: list[dict[str, Any]], folder: str, rollout_func: Any = None, **options: Any) -> GRPOTrainer:
    config = GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=len(ANSWERS),
        num_generations=GROUP,
        num_iterations=2,  # Or TRL takes the old policy to be the policy.
        max_completion_length=24,
        temperature=TEMPERATURE,
        beta=0.04,
        use_bias_correction_kl=False,  # Plain k3.
        save_strategy="no",
        **options,
    )
    rewards = trl_reward(CODEC, VOCABULARY)
    return GRPOTrainer(
        load("tied"), rewards, config, Dataset.from_list(examples), None, processor(), rollout_func=rollout_func
    )


def record(examples: list[dict[str, Any]], scratch: str, options: dict[str, Any]) -> dict[str, np.ndarray]:
    """The policy is the tied fixture, the old policy has noise on every weight, the reference half its last norm."""
    completions = [
        [VOCABULARY.ids[symbol] for symbol in CODEC.from_text(text)] + [IDS["<end>"]] * text.endswith("</seg>")
        for text in ANSWERS
    ]
    prompt = processor()(images=examples[0]["images"], text=processor().chat_template)["input_ids"][0]
    fixed = {"prompt_ids": [prompt] * len(ANSWERS), "completion_ids": completions, "logprobs": None}
    trainer = trainer_for(examples, scratch, lambda *_: dict(fixed), **options)
    trainer.ref_model.model.language_model.norm.weight.data *= 0.5
    policy = trainer.model.train()
    torch.manual_seed(0)
    for weight in policy.parameters():
        weight.data *= 1 + 0.12 * torch.randn_like(weight)
    inputs = trainer._generate_and_score_completions([example for example in examples for _ in range(GROUP)])
    policy.load_state_dict(load("tied").state_dict())
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer._compute_loss(policy, inputs)
    loss.backward()
    tensors = {name: inputs[name] for name in ("prompt_ids", "completion_ids", "advantages", "old_per_token_logps")}
    tensors |= {"ref_per_token_logps": inputs["ref_per_token_logps"], "loss": loss}
    tensors |= {name: weight.grad for name, weight in policy.named_parameters()}
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}


def main(folder: Path) -> None:
    pairs = np.random.default_rng(0).integers(0, 256, (2, 2, 64, 64, 3), np.uint8)
    masks = np.zeros((2, 64, 64), np.uint8)
    masks[0, :30, :40] = masks[1, 40:, 10:] = 1
    prompt = [{"role": "user", "content": "w2"}]
    examples = [
        {"prompt": prompt, "images": [*map(Image.fromarray, pair)], "mask": mask.tolist()}
        for pair, mask in zip(pairs, masks, strict=True)
    ]
    arrays = {"pairs": pairs, "masks": masks == 1, "vocabulary": np.array(VOCABULARY.ids)}
    with tempfile.TemporaryDirectory() as scratch:
        for case, options in CASES.items():
            np.savez_compressed(folder / f"{case}.npz", **arrays, **record(examples, scratch, options))
        placeholders = {"suppress_tokens": [IDS[token] for token in CONTROL[:4]]}
        trainer = trainer_for(examples, scratch, max_steps=2, logging_steps=1, generation_kwargs=placeholders)
        trainer.train()
    assert "rewards/quadtree_reward/mean" in trainer.state.log_history[0]


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else FIXTURES / "trl")
