from pathlib import Path

import numpy as np
import pytest

from made_up import boxes
from quakecd.codec import Status
from quakecd.data.errors import InputError
from quakecd.data.io.labels import Label
from quakecd.data.io.rasters import write_mask
from quakecd.eval.oracle import oracle_of_files, oracles
from quakecd.eval.representations import Flat, Pixels, Quadtree, representation_named


def test_the_oracle_does_not_count_padding():
    change = np.zeros((260, 257), bool)
    change[0, 0] = change[-1, -1] = True
    scores = oracles([Label(change, np.ones_like(change))], [Quadtree()])[Quadtree()]["accumulated"]
    assert (scores["precision"], scores["recall"]) == (2 / (64 + 4), 1)


def test_any_pixel_sets_a_flat_cell_and_each_word_sign_and_digit_is_a_token():
    mask, tokens = Flat().round_trip(boxes((256, 256), (17, 40, 18, 49)))
    np.testing.assert_array_equal(mask, boxes((256, 256), (16, 32, 32, 64)))
    assert tokens == 15 * len(["others", "*", "1", "6"]) + 12 + 15 + 2  # Empty rows, the other one, newlines, tags.


@pytest.mark.parametrize(
    ("text", "status", "cells"),
    [
        ("A change. <seg>others *1| change *1\r\nchange*2</seg>", Status.VALID, [[0, 1], [1, 1]]),
        ("<seg>change|others\nothers *2</seg>", Status.VALID, [[1, 0], [0, 0]]),
        ("<seg>change *12</seg>", Status.DIMENSION_MISMATCH, [[1, 1], [0, 0]]),
        ("<seg>change *2\nroad *2</seg>", Status.GRAMMAR_FAILURE, [[0, 0], [0, 0]]),
        ("<seg>change *2\nchange *2", Status.TRUNCATED, [[0, 0], [0, 0]]),
    ],
)
def test_flat_text_is_repaired_and_refused_as_quadtree_text_is(text, status, cells):
    mask, found = Flat().read(text, 32)
    assert (found, mask[::16, ::16].tolist()) == (status, cells)


@pytest.mark.parametrize("each", [Pixels(), Flat(), Quadtree(), Quadtree(32, True), Quadtree(4, True, 0.25)])
def test_a_representation_is_found_by_its_name(each):
    assert representation_named(each.name) == each


def test_the_flat_oracle_has_the_quadtree_beside_it(tmp_path):
    write_mask(tmp_path / "label.png", boxes((32, 32), (0, 0, 4, 8)))
    result = oracle_of_files([tmp_path], Quadtree(), flat=True)
    assert result["accumulated"]["precision"] == 1 / 8
    assert {row["representation"]: row["accumulated"]["precision"] for row in result["fidelity"]} == {
        "leaf8": 1 / 2,
        "flat": 1 / 8,
    }


def test_the_plot_compares_every_leaf_size(tmp_path, monkeypatch):
    def pooled(self, mask):  # The codec's own tests cover each leaf size; here they would only cost compilations.
        leaves = mask.reshape(-1, self.leaf, len(mask) // self.leaf, self.leaf).any((1, 3))
        return leaves.repeat(self.leaf, 0).repeat(self.leaf, 1), leaves.size

    monkeypatch.setattr(Quadtree, "round_trip", pooled)
    write_mask(tmp_path / "label.png", boxes((32, 32), (0, 0, 1, 1)))
    rows = oracle_of_files([tmp_path], Quadtree(4, compact=True), plot=tmp_path / "plot.svg")["fidelity"]
    expected = {f"leaf{leaf}{more}": leaf**-2 for leaf in (1, 2, 4, 8, 16, 32) for more in ("", "-compact")}
    assert {row["representation"]: row["accumulated"]["precision"] for row in rows} == expected | {"flat": 16**-2}
    assert "quadtree, compact" in (tmp_path / "plot.svg").read_text()
    for name, message in (("plot.svg", "already exists"), ("plot.txt", r"End it in \.png")):
        with pytest.raises(InputError, match=message):
            oracle_of_files([tmp_path], Quadtree(), plot=Path(tmp_path, name))


@pytest.mark.slow
def test_the_oracle_of_six_thousand_real_masks(real_data):
    scores = oracle_of_files(sorted(real_data.glob("predictions/cgnet-*.zip")), Quadtree())["accumulated"]
    assert [round(100 * scores[name], 2) for name in ("precision", "recall", "f1")] == [84.22, 100, 91.43]
