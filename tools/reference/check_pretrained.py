"""Parity with transformers on a checkpoint's real weights: the prompt, the logits, and greedy text.

uv run tools/reference/check_pretrained.py TORCH_PYTHON MODEL [--pair BEFORE AFTER] [--bfloat16]

With no pair, it takes a LEVIR-CD one from QUAKECD_TEST_DATA, or else noise. If the model is out of reach, it says so
and exits with 0.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from quakecd.data.errors import InputError
from quakecd.train.checkpoints.tokenizer_files import load_tokenizer
from quakecd.train.distributed.folders import write_json
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.models.backbone import Backbone
from quakecd.train.models.cache import SharedCache
from quakecd.train.models.compute import Compute
from quakecd.train.models.hub import locate, read_config
from quakecd.train.models.weights import load_model

INSTRUCTION = "These two aerial images show one place. Describe what is different in the second."
TOLERANCE = 1e-3
SIDE = 256
DATA = Path(os.environ.get("QUAKECD_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"))


@jax.jit
def run(model: Backbone, pair: jax.Array, prompt: jax.Array, answer: jax.Array) -> jax.Array:
    """The logits of the prompt from one prefill, and of the answer token by token from the cache."""
    embedded = model.embed_prompts(prompt[None], prompt[None] >= 0, model.encode_images(pair[None]))
    hidden, prefix = model.prefill(embedded)

    def step(cache: SharedCache, token: jax.Array) -> tuple[SharedCache, jax.Array]:
        position = embedded.positions[:, None, -1:] + 1 + cache.filled[0, 0]
        hidden, cache = model.decode_step(cache, model.embed(token[None, None, None]), position)
        return cache, hidden[0, 0, 0]

    _, rest = jax.lax.scan(step, SharedCache.after(prefix, 1, len(answer)), answer)
    return model.logits(jnp.concatenate([hidden, rest[None]], axis=1))[0]


def record(torch_python: str, checkpoint: Path, pair: np.ndarray, bfloat16: bool) -> dict[str, np.ndarray]:
    """transformers' results, with the processor's settings that an export carries."""
    with tempfile.TemporaryDirectory() as scratch:
        files = read_config(checkpoint).processor_files(SIDE)
        for file in checkpoint.iterdir():
            if file.name not in files:
                Path(scratch, file.name).symlink_to(file.resolve())
        for name, content in files.items():
            write_json(Path(scratch, name), content)
        np.save(Path(scratch, "pair.npy"), pair)
        script = Path(__file__).with_name("record_pretrained.py")
        subprocess.run([torch_python, script, scratch, INSTRUCTION, *["bfloat16"] * bfloat16], check=True)
        return dict(np.load(Path(scratch, "reference.npz")))


def read_pair(paths: list[Path]) -> np.ndarray:
    if all(path.exists() for path in paths):
        return np.stack([Image.open(path).convert("RGB").crop((0, 0, SIDE, SIDE)) for path in paths])
    print(f"{paths[0]} is not there, so the images are noise.")
    return np.random.default_rng(0).integers(0, 256, (2, SIDE, SIDE, 3), np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("torch_python")
    parser.add_argument("model")
    parser.add_argument("--pair", nargs=2, type=Path, default=[DATA / f"levir/val/{at}/crop0000.jpg" for at in "AB"])
    parser.add_argument("--bfloat16", action="store_true", help="also measure both sides' error in bfloat16")
    options = parser.parse_args()
    try:
        checkpoint = Path(locate(options.model))
    except InputError as error:
        print(f"Skipped: {error}")
        return
    config, tokenizer, pair = read_config(checkpoint), load_tokenizer(checkpoint), read_pair(options.pair)
    theirs, mesh = record(options.torch_python, checkpoint, pair, options.bfloat16), MeshShape().build()

    template = np.array(
        tokenizer.encode(INSTRUCTION.join(config.chat.around_text(tokenizer, 2)), add_special_tokens=False)
    )
    prompt = template.repeat(np.where(template == config.image_token_id, config.vision.tokens_per_side(SIDE) ** 2, 1))
    np.testing.assert_array_equal(prompt, theirs["prompt"], "the prompts differ")
    answer = theirs["answer"]
    with jax.default_matmul_precision("highest"):
        logits = np.asarray(run(load_model(checkpoint, Compute(), mesh), pair, prompt, answer))
    error = np.abs(logits - theirs["logits"]).max()
    print(f"{options.model}: float32 logits within {error:.1e}, over {len(logits)} tokens.")
    assert error < TOLERANCE
    # Each token is our likeliest after those before it, so our greedy text is the same.
    np.testing.assert_array_equal(logits[len(prompt) - 1 : -1].argmax(-1), answer, "the greedy texts differ")
    print(f"Both write the same {len(answer)} tokens: {tokenizer.decode(answer)!r}")
    if options.bfloat16:
        ours = np.asarray(run(load_model(checkpoint, Compute(dtype="bfloat16"), mesh), pair, prompt, answer))
        for side, rounded in (("quakecd", ours), ("transformers", theirs["bfloat16_logits"])):
            errors = np.abs(rounded - theirs["logits"])
            print(
                f"In bfloat16, {side}'s logits are off by {errors.mean():.3f} on average, {errors.max():.2f} at most."
            )


if __name__ == "__main__":
    main()
