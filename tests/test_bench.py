"""Rewards in plain Python, callbacks and trackers, in whole runs."""

import http.server
import json
import os
import subprocess
import sys
import threading
import urllib.request

import numpy as np
import pytest
import tiny

from quakecd.codec import Codec, mask_reward
from quakecd.train import Callback, Detector, InputError, PythonReward, RewardTerm, train
from quakecd.train.training.monitor import console

pytestmark = pytest.mark.slow

SHORT = [*tiny.only("grpo"), "stages.grpo.mu=0", "stages.grpo.steps=4", "stages.grpo.validate_every=2"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return tiny.corpus(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def parent(corpus, tmp_path_factory):
    return train(tiny.RECIPE, corpus, tmp_path_factory.mktemp("parent"), overrides=tiny.only("sft"))["run"]


@pytest.fixture(scope="module")
def grpo(corpus, parent):
    return lambda run, *keys, **options: train(
        tiny.RECIPE, corpus, run, init=parent, overrides=[*SHORT, *keys], **options
    )


@pytest.fixture
def server():
    """It answers with the length of what it is sent."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            size = len(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(str(size).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_a_reward_on_the_host_trains_as_the_same_one_on_the_devices(grpo, tmp_path):
    calls = []

    def missed(masks, true_masks, **others):
        calls.append(others | {"masks": masks, "true_masks": true_masks})
        return [(true & ~mask).mean() for mask, true in zip(masks, true_masks, strict=True)]

    on_device = RewardTerm("missed", lambda rollout: (rollout.true_mask & ~rollout.mask).mean(), -2)
    grpo(tmp_path / "host", "mesh.fsdp=2", "mesh.tensor=2", rewards=[PythonReward("missed", missed, -2)])
    grpo(tmp_path / "device", "mesh.fsdp=2", "mesh.tensor=2", rewards=[on_device])
    host, device = (tiny.log(tmp_path / name, "grpo") for name in ("host", "device"))
    assert max(record["reward/missed"] for record in host) > 0
    for key in ("reward", "reward/missed", "gradient_norm", "weight_norm"):
        assert [record[key] for record in host] == pytest.approx([record[key] for record in device], rel=1e-4)

    codec, call = Codec(64, 64, leaf=16), calls[0]
    assert [len(each["masks"]) for each in calls] == [8] * 4
    symbols = codec.from_text(call["completions"])
    np.testing.assert_array_equal(codec.decode(symbols)[0], call["masks"])
    assert mask_reward(codec, symbols, np.stack(call["true_masks"])).mean() == pytest.approx(host[0]["reward/mask"])
    assert all(trace and trace in text for trace, text in zip(call["traces"], call["completions"], strict=True))
    assert call["images"][0].shape == (2, 64, 64, 3)


@pytest.mark.release
def test_a_reward_may_call_a_server_and_fail(grpo, server, tmp_path):
    def length(traces, **_):
        return [None, *(json.load(urllib.request.urlopen(server, trace.encode())) / 100 for trace in traces[1:])]

    with console.capture() as said:
        grpo(tmp_path / "run", "stages.grpo.agreement=0.5", rewards=[length])
    assert said.get().count("the reward 'length' gave None") == 1
    assert "left out 4 answer(s)" in said.get()
    assert all(
        record["reward/length"] > 0 and "reward/agreement" in record for record in tiny.log(tmp_path / "run", "grpo")
    )
    with pytest.raises(InputError, match="scored nothing for 10 steps: it failed with KeyError"):
        grpo(tmp_path / "broken", "stages.grpo.steps=12", rewards=[PythonReward("broken", lambda **given: given["x"])])


@pytest.mark.release
def test_a_reward_that_a_recipe_names_is_imported_only_to_train_by_that_recipe(grpo, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "theirs.py").write_text("def one(completions, **_):\n    return [1] * len(completions)\n")
    grpo("run", "stages.grpo.rewards.one.function=theirs:one", "stages.grpo.rewards.one.weight=0.5")
    for record in tiny.log(tmp_path / "run", "grpo"):
        assert record["reward"] == pytest.approx(record["reward/mask"] + 0.5)
    del sys.modules["theirs"]
    Detector.load("run")
    train(tiny.RECIPE, corpus, "child", init="run", overrides=SHORT)
    assert "theirs" not in sys.modules


class Stopper(Callback):
    def __init__(self, *at):
        self.at, self.events = at, []

    def note(self, *event):
        self.events.append(event)
        return event == self.at

    def on_start(self, run, recipe):
        self.note("start", recipe["stages"]["grpo"]["steps"])

    def on_step(self, stage, step, metrics):
        return self.note("step", step)

    def on_validation(self, stage, step, scores):
        return self.note("validation", step)

    def on_rollouts(self, stage, step, picture, rows):
        return self.note("rollouts", step)

    def on_end(self, error):
        self.note("end", error)


def test_a_callback_stops_a_run_at_its_step_and_the_run_goes_on_to_the_same_bits(grpo, tmp_path):
    whole = Stopper()
    assert grpo(tmp_path / "whole", callbacks=[whole])["stopped"] is None
    validation = [[("rollouts", step), ("validation", step)] for step in (0, 2, 4)]
    steps = [("step", step) for step in range(1, 5)]
    assert whole.events == [
        ("start", 4),
        *validation[0],
        *steps[:2],
        *validation[1],
        *steps[2:],
        *validation[2],
        ("end", None),
    ]
    for at, saved in ((("validation", 0), []), (("step", 1), [1]), (("rollouts", 2), [2])):
        result = grpo(tmp_path / "run", callbacks=[Stopper(*at)])
        assert (result["stopped"], result["stages"], tiny.saved_steps(tmp_path / "run", "grpo")[-1:]) == (
            "grpo",
            {},
            saved,
        )
    Detector.load(tmp_path / "run")
    grpo(tmp_path / "run")
    assert tiny.outputs(tmp_path / "run") == tiny.outputs(tmp_path / "whole")

    page = (tmp_path / "run" / "run.html").read_text()
    assert "grpo, step 4" in page
    assert f"reward <b>{tiny.log(tmp_path / 'run', 'grpo')[-1]['reward']:.4g}</b>" in page


@pytest.mark.release
def test_weights_and_biases_offline(corpus, parent, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_X_DISABLE_STATS": "true"}
    offline |= {"WANDB_X_DISABLE_META": "true", "HOME": str(tmp_path), "JAX_NUM_CPU_DEVICES": "4"}
    command = ["train", tiny.RECIPE, "--data", corpus, "--init", parent, "-o", "run", "--wandb", "change", *SHORT]
    subprocess.run([*tiny.QUAKECD, *command], cwd=tmp_path, env=os.environ | offline, check=True)
    (logged,) = tmp_path.glob(f"wandb/offline-run-*-{json.loads((tmp_path / 'run/wandb.json').read_text())['id']}")
    records = next(logged.glob("*.wandb")).read_bytes()
    assert all(key in records for key in (b"grpo/reward/mask", b"grpo/validation/f1", b"learning_rate"))
    assert len(list(logged.glob("files/media/images/grpo/rollouts_*.png"))) == 3
    traces = [[row[3] for row in json.loads(path.read_text())["data"]] for path in logged.rglob("traces_*.table.json")]
    rows = json.loads((tmp_path / "run/rollouts/grpo-4.json").read_text())["rows"]
    assert [rollout["trace"] for row in rows for rollout in row] in traces
