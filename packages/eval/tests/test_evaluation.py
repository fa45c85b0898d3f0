import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

from made_up import SIDE, StandIn, boxes, loader, whiteness, write_answers, write_scene
from quakecd.codec import Status
from quakecd.data.corpus.building import build_corpus
from quakecd.data.errors import InputError
from quakecd.data.io.pairs import Pair
from quakecd.data.io.rasters import write_mask
from quakecd.data.io.windows import cut, grid
from quakecd.eval.objects import Objects, recall_by_size
from quakecd.eval.oracle import oracle_of_files
from quakecd.eval.report import evaluate_files
from quakecd.eval.representations import Flat, Quadtree
from quakecd.eval.scoring import score_files
from quakecd.maps.detection import detect
from quakecd.maps.prediction import Prediction

WIDE, SMALL = (64, 150), (40, 40)


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    """In `wide`, 400 pixels are found, 200 missed and 100 false. In `small`, 16 are found."""
    monkeypatch.chdir(tmp_path)
    true, predicted = boxes(WIDE, (0, 50, 20, 80)), boxes(WIDE, (0, 50, 20, 70), (50, 140, 60, 150))
    write_scene(Path("set/test"), "wide", true, predicted)
    write_scene(Path("set/test"), "small", *[boxes(SMALL, (0, 0, 4, 4))] * 2)
    write_scene(Path("set/val"), "small", boxes(SMALL, (0, 0, 8, 8)), boxes(SMALL))


def evaluate(data="set", **options):
    shutil.rmtree("report", ignore_errors=True)
    return evaluate_files(Path(data), Path("report"), **options)


def test_windows_scenes_and_cases_by_hand():
    result = evaluate(load=loader(representation=Quadtree()))
    (method,) = result["methods"]
    assert (result["split"], method["scenes"]["images"], method["tiles"]["images"]) == ("test", 2, 4)
    assert result["accumulated"] == method["tiles"]["accumulated"]
    assert (result["accumulated"]["precision"], result["accumulated"]["recall"]) == (416 / 516, 416 / 616)
    assert result["per_image"]["recall"] == pytest.approx((2 / 3 + 1) / 2)
    assert method["tiles"]["per_image"]["recall"] == pytest.approx((1 + 6 / 16 + 0 + 1) / 4)
    assert method["tiles"]["oracle"]["accumulated"]["precision"] == 616 / (24 * 32 + 64)
    assert [(size["objects"], size["recall"]) for size in method["objects"][:3]] == [(1, 1), (0, None), (1, 2 / 3)]
    assert result["worst"] == ["set/test/wide@0,64", "set/test/wide@0,128"]
    assert result["best"] == ["set/test/wide@0,0", "set/test/small@0,0"]  # Not wide@0,64, which is among the worst.
    assert Path(result.pop("answers")).exists()
    assert json.loads(Path(result.pop("json")).read_text()) | {"page": "report/report.html"} == result


def test_it_equals_predicting_then_scoring_though_windows_fail_and_labels_have_holes():
    def by_brightness(pairs):
        """It reads unlabelled ground too, so it would answer otherwise if that were blacked out."""
        fails = (pairs[:, 1, 55, 15] == 255).all(-1)
        masks = whiteness(pairs).mask & (pairs[:, :1, 0, 0, :1] > 0) & ~fails[:, None, None]
        return Prediction(mask=masks, status=np.where(fails, Status.TRUNCATED, 0), trace=[""] * len(pairs))

    holed = boxes(SMALL, (10, 10, 30, 30))
    write_scene(Path("set/test"), "holed", holed, np.roll(holed, 5, 0), known=~boxes(SMALL, (0, 0, 12, 12)))
    Path("masks").mkdir()
    for path in Path("set/test/A").iterdir():
        found = detect(StandIn(by_brightness), Pair.find(path, Path("set/test/B", path.name)).cutouts(SIDE))
        write_mask(Path("masks", path.name), found.change, found.answered)
    scores = score_files(Path("masks"), Path("set/test/label"))
    result = evaluate(load=loader(by_brightness), predictions=["masks"])
    assert scores.items() <= result["methods"][0]["scenes"].items()
    assert (result["accumulated"], result["per_image"]) == (scores["accumulated"], scores["per_image"])
    assert scores.items() <= result["methods"][1]["scenes"].items()
    assert scores["accumulated"]["precision"] == (416 + 300) / (416 + 400)
    assert [method["statuses"] and method["statuses"]["TRUNCATED"] for method in result["methods"]] == [1, None]


def test_a_corpus_scores_as_its_sources_do_and_by_source():
    write_scene(Path("other/test"), "small", boxes(SMALL, (0, 0, 2, 2)), boxes(SMALL, (0, 0, 2, 4)))
    build_corpus([Path("set"), Path("other")], Path("corpus"), side=SIDE)
    for source in ("set", "other"):
        shutil.copytree(f"{source}/test/predicted", f"masks/{source}")
    model, masks = evaluate("corpus", load=loader(), predictions=["masks"])["methods"]
    assert model["sources"] == masks["sources"]
    assert model["sources"]["set"] == evaluate(load=loader())["methods"][0]["sources"]["set"]
    assert model["sources"]["other"]["tiles"]["accumulated"]["precision"] == 0.5
    for data, split, windows in (("corpus", None, 6), ("corpus", "test", 5), ("set", "test", 2), ("set", None, 3)):
        assert oracle_of_files([Path(data)], Quadtree(), split=split)["images"] == windows
    with pytest.raises(InputError, match="named for its source"):
        evaluate("corpus", predictions=["set/test/predicted"])
    for shape in ((39, 40), (80, 80)):
        write_mask(Path("masks/other/small.png"), boxes(shape))
        with pytest.raises(InputError, match="not the size of other/test/small"):
            evaluate("corpus", predictions=["masks"])


def test_raw_answers_are_decoded_and_normalised_by_their_own_representation():
    rows = ["others *16"] * 15
    write_answers(Path("flat.jsonl"), {"SMALL.png": "<seg>" + "\n".join(["change *1| others *15", *rows]) + "</seg>"})
    write_answers(Path("tree.jsonl"), {"val/small@0,0": "<think>One.</think><seg><Q1000><Q1000><FG></seg>", "x": ""})
    flat, tree = evaluate(split="val", predictions=["flat.jsonl@flat", "tree.jsonl@leaf8"])["methods"]
    assert (flat["tiles"]["accumulated"]["precision"], flat["tiles"]["normalised"]["accumulated"]["f1"]) == (0.25, 1)
    assert (flat["statuses"]["VALID"], flat["traces"], flat["representation"]) == (1, None, Flat().name)
    assert (tree["tiles"]["accumulated"]["f1"], tree["statuses"]["DIMENSION_MISMATCH"]) == (1, 1)
    assert tree["traces"] == {"written": 1, "claims": {}, "agreement": None, "reranker": None}


def test_the_reranker_gets_each_windows_own_reference_and_then_anothers():
    def rerank(references, traces):
        return np.array(
            [float(("one region" in said) == (true == "one")) for said, true in zip(references, traces, strict=True)]
        )

    def predict(pairs):
        return whiteness(pairs)._replace(trace=["one" if white.any() else "" for white in whiteness(pairs).mask])

    rerank.name = "fake"
    write_scene(Path("set/val"), "small", *[boxes(SMALL, (0, 0, 8, 8))] * 2)
    write_scene(Path("set/val"), "still", *[boxes(SMALL)] * 2)
    traces = evaluate(split="val", load=loader(predict), rerank=rerank)["methods"][0]["traces"]
    assert (traces["written"], traces["reranker"]) == (1, {"score": 1, "mismatched": 0})


@pytest.mark.parametrize("density", [0, 0.2, 0.4, 1])
def test_objects_are_whole_across_window_borders_and_never_across_scenes(density):
    true, predicted = np.random.default_rng(0).random((2, 50, 70)) < np.array([density, 0.5])[:, None, None]
    objects = Objects()
    for scene in range(2):
        for window in grid(true.shape, 16):
            objects.add((scene, window[0].start, window[1].start), cut(true, window), [cut(predicted, window)])
    whole, count = ndimage.label(true, np.ones((3, 3)))
    sizes, hits = (ndimage.sum_labels(mask, whole, range(1, count + 1)) for mask in (true, predicted))
    for row in recall_by_size(*objects.joined().T):
        within = (sizes >= row["least_pixels"]) & (sizes <= (row["most_pixels"] or np.inf))
        assert row["objects"] == 2 * within.sum()
        if within.any():
            assert row["recall"] == pytest.approx(hits[within].sum() / sizes[within].sum())
            assert row["found"] == pytest.approx(np.mean(hits[within] / sizes[within] >= 0.5))


def test_data_that_is_not_divided_is_scored_whole_and_test_is_never_guessed():
    shutil.move("set/test", "plain")
    assert evaluate("plain", load=loader())["split"] == "all"
    shutil.move("plain", "set/train")
    with pytest.raises(InputError, match=r"no test split\. Give --split train or val or all"):
        evaluate(load=loader())
    assert evaluate(split="Validation", load=loader())["images"] == 1


@pytest.mark.parametrize(
    ("prediction", "text", "message"),
    [
        ("set/val/predicted", "", "set/test/wide: none"),
        ("a.jsonl@flat", '{"id": "val/small", "answer": ""}', "set/test/small: none"),
        ("set/test/predicted@leaf3", "", "leaf must be one of"),
        ("set/test/predicted@tree", "", "'tree' is no representation"),
        ("nowhere", "", "nowhere does not exist"),
        ("a.jsonl", "", "name its representation"),
        ("a.jsonl@flat", '\n{"id": "wide"}', "line 2: answer Field required"),
        ("a.jsonl@flat", '{"id": "a", "answer": "x"}\n{"id": "a@0,0", "answer": "y"}', "already has another answer"),
        ("a.jsonl@flat", '{"id": "small", "answer": ""}\n{"id": "wide@0,64", "answer": ""}', 'for "wide@0,0"'),
    ],
)
def test_bad_predictions_are_named_and_leave_nothing(prediction, text, message):
    Path("a.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        evaluate(predictions=[prediction])
    assert sorted(path.name for path in Path().iterdir()) == ["a.jsonl", "set"]


def test_a_mask_of_another_size_or_a_scene_with_a_file_missing_is_refused():
    write_mask(Path("set/test/predicted/small.png"), boxes((41, 40)))
    with pytest.raises(InputError, match="41 x 40, which is not the size of set/test/small, 40 x 40"):
        evaluate(predictions=["set/test/predicted"])
    Path("set/test/label/wide.png").unlink()
    with pytest.raises(InputError, match="no label"):
        evaluate(load=loader())


def test_no_report_is_overwritten_and_the_model_is_not_loaded_in_vain():
    Path("scores.json").write_text("mine")
    with pytest.raises(InputError, match=r"scores\.json already exists"):
        evaluate_files(Path("set"), Path("scores.html"), load=lambda: pytest.fail("loaded"))
    evaluate_files(Path("set"), Path("v1.2.html"), load=loader())
    assert sorted(path.name for path in Path().iterdir()) == [
        "scores.json",
        "set",
        "v1.2.answers.jsonl",
        "v1.2.html",
        "v1.2.json",
    ]
