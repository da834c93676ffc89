"""Shape arithmetic runs once for each signature, and is never reused for another."""

import weakref

import numpy as np
import pytest

import onnx_aa as aa
from onnx_aa.graph import shape_memory
from tests.support import assert_matches, parse

FOLD = """
g (float[?, ?] x, int64[1] rows) => (float[?, ?] y, int64[2] shape) <int64[1] rest = {-1}> {
    shape = Shape(x)
    columns = Shape<start = 1>(x)
    wanted = Concat<axis = 0>(rest, columns)
    doubled = Concat<axis = 0>(x, x)
    same = Reshape(doubled, wanted)
    folded = Concat<axis = 0>(rows, rest)
    y = Reshape(same, folded)
}"""
COUNT = """
g (float[?] x) => (float[?, ?] y) <int64[1] one = {1}> {
    found = NonZero(x)
    count = Shape<start = 1>(found)
    shape = Concat<axis = 0>(count, one)
    y = ConstantOfShape(shape)
}"""


@pytest.fixture
def executed(monkeypatch):
    """The operator of each step that a remembering stretch runs."""
    seen, run_steps = [], shape_memory.run_steps

    def spy(steps, backend, slots):
        seen.extend(step.node.op_type for step in steps if step.bound)
        run_steps(steps, backend, slots)

    monkeypatch.setattr(shape_memory, "run_steps", spy)
    return seen


def fold(session, shape, rows):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    results = session.run(None, {"x": x, "rows": np.int64([rows])})
    assert_matches(results, [np.concatenate([x, x]).reshape(rows, -1), np.int64(shape)])
    return results


def test_shapes_are_computed_once_for_each_signature(library, executed):
    session = library.session(FOLD)
    for shape, rows, is_new in [((2, 3), 2, True), ((2, 3), 2, False), ((3, 2), 2, True)]:
        executed.clear()
        fold(session, shape, rows)
        assert ("Shape" in executed) == is_new


def test_feed_that_decides_a_shape_is_not_remembered(library):
    session = library.session(FOLD)
    for rows in (2, 3, 2, 6):
        fold(session, (2, 3), rows)


def test_data_dependent_shape_is_not_remembered(library):
    session = library.session(COUNT)
    for values, count in (([0, 1, 1], 2), ([0, 0, 1], 1), ([1, 1, 0], 2), ([0, 0, 0], 0)):
        assert session({"x": np.float32(values)})["y"].shape == (count, 1)


def test_computed_tensor_that_decides_a_shape_is_not_remembered(library):
    session = library.session("""
    g (float[2] x) => (int64[2] shape, float[?] flat) <int64[1] zero = {0}> {
        sizes = Cast<to = 7>(x)
        block = ConstantOfShape(sizes)
        shape = Shape(block)
        size = Size(block)
        length = Unsqueeze(size, zero)
        flat = Reshape(block, length)
    }""")
    for sizes in ([2, 3], [1, 4], [2, 3]):
        shape, flat = session.run(None, {"x": np.float32(sizes)})
        assert_matches([shape, flat], [np.int64(sizes), np.zeros(np.prod(sizes), np.float32)])


def test_changing_a_returned_shape_changes_no_later_run():
    session = aa.Session(parse(FOLD))
    for _ in range(3):
        fold(session, (2, 3), 2)[1][:] = 0


def test_value_that_only_a_shape_reads_is_freed_on_later_runs_too():
    made, alive = [], []

    def make(ctx, x):
        made.append(weakref.ref(y := x + 1))
        return y

    def look(ctx, x):
        alive.append(made[-1]() is not None)
        return x

    model = """
    g (float[?] x) => (float[?] y) {
        big = Neg(x)
        shape = Shape(big)
        same = Reshape(x, shape)
        y = Abs(same)
    }"""
    session = aa.Session(parse(model), kernels={"Neg": make, "Abs": look})
    for _ in range(2):
        session({"x": np.zeros(3, np.float32)})
    assert alive == [False, False]
