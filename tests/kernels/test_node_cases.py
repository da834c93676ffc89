"""Every node case of the onnx package, at its own tolerances."""

import numpy as np
import pytest
from onnx_ir import DataType

import onnx_aa as aa
from scripts import operators_page
from tests.node_cases import (
    INVERSE_DFT_CASES,
    check_case,
    data_sets,
    falls_back,
    node_cases,
    sampled_cases,
    why_unmatchable,
)
from tests.support import assert_matches

MATCHABLE = [case for name, case in node_cases().items() if not why_unmatchable(name)]


@pytest.mark.parametrize(
    "name",
    [
        name if name in sampled_cases() else pytest.param(name, marks=pytest.mark.full_off_numpy)
        for name in sorted(node_cases())
    ],
)
def test_node_case(backend, name):
    if reason := why_unmatchable(name, backend.name):
        pytest.skip(reason)
    case = node_cases()[name]
    # This makes the counts below, and those in docs/operators.md, counts of passing cases.
    try:
        check_case(backend, case, fallback="error")
    except aa.Error:
        if not falls_back(backend.backend, case):
            raise
        check_case(backend, case, fallback="allow")


@pytest.mark.only("torch")
@pytest.mark.parametrize("name", INVERSE_DFT_CASES)
def test_inverse_dft_case_gives_the_true_values(backend, name):
    import torch

    case = node_cases()[name]
    if backend.backend.on_cpu and not torch.backends.mkl.is_available():
        check_case(backend, case)  # This build has NumPy's FFT, and so its rounding error.
        return
    feeds, _ = next(data_sets(case))
    exact = np.fft.ifft(feeds["x"].astype(np.float64) @ [1, 1j], axis=1)
    expected = np.stack([exact.real, exact.imag], axis=-1).astype(np.float32)
    assert_matches(backend.run_model(case.model, feeds), [expected], case.rtol, case.atol)


def test_only_the_known_cases_are_unmatchable():
    assert (len(node_cases()), len(MATCHABLE)) == (2228, 2204)


@pytest.mark.only("torch", "jax")
def test_nearly_all_cases_need_no_fallback(library):
    passing = (case for case in MATCHABLE if not why_unmatchable(case.name, library.name))
    assert sum(not falls_back(library.backend, case) for case in passing) >= 1880


@pytest.mark.only("strict")
def test_strict_falls_back_only_for_types_that_it_lacks(library):
    lacking = {
        t.name.lower() for t in set(DataType) - {DataType.UNDEFINED, *library.backend.storage}
    }
    for case in MATCHABLE:
        for place in library.session(case.model).placement():
            if place.is_fallback and place.op_type != "ImageDecoder":
                assert place.reason.split()[-1].removesuffix("s") in lacking, (case.name, place)


@pytest.mark.libraries
def test_operators_page_is_current():
    page = operators_page.PAGE.read_text(encoding="utf-8")
    assert page == operators_page.render(), "run `python -m scripts.operators_page`"
