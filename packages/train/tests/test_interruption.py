import math
import os
import signal
import subprocess
import sys

import pytest
import tiny

from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.training import interruption
from quakecd.train.training.interruption import Interruptions


class Step:
    """Results that are still being computed. If told, a signal comes while they are waited for."""

    def __init__(self, signalled=False):
        self.signalled, self.waited_for = signalled, False

    def block_until_ready(self):
        self.waited_for = True
        if self.signalled:
            signal.raise_signal(signal.SIGTERM)


def stops(steps, before_step=lambda number: None):
    """Whether each step was told to stop. The last must be."""
    told = []
    with pytest.raises(SystemExit, match="143"), Interruptions(MeshShape().build(), math.inf) as interruptions:  # noqa: PT012
        for number, step in enumerate(steps):
            before_step(number)
            told.append(interruptions.after_step(step).stops)
    return told


def test_a_signal_during_a_slow_step_stops_at_its_end(monkeypatch):
    monkeypatch.setattr(interruption, "SLOW_STEP_SECONDS", 0)
    assert stops([Step(), Step(), Step(signalled=True)]) == [False, False, True]


def test_quick_steps_are_not_waited_for_and_stop_one_later(monkeypatch):
    monkeypatch.setattr(interruption, "SLOW_STEP_SECONDS", math.inf)
    steps = [Step() for _ in range(4)]
    assert stops(steps, lambda number: number == 2 and signal.raise_signal(signal.SIGTERM)) == [*[False] * 3, True]
    assert [step.waited_for for step in steps] == [True, False, False, False]


@pytest.mark.slow
def test_sigterm_outside_a_stage_ends_a_process_that_has_joined():
    program = "import signal; from quakecd.train.distributed import hosts; hosts.join(); signal.raise_signal(15)"
    alone = {
        "QUAKECD_COORDINATOR": f"127.0.0.1:{tiny.free_port()}",
        "QUAKECD_PROCESSES": "1",
        "QUAKECD_PROCESS_ID": "0",
    }
    ended = subprocess.run([sys.executable, "-c", program], env=os.environ | alone, check=False)
    assert ended.returncode == -signal.SIGTERM
