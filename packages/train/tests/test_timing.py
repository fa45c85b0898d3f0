import threading
import types

import jax

from quakecd.train.training import timing


def test_waits_that_nest_count_once_and_another_threads_compilation_not_at_all(monkeypatch):
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(time=iter([20, 22, 30, 37]).__next__))
    record = jax.monitoring.record_event_time_span
    with timing.Waits() as waits:
        record(f"{timing.COMPILING}inner", 2.0, 3.0)
        record(f"{timing.COMPILING}outer", 1.0, 5.0)
        ahead = threading.Thread(target=record, args=(f"{timing.COMPILING}ahead", 6.0, 19.0))
        ahead.start()
        ahead.join()
        for kind in ("input_wait", "save_wait"):
            with waits.of(kind):
                pass
        assert waits.take() == {"compile_wait": 4, "input_wait": 2, "save_wait": 7}
        assert set(waits.take().values()) == {0}


def test_jax_names_its_compilation_as_expected():
    with timing.Waits() as waits:
        jax.jit(lambda x: x + 1)(1)
    assert waits.take()["compile_wait"] > 0
