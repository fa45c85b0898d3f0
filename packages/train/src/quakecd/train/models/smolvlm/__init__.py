"""SmolVLM, which transformers calls Idefics3: a SigLIP tower, a pixel shuffle, and a Llama decoder."""

from quakecd.train.models.smolvlm.config import Config

__all__ = ["Config"]
