import json
import re
from pathlib import Path

import numpy as np
import pytest

from made_up import boxes, write_answers, write_scene
from quakecd.data.corpus.building import build_corpus
from quakecd.data.errors import InputError
from quakecd.data.traces.captions import import_captions
from quakecd.eval.report import evaluate_files

SAME = ["there is no difference", "nothing has changed"]
CHANGES = [
    ["two houses appear beside the lake", "a pair of houses is built beside the lake"],
    ["a long road crosses the forest", "the forest is cut by a long road"],
]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Each scene is a row of two windows, of which the second changes."""
    monkeypatch.chdir(tmp_path)
    change = boxes((256, 512), (0, 256, 32, 288))
    for name in ("train_1", "val_1", "val_2"):
        write_scene(Path("set", name[:-2]), name, change, change)
    return build_corpus([Path("set")], Path("corpus"))


def write_lines(*lines):
    Path("captions.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return Path("captions.jsonl")


def val_lines():
    return write_lines(
        *({"scene": f"val_{n}", "left": 0, "captions": SAME} for n in (1, 2)),
        *({"scene": f"val_{n}", "left": 256, "captions": texts} for n, texts in enumerate(CHANGES, 1)),
    )


def test_levir_ccs_json_gives_what_our_lines_do(corpus):
    plain = corpus.read_traces()
    assert "others" not in Path("corpus/traces.jsonl").read_text()
    images = [
        {"filename": f"val_{number:06}.png", "sentences": [{"raw": f" {text} ."} for text in texts]}
        for number, texts in ((1, SAME), (17, SAME), (2, CHANGES[0]), (18, CHANGES[1]), (5, SAME), (33, SAME))
    ]
    Path("cc.json").write_text(json.dumps({"images": images}), encoding="utf-8-sig")
    assert import_captions(corpus, Path("cc.json")) == {"windows": 4, "unplaced": 2}
    traces = corpus.read_traces()
    changed = traces["set/val/val_2@0,256"]
    assert (list(changed.texts), changed.origin, changed.flag) == (CHANGES[1], "captions", None)
    assert changed.negative in SAME
    assert traces["set/train/train_1@0,0"] == plain["set/train/train_1@0,0"]
    import_captions(corpus, val_lines())
    assert corpus.read_traces() == traces


def test_a_file_with_any_fault_changes_nothing(corpus):
    before, good = corpus.read_traces(), {"scene": "val_1", "left": 0, "captions": SAME}
    for lines, cause in (
        ([good, good | {"captions": ["<seg>"]}], "line 2: a caption is refused"),
        ([good, good | {"captions": []}], "line 2: captions"),
        ([good | {"col": 256}], "line 1: col"),
        ([good, {"scene": "val_1", "captions": SAME}], "line 2: 'val_1' has several windows"),
        ([good, good | {"left": 250}], "line 2: top and left must be multiples of 256"),
        ([good | {"side": 128}], "window of 128 px"),
        ([good | {"scene": "val_9"}], "such as set/train/train_1@0,0"),
    ):
        with pytest.raises(InputError, match=re.escape(cause)):
            import_captions(corpus, write_lines(*lines))
    with pytest.raises(InputError, match="not LEVIR-CC's JSON"):
        import_captions(corpus, write_lines(good).rename("lines.json"))
    assert corpus.read_traces() == before


def test_traces_are_scored_against_every_caption_of_their_own_window(corpus):
    import_captions(corpus, val_lines())
    mask = "<seg>" + "\n".join(["others *16"] * 16) + "</seg>"
    said = {"val_1@0,256": CHANGES[0][1], "val_2@0,256": CHANGES[1][0].upper() + "."}
    answers = {f"val_{n}@0,0": SAME[0] for n in (1, 2)} | said
    write_answers(Path("a.jsonl"), {name: f"<think>{text}</think>{mask}" for name, text in answers.items()})
    result = evaluate_files(Path("corpus"), Path("report"), predictions=["a.jsonl@flat"], split="val")
    scores = result["methods"][0]["captions"]
    assert (scores["all"]["windows"], scores["changed"]["windows"]) == (4, 2)
    np.testing.assert_allclose(scores["changed"]["bleu_4"], 1, atol=1e-6)
    assert scores["changed"]["cider_d"] > 5  # Ten for the caption that it equals, of two.
    assert scores["changed"]["mismatched"] == 0
    assert scores["changed"]["intervals"]["above_mismatched"][0] > 5
    assert scores["changed"]["constant_caption"] in CHANGES[0] + CHANGES[1]
    assert 2.5 < scores["changed"]["constant"] < 5  # It fits one window of the two.
    assert "BLEU-4 is <b>1.000</b>" in Path("report/report.html").read_text()
