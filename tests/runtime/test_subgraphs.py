"""If, Loop and Scan in models, checked against onnxruntime."""

import numpy as np
import pytest

import onnx_aa as aa
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse

X = np.float32([[1, -2], [3, 4], [-5, 6]])


def check(backend, text, opset=21, **feeds):
    model = parse(text, opset)
    feeds = {name: np.asarray(feed) for name, feed in feeds.items()}
    expected = run_onnxruntime(model, feeds)
    for optimize in (True, False):
        assert_matches(backend.run_model(model, feeds, optimize=optimize), expected)


@pytest.mark.parametrize(("outer", "inner"), [(True, True), (True, False), (False, True)])
def test_nested_if_captures_feeds_weights_and_results(backend, outer, inner):
    text = """
    g (float[3, 2] x, bool outer, bool inner) => (float[?, ?] y) <float[2] w = {10, 20}> {
        negated = Neg(x)
        y = If(outer) <
            then_branch = a () => (float[?, ?] p) {
                doubled = Add(negated, negated)
                p = If(inner) <
                    then_branch = b () => (float[?, ?] q) { q = Mul(doubled, w) },
                    else_branch = c () => (float[?, ?] r) { r = Transpose(negated) }>
            },
            else_branch = d () => (float[?, ?] s) { s = Identity(x) }>
    }"""
    check(backend, text, x=X, outer=outer, inner=inner)


@pytest.mark.parametrize(("trips", "start"), [(3, True), (9, True), (0, True), (3, False)])
def test_loop_stacks_scan_outputs_along_a_new_axis(backend, trips, start):
    text = """
    g (float[3, 2] x, int64 trips, bool start) => (float[3, 2] y, float[?, 3, 2] rows) {
        y, rows = Loop(trips, start, x) <body = step (int64 i, bool going, float[3, 2] a)
                => (bool more, float[3, 2] b, float[3, 2] row) {
            b = Add(a, x)
            row = Neg(a)
            last = Constant<value = int64 {4}>()
            more = Less(i, last)
        }>
    }"""
    check(backend, text, x=X, trips=trips, start=start)


def test_loop_without_cond_stops_on_its_bodys_condition(backend):
    text = """
    g (float x, int64 trips) => (float y) <float most = {20}> {
        y = Loop(trips, , x) <body = step (int64 i, bool going, float a) => (bool more, float b) {
            b = Add(a, a)
            more = Less(b, most)
        }>
    }"""
    check(backend, text, x=np.float32(1), trips=100)


def test_loop_state_may_grow_and_its_counter_may_decide_a_shape(backend):
    text = """
    g (float[3, 2] x, int64 trips) => (float[?, 2] y) <int64[1] zero = {0}> {
        y = Loop(trips, , x) <body = step (int64 i, bool going, float[?, 2] a)
                => (bool more, float[?, 2] b) {
            end = Unsqueeze(i, zero)
            head = Slice(x, zero, end)
            b = Concat<axis = 0>(a, head)
            more = Identity(going)
        }>
    }"""
    check(backend, text, x=X, trips=3)


@pytest.mark.parametrize("backward", [0, 1])
def test_scan_along_any_axis_with_a_capture(backend, backward):
    text = f"""
    g (float[3, 2] x, float[3] start) => (float[3] y, float[3, 2] sums) {{
        y, sums = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [-1],
                scan_input_directions = [{backward}], scan_output_axes = [1],
                body = step (float[3] a, float[3] column) => (float[3] b, float[3] sum) {{
            b = Add(a, column)
            sum = Mul(b, start)
        }}>
    }}"""
    check(backend, text, x=X, start=np.float32([1, 2, 3]))


def test_branches_of_different_types_are_refused(library):
    text = """
    g (float[2] x, bool c) => (float[2] y) {
        y = If(c) <
            then_branch = a () => (float[2] p) { p = Neg(x) },
            else_branch = b () => (int64[1] q) { q = Shape(x) }>
    }"""
    with pytest.raises(aa.InvalidModelError, match=r'node "y".*tensor\(float\).*tensor\(int64\)'):
        library.session(text)
