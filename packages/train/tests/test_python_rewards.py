import asyncio
import math
import sys

import numpy as np
import pytest

from quakecd.codec import Status
from quakecd.train import InputError, PythonReward, Recipe
from quakecd.train.training.python_rewards import Columns, NamedReward, agreement, score
from quakecd.train.workflows.plan import plan


def columns(*traces):
    mask, pair = np.zeros((32, 32), bool), np.zeros((2, 32, 32, 3), np.uint8)
    return Columns(
        *map(
            list, zip(*[("", trace, [], trace, mask, mask, pair, Status.VALID, None) for trace in traces], strict=True)
        )
    )


@pytest.mark.parametrize("bad", [None, math.nan, math.inf, 1e39, 10**400, "1", [1, 2], {}])
def test_what_is_no_number_spoils_only_its_own_rollout(bad):
    found = score(PythonReward("r", lambda **_: [np.float32(1), bad, True]), columns(*"abc"))
    np.testing.assert_array_equal(found["values"], [1, math.nan, 1])
    assert found["faults"] == [f"gave {bad!r:.60}"]


@pytest.mark.parametrize(
    "wrap", [lambda function: function, lambda function: lambda **given: asyncio.to_thread(function, **given)]
)
def test_an_exception_spoils_only_its_own_rollout(wrap):
    reward = PythonReward("r", wrap(lambda traces, **_: [1 / len(trace) for trace in traces]))
    found = score(reward, columns("ab", "", "a"))
    np.testing.assert_array_equal(found["values"], [0.5, math.nan, 1])
    assert found["faults"] == ["failed with ZeroDivisionError('division by zero')"]


def test_values_are_never_matched_to_the_wrong_rollouts():
    reward = PythonReward("r", lambda traces, **_: [len(trace) for trace in traces if trace])
    np.testing.assert_array_equal(score(reward, columns("", "ab", "a"))["values"], [math.nan, 2, 1])


@pytest.mark.parametrize("returned", [{0: 7.5, 1: 7.5}, {0, 1}, 7.5, np.float32(7.5), "12", None])
def test_what_is_not_a_list_is_a_fault_and_is_not_retried(returned):
    calls = []
    found = score(PythonReward("r", lambda **_: calls.append(1) or returned), columns(*"ab"))
    assert (np.isnan(found["values"]).tolist(), len(calls)) == ([True, True], 1)
    assert (
        found["faults"]
        == [f"returned a {type(returned).__name__}, and not a list with a number for each completion"] * 2
    )


def test_one_value_for_a_whole_batch_is_reported_as_it_is_retried():
    found = score(PythonReward("r", lambda traces, **_: [len(traces[0])]), columns("a", "bc"))
    assert (found["values"], found["faults"]) == ([1, 2], [])
    assert "1 values were returned for 2 completions" in found["retried"][0]


@pytest.mark.parametrize("function", [lambda completions: [], lambda answer, **_: [], 3, len])
def test_a_function_that_cannot_take_the_columns_is_refused_at_once(function):
    with pytest.raises(InputError, match=r"\*\*kwargs"):
        PythonReward("r", function)


@pytest.mark.slow
def test_only_train_imports_what_a_recipe_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_rewards.py").write_text("def short(traces, **_):\n    return [-len(trace) for trace in traces]\n")
    key, path = "stages.grpo.rewards.short.function=my_rewards:short", list(sys.path)
    plan("qwen-2b-lora", "h100-1", [key])
    named = Recipe.load("nano", [key]).jobs["grpo"].named_rewards["short"]
    assert "my_rewards" not in sys.modules
    assert score(PythonReward.named("short", named), columns("abc"))["values"] == [-3]
    for missing in ("my_rewards:long", "nowhere:short"):
        with pytest.raises(InputError, match=f"{missing} cannot be imported"):
            PythonReward.named("short", NamedReward(function=missing))
    assert sys.path == path
    del sys.modules["my_rewards"]


def test_a_denial_earns_nothing_beside_a_mask_that_does_not_parse():
    denials = columns(*["Looking closer, no part needs marking."] * 2)
    assert agreement(**denials._replace(statuses=[Status.VALID, Status.TRUNCATED])._asdict()) == [1, 0]
