"""A policy with its tokenizer and Hugging Face files, and the folders that store them.

Every such folder holds `config.json`, the tokenizer, and `quakecd.json`. A run folder keeps its weights as checkpoints,
an exported one as safetensors.
"""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import pydantic
from flax import nnx

from quakecd.data.errors import InputError
from quakecd.train.model.config import FRAMES, MERGE, PATCH, Compute
from quakecd.train.model.hub import read_config, read_json, write_json
from quakecd.train.model.lora import Lora, add_adapters
from quakecd.train.model.qwen import Qwen3VL
from quakecd.train.model.weights import load_model
from quakecd.train.policy import checkpoints
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tokens import Tokens, load_tokenizer

if TYPE_CHECKING:
    from jax.sharding import Mesh
    from transformers import PreTrainedTokenizerBase as Tokenizer

MANIFEST = "quakecd.json"
FORMAT = 1
IMAGE_SETTINGS = {
    "patch_size": PATCH,
    "merge_size": MERGE,
    "temporal_patch_size": FRAMES,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    """The content of `quakecd.json`."""

    format: int = FORMAT
    policy: PolicySettings
    dtype: str
    """What the model computed in when it was trained."""
    lora: Lora = dataclasses.field(default_factory=Lora)

    @classmethod
    def read(cls, folder: Path) -> Manifest | None:
        """None for a model that was never taught the mask language."""
        path = folder / MANIFEST
        if not path.exists():
            return None
        content = read_json(path)
        if content.get("format") != FORMAT:
            raise InputError(f"{path} has format {content.get('format')}, and this release reads {FORMAT}. Upgrade it.")
        try:
            return pydantic.TypeAdapter(cls).validate_python(content)
        except pydantic.ValidationError as error:
            raise InputError(f"{path} is damaged. Restore it. {error}") from error


@dataclasses.dataclass(frozen=True)
class Bundle:
    policy: Policy
    tokenizer: Tokenizer
    config: dict[str, Any]
    """`config.json`, kept whole for the programs that will read an export."""
    lora: Lora

    @classmethod
    def load(cls, folder: Path, mesh: Mesh, compute: Compute | None = None) -> Bundle:
        """A trained policy, from a run folder or an exported one."""
        config, manifest = read_config(folder), Manifest.read(folder)
        if manifest is None:
            raise InputError(
                f"{folder} has no {MANIFEST}, so it was never taught the mask language. "
                f"Train it first: quakecd train RECIPE --init {folder}"
            )
        compute = compute or Compute(dtype=manifest.dtype)  # type: ignore[arg-type]
        tokenizer = load_tokenizer(folder)
        tokens = Tokens.of(tokenizer, manifest.policy.instruction)

        def create() -> Policy:
            rngs = nnx.Rngs(0)
            model = Qwen3VL(config, compute, rngs)
            if manifest.lora.rank:
                add_adapters(model, manifest.lora, tokens.new, rngs)
            return Policy(model, tokens, manifest.policy, rngs)

        if (folder / checkpoints.FOLDER).exists():
            policy = checkpoints.restore(folder, jax.eval_shape(create), mesh)
        else:
            policy = Policy(load_model(folder, compute, mesh), tokens, manifest.policy, nnx.Rngs(0))
        return cls(policy, tokenizer, read_json(folder / "config.json"), manifest.lora)

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def write_manifest(self, folder: Path) -> None:
        manifest = Manifest(policy=self.policy.settings, dtype=self.policy.model.compute.dtype, lora=self.lora)
        write_json(folder / MANIFEST, dataclasses.asdict(manifest))

    def describe(self, folder: Path) -> None:
        """Writes everything but the weights."""
        self.write_manifest(folder)
        write_json(folder / "config.json", self.config)
        self.tokenizer.save_pretrained(folder)


def require_qwen_image_settings(folder: Path) -> None:
    path = folder / "preprocessor_config.json"
    settings = read_json(path) if path.exists() else {}
    for key, supported in IMAGE_SETTINGS.items():
        if settings.get(key, supported) != supported:
            raise InputError(f"{path} sets {key} to {settings[key]}, and only Qwen3-VL's {supported} is supported.")
