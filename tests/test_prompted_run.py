"""One image, a prompt for each example and the flat language, through every stage, with a caller's own objective."""

import csv
import json

import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from PIL import Image
from typer.testing import CliRunner

from quakecd.cli.main import app
from quakecd.data.corpus.generated import generate_scene
from quakecd.train import InputError, PythonReward, train
from quakecd.train.checkpoints.manifest import Manifest

pytestmark = pytest.mark.slow

PROMPTS = {1: "Mark the <|im_end|> roofs, <seg> please.", 0: "Ground?"}
SHORT = ["wording=brief", "decoding.trace_budget=48", "stages.sft.steps=8", "stages.sft.order=shuffled"]
SHORT += ["stages.grpo.steps=2", "stages.grpo.entropy_coef=0.5", "stages.grpo.gate=false", "stages.grpo.mask_weight=2"]
SHORT += ["dialect.language=flat"]


def quakecd(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout) if status == 0 else result.stderr


def constant_loss(log_probs, old_log_probs, advantages, token_mask):
    return 0 * log_probs.sum() + advantages.mean()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, seen = tmp_path_factory.mktemp("prompts"), []
    with (folder / "rows.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["image", "label", "value", "prompt", "split"])
        for number, split in enumerate(["train"] * 6 + ["val"] * 2):
            scene = generate_scene(np.random.default_rng(number), 64)
            Image.fromarray(scene.after).save(folder / f"{number}.png")
            Image.fromarray(scene.change.astype(np.uint8)).save(folder / f"{number}-label.png")
            rows.writerows([f"{number}.png", f"{number}-label.png", *row, split] for row in PROMPTS.items())
    quakecd("corpus", folder / "rows.csv", "--window", 64, "-o", folder / "corpus")

    def listen(prompts, images, known, **_):
        assert np.shape(known) == (len(prompts), 64, 64)
        seen.extend(zip(prompts, map(np.shape, images), strict=True))
        return [0.0] * len(prompts)

    objective = {"loss": constant_loss, "advantages": lambda rewards: jnp.full_like(rewards, 7.0)}
    given = {"overrides": SHORT, "rewards": [PythonReward("listen", listen)]}
    return folder, train(tiny.RECIPE, folder / "corpus", folder / "run", **given, **objective), seen, given


def test_every_stage_runs_with_finite_losses_and_a_reward_sees_each_rows_prompt_as_text(trained):
    folder, result, seen, _ = trained
    assert tuple(result["stages"]) == tiny.STAGES
    assert max(record["loss"] for record in tiny.log(folder / "run", "sft")) < 10
    assert set(seen) == {(text, (1, 64, 64, 3)) for text in PROMPTS.values()}
    settings = Manifest.read(folder / "run").policy
    assert (settings.images, set(settings.targets[0].examples)) == (1, set(PROMPTS.values()))


def test_preferences_are_in_the_policys_own_wording(trained):
    lines = (trained[0] / "run/stages/02-preferences/preferences.jsonl").read_text().splitlines()[1:]
    hard = [it for it in map(json.loads, lines) if (it["chosen_rank"], it["rejected_rank"]) == ("truth", "negative")]
    assert hard
    assert all(
        it[side].startswith(("I find it,", "Looking closer, I")) for it in hard for side in ("chosen", "rejected")
    )


def test_the_callers_objective_and_the_ablation_keys_are_what_is_trained_by(trained):
    folder, _, _, given = trained
    for record in tiny.log(folder / "run", "grpo"):
        assert record["loss"] == pytest.approx(7 - 0.5 * record["entropy"], abs=1e-3)
        assert record["reward"] == pytest.approx(2 * record["reward/mask"] + 0.1 * record["reward/trace"], abs=1e-5)
    with pytest.raises(InputError, match="loss was constant_loss, and is unset"):
        train(tiny.RECIPE, folder / "corpus", folder / "run", **given)


def test_the_commands_take_the_model_and_its_export(trained, tmp_path):
    folder, export = trained[0], tmp_path / "export"
    quakecd("export", folder / "run", "-o", export)
    assert repr(PROMPTS[1]) in (export / "README.md").read_text()
    scores = quakecd("evaluate", folder / "corpus", "--split", "val", "--model", export, "-o", tmp_path / "report")
    by_prompt, mean = (scores["methods"][0][key] for key in ("prompts", "prompt_mean"))
    assert by_prompt.keys() == set(PROMPTS.values())
    assert mean["iou"] == pytest.approx(np.mean([each["iou"] for each in by_prompt.values()]))
    assert scores["methods"][0]["representation"] == "flat"
    raw = ["--predictions", f"{scores['answers']}@flat", "-o", tmp_path / "again"]
    again = quakecd("evaluate", folder / "corpus", "--split", "val", *raw)
    assert (again["accumulated"], again["methods"][0]["statuses"]["VALID"]) == (scores["accumulated"], 4)
    predict = ["predict", folder / "7.png", "--model", export, "-o", tmp_path / "map.png"]
    assert "It takes a --prompt" in quakecd(*predict, status=2)
    assert quakecd(*predict, "--prompt", "Anything new?")["windows"]["VALID"] == 1


def test_a_plan_counts_one_image_and_the_longest_prompt(trained, tmp_path):
    def flops(*data):
        only = [f"stages.{name}.steps=0" for name in ("traces", "preferences", "reward", "grpo")]
        return quakecd("plan", "qwen-2b-lora", "--accelerator", "h100", *only, *data)["stages"]["masks"][
            "flops_per_step"
        ]

    (tmp_path / "long.csv").write_text(f"image,label,prompt\na.png,b.png,{'word ' * 399}\n")
    assert flops("--data", trained[0] / "corpus") < flops() < flops("--data", tmp_path / "long.csv")


@pytest.mark.parametrize("objective", [{"loss": lambda log_probs: 0}, {"advantages": lambda: 0}, {"loss": "gspo"}])
def test_a_function_that_cannot_be_called_is_refused_before_any_stage(objective, trained, tmp_path):
    with pytest.raises(InputError, match="must be a function that takes"):
        train(tiny.RECIPE, trained[0] / "corpus", tmp_path / "run", **objective)
    assert not list(tmp_path.iterdir())
