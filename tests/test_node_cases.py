"""Every node case of the onnx package, at its own tolerances."""

import pytest

from tests.node_cases import check_case, node_cases, why_unmatchable


@pytest.mark.parametrize("name", sorted(node_cases()))
def test_node_case(backend, name):
    if reason := why_unmatchable(name):
        pytest.skip(reason)
    check_case(backend, node_cases()[name])
