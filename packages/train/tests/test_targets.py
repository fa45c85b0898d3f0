import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import toys
from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.generated import write_scenes
from quakecd.data.corpus.metadata import SourceOptions
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.errors import InputError
from quakecd.train import sample
from quakecd.train.checkpoints.manifest import Manifest
from quakecd.train.method.batch import Batch
from quakecd.train.method.leaves import leaf_losses
from quakecd.train.models.compute import Compute
from quakecd.train.models.hub import locate
from quakecd.train.models.towers.convolutional import ConvConfig
from quakecd.train.policy.conditioners import Labels, TileOptions
from quakecd.train.policy.conditioners.draft import DraftHead
from quakecd.train.policy.targets import Target, target_index
from quakecd.train.stages.sft import Sft
from quakecd.train.training.augment import Augment
from quakecd.train.training.batches import WindowExamples
from quakecd.train.training.data import TrainingData
from quakecd.train.workflows.recipe import Recipe
from quakecd.train.workflows.sources import require_weighted, with_targets

TARGETS = Target(name="buildings"), Target(name="water")
RECIPE = Recipe(scratch={}, dialect={"window": 64}, stages={"masks": {"kind": "sft", "batch": 8, "learning_rate": 1}})


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for seed, (name, count) in enumerate({"farms": 3, "towns": 12}.items()):
        write_scenes(folder / name, count, seed, 64)
    stated = SourceOptions.parse(["farms=any"], ["farms=2"], ["towns=built"])
    return build_corpus([folder / "farms", folder / "towns"], folder / "corpus", side=64, source_options=stated)


@pytest.mark.slow
def test_each_row_of_a_batch_gets_its_own_targets_prompt():
    policy, pairs = toys.policy(targets=TARGETS), jnp.zeros((2, 2, 64, 64, 3), jnp.uint8)
    keys = jax.jit(lambda prompt: policy.model.prefill(policy.context(prompt).prompts)[1].keys)
    mixed, alone = keys(policy.prompt(pairs, [0, 1])), keys(policy.prompt(pairs, 1))
    mixed = mixed[:, :, : alone.shape[2]]
    np.testing.assert_allclose(mixed[:, 1], alone[:, 1], atol=1e-6)
    assert abs(mixed[:, 0] - alone[:, 0]).max() > 0.01


@pytest.mark.slow
def test_the_prompt_alone_teaches_a_plain_backbone_which_mask_to_write():
    policy, pairs = toys.policy(tiles=TileOptions(), targets=TARGETS), jnp.zeros((2, 2, 32, 32, 3), jnp.uint8)
    masks = jnp.stack([jnp.zeros((32, 32), bool), jnp.ones((32, 32), bool)])
    batch = Batch(policy.prompt(pairs, [0, 1]), Labels(masks))
    taught, _ = toys.take_steps(
        Sft(batch=2, learning_rate=1, trains=("decoder",)), policy, batch, optax.adam(5e-3), 150
    )
    np.testing.assert_array_equal(sample(taught, pairs[:1], find="water").masks[0], masks[1:])
    np.testing.assert_array_equal(sample(taught, pairs[:1]).masks[0], masks[:1])


def test_a_target_that_was_not_taught_is_refused():
    assert [target_index(TARGETS, find) for find in (None, "buildings", " Water")] == [0, 0, 1]
    assert target_index((), "buildings") == 0
    with pytest.raises(InputError, match=r"run was not taught to find 'any'\. It finds: buildings, water"):
        target_index(TARGETS, "any", "run")
    with pytest.raises(InputError, match="only what its own labels marked"):
        target_index((), "any")


def test_a_run_keeps_its_targets_and_adds_the_corpuss(corpus):
    recipe, numbers = with_targets(RECIPE, corpus)
    assert recipe.targets == (Target(name="buildings", kinds=True), Target(name="any", pixel_size=2))
    assert numbers == {"farms": 1, "towns": 0}
    recipe, numbers = with_targets(RECIPE.replace(targets=(Target(name="water", pixel_size=9),)), corpus, "roads")
    assert [(each.name, each.pixel_size) for each in recipe.targets] == [("water", 9), ("any", 2), ("roads", None)]
    assert numbers == {"farms": 1, "towns": 2}


@pytest.mark.parametrize(
    ("weights", "share"), [({}, 2 / 13), ({"farms": 3, "towns": 1}, 0.75), ({"farms": 0, "towns": 1}, 0)]
)
def test_sources_are_drawn_by_their_weights(corpus, weights, share):
    data = TrainingData(corpus=corpus, traces={}, targets={"farms": 1, "towns": 0}, weights=weights)
    stage = Sft(batch=400, steps=1, subset="all", learning_rate=1)
    given = {"augment": Augment(), "policy": RECIPE.policy, "seed": (0, 1)}
    examples = WindowExamples(
        data=data, prompt=lambda entry, _: data.targets[entry.source], tokenize=str, stage=stage, **given
    )
    drawn = collections.Counter(examples[number].prompt for number in range(400))
    assert drawn[1] / 400 == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize("weights", [{"farms": 1}, {"farms": 1, "town": 1}, {"farms": 0, "towns": 0, "town": 1}])
def test_weights_that_do_not_fit_the_corpus_are_refused(corpus, weights):
    with pytest.raises(InputError, match="the corpus trains on farms, towns"):
        require_weighted(RECIPE.replace(sources=weights), corpus)


def test_a_weighted_source_that_the_corpus_lacks_is_named(corpus, capsys):
    require_weighted(RECIPE.replace(sources={"farms": 1, "towns": 1, "ports": 1}), corpus)
    assert "no training window of ports" in capsys.readouterr().err


@pytest.mark.parametrize("rotate", [0, 1])
def test_zooming_rotating_and_reversing_keep_the_label_and_its_kind_true(rotate):
    change = np.zeros((128, 128), bool)
    change[40:80, 30:90] = True
    pair = np.stack([np.zeros_like(change), change])[..., None].repeat(3, -1) * np.uint8(255)
    window, areas = LabelledWindow(pair, change, np.ones_like(change), change.astype(np.int8)), set()
    for seed in range(20):
        augment = Augment(turns=True, rotate=rotate, reverse=0.5, zoom=2)
        view = augment.view(np.random.default_rng(seed), window, 96, on_change=True)
        difference = np.diff(view.pair[..., 0] / 255, axis=0)[0].round()
        assert (difference != view.kinds).mean() < 0.01
        np.testing.assert_array_equal(view.kinds != 0, view.change)
        areas.add(int(view.kinds.sum()))
    assert min(areas) < 0
    assert max(map(abs, areas)) > change.sum()


@pytest.mark.parametrize(("zoom_out", "smallest"), [(None, 16), (1.0, 32), (1.25, 26)])
def test_zoom_spans_its_limits(zoom_out, smallest):
    stripes = np.broadcast_to(np.arange(256) % 32 < 16, (256, 256))
    window = LabelledWindow(np.zeros((2, 256, 256, 3), np.uint8), stripes, np.ones_like(stripes))
    augment = Augment(zoom=2, zoom_out=zoom_out)
    rows = (augment.view(np.random.default_rng(seed), window, 128, on_change=False).change[0] for seed in range(300))
    periods = [np.diff(np.flatnonzero(np.diff(row)))[:2].sum() for row in rows]
    assert (min(periods), max(periods)) == pytest.approx((smallest, 64), abs=1.5)


def test_a_model_looks_for_the_target_that_it_was_just_taught(corpus):
    tuned = with_targets(RECIPE.replace(targets=(Target(name="water"),)), corpus, "roads")[0].targets
    assert tuned[target_index(tuned, None)].name == "any"


def test_a_leaf_loss_weighs_change_as_its_target_was_taught():
    batch = toys.relabelled(toys.batch(1), masks=np.ones((1, 64, 64), bool))

    def loss(weight):
        policy = toys.policy(tiles=TileOptions(draft=True), targets=(Target(name="any", change_weight=weight),))
        return leaf_losses(policy, np.ones((1, 2, 2, 2, 32), np.float32), batch)[0]

    np.testing.assert_allclose(loss(2.5), 2.5 * loss(1), rtol=1e-6)
    taught = Recipe.load("general").stages["leaves"].change_weights
    assert {it.name: it.change_weight for it in Manifest.read(locate("general")).policy.targets} == taught


@pytest.mark.slow
@pytest.mark.parametrize("dino_layers", [(), (1, 2)])
def test_swapping_the_dates_keeps_a_pyramids_draft_and_swaps_its_kinds(dino_layers):
    pair = np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8)

    @jax.jit
    def draft(pairs):
        config = ConvConfig(stages=3, width=6, depth=1, dino_layers=dino_layers)
        tower, head = config.build(32, nnx.Rngs(0)), DraftHead(32, 4, 1, nnx.Rngs(1))
        return head(tower(pairs, Compute()).tokens, jnp.zeros(2, int))

    change, built = draft(jnp.stack([pair, pair[::-1]]))
    np.testing.assert_allclose(change[0], change[1], atol=1e-5)
    np.testing.assert_allclose(built[0], -built[1], atol=1e-5)
    assert min(change[0].std(), built[0].std()) > 1e-3
