"""A small Qwen3-VL with no pretraining, and a tokenizer for it."""

from collections.abc import Iterable, Mapping
from typing import Any

from quakecd.train.models.qwen3_vl.config import Config
from quakecd.train.models.qwen3_vl.vision import FRAMES, MERGE, PATCH
from quakecd.train.models.scratch import Scratch

VISION_ROPE_BASE = 100.0
"""Low, so that even the slowest rotation tells the patches of one window apart."""
START, VISION_START, VISION_END = "<|im_start|>", "<|vision_start|>", "<|vision_end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\\n' }}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)


def scratch_config(sizes: Scratch, token_ids: Mapping[str, int]) -> dict[str, Any]:
    frequencies = sizes.head_dim // 2
    return {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        "tie_word_embeddings": True,
        "image_token_id": token_ids[Config.chat.image],
        "vision_start_token_id": token_ids[VISION_START],
        "vision_end_token_id": token_ids[VISION_END],
        "text_config": {
            "vocab_size": len(token_ids),
            "num_hidden_layers": sizes.text_layers,
            "hidden_size": sizes.text_width,
            "intermediate_size": 2 * sizes.text_width,
            "num_attention_heads": sizes.text_width // sizes.head_dim,
            "num_key_value_heads": sizes.text_width // sizes.head_dim // 2,
            "head_dim": sizes.head_dim,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": sizes.rope_base,
                "mrope_interleaved": True,
                "mrope_section": [frequencies - frequencies // 3 * 2, frequencies // 3, frequencies // 3],
            },
        },
        "vision_config": {
            "depth": sizes.vision_layers,
            "hidden_size": sizes.vision_width,
            "intermediate_size": 2 * sizes.vision_width,
            "num_heads": sizes.vision_width // sizes.head_dim,
            "out_hidden_size": sizes.text_width,
            "num_position_embeddings": sizes.position_side**2,
            "deepstack_visual_indexes": [0],
            "patch_size": PATCH,
            "spatial_merge_size": MERGE,
            "temporal_patch_size": FRAMES,
            "rope_parameters": {"rope_type": "axial", "rope_theta": VISION_ROPE_BASE},
        },
    }


def scratch_tokenizer(texts: Iterable[str], size: int) -> Any:
    """A byte-level BPE of at most `size` tokens, plus Qwen's control tokens. Digits and separators never merge."""
    import tokenizers
    from tokenizers import pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    apart = pre_tokenizers.Split(tokenizers.Regex(r"[0-9|*\n]"), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([apart, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    core.decoder = tokenizers.decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([*texts, "user", "assistant"], trainer)
    chat = Config.chat
    core.add_special_tokens([chat.pad, START, chat.end, VISION_START, VISION_END, chat.image])
    core.add_tokens([chat.think, chat.end_think])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token=chat.pad, eos_token=chat.end)
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer
