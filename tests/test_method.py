"""All four stages in turn, each alone, and stopped and resumed."""

import fcntl
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import grpo_loop
import jax
import numpy as np
import own_objective
import pytest
import tiny
from boundary_reward import BOUNDARY, boundary_f1
from PIL import Image
from tensorboardX.proto.event_pb2 import Event
from typer.testing import CliRunner

import toys
from quakecd.cli.main import app
from quakecd.data.corpus.storage import Corpus
from quakecd.train import Detector, InputError, Rollout, load_policy, save_policy, train
from quakecd.train.stages import sft
from quakecd.train.training.monitor import Monitor, console

pytestmark = pytest.mark.slow

PROFILED = ["stages.sft.profile=[2, 3]"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return tiny.corpus(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def trained(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "whole run"
    with console.capture() as said:
        result = train(tiny.RECIPE, corpus, folder, overrides=PROFILED, rewards=[BOUNDARY])
    return folder, result, said.get()


@pytest.fixture
def run(trained):
    return trained[0]


def test_each_stage_reports_what_it_measured(trained):
    run, result, said = trained
    assert tuple(result["stages"]) == tiny.STAGES
    assert "training traces are the template's" in said
    lines = [json.loads(line) for line in (run / "stages/02-preferences/preferences.jsonl").read_text().splitlines()]
    assert lines[0]["format"] == 1
    assert sum(pair["split"] == "train" for pair in lines[1:]) == result["stages"]["preferences"]["pairs"]
    hard = [pair["tile"] for pair in lines[1:] if (pair["chosen_rank"], pair["rejected_rank"]) == ("truth", "negative")]
    assert len(hard) == len(set(hard)) == 5 + 6  # The RL subset and validation, though 4 divides neither.
    reported = {"accuracy/truth>negative", "accuracy_on_other_images/truth>negative", "length_correlation"}
    assert reported <= result["stages"]["reward"].keys()


def test_the_logs_hold_each_part_of_the_reward(run):
    for record in tiny.log(run, "grpo"):
        parts = record["reward/mask"] + 0.1 * record["reward/trace"] + 0.25 * record["reward/boundary"]
        assert record["reward"] == pytest.approx(parts, abs=1e-5)
        assert min(record[key] for key in ("entropy", "trace_length", "tokens_per_second", "reward/trace")) > 0
    assert max(record["reward/boundary"] for record in tiny.log(run, "grpo")) > 0

    content, scalars = next((run / "tensorboard" / "grpo").glob("events.*")).read_bytes(), {}
    while content:
        size = int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        scalars |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    assert scalars["train/kl", 12] == pytest.approx(record["kl"])
    assert ("rollouts", 12) in scalars
    assert Image.open(run / "rollouts" / "grpo-12.png").width == 7 * 68
    assert list((run / "tensorboard" / "sft").rglob("*.xplane.pb"))


def test_the_best_checkpoint_is_kept_beside_the_last(trained):
    run, result, _ = trained
    best = max(tiny.log(run, "grpo", "validation")[1:], key=lambda record: (record["f1"], record["step"]))
    assert (result["stages"]["grpo"]["chosen_step"], result["stages"]["grpo"]["f1"]) == (best["step"], best["f1"])
    assert tiny.saved_steps(run, "grpo") == sorted({best["step"], 12})


def test_every_stage_that_trains_is_validated_before_its_first_step_and_on_free_samples(trained):
    run, result, _ = trained
    starts = {name: tiny.log(run, name, "validation")[0] for name in ("sft", "reward", "grpo")}
    for name, start in starts.items():
        assert start["step"] == 0
        assert {*result["stages"][name]["start"].items()} == {
            item for item in start.items() if item[0] not in ("stage", "step", "split", "seconds")
        }
    assert (starts["sft"]["valid_share"], starts["sft"]["free_valid_share"]) == (1, 0)
    assert starts["grpo"]["reward"] == result["stages"]["sft"]["reward"]


def test_predict_returns_the_trace(corpus, run, tmp_path):
    dates = [str(corpus.parent / "scenes" / "val" / date / "00000.png") for date in "AB"]
    CliRunner().invoke(app, ["predict", *dates, "-o", str(tmp_path / "x.png"), "--model", str(run)])
    windows = [json.loads(line) for line in (tmp_path / "x.traces.jsonl").read_text().splitlines()]
    assert [window["status"] for window in windows] == ["VALID"] * 4
    assert all(window["trace"].startswith(("Overall", "As a whole")) for window in windows)


def test_stages_alone_each_from_the_last_ones_output_give_the_same_bits(corpus, run, tmp_path):
    start = shutil.copytree(run, tmp_path / "sft", ignore=shutil.ignore_patterns("0[234]-*"))
    for name in tiny.STAGES[1:]:
        rewards = [BOUNDARY] * (name == "grpo")
        train(tiny.RECIPE, corpus, tmp_path / name, init=start, overrides=tiny.only(name), rewards=rewards)
        start = tmp_path / name
        alone = {key: value for key, value in tiny.outputs(start).items() if value}
        assert len(alone) > 1
        assert alone.items() <= tiny.outputs(run).items()
    assert Detector.load(tmp_path / "reward")(*np.zeros((2, 8, 8, 3), np.uint8)).answered.all()


def test_sigterm_saves_and_exits_in_every_stage_and_the_same_call_ends_with_the_same_bits(
    corpus, run, tmp_path, monkeypatch
):
    stepped, stops = Monitor.stepped, {"sft": 25, "preferences": 1, "reward": 1, "grpo": 5}

    def interrupt(monitor, step, *rest):
        stepped(monitor, step, *rest)
        if stops[monitor._name] == step:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Monitor, "stepped", interrupt)
    for name in tiny.STAGES:
        with pytest.raises(SystemExit, match="143"):
            train(tiny.RECIPE, corpus, tmp_path, rewards=[BOUNDARY])
        assert not list(tmp_path.glob(f"stages/*-{name}/result.json"))
        assert stops[name] <= tiny.log(tmp_path, name)[-1]["step"] <= stops[name] + 2
    train(tiny.RECIPE, corpus, tmp_path, rewards=[BOUNDARY])
    assert tiny.outputs(tmp_path) == tiny.outputs(run)
    assert (signal.getsignal(signal.SIGTERM), logging.getLogger("absl").filters) == (signal.SIG_DFL, [])


def test_a_finished_run_returns_at_once_even_on_another_mesh(corpus, trained):
    assert (
        train(
            tiny.RECIPE, corpus, trained[0], overrides=["mesh.fsdp=2", "compute.tokens_per_pass=2"], rewards=[BOUNDARY]
        )
        == trained[1]
    )


def test_a_changed_recipe_reward_or_corpus_or_a_second_run_is_refused_with_the_difference(corpus, run, tmp_path):
    with pytest.raises(
        ValueError, match=r"stages.grpo.kl was 0.04, and is 0.1\n  rewards.boundary was 0.25, and is unset"
    ):
        train(tiny.RECIPE, corpus, run, overrides=["stages.grpo.kl=0.1"])
    with pytest.raises(ValueError, match=r"(?s)other data.*corpus.fingerprint was"):
        train(tiny.RECIPE, tiny.corpus(tmp_path, seed=1), run, rewards=[BOUNDARY])
    with (run / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(ValueError, match="Another run is using"):
            train(tiny.RECIPE, corpus, run, rewards=[BOUNDARY])
    with pytest.raises(ValueError, match="checkpoints cannot be read"):
        train(tiny.RECIPE, corpus, tmp_path / "run[1]")
    with pytest.raises(ValueError, match="is not a run"):
        train(tiny.RECIPE, corpus, tmp_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (tiny.only("preferences"), "needs a policy that writes traces"),
        (tiny.only("sft", "reward"), "needs preferences"),
        (tiny.only("sft", "grpo"), "set stages.grpo.mu=0"),
        (["stages.reward.start=base"], "began from scratch"),
        (["mesh.tensor=4"], "mesh.tensor is 4, .* as these do: 1, 2"),
        (["stages.grpo.batch=6"], "multiple of 4, such as 4 or 8"),
        (["dialect.window=32"], "has windows of 64 px"),
    ],
)
def test_a_run_that_cannot_work_is_refused_at_the_start_and_leaves_nothing(overrides, message, corpus, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(tiny.RECIPE, corpus, tmp_path / "run", overrides=overrides)
    assert not list(tmp_path.iterdir())


def test_a_loss_that_is_not_finite_stops_the_run_with_the_last_good_checkpoint_intact(corpus, tmp_path, monkeypatch):
    build = sft._step

    def poisoned(stage, optimizer):
        step, calls = build(stage, optimizer), iter(range(1, 99))

        def take(learner, *rest):
            if next(calls) == 5:
                learner = jax.tree.map(lambda array: array * np.nan if array.ndim else array, learner)
            return step(learner, *rest)

        return take

    monkeypatch.setattr(sft, "_step", poisoned)
    with pytest.raises(ValueError, match="diverged at step 5 of stage sft"):
        train(tiny.RECIPE, corpus, tmp_path, overrides=["save_seconds=0"])
    assert tiny.saved_steps(tmp_path, "sft") == [3, 4]
    assert Detector.load(tmp_path)(*np.zeros((2, 8, 8, 3), np.uint8)).answered.all()


def test_the_boundary_example_by_hand():
    true, near, far = np.zeros((3, 64, 64), bool)
    true[8:24, 8:24] = near[10:26, 8:24] = far[40:56, 40:56] = True
    assert [
        boundary_f1(Rollout(mask, true, 0, None, None, np.ones_like(true))) for mask in (true, near, far, true & far)
    ] == [1, 1, 0, 0]


def test_the_plain_loop_example_learns_its_mask():
    script = Path(__file__).parents[1] / "examples" / "plain_loop.py"
    last = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout.splitlines()[-1]
    assert float(last.split()[4]) > 0.95
    assert last.split()[5] in ("<seg><Q1000>|<FG></seg>", "<seg><Q1000>|<Q1111></seg>")


def test_the_grpo_example_runs_on_a_runs_policy(corpus, run, capsys):
    grpo_loop.main(str(corpus), str(run), "3")
    *steps, before, after = capsys.readouterr().out.splitlines()
    assert [0 <= float(line.split()[-1]) <= 1 for line in (*steps, before, after)] == [True] * 5
    assert len({line.split()[-1] for line in steps}) > 1


def test_the_objective_example_saves_a_model_that_the_commands_take(corpus, run, tmp_path, capsys):
    own_objective.main(str(corpus), str(saved := tmp_path / "saved"), str(run), "2")
    assert 0 <= float(capsys.readouterr().out.split()[-1]) <= 1
    (before, _), (after, tokenizer) = load_policy(run), load_policy(saved)
    assert all(name.startswith("model.language_model") for name in toys.changed(before, after) or ["nothing"])
    assert Detector.load(saved)(*np.zeros((2, 8, 8, 3), np.uint8)).answered.all()
    assert CliRunner().invoke(app, ["export", str(saved), "-o", str(tmp_path / "export")]).exit_code == 0
    assert not toys.changed(after, load_policy(tmp_path / "export")[0])
    with pytest.raises(InputError, match="already exists"):
        save_policy(after, tokenizer, saved)


def test_grpo_that_does_only_harm_hands_on_its_start_and_the_ground_that_it_trained_on(
    corpus, run, tmp_path, monkeypatch
):
    scores = iter([0.5, 0.4])
    monkeypatch.setattr(
        "quakecd.train.training.validation.answer_scores",
        lambda *_, **__: dict.fromkeys(["f1", "reward"], next(scores)),
    )
    overrides = [*tiny.only("grpo"), "stages.grpo.steps=2", "stages.grpo.keep_start=true", "stages.grpo.mu=0"]
    overrides += ["stages.grpo.entropy_coef=0.1"]  # So that groups whose rewards tie move the weights too.
    result = train(tiny.RECIPE, corpus, tmp_path / "run", init=run, overrides=overrides)
    assert result["stages"]["grpo"]["f1"] == 0.5
    assert all(record["gradient_norm"] > 0 for record in tiny.log(tmp_path / "run", "grpo"))
    (start, _), (kept, tokenizer) = load_policy(run), load_policy(tmp_path / "run")
    assert not toys.changed(start, kept)
    save_policy(kept, tokenizer, tmp_path / "saved")
    arguments = [
        "evaluate",
        corpus,
        "--split",
        "all",
        "--model",
        tmp_path / "saved",
        "-o",
        tmp_path / "report",
        "--json",
    ]
    scored = json.loads(CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout)
    assert (scored["left_out"], scored["images"]) == (len(Corpus(corpus).training("all")), 2)
