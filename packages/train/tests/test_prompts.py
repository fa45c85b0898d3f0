"""A prompt for each example, on one image or two."""

import copy
import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import toys
from quakecd.data.traces import brief, template
from quakecd.train import InputError, Recipe, encode_answers, encode_prompts, encode_text, log_probs, sample
from quakecd.train.checkpoints.manifest import Manifest
from quakecd.train.checkpoints.model_folder import tokens_for
from quakecd.train.checkpoints.tokenizer_files import load_tokenizer, with_new_tokens
from quakecd.train.models.hub import locate, read_config
from quakecd.train.policy.conditioners import TileOptions, draft
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.settings import Decoding, PolicySettings
from quakecd.train.policy.targets import PROMPTED, Query, Target
from quakecd.train.workflows.initial_models import resolve

ASKED = Target(name=PROMPTED, examples=("Roads.", "Water."))
TEXTS = ["Water.", "Where are the roads and the railways?"]


def prompted(images=1, **options):
    policy = toys.policy(Decoding(trace_budget=2, mask_budget=12), images=images, targets=(ASKED,), **options)
    if film := getattr(policy.conditioner, "prompt_film", None):
        film.output.weight[...] = np.random.default_rng(0).normal(0, 0.1, film.output.weight.shape).astype(np.float32)
    return policy


def pixels(count, images=1):
    return np.random.default_rng(0).integers(0, 256, (count, images, toys.SIDE, toys.SIDE, 3), np.uint8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("images", "tiles"), [(1, TileOptions(positions=True, draft=True)), (2, TileOptions())], ids=["draft", "plain"]
)
def test_prompts_of_different_lengths_share_a_batch_and_give_the_logits_that_each_gives_alone(images, tiles):
    policy, given = prompted(images, tiles=tiles), pixels(1, images).repeat(2, 0)
    ids = toys.answers(["<think>a</think><seg><FG>|<BG>\n<BG>*2</seg>"] * 2, 14)[:, None]
    together = log_probs(policy, encode_prompts(policy, toys.tokenizer(), given, TEXTS), ids, constrained=False)
    alone = policy.prompt(given[:1], texts=[encode_text(toys.tokenizer(), TEXTS[0])])
    assert alone.valid is None
    toys.assert_close(together[:1], log_probs(policy, alone, ids[:1], constrained=False), 1e-5)
    assert abs(together[0] - together[1]).max() > 0.01


@pytest.mark.slow
def test_the_sampler_and_the_trainer_agree_after_padded_prompts():
    policy = prompted()
    prompt = encode_prompts(policy, toys.tokenizer(), pixels(2), TEXTS)
    samples = sample(policy, prompt, jax.random.key(0), group=3)
    toys.assert_close(log_probs(policy, prompt, samples.ids), samples.log_probs, 2e-5)


def test_texts_of_many_lengths_take_few_shapes():
    policy = prompted()
    shapes = {encode_prompts(policy, toys.tokenizer(), pixels(1), ["x" * n]).ids.shape for n in range(1, 2001, 37)}
    assert len(shapes) <= 7


@pytest.mark.parametrize("family", ["qwen", "smolvlm"])
def test_every_added_token_stays_text_in_a_prompt_and_in_a_trace(family, tmp_path):
    toys.write_smolvlm(tmp_path) if family == "smolvlm" else toys.write_real_tokenizer(tmp_path)
    tokenizer = with_new_tokens(load_tokenizer(tmp_path), read_config(tmp_path).chat)
    added = tokenizer.added_tokens_decoder
    text = "In the later " + " and".join(token.content for token in added.values())
    ids = encode_text(tokenizer, text)
    assert (added.keys() & set(ids), tokenizer.decode(ids)) == (set(), text)
    assert encode_text(tokenizer, "Two new roofs.") == tokenizer.encode("Two new roofs.", add_special_tokens=False)
    tokens = tokens_for(tokenizer, read_config(tmp_path).chat, PolicySettings(instruction=text))
    assert tokens.named_prompts == (tuple(ids),)


def test_a_trace_that_was_encoded_with_a_control_token_is_refused():
    with pytest.raises(InputError, match="holds a control token"):
        encode_answers(policy := prompted(), np.zeros((1, 64, 64)), [[64, policy.tokens.image]])


def test_a_long_new_target_leaves_the_prompts_of_the_others_as_they_were():
    folder = locate("general-1")
    settings, tokenizer, chat = Manifest.read(folder).policy, load_tokenizer(folder), read_config(folder).chat
    more = dataclasses.replace(settings, targets=(*settings.targets, Target(name="swimming pools and tennis courts")))
    before, after = (tokens_for(tokenizer, chat, each).named_prompts for each in (settings, more))
    assert after[:2] == before
    assert len(after[2]) > len(before[0]) == len(before[1])


def test_what_a_model_is_asked():
    named, both = PolicySettings(targets=(Target(name="water"),)), PolicySettings(targets=(Target(name="water"), ASKED))
    assert both.query() == both.query(prompt=named.instructions[0]) == Query(0, named.instructions[0])
    assert both.query(prompt=" Trees. ") == Query(1, "Trees.")
    assert PolicySettings(targets=(dataclasses.replace(ASKED, examples=("Roads.",)),)).query() == Query(0, "Roads.")
    for settings, given, message in [
        (named, {"prompt": "Trees."}, "was not taught to follow prompts.*It finds: water"),
        (PolicySettings(targets=(ASKED,)), {}, "so it needs one. It takes a --prompt, such as 'Roads.'"),
        (both, {"prompt": "Trees.", "find": "water"}, "not both"),
        (both, {"prompt": "x" * 2001}, "2,?000"),
    ]:
        with pytest.raises(InputError, match=message):
            settings.query(**given)


def test_a_tuned_conditioner_that_learns_to_read_prompts_starts_as_it_was():
    old = toys.policy(tiles=TileOptions(draft=True), targets=(Target(name="water"),))
    settings = dataclasses.replace(old.settings, targets=(*old.settings.targets, ASKED))
    new = Policy(old.model, toys.tokens(settings), settings, nnx.Rngs(7))
    new.conditioner.inherit(old.conditioner)

    @jax.jit
    def logits(policy, prompt):
        return policy.conditioner.leaf_logits(policy.tile_features(prompt), prompt)

    toys.assert_close(logits(new, new.prompt(pixels(2, 2), [0, 1])), logits(old, old.prompt(pixels(2, 2))), 1e-6)


def test_a_drafts_summary_steps_where_the_brief_wording_changes_its_words():
    np.testing.assert_allclose(draft.AREA_STEPS, brief.STEPS)
    assert (draft.MOSTLY, draft.GREY_STEP) == (brief.MOSTLY, template.NOTICEABLE)


def test_a_stored_instruction_that_spelled_added_tokens_is_still_read_so(tmp_path):
    folder = shutil.copytree(locate("levir"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    text = "Reason in <think></think>, then give the mask."
    (folder / "quakecd.json").write_text(json.dumps({"format": 1, "policy": {"instruction": text}, "dtype": "float32"}))
    tokenizer = load_tokenizer(folder)
    tokens = tokens_for(tokenizer, read_config(folder).chat, Manifest.read(folder).policy)
    assert tokens.named_prompts == (tuple(tokenizer.encode(text, add_special_tokens=False)),)
    assert tokens.think in tokens.named_prompts[0]


def test_a_tuned_base_loses_its_targets_with_another_number_of_images():
    kept, lost = (resolve(Recipe.load("tune", keys))[0].policy for keys in ([], ["images=1"]))
    assert (kept.images, len(kept.targets), lost.images, lost.targets) == (2, 2, 1, ())


def test_a_thinking_checkpoints_template_leaves_the_trace_for_the_answer_to_open():
    thinking = copy.deepcopy(toys.tokenizer())
    thinking.chat_template = thinking.chat_template.replace("assistant\\n", "assistant\\n<think>\\n")
    assert toys.CHAT.around_text(thinking, 2)[1].endswith("<think>\n")
    assert toys.CHAT.answering_template(toys.tokenizer()) == toys.tokenizer().chat_template
    thinking.chat_template = toys.CHAT.answering_template(thinking)
    assert toys.CHAT.around_text(thinking, 2) == toys.CHAT.around_text(toys.tokenizer(), 2)
