"""Shape arithmetic runs on Python's numbers, and gives what the kernels give on arrays."""

import weakref

import numpy as np
import pytest

import onnx_aa as aa
from onnx_aa.runtime import size_arithmetic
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


def fold(session, shape, rows):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    results = session.run(None, {"x": x, "rows": np.int64([rows])})
    assert_matches(results, [np.concatenate([x, x]).reshape(rows, -1), np.int64(shape)])
    return results


def test_usual_shape_arithmetic_makes_no_array(library, monkeypatch):
    monkeypatch.setattr(size_arithmetic, "to_arrays", None)
    session = library.session(FOLD)
    for shape in ((2, 3), (3, 2)):
        fold(session, shape, 2)


NODES = [
    *(
        f"{op}(a, b)"
        for op in [
            "Add",
            "Sub",
            "Mul",
            "Div",
            "Mod",
            "Min",
            "Max",
            "Gather",
            "Unsqueeze",
            "Squeeze",
        ]
    ),
    *(
        f"{op}(a, b)"
        for op in ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Reshape"]
    ),
    *(f"{op}(a)" for op in ["Neg", "Abs", "Squeeze", "ReduceProd", "Shape", "Size"]),
    *(f"Reduce{kind}(a, b)" for kind in ["Sum", "Max", "Min"]),
    "ReduceSum <noop_with_empty_axes = 1> (a)",
    "Pow(a, b)",
    "Xor(p, q)",
    "Equal(p, q)",
    "Cast <to = 7> (p)",
    "Mod <fmod = 1> (a, b)",
    "Concat <axis = 0> (a, b)",
    "Concat <axis = 1> (a, b)",
    "ReduceProd <keepdims = 0> (a, b)",
    "Slice(a, b, c)",
    'Slice(a, b, c, "", b)',
    "Slice(a, b, c, c)",
    "Cast <to = 6> (a)",
    "Cast <to = 9> (a)",
    "ConstantOfShape <value = int64[1] {7}> (a)",
    "Where(p, a, c)",
    "And(p, q)",
    "Or(p, q)",
    "Not(p)",
]


@pytest.mark.parametrize("node", NODES)
def test_rule_agrees_with_its_kernel(node):
    # Only what a host parameter is computed from is a size, so a kernel takes the result as one.
    def look(ctx, x: np.ndarray):
        return x

    model = parse(f"""g (int64[] a, int64[] b, int64[] c) => (y) {{
        p = Less(a, b)  q = Less(b, c)  size = {node}  y = local.Look(size) }}""")
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    options = {"kernels": {"local.Look": look}, "limits": aa.Limits(max_tensor_bytes=2**10)}
    sessions = [aa.Session(model, optimize=flag, **options) for flag in (True, False)]

    def outcome(session, feeds):
        try:
            y = session(feeds)["y"]
        except aa.Error as error:
            return str(error)
        return y.dtype, y.shape, y.tolist()

    generator, numbers = np.random.default_rng(0), [0, 0, 1, 1, -1, -1, 2, 3, -5, 2**62, -(2**63)]
    shapes = [(), (1,), (1,), (1,), (3,), (0,), (1, 1)]
    for _ in range(300):
        feeds = {n: generator.choice(numbers, shapes[generator.integers(7)]) for n in "abc"}
        assert outcome(sessions[0], feeds) == outcome(sessions[1], feeds), feeds


def test_feed_that_decides_a_shape_may_change(library):
    session = library.session(FOLD)
    for rows in (2, 3, 2, 6):
        fold(session, (2, 3), rows)


def test_data_dependent_shape_may_change(library):
    session = library.session(COUNT)
    for values, count in (([0, 1, 1], 2), ([0, 0, 1], 1), ([1, 1, 0], 2), ([0, 0, 0], 0)):
        assert session({"x": np.float32(values)})["y"].shape == (count, 1)


def test_computed_tensor_that_decides_a_shape_may_change(library):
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


def test_value_that_only_a_shape_reads_is_freed():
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
