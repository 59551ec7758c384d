import collections
import contextlib
import importlib.util
import os
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest

from oracle_adv.execution.stages import forget_programs

# Nearly all of the suite's time is compilation, which this flag shortens. The README's example
# runs without it.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

# With x64 on, every float32 test also shows that nothing is promoted. `JAX_ENABLE_X64=0` runs the
# suite as most users run the library, and skips what needs float64.
jax.config.update("jax_enable_x64", os.environ.get("JAX_ENABLE_X64") != "0")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

# Many tests compile the same programs, so all processes of one run share a cache on disk. It also
# keeps the commands from writing to the user's own cache folder, here or in a subprocess.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    CACHE = tempfile.TemporaryDirectory(prefix="oracle-adv-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = CACHE.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

# The modules that the `test` extra leaves out, each with the extra that brings it.
OPTIONAL_MODULES = {"torch": "torch", "neuralop": "bench"}


def pytest_addoption(parser):
    parser.addoption(
        "--require-extras", action="store_true", help="Fail if an optional module is missing."
    )
    parser.addoption("--exhaustive", action="store_true", help="Run every case of the slow tests.")


def pytest_configure(config):
    missing = [module for module in OPTIONAL_MODULES if importlib.util.find_spec(module) is None]
    if missing and config.getoption("--require-extras"):
        raise pytest.UsageError(f"The tests that need {' or '.join(missing)} would be skipped.")


@contextlib.contextmanager
def skipping_without_extras():
    """Turns the import of an optional module that is not installed into a skip."""
    try:
        yield
    except (ModuleNotFoundError, pytest.Collector.CollectError) as error:
        cause = error if isinstance(error, ModuleNotFoundError) else error.__cause__
        module = (getattr(cause, "name", None) or "").partition(".")[0]
        is_missing = module in OPTIONAL_MODULES and importlib.util.find_spec(module) is None
        if is_missing:
            pytest.skip(f'needs `pip install ".[{OPTIONAL_MODULES[module]}]"`')
        raise


class SkippableModule(pytest.Module):
    def collect(self):
        with skipping_without_extras():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return SkippableModule.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with skipping_without_extras():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skipping_without_extras():
        return (yield)


def pytest_collection_modifyitems(config, items):
    """Of a test marked `slow(keep=...)`, runs only the cases that this names or counts."""
    if config.getoption("--exhaustive"):
        return
    cases = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow"):
            cases[item.parent, item.originalname].append(item)
    dropped = set()
    for family in cases.values():
        keep = family[0].get_closest_marker("slow").kwargs.get("keep", 0)
        if isinstance(keep, int):
            kept = [family[i] for i in np.linspace(0, len(family) - 1, keep).astype(int)]
        else:
            kept = [item for item in family if item.callspec.id in keep]
        dropped |= set(family) - set(kept)
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture
def x64():
    if not jax.config.jax_enable_x64:
        pytest.skip("needs float64")


@pytest.fixture(params=[np.float32, np.float64], ids=["f32", "f64"])
def dtype(request):
    if request.param is np.float64:
        request.getfixturevalue("x64")
    return request.param


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def public_data():
    if "ORACLE_ADV_PUBLIC_DATA" not in os.environ:
        pytest.skip("ORACLE_ADV_PUBLIC_DATA does not name the folder of public data")
    return Path(os.environ["ORACLE_ADV_PUBLIC_DATA"])


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    yield
    jax.clear_caches()
    forget_programs()
