import dataclasses

import jax
import numpy as np
import pytest

from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.io.options import ReadOptions
from quakecd.data.io.rasters import write_image, write_mask
from quakecd.data.traces.template import measure
from quakecd.train.distributed.batching import in_batches, stacked
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.policy.prompt import Prompt
from quakecd.train.policy.settings import Decoding, Dialect, PolicySettings
from quakecd.train.policy.targets import Target
from quakecd.train.stages.grpo import Grpo
from quakecd.train.stages.sft import Sft
from quakecd.train.training.augment import Augment
from quakecd.train.training.batches import Tracing, WindowExamples, curriculum_lengths
from quakecd.train.training.data import TrainingData
from quakecd.train.training.reading import read_ahead

WHITE = np.array([255, 254, 253], np.uint8)
TRACED = {"target": "trace_and_mask"}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """In tile n the earlier date is n all over, and the later one is white on n squares of change."""
    folder = tmp_path_factory.mktemp("data")
    for index in range(9):
        split = folder / "source" / ("val" if index == 8 else "train")
        for name in ("A", "B", "label"):
            (split / name).mkdir(parents=True, exist_ok=True)
        mask = np.zeros((128, 128), bool)
        for square in range(index):
            mask[1 + 16 * square : 7 + 16 * square, 25 + 8 * square : 30 + 8 * square] = True
        write_image(split / f"A/{index}.png", np.full((128, 128, 3), index, np.uint8))
        write_image(split / f"B/{index}.png", mask[..., None] * WHITE)
        write_mask(split / f"label/{index}.png", mask)
    return build_corpus([folder / "source"], folder / "corpus", side=128, options=ReadOptions(nodata="none"))


def batches(corpus, seed=(0, 1), origin="template", kind=Sft, **stage):
    traces = {id: dataclasses.replace(trace, origin=origin) for id, trace in corpus.read_traces().items()}
    data, stage = (
        TrainingData(corpus=corpus, traces=traces),
        kind(**{"batch": 8, "steps": 20, "learning_rate": 1} | stage),
    )
    return WindowExamples(
        data=data,
        prompt=lambda entry, images: Prompt(images, np.zeros(1, int), None, np.int32(0)),
        tracing=Tracing(stage.trace_dropout, stage.trace_swap) if getattr(stage, "target", "mask") != "mask" else None,
        tokenize=lambda text: list(text.encode()),
        stage=stage,
        lengths=curriculum_lengths(data, stage, Dialect(window=128).codec(), MeshShape().build()),
        augment=Augment(turns=True),
        policy=PolicySettings(dialect=Dialect(window=128), decoding=Decoding(trace_budget=400)),
        seed=seed,
    )


def at(examples, step):
    return stacked(examples, range(step * examples.stage.batch, (step + 1) * examples.stage.batch))


def numbers(batch):
    return batch.prompt.images[:, 0, 0, 0, 0].tolist()


def texts(batch):
    return [bytes(ids[ids >= 0].tolist()).decode() for ids in batch.traces]


def test_a_batch_depends_only_on_seed_stage_and_step(corpus):
    def made(seed=(0, 1)):
        return batches(corpus, seed, crop=64, **TRACED)

    whole = at(made(), 7)
    for mesh, start in ((MeshShape(), 0), (MeshShape(data=1, fsdp=2, tensor=2), 7)):
        with read_ahead(made(), 8, start, mesh.build()) as reading:
            read = list(reading)
        np.testing.assert_equal(*map(jax.tree.leaves, (jax.device_get(read[7 - start]), whole)))
    for other in (at(made(), 8), at(made((0, 2)), 7), at(made((1, 1)), 7)):
        assert not np.array_equal(other.prompt.images, whole.prompt.images)


def test_an_epoch_holds_each_tile_once_and_the_rl_subset_is_held_out_of_sft(corpus):
    sft, rl = numbers(at(batches(corpus, batch=6), 3)), numbers(at(batches(corpus, kind=Grpo, batch=2), 3))
    assert sorted(sft + rl) == list(range(8))
    assert len(batches(corpus, steps=None, epochs=2.5, batch=4, subset="all")) == 20


def test_crops_and_turns_move_the_mask_with_the_images(corpus):
    for step in range(20):
        batch = at(batches(corpus, crop=32, focus=1), step)
        assert batch.labels.masks.any((1, 2)).all()
        np.testing.assert_array_equal(batch.prompt.images[:, 1], batch.labels.masks[..., None] * WHITE)


def test_turns_reach_all_eight_orientations(corpus):
    rng, tile = np.random.default_rng(0), corpus.window(corpus.entries[3])
    assert len({Augment(turns=True).view(rng, tile, 128, on_change=False).change.tobytes() for _ in range(99)}) == 8


def test_a_window_with_a_prompt_keeps_its_dates_in_order_and_its_directions(corpus):
    examples = dataclasses.replace(batches(corpus, subset="all"), augment=Augment(turns=True, reverse=1))
    examples.__dict__["_entries"] = [dataclasses.replace(corpus.entries[3], prompt="What was built at the top?")]
    for pair in at(examples, 0).prompt.images:
        np.testing.assert_array_equal(pair, corpus.window(corpus.entries[3]).pair)


def test_shortest_first(corpus):
    ordered = batches(corpus, order="shortest_first", batch=2, steps=4, subset="all")
    assert [number for step in range(4) for number in numbers(at(ordered, step))] == list(range(8))


def test_shortest_change_first_sorts_the_changed_windows_and_leaves_the_empty_ones_among_them(corpus):
    shuffled, ordered = (
        numbers(at(batches(corpus, order=order, batch=40, steps=1, subset="all"), 0))
        for order in ("shuffled", "shortest_change_first")
    )
    assert [number for number in ordered if number] == sorted(5 * [*range(1, 8)])
    assert [number == 0 for number in ordered] == [number == 0 for number in shuffled]
    assert ordered[20:].count(0) >= 2


def test_a_limit_on_training_windows_holds_for_both_subsets_together(corpus):
    data = TrainingData(corpus=corpus, traces={}, most_training=5)
    assert len(data.training("all")) == len(data.training("sft")) + len(data.training("rl")) == 5
    assert [entry.split for entry in data.validation] == ["val"]


def test_jitter_treats_each_date_by_itself_and_moves_nothing():
    pair, mask = np.full((2, 8, 8, 3), 100, np.uint8), np.zeros((8, 8), bool)
    pair[:, 2, 5] = 200
    jittered = (
        Augment(jitter=0.2).view(np.random.default_rng(0), LabelledWindow(pair, mask, ~mask), 8, on_change=False).pair
    )
    assert len(np.unique(jittered[:, 0, 0])) > 3
    assert jittered.sum(-1).reshape(2, 64).argmax(-1).tolist() == [21, 21]


def test_a_template_trace_is_rewritten_for_the_view(corpus):
    batch = at(batches(corpus, batch=64, subset="all", **TRACED), 0)
    seen = set()
    for number, pair, mask, text in zip(
        numbers(batch), batch.prompt.images, batch.labels.masks, texts(batch), strict=True
    ):
        if number == 1:
            rows, columns = np.nonzero(mask)
            corner = f"{'upper' if rows[0] < 64 else 'lower'} {'left' if columns[0] < 64 else 'right'}"
            height, width = measure(LabelledWindow(pair, mask, np.ones_like(mask))).largest
            assert f"at the {corner}." in text
            assert f"{width} pixels across and {height} down" in text
            seen.add(corner)
    assert len(seen) > 1


def test_nothing_is_flipped_or_cropped_under_a_fixed_trace(corpus):
    batch, stored = at(batches(corpus, origin="imported", subset="all", **TRACED), 0), corpus.read_traces()
    for number, mask, text in zip(numbers(batch), batch.labels.masks, texts(batch), strict=True):
        np.testing.assert_array_equal(mask, corpus.window(corpus.entries[number]).change)
        assert text == stored[corpus.entries[number].id].trace
    assert texts(at(batches(corpus, origin="imported", crop=64, **TRACED), 0)) == [""] * 8


def test_each_caption_is_drawn_and_only_one_with_no_direction_is_turned(corpus):
    examples, turned = batches(corpus, subset="all", **TRACED), {"new roofs": [], "roofs at the top": []}
    for id, trace in examples.data.traces.items():
        captioned = {"trace": "new roofs", "others": ("roofs at the top",), "origin": "captions"}
        examples.data.traces[id] = dataclasses.replace(trace, **captioned)
    batch = stacked(examples, range(40))
    for number, mask, text in zip(numbers(batch), batch.labels.masks, texts(batch), strict=True):
        turned[text].append((mask != corpus.window(corpus.entries[number]).change).any())
    assert np.mean(turned["new roofs"]) > 0.5
    assert set(turned["roofs at the top"]) == {False}


def test_traces_are_dropped_and_swapped_in_their_shares(corpus):
    batch = at(batches(corpus, batch=400, trace_dropout=0.2, trace_swap=0.5, **TRACED), 0)
    dropped = np.array(texts(batch)) == ""
    assert dropped.mean() == pytest.approx(0.2, abs=0.06)
    assert batch.own_trace.mean() == pytest.approx(0.3, abs=0.06)
    assert not (dropped & batch.own_trace).any()


@pytest.mark.parametrize("count", [1, 5, 65])
def test_an_uneven_last_batch_counts_each_example_once(count):
    assert in_batches(lambda batch: batch + 1, np.arange(count), MeshShape().build()).tolist() == [*range(1, count + 1)]


def test_reversing_swaps_the_dates_and_keeps_the_change(corpus):
    tile, rng = corpus.window(corpus.entries[3]), np.random.default_rng(0)
    views = [Augment(reverse=0.25).view(rng, tile, 128, on_change=False) for _ in range(200)]
    swapped = sum(np.array_equal(view.pair, tile.pair[::-1]) for view in views)
    assert 30 < swapped == 200 - sum(np.array_equal(view.pair, tile.pair) for view in views) < 70
    assert all(np.array_equal(view.change, tile.change) for view in views)


def test_beside_captions_the_template_is_not_taught(corpus):
    examples = batches(corpus, subset="all", **TRACED)
    for id, trace in list(examples.data.traces.items())[::2]:
        examples.data.traces[id] = dataclasses.replace(trace, trace="new roofs", origin="captions")
    batch = stacked(examples, range(40))
    assert set(zip(texts(batch), batch.own_trace.tolist(), strict=True)) == {("new roofs", True), ("", False)}


@pytest.mark.slow
def test_workers_read_the_same_batches_from_any_start(corpus):
    examples = batches(corpus, crop=64, **TRACED)
    with read_ahead(examples, 8, 15, MeshShape().build(), workers=2) as reading:
        read = jax.device_get(list(reading))
    np.testing.assert_equal(*map(jax.tree.leaves, (read, [at(examples, step) for step in range(15, 20)])))


def test_ground_under_thick_cloud_is_labelled_hidden_and_unchanged_and_is_mostly_gone_from_one_date(corpus):
    clear = batches(corpus)
    examples = dataclasses.replace(clear, augment=Augment(turns=True, thick_cloud=0.5))
    cloudy, plain = (stacked(it, range(60)) for it in (examples, clear))
    hidden, is_altered = cloudy.labels.hidden, (cloudy.prompt.images != plain.prompt.images).any((2, 3, 4))
    assert plain.labels.hidden is None
    assert is_altered.sum(1).max() == 1
    assert 20 < hidden.any((1, 2)).sum() <= is_altered.sum() < 40
    assert (plain.labels.masks & hidden).any()
    np.testing.assert_array_equal(cloudy.labels.masks, plain.labels.masks & ~hidden)
    assert cloudy.prompt.images[is_altered][hidden[is_altered.any(1)]].min() > 60  # The ground is black.


@pytest.mark.parametrize(
    ("target", "is_drawn", "is_typed"),
    [
        (Target(name="buildings", kinds=True), True, True),
        (Target(name="any"), True, False),
        (Target(name="ponds"), 0, 0),
    ],
)
def test_buildings_are_drawn_only_for_a_target_that_takes_them_for_change(
    corpus, monkeypatch, target, is_drawn, is_typed
):
    nothing = np.zeros((128, 128), bool)
    grey = LabelledWindow(np.full((2, 128, 128, 3), 99, np.uint8), nothing, ~nothing)
    monkeypatch.setattr(TrainingData, "window", lambda *_: grey)
    plain = dataclasses.replace(batches(corpus, subset="all", **TRACED), augment=Augment())
    plain = dataclasses.replace(plain, policy=dataclasses.replace(plain.policy, targets=(target,), wording="brief"))
    drawn = stacked(dataclasses.replace(plain, augment=Augment(drawn_buildings=1)), range(12))
    assert drawn.labels.masks.any() == is_drawn
    assert any("built" in text or "removed" in text for text in texts(drawn)) == is_typed
