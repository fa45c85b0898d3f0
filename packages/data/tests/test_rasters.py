import numpy as np
import pytest
import rasterio
from PIL import Image

from quakecd.data.corpus.generated import generate_scene
from quakecd.data.errors import InputError
from quakecd.data.io.files import staged
from quakecd.data.io.rasters import match_by_name, read_image, read_pair

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 48, 3), np.uint8)


def write_geotiff(path, bands=None, west=500_000, crs="EPSG:32633", **profile):
    bands = PIXELS.transpose(2, 0, 1) if bands is None else bands
    place = {"crs": crs, "transform": rasterio.Affine(0.5, 0, west, 0, -0.5, 4_000_000)}
    with rasterio.open(path, "w", count=len(bands), height=64, width=48, dtype=bands.dtype, **place, **profile) as file:
        file.write(bands)
    return path


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1"])
def test_an_image_reads_as_it_looks(mode, tmp_path):
    image = Image.fromarray(PIXELS).convert(mode)
    image.save(tmp_path / "image.png")
    np.testing.assert_array_equal(read_image(tmp_path / "image.png").pixels, image.convert("RGB"))


def test_transparent_pixels_are_missing(tmp_path):
    alpha = np.uint8(PIXELS[..., :1] > 99) * np.uint8(255)
    Image.fromarray(np.concatenate([PIXELS, alpha], -1)).save(tmp_path / "image.png")
    np.testing.assert_array_equal(read_image(tmp_path / "image.png").valid, alpha[..., 0] > 0)


@pytest.mark.parametrize("name", ["image.png", "image.jpg", "image.tif"])
def test_a_cut_off_file_is_an_error(name, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-900])
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        read_image(tmp_path / name)


@pytest.mark.parametrize("bands", [np.ones((3, 64, 48), np.uint16), np.ones((6, 64, 48), np.uint8)])
def test_other_depths_and_band_counts_are_refused_with_a_remedy(bands, tmp_path):
    with pytest.raises(InputError, match="gdal_translate"):
        read_image(write_geotiff(tmp_path / "image.tif", bands))


def test_a_raster_past_the_limit_is_refused_unread(tmp_path):
    rasterio.open(
        tmp_path / "big.tif", "w", height=40_000, width=40_000, count=1, dtype="uint8", sparse_ok=True
    ).close()
    with pytest.raises(InputError, match="over the limit"):
        read_image(tmp_path / "big.tif")


@pytest.mark.parametrize("elsewhere", [{"west": 500_001}, {"crs": "EPSG:32634"}])
def test_equal_size_is_not_the_same_ground(elsewhere, tmp_path):
    before = write_geotiff(tmp_path / "before.tif")
    assert (
        read_pair(before, write_geotiff(tmp_path / "near.tif", west=500_000.01))[1].georeference["crs"] == "EPSG:32633"
    )
    with pytest.raises(InputError, match="different grids"):
        read_pair(before, write_geotiff(tmp_path / "after.tif", **elsewhere))


def test_names_match_across_case_and_extension_and_faults_are_listed_together(tmp_path):
    for name in ("a/One.JPG", "a/.DS_Store", "a/._One.JPG", "a/Thumbs.db", "b/one.png", "b/one.png.aux.xml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert match_by_name(tmp_path / "a", tmp_path / "b") == [(tmp_path / "a/One.JPG", tmp_path / "b/one.png")]
    (tmp_path / "a/two.png").touch()
    (tmp_path / "b/one.tif").touch()
    with pytest.raises(InputError, match=r"one: 2 files.*\n.*two: no files"):
        match_by_name(tmp_path / "a", tmp_path / "b")


def test_staged_output_appears_whole_or_not_at_all(tmp_path):
    def write(fails):
        with staged(tmp_path / "deep" / "out.txt") as target:
            target.write_text("result")
            if fails:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(fails=True)
    assert not list(tmp_path.iterdir())
    write(fails=False)
    assert (tmp_path / "deep" / "out.txt").read_text() == "result"
    with pytest.raises(InputError, match="already exists"):
        write(fails=False)


def test_generated_buildings_appear_and_vanish_where_the_label_says():
    scene = generate_scene(np.random.default_rng(0))
    brighter = scene.after.sum(-1, int) - scene.before.sum(-1, int)
    brighter -= int(np.median(brighter))
    assert abs(brighter[scene.change]).mean() > 5 * abs(brighter[~scene.change]).mean()
    assert 0.05 < (brighter[scene.change] > 0).mean() < 0.95
