"""A policy or a reward model with its tokenizer and Hugging Face files, and the folders that store them.

Every such folder holds `config.json`, the tokenizer, and a manifest. A stage's folder keeps its weights as checkpoints,
an exported one as its family's safetensors, and one in the wheel packed in one file.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
import pydantic
from etils.epath import Path, PathLike
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Int

from quakecd.data.errors import InputError
from quakecd.data.io.options import ImageryProfile
from quakecd.data.work import tell_stderr
from quakecd.maps.calibration import Calibration
from quakecd.train.checkpoints import packed, run_folder, saving
from quakecd.train.checkpoints.tokenizer_files import PlainTokenizer, load_tokenizer, save_tokenizer
from quakecd.train.distributed.folders import read_json, write_json
from quakecd.train.method.reward_model import RewardModel
from quakecd.train.models.compute import Compute
from quakecd.train.models.hub import GENERAL, IN_WHEEL, SHIPPED, locate, read_config
from quakecd.train.models.lora import Lora, add_adapters
from quakecd.train.models.weights import load_model
from quakecd.train.policy.policy import Policy, random_backbone
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tokens import NO_TOKEN, Tokenizer, Tokens

FORMAT = 1
MANIFESTS = {Policy: run_folder.POLICY, RewardModel: run_folder.REWARD_MODEL}
NOTICES = {
    SHIPPED: "Using the shipped model. It finds buildings built or removed, in colour imagery of 0.5 m a pixel.",
    GENERAL: "Using the general model. It finds buildings built or removed at about 0.5 m a pixel, or with --find any, "
    "any change at about 1 m.",
}
TERMS = {
    SHIPPED: "It was trained on LEVIR-CD, whose terms allow academic use only.",
    GENERAL: "It was trained on LEVIR-CD, CLCD, SZTAKI, OpenAerialMap and OpenStreetMap, and is for academic use only.",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    """The content of `quakecd.json`, or of a reward model's `reward.json`."""

    format: int = FORMAT
    policy: PolicySettings
    dtype: str
    """What the model computed in when it was trained."""
    lora: Lora = dataclasses.field(default_factory=Lora)
    imagery: ImageryProfile | None = None
    terms: str | None = None
    """What limits its use. A model that is tuned from it inherits them."""
    calibrations: tuple[Calibration, ...] = ()
    """One for each target, or none. They hold for these very weights, so training does not pass them on."""

    @classmethod
    def read(cls, model: PathLike, name: str = run_folder.POLICY) -> Self | None:
        """None for a model that was never taught the mask language."""
        path = run_folder.policy_folder(model) / name
        if not path.exists():
            return None
        content = read_json(path)
        if content.get("format") != FORMAT:
            raise InputError(f"{path} has format {content.get('format')}, and this release reads {FORMAT}. Upgrade it.")
        try:
            manifest = pydantic.TypeAdapter(cls).validate_python(content)
        except pydantic.ValidationError as error:
            raise InputError(f"{path} is damaged. Restore it. {error}") from error
        # Some manifests lack the field, and say that there is no trace by a budget of 0.
        writes_trace = manifest.policy.writes_trace or "writes_trace" not in content["policy"]
        return dataclasses.replace(manifest, policy=manifest.policy.with_trace(writes_trace))

    def write(self, path: PathLike) -> None:
        content = dataclasses.asdict(self)
        if not self.policy.writes_trace:  # Readers of format 1 may know only the budget.
            content["policy"]["decoding"]["trace_budget"] = 0
        write_json(path, content)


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

    @classmethod
    def load(
        cls,
        model: PathLike,
        mesh: Mesh | Callable[[Policy], Mesh],
        compute: Compute | None = None,
        *,
        kind: type[Policy] = Policy,
        cast: bool = False,
        plain_tokenizer: bool = False,
    ) -> Self:
        """From a run, one of its stages, or an export.

        `mesh` may be a function of the model's shapes. With `cast`, a checkpoint's float32 masters are read in the
        precision that the model computes in. With `plain_tokenizer`, a model of the wheel gets a `PlainTokenizer`.
        """
        folder = run_folder.policy_folder(model)
        config, manifest = read_config(folder), Manifest.read(folder, MANIFESTS[kind])
        if manifest is None:
            raise InputError(
                f"{folder} has no {MANIFESTS[kind]}, so it was never taught the mask language. "
                f"Train it first: quakecd train RECIPE --init {folder}"
            )
        compute = compute or Compute(dtype=manifest.dtype)  # type: ignore[arg-type]
        tokenizer = (
            PlainTokenizer(folder) if plain_tokenizer and folder in IN_WHEEL.values() else load_tokenizer(folder)
        )
        tokens = Tokens.of(tokenizer, config.chat, *manifest.policy.instructions)

        def create() -> Policy:
            rngs = nnx.Rngs(0)
            backbone = random_backbone(config, compute, manifest.policy, rngs)
            if manifest.lora.rank:
                add_adapters(backbone, manifest.lora, tokens.new, rngs)
            return kind(backbone, tokens, manifest.policy, rngs)

        shapes, dtype = jax.eval_shape(create), compute.dtype if cast else None
        mesh = mesh if isinstance(mesh, Mesh) else mesh(shapes)
        if step := saving.read_progress(folder).chosen:
            saving.require_sound(folder, step, saving.WEIGHTS)
            policy = saving.restore(folder, step, saving.WEIGHTS, shapes, mesh, dtype)
        elif (folder / packed.FILE).exists():
            policy = packed.unpack(folder, shapes, mesh)
        else:
            policy = kind(load_model(folder, compute, mesh), tokens, manifest.policy, nnx.Rngs(0))
        imagery = manifest.imagery or ImageryProfile(pixel_size=manifest.policy.resolution)
        # The first release stored no terms.
        descends_from_shipped = IN_WHEEL.get(run_folder.first_base(folder) or "", folder) == IN_WHEEL[SHIPPED]
        terms = manifest.terms or (TERMS[SHIPPED] if descends_from_shipped else None)
        return cls(
            policy, tokenizer, read_json(folder / "config.json"), manifest.lora, imagery, terms, manifest.calibrations
        )

    @classmethod
    def open(cls, model: PathLike | None, mesh: Mesh | Callable[[Policy], Mesh], **options: Any) -> Self:
        """A model as a user names it, for prediction. The options are those of `load`."""
        loaded = cls.load(folder := locate(model), mesh, **options)
        if own := next((name for name in NOTICES if IN_WHEEL[name] == folder), None):
            tell_stderr(f"{NOTICES[own]} {loaded.terms}")
        elif loaded.terms:
            origin = next((f"the {name} model" for name in TERMS if TERMS[name] == loaded.terms), "another model")
            size = loaded.imagery_for(0).pixel_size
            expects = f" It expects about {size:g} m a pixel." if size else ""
            tell_stderr(f"{model} was tuned from {origin}. {loaded.terms}{expects}")
        if note := run_folder.note_on_stage(folder):
            tell_stderr(note)
        return loaded

    def imagery_for(self, find: int) -> ImageryProfile:
        """With the pixel size at which that target was taught."""
        targets = self.policy.settings.targets
        size = targets[find].pixel_size if targets else None
        return dataclasses.replace(self.imagery, pixel_size=size or self.imagery.pixel_size)

    def learning_from(self, imagery: ImageryProfile | None, stated_size: float | None) -> Self:
        """Its pixel size is the imagery's; or else the one that a recipe states; or else stays as it was."""
        size = (imagery and imagery.pixel_size) or stated_size or self.imagery.pixel_size
        return dataclasses.replace(self, imagery=dataclasses.replace(imagery or self.imagery, pixel_size=size))

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def detokenize(self, trace: Int[np.ndarray, "slots"]) -> str:
        return self.tokenizer.decode(trace[trace != NO_TOKEN].tolist())

    def save_metadata(self, folder: PathLike) -> None:
        """Writes everything but the weights."""
        settings = dataclasses.replace(self.policy.settings, resolution=self.imagery.pixel_size)
        dtype = self.policy.model.compute.dtype
        manifest = Manifest(policy=settings, dtype=dtype, lora=self.lora, imagery=self.imagery, terms=self.terms)
        write_json(Path(folder) / "config.json", self.config)
        save_tokenizer(self.tokenizer, folder)
        manifest.write(Path(folder) / MANIFESTS[type(self.policy)])
