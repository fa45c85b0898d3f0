"""Vision-language models in Flax NNX, behind one protocol. They know nothing of masks."""
