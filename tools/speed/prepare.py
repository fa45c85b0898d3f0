"""Writes the benchmark's inputs, and its model, tuned until it writes valid masks.

prepare.py FOLDER SIZE [CORPUS]
"""

import sys
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from worker import SIZES, TRACE_TOKENS, Inputs, Size

from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.traces import template
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.checkpoints.tokenizer_files import load_tokenizer, with_new_tokens
from quakecd.train.inference.export import write_serving_files
from quakecd.train.method.sft import Sft
from quakecd.train.method.stage import Batch
from quakecd.train.method.update import Frozen, Learner
from quakecd.train.models.compute import Compute
from quakecd.train.models.lora import Lora
from quakecd.train.models.weights import save_model
from quakecd.train.policy.parts import split_policy
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.settings import Decoding, PolicySettings
from quakecd.train.policy.tokens import NO_TOKEN, Tokens
from quakecd.train.training.optimizer import build_optimizer

sys.path.insert(0, str(Path(__file__).parents[2] / "packages" / "train" / "tests"))
import toys

SETTINGS = PolicySettings(
    decoding=Decoding(constrained=False, trace_budget=TRACE_TOKENS, mask_budget=767), writes_trace=True
)
SHAPES = {"toy": (1, 16, 16), "small": (4, 256, 128)}
"""Layers, and the widths of the decoder and the vision tower."""


def config_of(size: str) -> dict:
    config = toys.real_config("2B")
    if size in SHAPES:
        layers, width, vision_width = SHAPES[size]
        config["text_config"] |= {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 3 * width}
        config["text_config"] |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
        config["text_config"]["rope_scaling"]["mrope_section"] = [12, 10, 10]
        config["vision_config"] |= {"depth": layers, "hidden_size": vision_width, "intermediate_size": 4 * vision_width}
        config["vision_config"] |= {"num_heads": 2, "out_hidden_size": width, "deepstack_visual_indexes": [layers // 2]}
    config["text_config"]["dtype"] = config["dtype"] = SIZES[size].dtype
    return config


def window_source(corpus_folder: str, rng: np.random.Generator) -> Callable[[], LabelledWindow]:
    if corpus_folder:
        from quakecd.data.corpus.storage import Corpus

        corpus = Corpus(corpus_folder)
        entries = corpus.training("all")
        windows = (corpus.window(entries[index]) for _ in range(10**6) for index in rng.permutation(len(entries)))
        return windows.__next__
    from quakecd.data.corpus.generated import generate_scene

    scenes = [generate_scene(rng) for _ in range(32)]
    made = [LabelledWindow(np.stack(scene[:2]), scene.change, np.ones_like(scene.change)) for scene in scenes]
    return lambda: made[rng.integers(len(made))]


def tuned(policy: Policy, size: Size, draw_batch: Callable[[int], Batch]) -> Policy:
    stage = Sft(batch=2, target="trace_and_mask", trains=("decoder",), learning_rate=3e-3, warmup=0.1, final_rate=0.1)
    optimizer, (graph, weights, rest) = build_optimizer(stage, size.tuning_steps), split_policy(policy, stage.trains)
    step, learner, frozen = stage.step(optimizer), Learner(weights, optimizer.init(weights)), Frozen(graph, rest)
    for number in range(size.tuning_steps):
        learner, metrics = step(learner, frozen, draw_batch(stage.batch), jax.random.key(0))
        if number % 25 == 0:
            print(f"tuning {number}/{size.tuning_steps}: loss {metrics['loss']:.2f}", file=sys.stderr)
    return frozen.model(learner.weights)


def main(folder: Path, name: str, corpus: str) -> None:
    if (folder / "inputs.npz").exists():
        if (str(Inputs(folder)["size"]), str(Inputs(folder)["corpus"])) != (name, corpus):
            sys.exit(f"{folder} was made with another --size or --corpus.")
        return
    size, config, rng = SIZES[name], config_of(name), np.random.default_rng(0)
    toys.write_real_tokenizer(folder / "tokenizer")
    tokenizer, draw = with_new_tokens(load_tokenizer(folder / "tokenizer"), toys.CHAT), window_source(corpus, rng)
    policy = Policy(
        toys.random_model(config), Tokens.of(tokenizer, toys.CHAT, SETTINGS.instruction), SETTINGS, nnx.Rngs(0)
    )

    def example(window: LabelledWindow) -> tuple[np.ndarray | bool, ...]:
        words = tokenizer.encode(template.describe(template.measure(window), rng), add_special_tokens=False)
        return window.pair, window.change, np.append(np.resize(words, TRACE_TOKENS), NO_TOKEN).astype(np.int32), True

    def draw_batch(count: int) -> Batch:
        return Batch(*map(np.stack, zip(*(example(draw()) for _ in range(count)), strict=True)))

    batch, masks = draw_batch(size.batch), np.stack([draw().change for _ in range(size.masks)])
    answers = np.asarray(toys.targets(policy.grammar(256), batch).ids)
    answers = answers[:, : (answers != policy.tokens.pad).sum(-1).max()]
    codec = SETTINGS.dialect.codec()
    symbols = np.asarray(codec.encode(masks))
    truths = np.roll(masks, 3, axis=-1)  # The truth is the answer's own mask, a little displaced.

    loaded = ModelAndTokenizer(
        tuned(policy, size, draw_batch) if size.tuning_steps else policy, tokenizer, config, Lora()
    )
    loaded.policy.model.compute = Compute(dtype=size.dtype)
    (folder / "model").mkdir(exist_ok=True)
    loaded.save_metadata(folder / "model")
    write_serving_files(loaded, folder / "model")
    save_model(loaded.policy.model, folder / "model", size.dtype)
    np.savez_compressed(
        folder / "inputs.npz",
        size=name,
        corpus=corpus,
        instruction=SETTINGS.instruction,
        **{f"batch_{field}": array for field, array in batch._asdict().items() if array is not None},
        answers=answers,
        scene_pairs=[draw().pair for _ in range(64)],
        masks=masks,
        symbols=symbols[:, : (symbols != 0).sum(-1).max()],
        truths=truths,
        counts=codec.leaf_counts(truths),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
