"""Options and fixtures. `--backend` chooses the libraries; by default, all that are installed."""

import gc
import os
import sys
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

from tests.repeats import Repeats
from tests.support import CACHE, FURTHER_LIBRARIES, LIBRARY_MODULES, ROOT, Runner

# A second CPU device lets placement be tested without an accelerator.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
# No test touches the user's cache of compiled code. Those of the cache have their own folder.
os.environ["ONNX_AA_COMPILE_CACHE_MB"] = "0"

MOST_JAX_PROGRAMS = 2500
QUICK_XLA = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if find_spec("jax") and version("jax").startswith("0.10."):  # Later ones abort on this flag.
    QUICK_XLA += " --xla_cpu_use_fusion_emitters=false"
"""These halve the time that XLA takes to compile. `--full` compiles as users do."""


def pytest_addoption(parser):
    names = [*LIBRARY_MODULES, *FURTHER_LIBRARIES]
    parser.addoption("--backend", action="append", choices=names, help="may be repeated")
    parser.addoption("--device", help='the device of that backend, such as "cuda"')
    parser.addoption("--full", action="store_true", help="run whole sweeps, not a sample of each")


def pytest_configure(config):
    few = 3 if chosen_libraries(config) == ["jax"] else 5  # JAX compiles each example.
    settings.register_profile(
        "seeded",
        max_examples=25 if config.getoption("full") else few,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")
    if config.getoption("full"):
        # JAX compiles each new operation and shape. Keeping the results shortens a second run.
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(CACHE / "jax"))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    else:
        os.environ.setdefault("XLA_FLAGS", QUICK_XLA)
        config.pluginmanager.register(Repeats())


def chosen_libraries(config):
    installed = [name for name, module in LIBRARY_MODULES.items() if find_spec(module)]
    return config.getoption("backend") or installed


def pytest_collection():
    gc.disable()


def pytest_generate_tests(metafunc):
    names = chosen_libraries(metafunc.config)
    if only := metafunc.definition.get_closest_marker("only"):
        names = [name for name in names if name in only.args]
    if "backend" in metafunc.fixturenames:
        plain = ["strict", *FURTHER_LIBRARIES]  # Without overrides, they have no native form.
        forms = [f"{n}{form}" for n in names for form in ("", "-portable")[: 2 - (n in plain)]]
        metafunc.parametrize("backend", forms, indirect=True)
    if "library" in metafunc.fixturenames:
        metafunc.parametrize("library", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    def is_for_this_run(item):
        only = item.get_closest_marker("only")
        if only and not set(only.args) & set(chosen_libraries(config)):
            return False
        # A test that depends on no library runs once, with NumPy's.
        has_library = only or {"backend", "library"} & set(item.fixturenames)
        if not has_library and "numpy" not in chosen_libraries(config):
            return False
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        form = str(parameters.get("backend") or parameters.get("library"))
        name = form.partition("-")[0]
        marks = {"full": True, "full_on_jax": name == "jax", "full_off_numpy": name != "numpy"}
        is_slow = any(marks.get(mark.name) for mark in item.iter_markers())
        # JAX still runs the portable primitives in the node cases, and against its overrides.
        is_slow |= form == "jax-portable" and item.path.parents[1] == ROOT / "tests" / "kernels"
        return config.getoption("full") or not is_slow

    left_out = dict.fromkeys(item for item in items if not is_for_this_run(item))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    if config.getoption("device") not in (None, "cpu"):
        for item in items:
            if not {"backend", "library"} & set(item.fixturenames):
                item.add_marker(pytest.mark.skip("it runs on the CPU, whatever --device says"))


def pytest_collection_finish():
    gc.set_threshold(20_000)
    gc.enable()


@cache
def freeze_objects(hundreds_of_modules):
    """Tests and libraries live to the end, and each full collection would walk them again."""
    gc.collect()
    gc.freeze()


def pytest_runtest_teardown():
    freeze_objects(len(sys.modules) // 100)
    # Tests share their programs, up to a bound that keeps the whole sweeps within the memory.
    if programs := sys.modules.get("onnx_aa_backends.jax._programs"):
        programs.KEPT_PROGRAMS = MOST_JAX_PROGRAMS
    jax = sys.modules.get("jax")
    if jax and len(jax.devices()[0].client.live_executables()) > MOST_JAX_PROGRAMS:
        jax.clear_caches()


def _runner(request):
    name, _, form = request.param.partition("-")
    # JAX has x64 on, so that every element type can be tested, unless a test is marked `x32`.
    is_x64 = not request.node.get_closest_marker("x32")
    with Runner(name, request.config.getoption("device"), native=not form, x64=is_x64) as runner:
        yield runner


backend = pytest.fixture(_runner, name="backend")
"""Each library, with and without its overrides."""
library = pytest.fixture(_runner, name="library")
"""Each library once, for tests that no primitive bears on."""
