import jax
import jax.numpy as jnp
import numpy as np
import pytest

from plain_codec import STAR
from quakecd.codec import Automaton, Codec, Status


def after(automaton, text):
    state = automaton.start()
    for symbol in automaton.codec.from_text(text):
        state = automaton.step(state, symbol)
    return state


@pytest.mark.slow
@pytest.mark.parametrize(
    "codec",
    [
        Codec(64, 64, leaf=1),
        Codec(96, 128),
        Codec(96, 128, compact=True, runs=False),
        Codec(64, 416, leaf=16, compact=True),
        Codec(32, 3392, leaf=32),
        Codec(32, 192, language="flat"),
    ],
    ids=repr,
)
def test_every_walk_is_valid_and_within_its_budget(codec):
    automaton, walks = Automaton(codec), 512
    budgets = automaton.remaining(automaton.start()) + jnp.arange(walks) // 4

    def walk(state, step):
        legal = automaton.legal(state, budgets - step)
        symbol = jax.random.categorical(jax.random.key(step), jnp.where(legal, 0, -jnp.inf))
        return automaton.step(state, symbol), jnp.where(legal.any(-1), symbol, 0)

    symbols = jax.lax.scan(walk, automaton.start((walks,)), jnp.arange(budgets.max() + 1))[1].T
    assert (codec.decode(symbols)[1] == Status.VALID).all()
    assert ((symbols != 0).sum(-1) <= budgets).all()
    assert (symbols == STAR).any() == codec.runs


@pytest.mark.parametrize(
    "codec",
    [
        Codec(64, 64),
        Codec(64, 96, runs=False, compact=True),
        Codec(64, 736, 32),
        Codec(32, 3584, 32),
        Codec(32, 192, language="flat"),
    ],
    ids=repr,
)
def test_remaining_is_the_length_of_the_shortest_way_out(codec):
    """In every reachable state it is one more than in the best next state, which only the true distance can be."""
    automaton = Automaton(codec)
    start = automaton.start()

    @jax.jit
    def expand(fields):
        state = type(start)(*fields)
        following = jax.vmap(automaton.step, (None, 0))(state, jnp.arange(34))
        return automaton.remaining(state), automaton.remaining(following), jnp.stack(following, -1)

    frontier, seen = {tuple(map(int, start))}, set()
    while frontier:
        fields = frontier.pop()
        seen.add(fields)
        here, there, following = jax.device_get(expand(np.array(fields)))
        assert here == 0 or here == there.min() + 1
        frontier |= set(map(tuple, following[there < 10_000].tolist())) - seen
    assert len(seen) > 100
    assert automaton.shortest == automaton.remaining(start)


def test_the_tile_follows_runs_and_rows():
    automaton = Automaton(Codec(64, 128))
    texts = ["", "<seg>", "<seg><BG>*3", "<seg><BG>*3|", "<seg><BG>*4\n<Q1000>", "<seg><BG>*4\n<BG>*4</seg>"]
    assert [int(automaton.tile(after(automaton, text))) for text in texts] == [-1, 0, 0, 3, 4, -1]


@pytest.mark.parametrize("text", ["<seg>|", "<seg><BG>*1", "<seg><BG>*5", "<seg>x<BG>", "<seg><Q1000><Q1000><Q1000>"])
def test_an_illegal_symbol_leads_to_a_dead_state(text):
    automaton = Automaton(Codec(64, 128))
    state = after(automaton, text)
    assert automaton.tile(state) == -1
    assert not automaton.legal(state).any()
