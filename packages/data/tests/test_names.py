import pytest

from quakecd.data.errors import InputError
from quakecd.data.io.names import match_by_name, match_dates


def test_names_match_across_case_and_extension_and_faults_are_listed_together(tmp_path):
    for name in ("a/One.JPG", "a/.DS_Store", "a/._One.JPG", "a/Thumbs.db", "b/one.png", "b/one.png.aux.xml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert match_by_name(tmp_path / "a", tmp_path / "b") == [(tmp_path / "a/One.JPG", tmp_path / "b/one.png")]
    (tmp_path / "a/two.png").touch()
    (tmp_path / "b/one.tif").touch()
    with pytest.raises(InputError, match=r"one: 2 files.*\n.*two: no files"):
        match_by_name(tmp_path / "a", tmp_path / "b")


def test_names_match_across_unicode_normal_forms(tmp_path):
    files = tmp_path / "a" / "caf\u00e9.png", tmp_path / "b" / "cafe\u0301.png"
    for file in files:
        file.parent.mkdir()
        file.touch()
    assert match_by_name(tmp_path / "a", tmp_path / "b") == [files]


def test_single_images_are_listed_with_no_later_date(tmp_path):
    for name in ("b.tif", "a.png", "a.png.aux.xml"):
        (tmp_path / name).touch()
    assert match_dates(tmp_path, None) == [(str(tmp_path / "a.png"), None), (str(tmp_path / "b.tif"), None)]
    assert match_dates("scene_B*.tif", None) == [("scene_B*.tif", None)]
