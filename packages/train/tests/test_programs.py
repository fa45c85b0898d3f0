"""The cache of traced programs, and the tokenizer that spares prediction an import."""

import jax.numpy as jnp
import pytest

from quakecd.data.io.files import cache_folder
from quakecd.data.traces import brief
from quakecd.train.checkpoints.model_folder import Manifest
from quakecd.train.checkpoints.tokenizer_files import PlainTokenizer, load_tokenizer
from quakecd.train.inference import programs
from quakecd.train.models.hub import IN_WHEEL, read_config
from quakecd.train.policy.tokens import Tokens


@pytest.fixture
def run(monkeypatch):
    """As a new process would. Gives the result, and whether it had to trace."""

    def run(factor, length=3):
        monkeypatch.setattr(programs, "_loaded", {})
        traced = []
        result = programs.run_cached(
            lambda it: traced.append(1) or factor * it["x"], f"{factor}", {"x": jnp.ones(length)}
        )
        return result.tolist(), bool(traced)

    return run


def test_a_program_is_reused_until_its_settings_its_shapes_or_the_source_change(run, monkeypatch):
    assert [run(2), run(2), run(3), run(2, 1)] == [([2] * 3, True), ([2] * 3, False), ([3] * 3, True), ([2], True)]
    monkeypatch.setattr(programs, "_source_digest", lambda: "edited")
    assert run(2) == ([2] * 3, True)


@pytest.mark.parametrize("damage", ["cut", "flipped", "swapped", "unwritable"])
def test_a_damaged_cache_costs_only_time(run, damage):
    run(2)
    (own,) = cache_folder("traced").iterdir()
    run(3)
    (other,), content = set(cache_folder("traced").iterdir()) - {own}, bytearray(own.read_bytes())
    content[len(content) // 2] ^= 1
    own.write_bytes({"cut": content[:40], "swapped": other.read_bytes()}.get(damage, content))
    if damage == "unwritable":
        own.parent.rename(own.parent.with_name("elsewhere"))
        own.parent.touch()
    assert [run(2), run(2)] == [([2] * 3, True), ([2] * 3, damage == "unwritable")]


@pytest.mark.parametrize("name", ["general", "levir"])
def test_the_plain_tokenizer_is_transformers_own(name):
    folder = IN_WHEEL[name]
    plain, full = PlainTokenizer(folder), load_tokenizer(folder)
    given = read_config(folder).chat, *Manifest.read(folder).policy.instructions
    assert Tokens.of(plain, *given) == Tokens.of(full, *given)
    for ids in (full.encode("".join(brief.SENTENCES) + " , a ."), list(range(len(full)))):
        assert plain.decode(ids) == full.decode(ids)
