"""Imagery on a server: little is fetched, a failure is explained, and no key is shown."""

import logging
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import rasterio

from quakecd.data.errors import InputError
from quakecd.data.io.notes import notes_on_findings, notes_on_imagery
from quakecd.data.io.options import ReadOptions, SinglePair
from quakecd.data.io.pairs import Pair
from quakecd.data.io.rasters import gdal_settings
from quakecd.data.redaction import redacted

UTM = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 6_650_000)}


def write(path, values, driver="GTiff", **profile):
    with rasterio.open(path, "w", driver, *values.shape[::-1], 1, dtype=values.dtype, **UTM, **profile) as raster:
        raster.write(values, 1)
    return path


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The URL of `tmp_path`. The server has a process of its own, since GDAL holds Python's lock as it waits."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    command = [sys.executable, Path(__file__).with_name("range_server.py")]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        process.kill()


def test_only_the_area_of_interest_and_the_blocks_that_register_it_are_fetched(tmp_path, server, monkeypatch):
    for module in ("registration", "samples"):
        monkeypatch.setattr(f"quakecd.data.io.{module}.BLOCKS", 2)
    url, scene = server, np.random.default_rng(0).integers(1, 4000, (3172, 3172), np.uint16)
    dates = scene[50:-50, 50:-50], scene[43:-57, 41:-59]
    files = [write(tmp_path / f"{name}.tif", it, "COG", blocksize=256) for name, it in zip("ab", dates, strict=True)]
    aoi, findings = (500_520, 6_649_290, 500_720, 6_649_490), []  # Rows 1020 to 1420, and columns 1040 to 1440.
    pair = Pair.find(f"{url}/a.tif", f"{url}/b.tif?key={'secret' * 60}", ReadOptions(register=True), aoi)
    before, after = pair.read_whole(findings.append).images[..., 0]
    assert (before == after).all()
    assert np.corrcoef(before.ravel(), dates[0][1020:1420, 1040:1440].ravel())[0, 1] > 0.99
    sent = sum(map(int, (tmp_path / "sent.log").read_text().split()))
    assert sent < (0.05 + 2 * 4 / 144) * sum(file.stat().st_size for file in files)
    assert findings[0][:3] == (f"{url}/b.tif", 7, 9)
    with pytest.raises(InputError, match=r"absent\.tif cannot be read"):
        Pair.find(f"{url}/a.tif", f"{url}/absent.tif")


def test_a_plain_area_of_a_url_is_stretched_as_its_whole_scene_is(tmp_path, server):
    file = write(tmp_path / "a.tif", np.arange(1000, 1512, dtype=np.uint16)[None].repeat(256, 0), "COG")
    aoi = 500_100, 6_649_950, 500_110, 6_649_960
    local, remote = (Pair.find(name, None, aoi=aoi).read_whole().images for name in (file, f"{server}/a.tif"))
    np.testing.assert_array_equal(remote, local)


def test_an_overcast_date_at_a_url_is_white(tmp_path, server):
    rows, columns = np.mgrid[:768, :768]
    write(tmp_path / "a.tif", np.random.default_rng(0).integers(300, 4000, (768, 768), np.uint16), "COG")
    write(tmp_path / "b.tif", np.uint16(2000 + 20 * rows + 20 * columns), "COG")
    aoi = 500_100, 6_649_950, 500_110, 6_649_960
    pair = Pair.find(f"{server}/a.tif", f"{server}/b.tif", ReadOptions(register=False), aoi)
    assert (pair.read_whole().images[1] == 255).all()


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("https://host/a.tif?sig=KEY&se=2030-01-01T00:00", "https://host/a.tif"),
        ("https://host/a.tif?KEY", "https://host/a.tif"),
        ("https://host/a.tif#KEY", "https://host/a.tif"),
        ("https://host/a.tif?as=attachment; filename=a.tif&sig=KEY", "https://host/a.tif"),
        ("HTTP://me:KEY@host:81/a@2x.tif", "HTTP://host:81/a@2x.tif"),
        ("https://me@work.org:KEY@KEY@host/a.tif", "https://host/a.tif"),
        ("https://KEY@host/a.tif", "https://host/a.tif"),
        ("s3://id:KEY/KEY@bucket/a.tif", "s3://bucket/a.tif"),
        ("/data/https:/me:KEY@host/a.tif?KEY", "/data/https:/host/a.tif"),
        ("/vsizip//vsicurl/https://host/a.zip?sig=KEY/a.tif", "/vsizip//vsicurl/https://host/a.zip"),
        ("/vsicurl?cookie=KEY&url=https%3A%2F%2Fhost%2Fa.tif%3Fsig%3DKEY&x=KEY", "/vsicurl/https://host/a.tif"),
        ("a.tif?sig=KEY", "a.tif"),
        *((name, name) for name in ("2016/B0?.jp2", "me@work/a#1.tif", "https://host:81/x/a@2x.tif", "C:/a@b/c?.tif")),
    ],
)
def test_a_source_is_named_without_its_key_alone_or_in_a_sentence(source, shown):
    assert redacted(source) == shown
    assert str(InputError(f"{source} and ({source}) differ. Why?")) == f"{shown} and ({shown}) differ. Why?"


def test_a_pair_is_named_without_its_keys(tmp_path, server):
    write(tmp_path / "a.tif", np.full((70, 70), 9, np.uint8))
    url, findings = f"{server.replace('//', '//me:KEY@')}/a.tif?sig=KEY", []
    pair = Pair.find(url, url, ReadOptions(register=True))
    pair.read_whole(findings.append)
    assert pair.before.name == pair.after.name == f"{server}/a.tif"
    assert "KEY" not in str([*notes_on_imagery([pair]), *notes_on_findings(findings), findings])
    assert str(SinglePair(url, url, "label.tif")) == f"{server}/a.tif and {server}/a.tif"


@pytest.mark.parametrize(("folder", "cause"), [("down", "answered 503. Try again"), ("failing", "the server or the")])
def test_a_failing_server_is_named_as_the_cause_and_gdal_logs_no_key(tmp_path, server, caplog, capfd, folder, cause):
    write(tmp_path / "a.tif", np.random.default_rng(0).integers(1, 255, (512, 512), np.uint8), "COG")
    url = f"{server}/{folder}/a.tif?sig=KEY/MORE_KEY"
    caplog.set_level(logging.INFO)
    with rasterio.Env(GDAL_HTTP_RETRY_DELAY=0.001), pytest.raises(InputError, match=cause) as refusal:
        Pair.find(url, None).read_whole()
    assert "503" in caplog.text
    assert "KEY" not in caplog.text + capfd.readouterr().err + "".join(traceback.format_exception(refusal.value))


def test_the_users_gdal_settings_stand(monkeypatch):
    monkeypatch.setenv("GDAL_HTTP_MAX_RETRY", "9")
    with rasterio.Env(GDAL_HTTP_TIMEOUT=7, GDAL_CACHEMAX=2**24), gdal_settings():
        keys = "GDAL_HTTP_MAX_RETRY", "GDAL_HTTP_TIMEOUT", "GDAL_CACHEMAX", "GDAL_HTTP_RETRY_DELAY"
        assert [rasterio.env.get_gdal_config(key) for key in keys] == [9, 7, 2**24, 1]
