"""A plugin that skips a test's portable run if its native run passed and reached no override.

The two would run the same code. Which tests those are is observed afresh in each run.
"""

import pytest

from onnx_aa.core.context import Primitives


def _test_and_form(item):
    """The ID of a test's native run, and whether this is its portable run."""
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    if not str(backend).endswith("-portable"):
        return item.nodeid, False
    return item.nodeid.replace(backend, backend.removesuffix("-portable"), 1), True


class Repeats:
    def __init__(self):
        self._has_reached_override = False
        self._without_overrides = set()

    def pytest_configure(self, config):
        look_up = Primitives.__getattr__

        def watch(primitives, name):
            function = look_up(primitives, name)
            if name not in primitives._backend.overrides:
                return function

            def watched(*args, **kwargs):
                self._has_reached_override = True
                return function(*args, **kwargs)

            setattr(primitives, name, watched)
            return watched

        patch = pytest.MonkeyPatch()
        patch.setattr(Primitives, "__getattr__", watch)
        config.add_cleanup(patch.undo)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        # Side by side, the two runs nearly always go to the same worker.
        runs = {}
        for item in items:
            runs.setdefault(_test_and_form(item)[0], []).append(item)
        items[:] = [item for pair in runs.values() for item in pair]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        test, is_portable = _test_and_form(item)
        if is_portable and test in self._without_overrides:
            pytest.skip("its native run reached no override, so this would repeat it")
        self._has_reached_override = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        result = yield  # This raises if the test fails or skips.
        test, is_portable = _test_and_form(item)
        if not is_portable and not self._has_reached_override:
            self._without_overrides.add(test)
        return result
