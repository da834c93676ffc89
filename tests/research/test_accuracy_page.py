"""How docs/accuracy.md measures. Its figures depend on the processor, so none is compared."""

import numpy as np

import onnx_aa as aa
from scripts.accuracy_page import cell, worst_error


def test_error_is_counted_in_steps_of_the_expected_value():
    expected = np.float32([1e-20, 3, np.nan])
    actual = expected + np.spacing(expected) * np.float32([5, 2, 0])
    assert worst_error(actual, expected, cancels=False) == (5, True)
    assert worst_error(actual, expected, cancels=True) == (2, True)


def test_an_overflow_is_shown():
    cases = [
        case for case in aa.testing.cases("Softplus", dtypes=["float32"], count=2) if case.hard
    ]
    assert int(cell("numpy", cases)) < 16
    with aa.register_kernel("Softplus", lambda ctx, x: np.log1p(np.exp(x))):
        assert cell("numpy", cases).startswith("∞")
