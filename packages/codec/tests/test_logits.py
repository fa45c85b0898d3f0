import numpy as np
import pytest

from quakecd.codec import TOKENS, Automaton, Codec, MaskLogitsProcessor, Status, Vocabulary

NAMES = ["<pad>", "<end>", "house", "road", *"|*0123456789\n", *TOKENS]
END, OPEN, CLOSE = map(NAMES.index, ("<end>", "<seg>", "</seg>"))
CODEC = Codec(64, 96)


class Tensor(np.ndarray):
    """The one method of torch's that NumPy lacks. tools/reference/check_trl.py uses the real thing."""

    def new_tensor(self, values):
        return np.asarray(values, self.dtype)


def vocabulary(pad=0):
    return Vocabulary.from_tokens({name: index for index, name in enumerate(NAMES)}, pad_id=pad)


def generate(processor, rng, steps, shuffle=False):
    """Its prompts hold half a mask. With `shuffle`, rows are copied and dropped, as beams are."""
    ids = np.tile([2, OPEN, OPEN + 2], (24, 1))
    for _ in range(steps):
        scores = rng.gumbel(size=(len(ids), len(NAMES))).astype(np.float32).view(Tensor)
        before = scores.copy()
        held = processor(ids, scores)
        assert np.isfinite(held).any(-1).all()
        assert ((held == before) | (held == -np.inf)).all()
        np.testing.assert_array_equal(scores, before)
        ids = np.column_stack([ids, np.asarray(held).argmax(-1)])
        ids = ids[rng.integers(len(ids), size=len(ids))] if shuffle else ids
    return ids[:, 3:]


@pytest.mark.slow
@pytest.mark.parametrize("pad", [0, END])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("trace_budget", "spare"), [(0, 0), (0, 30), (6, 0), (6, 30)])
def test_any_scores_give_a_valid_mask_that_ends_in_time(pad, shuffle, trace_budget, spare):
    rng, most = np.random.default_rng(0), trace_budget + Automaton(CODEC).shortest + 1 + spare
    processor = MaskLogitsProcessor(CODEC, vocabulary(pad), end_id=END, max_new_tokens=most, trace_budget=trace_budget)
    for _ in range(2):  # A second call starts afresh.
        ids = generate(processor, rng, most, shuffle)
        assert (CODEC.decode(vocabulary(pad).to_symbols(ids))[1] == Status.VALID).all()
        opened, closed, ended = ((ids == token).argmax(-1) for token in (OPEN, CLOSE, END))
        np.testing.assert_array_equal(ended, closed + 1)
        assert opened.max() == trace_budget or (shuffle and opened.max() < trace_budget)


def test_a_trace_may_hold_words_and_digits_but_no_node_and_no_end():
    processor = MaskLogitsProcessor(CODEC, vocabulary(), end_id=END, max_new_tokens=40, trace_budget=5)
    held = processor(np.array([[2]]), np.zeros((1, len(NAMES))).view(Tensor))
    assert [NAMES[index] for index in np.flatnonzero(held[0] == 0)] == NAMES[2 : OPEN + 1]


def test_too_small_a_budget_is_refused():
    with pytest.raises(ValueError, match="at least 12"):
        MaskLogitsProcessor(CODEC, vocabulary(), end_id=END, max_new_tokens=11, trace_budget=2)
