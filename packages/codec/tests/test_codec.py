import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import plain_codec
from quakecd.codec import TOKENS, Automaton, Codec, Status, Vocabulary, leaf_reward, mask_reward

VECTORS = [json.loads(line) for line in Path(__file__).with_name("vectors.jsonl").read_text().splitlines()]
DIALECTS = [
    Codec(64, 96, leaf=1),
    Codec(32, 64, leaf=2, compact=True),
    Codec(96, 64, leaf=4, runs=False),
    Codec(64, 128),
    Codec(64, 128, compact=True),
    Codec(32, 384, leaf=16, compact=True),
    Codec(64, 3328, leaf=32, compact=True),
]
dialects = pytest.mark.parametrize("codec", DIALECTS, ids=repr)
seeds = st.integers(0, 2**32 - 1)


@pytest.fixture(autouse=True)
def strict_dtypes():
    with jax.numpy_dtype_promotion("strict"):
        yield


def random_masks(codec, rng, count):
    masks = np.zeros((count, codec.height, codec.width), bool)
    for mask in masks:
        for _ in range(rng.integers(6)):
            top, left, height, width = rng.integers([codec.height, codec.width] * 2) // [1, 1, *rng.integers(1, 9, 2)]
            mask[top : top + height + 1, left : left + width + 1] ^= True
    return masks


def corrupted(codec, rng, count):
    """Encoded masks after a few edits each, with some of every status."""
    batch = np.zeros((count, codec.max_length + 24), np.int32)
    for row, encoded in zip(batch, np.asarray(codec.encode(random_masks(codec, rng, count))), strict=True):
        symbols = np.trim_zeros(encoded).tolist()
        for _ in range(rng.integers(4)):
            at = rng.integers(len(symbols) + 1)
            edits = [
                [],
                [rng.integers(-1, 36)],
                [12, 4],
                [20, 4],
                [21, 3],
                [4, 22, rng.integers(23, 33)],
                [7, 3, 12, 4],
            ]
            symbols[at : at + rng.integers(2)] = edits[rng.integers(len(edits))]
        row[: len(symbols)] = symbols
    return batch


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])
def test_vector(vector):
    codec = Codec(vector["height"], vector["width"], vector["leaf"], vector["compact"])
    symbols = codec.from_text(vector["text"])
    mask, status = codec.decode(np.pad(symbols, (0, -len(symbols) % 2048)))
    leaves = np.array([[cell == "#" for cell in row] for row in vector["leaves"]])
    assert Status(int(status)).name == vector["status"]
    np.testing.assert_array_equal(mask, leaves.repeat(codec.leaf, 0).repeat(codec.leaf, 1))
    assert codec.to_text(codec.encode(mask)) == vector["canonical"]
    assert plain_codec.decode(codec, symbols.tolist())[1] == status


@pytest.mark.slow
@dialects
@given(seed=seeds)
def test_round_trip_keeps_every_changed_pixel_and_adds_no_leaf(codec, seed):
    masks = random_masks(codec, np.random.default_rng(seed), 8)
    symbols = np.asarray(codec.encode(masks))
    assert [row[row != 0].tolist() for row in symbols] == [plain_codec.encode(codec, mask) for mask in masks]
    decoded, status = jax.device_get(codec.decode(symbols))
    assert (status == Status.VALID).all()
    assert decoded[masks].all()
    blocks = (8, -1, codec.leaf, codec.width // codec.leaf, codec.leaf)
    np.testing.assert_array_equal(decoded.reshape(blocks).all((2, 4)), masks.reshape(blocks).any((2, 4)))


@pytest.mark.slow
@dialects
@given(seed=seeds)
def test_decoder_and_reward_agree_with_the_plain_ones_on_corrupted_sequences(codec, seed):
    rng = np.random.default_rng(seed)
    batch, truths = corrupted(codec, rng, 8), random_masks(codec, rng, 8)
    results = jax.device_get((*codec.decode(batch), mask_reward(codec, batch, truths)))
    for symbols, truth, mask, status, reward in zip(batch.tolist(), truths, *results, strict=True):
        plain_mask, plain_status = plain_codec.decode(codec, symbols)
        assert status == plain_status
        np.testing.assert_array_equal(mask, plain_mask)
        assert reward == pytest.approx(plain_codec.mask_reward(codec, symbols, truth), abs=1e-6)


def test_a_large_batch_of_every_status_agrees_with_the_plain_decoder():
    codec = Codec(64, 128)
    batch = corrupted(codec, np.random.default_rng(0), 1001)
    masks, status = codec.decode(batch.reshape(7, 143, -1))
    plain_masks, plain_status = zip(*(plain_codec.decode(codec, row) for row in batch.tolist()), strict=True)
    assert set(plain_status) == set(Status)
    np.testing.assert_array_equal(status.ravel(), plain_status)
    np.testing.assert_array_equal(masks.reshape(-1, 64, 128), plain_masks)


@pytest.mark.slow
@dialects
def test_the_automaton_accepts_exactly_the_valid_sequences(codec):
    codec = Codec(codec.height, codec.width, codec.leaf, codec.compact)
    automaton, batch = Automaton(codec), corrupted(codec, np.random.default_rng(1), 400)
    bare = (batch[:, 0] == plain_codec.OPEN) & np.array([np.trim_zeros(row)[-1] == plain_codec.CLOSE for row in batch])

    def read(state, symbol):
        state = automaton.step(state, symbol)
        return state, automaton.remaining(state) == 0

    accepted = jax.lax.scan(read, automaton.start((400,)), batch.T)[1].any(0)
    np.testing.assert_array_equal(accepted[bare], codec.decode(batch)[1][bare] == int(Status.VALID))


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_jit_vmap_and_a_sharded_batch_change_nothing(axis_type):
    codec = Codec(64, 64)
    masks = random_masks(codec, np.random.default_rng(0), 256)

    def everything(masks):
        symbols = codec.encode(masks)
        legal = Automaton(codec).legal(Automaton(codec).step(Automaton(codec).start(), symbols[..., 0]))
        return symbols, *codec.decode(symbols), mask_reward(codec, symbols, ~masks), legal

    expected = everything(masks)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(jax.vmap(everything))(masks), expected)

    mesh = jax.make_mesh((4,), ("batch",), axis_types=(axis_type,))
    sharded = jax.device_put(masks, NamedSharding(mesh, PartitionSpec("batch")))
    with jax.set_mesh(mesh):
        results = jax.jit(everything)(sharded)
        compiled = jax.jit(everything).lower(sharded).compile().as_text()
    jax.tree.map(np.testing.assert_array_equal, results, expected)
    assert all(len(result.addressable_shards[0].data) == 64 for result in results)
    assert "callback" not in compiled
    assert "all-gather" not in compiled


@pytest.mark.parametrize(("min_cover", "fewest"), [(0, 1), (0.01, 1), (0.3, 20), (0.5, 32), (1, 64)])
def test_min_cover_sets_the_fewest_pixels_of_a_leaf(min_cover, fewest):
    masks = np.zeros((2, 32, 32), bool)
    masks[:, :8, :8] = (np.arange(64) < np.array([[fewest - 1], [fewest]])).reshape(2, 8, 8)
    codec = Codec(32, 32, min_cover=min_cover)
    assert codec.decode(codec.encode(masks))[0].sum((1, 2)).tolist() == [0, 64]


def test_without_runs_no_count_is_written_but_counts_are_read():
    codec = Codec(32, 96, runs=False)
    assert codec.to_text(codec.encode(np.ones((32, 96), bool))) == "<seg><FG>|<FG>|<FG></seg>"
    assert codec.decode(codec.from_text("<seg><FG>*3</seg>"))[0].all()


@dialects
def test_the_longest_masks_fit_max_length(codec):
    leaves = np.random.default_rng(0).random((8, codec.height // codec.leaf, codec.width // codec.leaf)) < 0.7
    masks = leaves.repeat(codec.leaf, 1).repeat(codec.leaf, 2)
    np.testing.assert_array_equal(codec.decode(codec.encode(masks))[0], masks)


def test_max_length():
    assert [Codec(256, 256, leaf).max_length for leaf in (8, 2)] == [1409, 21889]


def test_reward_by_hand():
    codec, truth = Codec(32, 64), np.zeros((32, 64), bool)
    truth[:16, 16:40] = True  # 256 pixels in the first tile and 128 in the second.
    answers = codec.from_text(["<seg><FG>|<BG></seg>", "<seg><FG></seg>", "<seg><BG>*2</seg>", "<seg><BG>*2", "no"])
    index = 256 / (256 + 0.3 * 768 + 0.7 * 128)
    np.testing.assert_allclose(mask_reward(codec, answers, truth), [index, index / 2, 0, 0, 0], rtol=1e-6)
    np.testing.assert_array_equal(mask_reward(codec, answers, np.zeros_like(truth)), [0, 0, 1, 0, 0])
    np.testing.assert_array_equal(mask_reward(codec, answers[0], np.zeros_like(truth), alpha=0), 0)
    np.testing.assert_allclose(leaf_reward(codec, answers[0], codec.leaf_counts(truth), 0, 1), 256 / 384, rtol=1e-6)


def test_empty_and_outlandish_sequences_do_not_raise():
    codec = Codec(32, 32)
    assert codec.decode([])[1] == int(Status.GRAMMAR_FAILURE)
    assert codec.decode(codec.from_text([]))[0].shape == (0, 32, 32)
    assert codec.decode(np.array([1, 2**32 + 4, 2]))[1] == int(Status.GRAMMAR_FAILURE)
    assert codec.decode(np.array([1, 4, 2], np.uint8))[1] == int(Status.VALID)


def test_padding_inside_the_body_stays_a_fault_in_text():
    codec = Codec(32, 32)
    assert codec.to_text([0, 1, 0, 4, 2, 0]) == "<seg>\ufffd<FG></seg>"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Codec(100, 64), "multiple of 32"),
        (lambda: Codec(64, 0), "multiple of 32"),
        (lambda: Codec(64.0, 64), "multiple of 32"),
        (lambda: Codec(64, 64, leaf=3), "1, 2, 4, 8, 16, 32"),
        (lambda: Codec(64, 64, compact="no"), "True or False"),
        (lambda: Codec(64, 64, min_cover=float("nan")), "between 0 and 1"),
        (lambda: Codec(64, 64).encode(np.zeros((64, 32), bool)), r"bool\[..., 64, 64\]"),
        (lambda: Codec(64, 64).encode(np.zeros((64, 64))), r"bool\[..., 64, 64\]"),
        (lambda: Codec(64, 64).decode(np.zeros(4)), "integers"),
        (lambda: Codec(64, 64).decode("<seg>"), "integers"),
        (lambda: Codec(64, 64).to_text([[1, 2]]), "one sequence"),
        (lambda: mask_reward(Codec(32, 32), [[1]] * 3, np.zeros((2, 32, 32), bool)), "broadcast"),
        (lambda: mask_reward(Codec(32, 32), [1], np.zeros((32, 32), bool), alpha=-1), "0 or more"),
        (lambda: leaf_reward(Codec(32, 32), [1], np.zeros((8, 8), int)), r"\[..., 4, 4\]"),
        (lambda: Vocabulary.from_tokens({"|": 1}, pad_id=0), "add quakecd.codec.TOKENS"),
    ],
)
def test_a_mistake_says_what_is_allowed(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


@pytest.mark.parametrize("newline", ["\n", "Ċ", "<0x0A>"])
def test_vocabulary_translates_inside_jit(newline):
    names = ["house", *"9876543210*|", newline, "<pad>", *TOKENS]
    ids = {name: 150_000 + 3 * index for index, name in enumerate(names)}
    vocabulary = Vocabulary.from_tokens(ids, pad_id=ids["<pad>"])
    answer = jnp.array([ids[name] for name in ["house", "<seg>", "<Q0110>", "*", "7", newline, "</seg>", "<pad>"]])
    symbols = jax.jit(vocabulary.to_symbols)(answer)
    assert Codec(32, 32).to_text(symbols) == "\ufffd<seg><Q0110>*7\n</seg>"
    np.testing.assert_array_equal(jax.jit(vocabulary.to_ids)(symbols), answer.at[0].set(ids["<pad>"]))
