"""A model's manifest: all that is stored of it beside its weights, its config and its tokenizer."""

import dataclasses
from typing import Self

import pydantic
from etils.epath import Path, PathLike

from quakecd.data.errors import InputError
from quakecd.data.io.options import ImageryProfile
from quakecd.maps.calibration import Calibration
from quakecd.train.checkpoints import run_folder
from quakecd.train.checkpoints.tokenizer_files import load_tokenizer
from quakecd.train.distributed.folders import read_json, write_json
from quakecd.train.models.hub import GENERAL, GENERAL_1, LEVIR
from quakecd.train.models.lora import Lora
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tokens import text_encoder

FORMAT = 2
_OF_GENERAL = "It was trained on LEVIR-CD, CLCD, SZTAKI, OpenAerialMap and OpenStreetMap, and is for academic use only."
TERMS = {
    LEVIR: "It was trained on LEVIR-CD, whose terms allow academic use only.",
    GENERAL: _OF_GENERAL,
    GENERAL_1: _OF_GENERAL,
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
        if content.get("format") not in (1, FORMAT):
            raise InputError(f"{path} has format {content.get('format')}, and this release reads 1 and 2. Upgrade it.")
        try:
            manifest = pydantic.TypeAdapter(cls).validate_python(content)
        except pydantic.ValidationError as error:
            raise InputError(f"{path} is damaged. Restore it. {error}") from error
        if manifest.format == FORMAT:
            return manifest
        policy = manifest.policy.with_trace(content["policy"].get("writes_trace", True))
        policy = _with_prompts_as_taught(dataclasses.replace(policy, wording=policy.tiles.default_wording), path.parent)
        terms = manifest.terms or (TERMS[LEVIR] if run_folder.first_base(path.parent) == LEVIR else None)
        return dataclasses.replace(manifest, format=FORMAT, policy=policy, terms=terms)

    def write(self, path: PathLike) -> None:
        write_json(path, dataclasses.asdict(self))


def _with_prompts_as_taught(policy: PolicySettings, folder: Path) -> PolicySettings:
    """Format 1 let a prompt hold added tokens, and made all as long as the longest with pads that were attended to."""
    if len(policy.targets) < 2 and "<" not in policy.instruction:
        return policy
    tokenizer = load_tokenizer(folder)
    ids = [tokenizer.encode(text, add_special_tokens=False) for text in policy.instructions]
    padded = (
        dataclasses.replace(it, padding=max(map(len, ids)) - len(own))
        for it, own in zip(policy.targets, ids, strict=False)
    )
    has_tokens = ids[0] != text_encoder(tokenizer)(policy.instructions[0])
    return dataclasses.replace(policy, targets=tuple(padded), instruction_tokens=has_tokens)
