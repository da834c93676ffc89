"""Every node case of the onnx package, at its own tolerances."""

import numpy as np
import pytest
from onnx_ir import DataType

import onnx_aa as aa
from scripts import operators_page
from tests.node_cases import (
    INVERSE_DFT_CASES,
    IS_OLD_ONNX,
    check_case,
    data_sets,
    falls_back,
    node_cases,
    sampled_cases,
    why_unmatchable,
)
from tests.support import FURTHER_LIBRARIES, assert_matches

MATCHABLE = [case for name, case in node_cases().items() if not why_unmatchable(name)]


def operators(names):
    return {node.op_type for name in names for node in node_cases()[name].model.graph.node}


PLAIN = {name for name in sampled_cases() if "_expanded" not in name}
ONLY_IN_BODIES = operators(sampled_cases()) - operators(PLAIN)
ON_JAX = PLAIN | {name for name in sampled_cases() if operators([name]) & ONLY_IN_BODIES}


def marked(name):
    """The expanded cases hold nine tenths of the nodes, and repeat the same few operators."""
    if "_expanded" in name and name not in sampled_cases():
        return pytest.param(name, marks=pytest.mark.full_off_numpy)
    return name if name in ON_JAX else pytest.param(name, marks=pytest.mark.full_on_jax)


@pytest.mark.parametrize("name", [*map(marked, sorted(node_cases()))])
def test_node_case(backend, name):
    if reason := why_unmatchable(name, backend.name):
        pytest.skip(reason)
    case = node_cases()[name]
    # This makes the counts below, and those in docs/operators.md, counts of passing cases.
    try:
        check_case(backend, case, fallback="error")
    except aa.Error:
        # The further libraries count a case that falls back in the course of a run, too.
        if not (backend.name in FURTHER_LIBRARIES or falls_back(backend.backend, case)):
            raise
        check_case(backend, case, fallback="allow")


@pytest.mark.only("numpy", "strict")
@pytest.mark.parametrize("name", [marked(case.name) for case in MATCHABLE])
def test_the_definitions_alone_pass(library, name):
    library.backend = library.backend.definitions
    check_case(library, node_cases()[name], optimize=False)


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


@pytest.mark.skipif(IS_OLD_ONNX, reason="it counts the cases of onnx 1.24")
def test_only_the_known_cases_are_unmatchable():
    assert (len(node_cases()), len(MATCHABLE)) == (2228, 2203)


def test_the_smallest_sample_holds_every_operator():
    assert operators(ON_JAX) == operators(case.name for case in MATCHABLE)


def test_nearly_all_cases_need_no_fallback():
    """By the page's counts, which `test_operators_page_is_current` checks."""
    lines = operators_page.PAGE.read_text(encoding="utf-8").splitlines()
    (row,) = (line for line in lines if line.startswith('| pass with `fallback="error"`'))
    counts = dict(zip(operators_page.BACKENDS, row.replace(",", "").split("|")[2:-1], strict=True))
    assert min(int(counts["torch"]), int(counts["jax"])) >= 1880


@pytest.mark.only("strict")
def test_strict_falls_back_only_for_types_that_it_lacks(library, pytestconfig):
    is_full = pytestconfig.getoption("full")
    lacking = {
        t.name.lower() for t in set(DataType) - {DataType.UNDEFINED, *library.backend.storage}
    }
    for case in MATCHABLE:
        if "_expanded" in case.name and not (case.name in sampled_cases() or is_full):
            continue
        for place in library.session(case.model).placement():
            if place.is_fallback and place.op_type != "ImageDecoder":
                assert place.reason.split()[-1].removesuffix("s") in lacking, (case.name, place)


@pytest.mark.libraries
def test_operators_page_is_current():
    page = operators_page.PAGE.read_text(encoding="utf-8")
    assert page == operators_page.render(), "run `python -m scripts.operators_page`"
