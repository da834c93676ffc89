"""Simulated accelerators. Tests that use one are marked `only("torch")`."""

import pytest


@pytest.fixture
def cuda():
    from tests.backends.devices.simulated import Cuda, plugged_in

    with plugged_in(Cuda()) as device:
        yield device


@pytest.fixture
def directml():
    from tests.backends.devices.simulated import DirectML, plugged_in

    with plugged_in(DirectML()) as device:
        yield device


def pytest_generate_tests(metafunc):
    """`case` is each node case with --full, and otherwise those of the test's `sample` mark."""
    if "case" in metafunc.fixturenames:
        from tests.backends.devices.cases import chosen_cases

        sample = metafunc.definition.get_closest_marker("sample").kwargs
        cases = chosen_cases(**({} if metafunc.config.getoption("full") else sample))
        metafunc.parametrize("case", cases, ids=[case.name for case in cases])
