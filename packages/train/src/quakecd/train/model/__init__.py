"""Qwen3-VL in Flax NNX. It knows nothing of masks."""
