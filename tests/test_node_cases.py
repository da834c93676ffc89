"""Every node case of the onnx package, at its own tolerances."""

import pytest
from onnx_ir import DataType

from scripts import operators_page
from tests.node_cases import check_case, falls_back, node_cases, why_unmatchable

MATCHABLE = [case for name, case in node_cases().items() if not why_unmatchable(name)]


@pytest.mark.parametrize("name", sorted(node_cases()))
def test_node_case(backend, name):
    if reason := why_unmatchable(name):
        pytest.skip(reason)
    case = node_cases()[name]
    # This makes the counts below, and those in docs/operators.md, counts of passing cases.
    check_case(backend, case, fallback="allow" if falls_back(backend.backend, case) else "error")


def test_only_the_known_cases_are_unmatchable():
    assert (len(node_cases()), len(MATCHABLE)) == (2228, 2204)


@pytest.mark.only("torch", "jax")
def test_nearly_all_cases_need_no_fallback(library):
    assert sum(not falls_back(library.backend, case) for case in MATCHABLE) >= 1880


@pytest.mark.only("strict")
def test_strict_falls_back_only_for_types_that_it_lacks(library):
    lacking = {
        t.name.lower() for t in set(DataType) - {DataType.UNDEFINED, *library.backend.storage}
    }
    for case in MATCHABLE:
        for place in library.session(case.model).placement():
            if place.is_fallback and place.op_type != "ImageDecoder":
                assert place.reason.split()[-1] in lacking, (case.name, place)


@pytest.mark.libraries
def test_operators_page_is_current():
    page = operators_page.PAGE.read_text(encoding="utf-8")
    assert page == operators_page.render(), "run `python -m scripts.operators_page`"
