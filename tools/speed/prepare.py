"""Writes the benchmark's model and inputs.

prepare.py FOLDER [DATA]     # With no data set, a toy.
"""

import sys
from pathlib import Path

import numpy as np
from flax import nnx
from worker import PROMPTS, SFT_BATCH

from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.generated import generate_scene
from quakecd.data.corpus.storage import Corpus
from quakecd.data.corpus.tiling import spread
from quakecd.train import encode_answers, load_policy, train
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.checkpoints.tokenizer_files import load_tokenizer, with_new_tokens
from quakecd.train.inference.export import export, write_serving_files
from quakecd.train.models.lora import Lora
from quakecd.train.models.weights import save_model
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.settings import Decoding, PolicySettings
from quakecd.train.policy.tokens import Tokens

sys.path.insert(0, str(Path(__file__).parents[2] / "packages" / "train" / "tests"))
import toys


def tune_smolvlm(folder: Path, data: Path) -> tuple[np.ndarray, np.ndarray]:
    """Gives some training windows with change, and their masks."""
    corpus = Corpus(data) if Corpus.is_at(data) else build_corpus([data], folder / "corpus")
    if not (folder / "model").exists():
        train(Path(__file__).with_name("tuning.toml"), corpus.folder, folder / "run")
        export(folder / "run", folder / "model")
    changed = [entry for entry in corpus.training("all") if entry.changed]
    windows = [corpus.window(entry) for entry in spread(changed, max(PROMPTS, SFT_BATCH))]
    return np.stack([window.pair for window in windows]), np.stack([window.change for window in windows])


def write_toy(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """A random Qwen3-VL of one narrow layer, and generated scenes."""
    config, settings = toys.real_config("2B"), PolicySettings(decoding=Decoding(mask_budget=40))
    config["text_config"] |= {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 48, "dtype": "float32"}
    config["text_config"] |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    config["text_config"]["rope_scaling"]["mrope_section"] = [12, 10, 10]
    config["vision_config"] |= {"depth": 1, "hidden_size": 16, "intermediate_size": 64, "num_heads": 2}
    config["vision_config"] |= {"out_hidden_size": 16, "deepstack_visual_indexes": [0]}
    toys.write_real_tokenizer(folder / "tokenizer")
    tokenizer = with_new_tokens(load_tokenizer(folder / "tokenizer"), toys.CHAT)
    tokens = Tokens.of(tokenizer, toys.CHAT, settings)
    policy = Policy(toys.random_model(config), tokens, settings, nnx.Rngs(0))
    loaded = ModelAndTokenizer(policy, tokenizer, config | {"dtype": "float32"}, Lora())
    loaded.save_metadata(folder / "model")
    write_serving_files(loaded, folder / "model")
    save_model(policy.model, folder / "model", "float32")
    pairs = np.array([generate_scene(np.random.default_rng(seed))[:2] for seed in range(SFT_BATCH)])
    masks = np.zeros((SFT_BATCH, 256, 256), bool)
    masks[0, :32, :32] = True
    return pairs, masks


def main(folder: Path, data: Path | None) -> None:
    if (folder / "inputs.npz").exists():
        return
    pairs, masks = tune_smolvlm(folder, data) if data else write_toy(folder)
    policy, _ = load_policy(folder / "model")
    answers = np.asarray(encode_answers(policy, masks)[0][:, 0])
    answers = answers[:, : (answers != policy.tokens.pad).sum(-1).max()]
    inputs = {"pairs": pairs, "masks": masks, "answers": answers, "instruction": policy.settings.instruction}
    np.savez(folder / "inputs.npz", **inputs, is_toy=data is None)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else None)
