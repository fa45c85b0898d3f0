"""What helps the paper's own architecture learn from scratch."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx

import toys
from quakecd.data.errors import InputError
from quakecd.data.traces.wording import usual_traces
from quakecd.eval.card import least_tokens
from quakecd.train.checkpoints.tokenizer_files import load_tokenizer
from quakecd.train.models.weights import save_model
from quakecd.train.policy.conditioners.feed import Locator
from quakecd.train.workflows.initial_models import initial_policy, resolve
from quakecd.train.workflows.recipe import Recipe
from quakecd.train.workflows.suitability import require_suitable

SIZES = {"vision_layers": 1, "vision_width": 16, "text_layers": 1, "text_width": 32, "head_dim": 8}


def recipe(seed=0, **scratch):
    stages = {"masks": {"kind": "sft", "batch": 8, "learning_rate": 1e-3}}
    return Recipe(seed=seed, scratch=SIZES | scratch, stages=stages)


def test_the_locator_is_right_for_tokens_that_hold_their_row_and_column():
    locator, places = Locator(8, 4, nnx.Rngs(0)), np.eye(4, dtype=np.float32)[np.indices((3, 3))]
    locator.output.weight[...] = 30 * np.eye(8, dtype=np.float32)
    right, turned = (np.concatenate(order, axis=-1)[None, None] for order in (places, places[::-1]))
    np.testing.assert_allclose(locator.losses(np.concatenate([right, turned])), [0, 30 * 6 / 9], atol=1e-4)


@pytest.mark.slow
def test_a_new_decoder_takes_another_models_tower(tmp_path):
    def start(recipe):
        recipe, base, _ = resolve(recipe)
        return initial_policy(recipe, base, recipe.mesh.build())

    lender = start(recipe())
    lender.save_metadata(tmp_path)
    save_model(lender.policy.model, tmp_path, "float32")
    borrower = start(recipe(1, vision_from=str(tmp_path), text_layers=2)).policy.model
    toys.assert_close(jax.tree.leaves(borrower.visual), jax.tree.leaves(lender.policy.model.visual), atol=0)
    toys.assert_close(borrower.language_model, start(recipe(1, text_layers=2)).policy.model.language_model, atol=0)
    with pytest.raises(InputError, match="not trained with this recipe's tower"):
        resolve(recipe(vision_from=str(tmp_path), vision_width=32))


@pytest.mark.parametrize(
    ("overrides", "is_tuned", "said"),
    [
        ([], False, "about 2,000 masks"),
        (["stages.masks.focus=0.4"], False, "about 4,400 masks"),
        (["stages.masks.focus=1"], False, None),
        (["tiles.feed=true"], False, None),
        ([], True, None),
    ],
)
def test_a_plain_model_is_warned_of_far_too_few_examples(capsys, overrides, is_tuned, said):
    windows = [SimpleNamespace(id="", changed=changed) for changed in (0, 0, 0, 9)]
    corpus = SimpleNamespace(side=256, entries=[], manifest={"dropped": []})
    traces = {"": SimpleNamespace(origin="teacher")}
    data = SimpleNamespace(corpus=corpus, traces=traces, has_reviews=False, training=lambda subset: windows)
    require_suitable(recipe().override("stages.masks.steps=1000", *overrides), data, is_tuned=is_tuned)
    told = capsys.readouterr().err
    assert said in told if said else "warning" not in told


def test_the_data_card_counts_tokens_as_qwens_tokenizer_does(tmp_path):
    toys.write_real_tokenizer(tmp_path)
    tokenizer, traces = load_tokenizer(tmp_path), usual_traces("full", 2)
    true = np.array([len(tokenizer.encode(trace, add_special_tokens=False)) for trace in traces])
    counted = np.array([*map(least_tokens, traces)])
    assert (counted <= true).all()
    assert counted.sum() > 0.97 * true.sum()
