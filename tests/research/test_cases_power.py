"""The default cases catch wrong kernels, and pass right ones."""

from functools import cache

import numpy as np
import pytest

import onnx_aa as aa
from onnx_aa.research.generation.hard import HARD_RECIPES
from onnx_aa.research.operator_check import difference
from tests.research.wrong_kernels import NUMERICAL, STRUCTURAL


@cache
def default_cases(op):
    return list(aa.testing.cases(op))


def verdicts(op, kernel):
    """Whether each case gets a wrong answer. A kernel that raises shows nothing about the case."""
    for case in default_cases(op):
        session = aa.Session(case.model, "numpy", optimize=False, kernels={op: kernel})
        try:
            with np.errstate(all="ignore"):
                outputs = session.run(None, case.feeds)
        except aa.Error:
            continue
        yield difference(case, outputs) is not None


@pytest.mark.only("numpy")
def test_default_cases_catch_95_percent_of_wrong_kernels(library):
    missed, total = [], 0
    for op, kernels in [*NUMERICAL.items(), *STRUCTURAL.items()]:
        for name, kernel in kernels.items():
            total += 1
            seen = set()
            if not any(seen.add(wrong) or len(seen) == 2 for wrong in verdicts(op, kernel)):
                assert seen == {False}, f"{op}, {name}: it passes no case, so it is not plausible"
                missed.append(f"{op}: {name}")
    print(f"caught {total - len(missed)} of {total}; missed {missed}")
    assert total >= 50
    assert len(missed) <= 0.05 * total, missed


@pytest.mark.full_on_jax
@pytest.mark.parametrize("op", HARD_RECIPES)
def test_backends_pass_the_hard_cases(backend, op, request):
    dtypes = None if request.config.getoption("full") and backend.name != "strict" else ["float32"]
    cases = list(aa.testing.cases(op, dtypes=dtypes, count=20 if dtypes is None else 4))
    assert [case.hard for case in cases[:4]] == [False, True, False, True]
    for case in cases[1::2]:
        assert difference(case, backend.run_model(case.model, case.feeds)) is None, case.name


def test_hard_cases_can_be_left_out():
    plain = [case.name for case in aa.testing.cases("Softmax", count=4, hard=False)]
    assert plain[:2] == [case.name for case in aa.testing.cases("Softmax", count=4)][::2]
    assert not any("hard" in name for name in plain)


def test_integers_have_no_hard_cases():
    assert not any(case.hard for case in aa.testing.cases("Abs", dtypes=["int32"], count=4))
