import json

import numpy as np
import pytest
import rasterio

from quakecd.codec import Codec, Status
from quakecd.data.errors import InputError
from quakecd.data.labels import Label, read_label
from quakecd.data.rasters import write_image, write_mask
from quakecd.eval.folders import predict_files
from quakecd.eval.metrics import Counts, summarise
from quakecd.eval.oracle import oracle, oracle_of_files
from quakecd.eval.scoring import score_files
from quakecd.eval.windows import Windows, detect_scene


def differences(pairs):
    return Windows((pairs[:, 0] != pairs[:, 1]).any(-1), np.zeros(len(pairs), int), [""] * len(pairs))


def detect(before, after):
    return detect_scene(differences, before, after, 256)


def test_scores_by_hand():
    scores = summarise([Counts(6, 2, 4), Counts(0, 0, 0), Counts(0, 2, 0), Counts(0, 0, 2)])
    assert scores["accumulated"] == pytest.approx({"precision": 0.6, "recall": 0.5, "f1": 12 / 22, "iou": 6 / 16})
    assert scores["per_image"]["f1"] == pytest.approx((2 / 3 + 1) / 4)
    assert scores["per_changed_image"]["precision"] == pytest.approx(0.75 / 2)
    assert scores["false_alarm_rate"] == 0.5


def test_counts_do_not_overflow_and_nothing_over_nothing_is_zero():
    assert summarise([Counts(2**31 - 1, 2**31 - 1, 0)] * 3)["accumulated"]["precision"] == 0.5
    assert summarise([Counts(0, 0, 0)])["accumulated"]["f1"] == 0


@pytest.mark.parametrize("shape", [(1, 1), (255, 257), (256, 256), (600, 1), (257, 600)])
def test_every_pixel_of_any_size_is_predicted_in_its_place(shape):
    after = np.random.default_rng(0).integers(0, 2, (*shape, 3), np.uint8)
    detection = detect(np.zeros_like(after), after)
    np.testing.assert_array_equal(detection.change, after.any(-1))
    assert detection.answered.all()
    assert detection.status.shape == (-(-shape[0] // 256), -(-shape[1] // 256))


def test_a_failed_window_is_nodata_in_the_map_and_no_change_in_the_score(tmp_path):
    def second_fails(pairs):
        masks = np.arange(2)[:, None, None] == np.zeros((32, 32))
        return Windows(masks, np.array([Status.VALID, Status.TRUNCATED]), ["All new.", 'Cut "off\n'])

    write_image(tmp_path / "image.png", np.ones((32, 64, 3), np.uint8))
    write_mask(tmp_path / "label.png", np.ones((32, 64), bool))
    paths = [tmp_path / name for name in ("image.png", "image.png", "mask.png")]
    result = predict_files(lambda: lambda *pair: detect_scene(second_fails, *pair, 32), *paths)
    assert result["windows"]["TRUNCATED"] == 1
    second = json.loads((tmp_path / "mask.traces.jsonl").read_text().splitlines()[1])
    assert second == {"top": 0, "left": 32, "status": "TRUNCATED", "trace": 'Cut "off\n'}
    assert read_label(tmp_path / "mask.png").known.mean() == 0.5
    assert score_files(tmp_path / "mask.png", tmp_path / "label.png")["accumulated"]["recall"] == 0.5


def test_a_mask_keeps_its_georeference_and_missing_imagery_is_not_change(tmp_path):
    place = {"crs": "EPSG:4326", "transform": rasterio.Affine(1e-5, 0, 2, 0, -1e-5, 48)}
    for date in (0, 1):
        bands = np.full((3, 20, 30), 9, np.uint8)
        bands[:, :5], bands[:, 15:] = 9 * date, 9 + date
        (tmp_path / str(date)).mkdir()
        with rasterio.open(
            tmp_path / f"{date}/x.tif", "w", "GTiff", 30, 20, 3, dtype="uint8", nodata=0, **place
        ) as file:
            file.write(bands)
    predict_files(lambda: detect, tmp_path / "0", tmp_path / "1", tmp_path / "out")
    with rasterio.open(tmp_path / "out/x.tif") as mask:
        assert (mask.crs, mask.transform) == (place["crs"], place["transform"])
        assert mask.read(1)[:, 0].tolist() == [mask.nodata] * 5 + [0] * 10 + [255] * 5


def test_a_bad_pair_leaves_no_partial_output(tmp_path):
    for name, width in (("a/1.png", 8), ("a/2.png", 8), ("b/1.png", 8), ("b/2.png", 9)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_image(tmp_path / name, np.ones((8, width, 3), np.uint8))
    with pytest.raises(InputError, match=r"2\.png is 8 x 9"):
        predict_files(lambda: detect, tmp_path / "a", tmp_path / "b", tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_the_oracle_does_not_count_padding():
    change = np.zeros((260, 257), bool)
    change[0, 0] = change[-1, -1] = True
    scores = oracle([Label(change, np.ones_like(change))], Codec(256, 256))["accumulated"]
    assert (scores["precision"], scores["recall"]) == (2 / (64 + 4), 1)


@pytest.mark.parametrize(
    ("method", "expected"), [("bit", [89.46, 94.34, 91.83]), ("changeformer", [93.6, 92.49, 93.04])]
)
def test_published_predictions_get_their_known_scores(real_data, method, expected):
    scores = score_files(real_data / "predictions/levir-test" / method, real_data / "levir/test/label")["accumulated"]
    assert [round(100 * scores[name], 2) for name in ("precision", "recall", "f1")] == expected


def test_the_oracle_of_six_thousand_real_masks(real_data):
    scores = oracle_of_files(sorted(real_data.glob("predictions/cgnet-*.zip")), Codec(256, 256))["accumulated"]
    assert [round(100 * scores[name], 2) for name in ("precision", "recall", "f1")] == [84.22, 100, 91.43]
