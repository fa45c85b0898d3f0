"""A run as a Hugging Face folder, for transformers and for servers."""

import dataclasses
from pathlib import Path
from string import Template
from typing import Any

import jax
from etils.epath import PathLike

from quakecd.codec import gbnf
from quakecd.data.errors import InputError
from quakecd.data.work import tell_stderr
from quakecd.train.checkpoints.manifest import Manifest
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.folders import new_folder, write_json
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.models.backbone import Backbone
from quakecd.train.models.hub import locate
from quakecd.train.models.lora import Lora, merge_adapters
from quakecd.train.models.weights import save_model
from quakecd.train.policy.conditioners import TileOptions
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.targets import PROMPTED, target_index
from quakecd.train.stages.unfinished import note_on_stage

MODEL_CARD = Path(__file__).with_name("model_card.md")


def export(run: PathLike, output: PathLike) -> dict[str, Any]:
    """Merges any adapters, and writes the weights in the dtype that the model computed in."""
    folder = locate(run)
    if manifest := Manifest.read(folder):
        _require_plain_backbone(manifest.policy, run)
    if note := note_on_stage(folder):
        tell_stderr(note)
    with new_folder(output, last="config.json") as target:
        dtype = _write_model(ModelAndTokenizer.load(folder, MeshShape(data=1, fsdp=-1).build()), target)
    return {"output": str(output), "dtype": dtype}


def _write_model(loaded: ModelAndTokenizer, folder: Path) -> str:
    """Gives the dtype of the weights."""
    policy, dtype = loaded.policy, loaded.policy.model.compute.dtype

    def merged(model: Backbone) -> Backbone:
        merge_adapters(model)
        return jax.tree.map(lambda weight: weight.astype(dtype), model)

    # The leaf head only served training, and is left behind.
    policy.settings = dataclasses.replace(policy.settings, tiles=TileOptions())
    loaded = dataclasses.replace(loaded, config=_with_dtype(loaded.config, dtype), lora=Lora())
    loaded.save_metadata(folder)
    write_serving_files(loaded, folder)
    save_model(jax.jit(merged)(policy.model), folder, dtype)
    return dtype


def _require_plain_backbone(settings: PolicySettings, run: PathLike) -> None:
    if settings.tower:
        raise InputError(f"{run} has a convolutional vision tower, which transformers cannot run. Use it as it is.")
    if used := settings.tiles.used_in_decoding:
        raise InputError(
            f"{run} was trained with {' and '.join(used)}. transformers cannot run such a model, since its inputs "
            "depend on the grammar's state at each token. Use the run folder as it is, or train with these off."
        )


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    sections = {name: _with_dtype(config[name], dtype) for name in ("text_config", "vision_config") if name in config}
    return {key: value for key, value in config.items() if key != "torch_dtype"} | sections | {"dtype": dtype}


def write_serving_files(loaded: ModelAndTokenizer, folder: Path) -> None:
    policy = loaded.policy
    tokens, settings, config = policy.tokens, policy.settings, policy.model.config
    for name, content in config.processor_files(settings.dialect.window).items():
        write_json(folder / name, content)
    generation = {
        "do_sample": False,  # With a temperature of 0 beside it, transformers could neither sample nor save the model.
        "max_new_tokens": policy.grammar(settings.dialect.window).length,
        "eos_token_id": tokens.end,
        "pad_token_id": tokens.pad,
        "suppress_tokens": [*tokens.banned, *range(tokens.used, config.text.vocab_size)],
    }
    write_json(folder / "generation_config.json", generation)
    tags = (config.chat.think, config.chat.end_think) if settings.writes_trace else None
    (folder / "grammar.gbnf").write_text(gbnf(policy.codec, tags, as_tokens=True) + "\n", encoding="utf-8")
    padding = [config.chat.pad * target.padding for target in settings.targets] or [""]
    texts = [text + pads for text, pads in zip(settings.instructions, padding, strict=True)]
    prompts = [
        f"`{text!r}` finds {it.name}." for it, text in zip(settings.targets, texts, strict=False) if it.name != PROMPTED
    ]
    prompts += [f"It also follows prompts like `{text!r}`." for target in settings.targets for text in target.examples]
    if any(
        loaded.tokenizer.encode(text, add_special_tokens=False) != [*ids]
        for text, ids in zip(texts, tokens.named_prompts, strict=True)
    ):
        prompts.append(
            "A prompt here spells a control token, which it was taught as text. Other programs will misread it."
        )
        tell_stderr(f"warning: {prompts[-1]}")
    is_pair = settings.images == 2
    card = Template(MODEL_CARD.read_text(encoding="utf-8")).substitute(
        dataclasses.asdict(settings.dialect) | dataclasses.asdict(policy.codec),
        given="two co-registered RGB images, the earlier one first," if is_pair else "one RGB image",
        files="BEFORE AFTER" if is_pair else "IMAGE",
        images="before, after" if is_pair else "image",
        parts="".join(
            f'        {{"type": "image", "image": {it}}},\n' for it in (("before", "after") if is_pair else ("image",))
        ),
        instruction=repr(texts[target_index(settings.targets, None)]),
        prompts="".join(f"- {line}\n" for line in prompts) + "\n" * bool(prompts),
        codec=policy.codec,
        family=config.family,
        model_type=loaded.config["model_type"],
    )
    (folder / "README.md").write_text(card, encoding="utf-8")
