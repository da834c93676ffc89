"""Eager If, Loop and Scan, with Python callables and with graphs."""

import numpy as np
import onnx.parser
import pytest

import onnx_aa as aa
from onnx_aa import ops
from tests.support import assert_matches

X = np.arange(6, dtype=np.float32).reshape(3, 2)


@pytest.mark.parametrize("condition", [True, False])
def test_if_runs_one_callable(library, condition):
    x = library.array(X)
    y = ops.If(library.array(np.array(condition)), then_branch=lambda: x, else_branch=lambda: -x)
    assert type(y) is type(x)
    assert_matches(y, X if condition else -X)


def test_cached_call_runs_the_callable_that_it_is_given(library):
    x = library.array(X)
    for factor in (2, 3):
        y = library.run("If", True, then_branch=lambda f=factor: x * f, else_branch=lambda: x)
        assert_matches(y, X * factor)


def test_loop_carries_state_and_stacks_outputs(backend):
    def body(trip, condition, total):
        return ops.Less(trip, 2), total + total, total

    last, rows = backend.run("Loop", 10, True, X, body=body)
    assert_matches(last, X * 8)
    assert_matches(rows, np.stack([X, X * 2, X * 4]))


def test_scan_with_a_callable(backend):
    def body(total, row):
        return total + row, total + row

    start = np.zeros(2, dtype=np.float32)
    results = backend.run("Scan", start, X, body=body, num_scan_inputs=1)
    assert_matches(results, (X.sum(0), X.cumsum(0)))


def test_scan_with_a_graph(backend):
    body = onnx.parser.parse_graph(
        "step (float[2] total, float[2] row) => (float[2] sum) { sum = Add(total, row) }"
    )
    start = np.zeros(2, dtype=np.float32)
    assert_matches(backend.run("Scan", start, X, body=body, num_scan_inputs=1), X.sum(0))


def test_body_that_is_no_callable_is_refused():
    with pytest.raises(aa.InvalidArgumentError, match=r'"then_branch" is 1\. Give a Python'):
        ops.If(True, then_branch=1, else_branch=lambda: X)
