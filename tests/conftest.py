import gc
import os
from pathlib import Path

import jax
import pytest

from dsirl.cli import main

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
MAPS = Path("/proc/self/maps")


@pytest.fixture(scope="session", autouse=True)
def compile_each_program_once(tmp_path_factory):
    """Compiling is most of the suite's time, and many tests and both workers need the same programs."""
    run = tmp_path_factory.getbasetemp()
    cache = (run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "compiled"
    cache.mkdir(mode=0o700, exist_ok=True)  # the command rejects a cache that others can write to
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every combination, however slow to compile")
    parser.addoption("--optimise", action="store_true", help="compile every test as users' programs are")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--full"):
        pytest.skip("needs --full")


def pytest_configure(config):
    gc.set_threshold(100_000)  # tracing makes millions of objects, and little garbage in cycles
    # XLA's older code generator compiles a third faster. JAX 0.12 no longer has the flag.
    if jax.__version_info__ < (0, 11) and not config.getoption("--optimise"):
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


@pytest.fixture
def full(request):
    return request.config.getoption("--full")


@pytest.fixture(autouse=True)
def compile_quickly(request):
    """Machine code that is not optimised compiles twice as fast, and most tests run it only briefly."""
    optimise = request.config.getoption("--optimise") or request.node.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", not optimise)


@pytest.fixture(autouse=True)
def free_compiled_code():
    """Free the programs that tests compile with `jax.jit`, which dsirl does not bound.

    XLA crashes at Linux's limit of 65,530 memory maps. From half of that, dsirl would evict its own programs.
    """
    if MAPS.exists() and MAPS.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def command():
    """Runs the `dsirl` command here, and gives its exit code."""
    before = {name: value for name, value in jax.config.values.items() if "persistent_cache" in name}
    yield lambda *arguments: main(list(map(str, arguments)))
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture
def shared():
    """Finds a file of real data, or skips the test."""

    def find(name):
        if not (SHARED_DATA / name).exists():
            pytest.skip(f"needs ../shared/data/{name}")
        return SHARED_DATA / name

    return find
