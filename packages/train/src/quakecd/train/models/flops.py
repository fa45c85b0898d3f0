"""The arithmetic in a forward pass: its matrix products, at two operations for each multiply-add."""

from quakecd.train.models.qwen3_vl.config import MERGE, PATCH, TextConfig, VisionConfig


def vision_flops(config: VisionConfig, side: int) -> float:
    """For one square image."""
    patches, width, joined = (side // PATCH) ** 2, config.hidden_size, config.hidden_size * MERGE**2
    block = 4 * width**2 + 2 * width * config.intermediate_size + 2 * patches * width
    mergers = (1 + len(config.deepstack_visual_indexes)) * joined * (joined + config.out_hidden_size) / MERGE**2
    return 2 * patches * (3 * PATCH**2 * width + config.depth * block + mergers)


def decoder_flops(config: TextConfig, tokens: float, after: float = 0) -> float:
    """For `tokens` that follow `after` others. Attention counts only what the causal mask leaves."""
    queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    weights = config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    return 2 * tokens * config.num_hidden_layers * (weights + 2 * queries * (after + tokens / 2))


def head_flops(config: TextConfig, tokens: float) -> float:
    return 2 * tokens * config.hidden_size * config.vocab_size
