"""Every test runs on four CPU devices, offline, with shapes checked and implicit rank promotion as an error."""

import gc
import os
import sys
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # Toys take longer to compile than to run.
os.environ["HF_HUB_OFFLINE"] = "1"

import hypothesis
import jax
import jaxtyping
import pytest

pytest_plugins = ["browsers"]

GIVEN_CACHE = os.environ.get("JAX_COMPILATION_CACHE_DIR")

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

jaxtyping.install_import_hook(
    [f"quakecd.{name}" for name in ("codec", "data", "maps", "eval", "train")], "shapes.check"
)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compiled_programs(tmp_path_factory):
    """Many tests build the same programs. The workers, and the processes that they start, share them."""
    folder = tmp_path_factory.getbasetemp()
    default = str((folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "compiled")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = GIVEN_CACHE or default
    jax.config.update("jax_compilation_cache_dir", GIVEN_CACHE or default)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(autouse=True)
def room_for_programs():
    """Each compiled program holds some of the 65,530 memory maps that Linux allows, and XLA aborts without them."""
    if sys.platform == "linux" and Path("/proc/self/maps").read_bytes().count(b"\n") > 20_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def real_data():
    """Imagery that may not be redistributed, so it is not in the repository."""
    folder = Path(os.environ.get("QUAKECD_TEST_DATA", Path(__file__).parent.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no real imagery: set QUAKECD_TEST_DATA to its folder")
    return folder
