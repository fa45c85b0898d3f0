"""A policy or a reward model with its tokenizer and Hugging Face files, and the folders that store them.

Every such folder holds `config.json`, the tokenizer, and a manifest. A stage's folder keeps its weights as checkpoints,
an exported one as its family's safetensors, and one in the wheel packed in one file.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from etils.epath import Path, PathLike
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Int, UInt8

from quakecd.data.corpus import ground, leaks
from quakecd.data.errors import InputError
from quakecd.data.io.options import ImageryProfile
from quakecd.data.traces.wording import usual_traces
from quakecd.maps.calibration import Calibration
from quakecd.train.checkpoints import packed, run_folder, saving
from quakecd.train.checkpoints.manifest import Manifest
from quakecd.train.checkpoints.tokenizer_files import load_tokenizer, save_tokenizer
from quakecd.train.distributed.folders import read_json, write_json, write_whole
from quakecd.train.method.reward_model import RewardModel
from quakecd.train.models.chat import ChatFormat
from quakecd.train.models.compute import Compute
from quakecd.train.models.hub import read_config
from quakecd.train.models.lora import Lora, add_adapters
from quakecd.train.models.weights import load_model
from quakecd.train.policy.policy import Policy, random_backbone
from quakecd.train.policy.prompt import Prompt
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.targets import Query
from quakecd.train.policy.tokens import NO_TOKEN, Tokenizer, Tokens, text_encoder

MANIFESTS = {Policy: run_folder.POLICY, RewardModel: run_folder.REWARD_MODEL}


def tokens_for(tokenizer: Tokenizer, chat: ChatFormat, settings: PolicySettings) -> Tokens:
    """With the template's traces, in the policy's wording, for the sampler to speculate from."""
    return Tokens.of(tokenizer, chat, settings, usual_traces(settings.wording, settings.images))


@dataclasses.dataclass(frozen=True)
class ModelAndTokenizer:
    policy: Policy
    tokenizer: Tokenizer
    config: dict[str, Any]
    """`config.json`, kept whole for the programs that will read an export."""
    lora: Lora
    imagery: ImageryProfile = dataclasses.field(default_factory=ImageryProfile)
    """How the imagery that it learned from was prepared."""
    terms: str | None = None
    calibrations: tuple[Calibration, ...] = ()
    trained_ground: leaks.Placed = dataclasses.field(default_factory=leaks.NO_GROUND.copy)
    """That of every run that it descends from."""

    @classmethod
    def load(
        cls,
        model: PathLike,
        mesh: Mesh | Callable[[Policy], Mesh],
        compute: Compute | None = None,
        *,
        model_class: type[Policy] = Policy,
        cast: bool = False,
    ) -> Self:
        """From a run, one of its stages, or an export.

        `mesh` may be a function of the model's shapes. With `cast`, a checkpoint's float32 masters are read in the
        precision that the model computes in.
        """
        folder = run_folder.policy_folder(model)
        config, manifest = read_config(folder), Manifest.read(folder, MANIFESTS[model_class])
        if manifest is None:
            raise InputError(
                f"{folder} has no {MANIFESTS[model_class]}, so it was never taught the mask language. "
                f"Train it first: quakecd train RECIPE --init {folder}"
            )
        compute = compute or Compute(dtype=manifest.dtype)  # type: ignore[arg-type]
        tokenizer = load_tokenizer(folder)
        tokens = tokens_for(tokenizer, config.chat, manifest.policy)

        def create() -> Policy:
            rngs = nnx.Rngs(0)
            backbone = random_backbone(config, compute, manifest.policy, rngs)
            if manifest.lora.rank:
                add_adapters(backbone, manifest.lora, tokens.new, rngs)
            return model_class(backbone, tokens, manifest.policy, rngs)

        shapes, dtype = jax.eval_shape(create), compute.dtype if cast else None
        mesh = mesh if isinstance(mesh, Mesh) else mesh(shapes)
        if step := saving.read_progress(folder).chosen:
            saving.require_sound(folder, step, saving.WEIGHTS)
            policy = saving.restore(folder, step, saving.WEIGHTS, shapes, mesh, dtype)
        elif (folder / packed.FILE).exists():
            policy = packed.unpack(folder, shapes, mesh)
        else:
            policy = model_class(load_model(folder, compute, mesh), tokens, manifest.policy, nnx.Rngs(0))
        imagery = manifest.imagery or ImageryProfile(pixel_size=manifest.policy.resolution)
        content, seen = read_json(folder / "config.json"), ground.of_model(folder)
        return cls(policy, tokenizer, content, manifest.lora, imagery, manifest.terms, manifest.calibrations, seen)

    def imagery_for(self, target: int) -> ImageryProfile:
        targets = self.policy.settings.targets
        return targets[target].imagery(self.imagery) if targets else self.imagery

    def learning_from(self, imagery: ImageryProfile | None, stated_size: float | None) -> Self:
        """Its pixel size is the imagery's; or else the one that a recipe states; or else stays as it was.

        Its calibration goes, since its weights will change.
        """
        size = (imagery and imagery.pixel_size) or stated_size or self.imagery.pixel_size
        profile = dataclasses.replace(imagery or self.imagery, pixel_size=size, pixel_range=None)
        return dataclasses.replace(self, imagery=profile, calibrations=())

    @functools.cached_property
    def tokenize(self) -> Callable[[str], list[int]]:
        """Of a prompt or a trace, which stays text whatever it spells."""
        return text_encoder(self.tokenizer)

    def detokenize(self, trace: Int[np.ndarray, "slots"]) -> str:
        return self.tokenizer.decode(trace[trace != NO_TOKEN].tolist())

    def prompts(self, images: UInt8[np.ndarray, "batch images side side 3"], queries: Sequence[Query]) -> Prompt:
        return self.policy.ask(images, queries, self.tokenize)

    def save_metadata(self, folder: PathLike) -> None:
        """Writes everything but the weights."""
        manifest = Manifest(
            policy=dataclasses.replace(self.policy.settings, resolution=self.imagery.pixel_size),
            dtype=self.policy.model.compute.dtype,
            lora=self.lora,
            imagery=self.imagery,
            terms=self.terms,
            calibrations=self.calibrations,
        )
        write_json(Path(folder) / "config.json", self.config)
        save_tokenizer(self.tokenizer, folder)
        if len(self.trained_ground) and type(self.policy) is Policy:
            write_whole(Path(folder) / ground.FILE, ground.to_bytes(self.trained_ground))
        manifest.write(Path(folder) / MANIFESTS[type(self.policy)])
