"""Gathering, scattering, and the operators that select by value."""

from importlib import import_module

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.movement import INT64_MAX, axes_of, counting, floats, ints, refused, tensors
from tests.oracles import runtime
from tests.support import assert_matches

X = counting(2, 3)
CACHE = np.zeros((2, 3), np.float32)
UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def random_indices(data, size, shape):
    return np.random.default_rng(data.draw(st.integers(0, 9))).integers(-size, size, shape)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Gather", [X, ints(0, 2)], {}, "index 2 is out of range for an axis of size 2"),
        ("Gather", [X, -4], {"axis": 1}, "index -4 is out of range"),
        ("Gather", [X[:0], 0], {}, "size 0"),
        ("GatherElements", [X, ints([2])], {}, "index 2 is out of range"),
        ("GatherElements", [X[:, :1], ints([0, 0])], {}, "no larger size"),
        ("GatherND", [X, ints(0, 3)], {}, "index 3 is out of range"),
        ("GatherND", [X, ints(0, 0, 0)], {}, "do not fit"),
        ("GatherND", [X, ints([0])], {"batch_dims": 1}, "batch axes"),
        ("ScatterElements", [X, ints([3]), floats([0])], {"axis": 1}, "index 3 is out of range"),
        ("ScatterElements", [X, ints([0, 0]), floats([0])], {}, "updates"),
        ("ScatterND", [X, ints([-3, 0]), floats(0)], {}, "index -3 is out of range"),
        ("ScatterND", [X, ints([0]), floats(0)], {}, "updates"),
        ("ScatterND", [X, ints(0), X[0]], {"reduction": "sum"}, 'no reduction "sum"'),
        ("ScatterND", [X > 0, ints(0), X[0] > 0], {"reduction": "mean"}, "of bool"),
        ("TensorScatter", [CACHE, X[:, :2], ints(0, 2)], {"axis": 1}, "from 0 to 1"),
        ("TensorScatter", [CACHE[:, :2], X], {"axis": 1}, "Enlarge"),
        ("TensorScatter", [CACHE, X], {}, "is the batch"),
        ("ReverseSequence", [X, ints(1, 1, 3)], {}, "from 0 to 2"),
        ("ReverseSequence", [X, ints(1)], {}, "sequence_lens"),
        ("Compress", [X, X > 0], {}, "condition"),
    ],
)
def test_refusals(library, op_type, inputs, attributes, message):
    with refused(message):
        library.run(op_type, *inputs, **attributes)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "expected"),
    [
        ("Gather", [X[:0], ints()], {}, X[:0]),
        ("Gather", [X[:0], ints(1)], {"axis": 1}, X[:0, :1]),
        ("Gather", [np.array(["a", "b"]), -1], {}, np.array("b")),
        ("GatherElements", [X, ints([2, -3])], {"axis": 1}, floats([3, 1])),
        ("GatherElements", [X[:0], ints([0, 0, 0])[:0]], {}, X[:0]),
        ("GatherND", [X, ints(-1, -2)], {}, np.float32(5)),
        ("GatherND", [X, ints([0, 0])[:0]], {}, floats()),
        ("Scatter", [X, ints([1]), floats([9])], {"opset": 9}, floats([1, 2, 3], [9, 5, 6])),
        ("ScatterND", [X, ints([0])[:0], X[:0]], {}, X),
        ("ScatterND", [X, ints([], []), np.stack([X, X])], {"reduction": "add"}, 3 * X),
        ("ScatterND", [X, ints(-1, -1), np.float32(0)], {}, floats([1, 2, 3], [4, 5, 0])),
        (
            "TensorScatter",
            [CACHE, X[:, :2], ints(5, -3)],
            {"axis": 1, "mode": "circular"},
            floats([2, 0, 1], [4, 5, 0]),
        ),
        ("TensorScatter", [CACHE, X[:, :1]], {"axis": 1}, floats([1, 0, 0], [4, 0, 0])),
        ("ReverseSequence", [X, ints(0, 2, 1)], {}, floats([1, 5, 3], [4, 2, 6])),
        ("Compress", [X, np.array([False, True, True])], {"axis": 0}, X[1:]),
        ("Compress", [X, np.zeros(0, bool)], {}, floats()),
        ("NonZero", [np.float32(1)], {}, np.zeros((0, 1), np.int64)),
        ("NonZero", [CACHE], {}, np.zeros((2, 0), np.int64)),
        ("NonZero", [floats(np.nan, -0.0)], {}, ints([0])),
        ("NonZero", [np.array(["", "0"])], {}, ints([1])),
    ],
)
def test_corners(backend, op_type, inputs, attributes, expected):
    assert_matches(backend.run(op_type, *inputs, **attributes), expected)


@given(x=tensors(min_rank=1, min_size=1), data=st.data())
def test_gathers_agree_with_onnxruntime(backend, x, data):
    axis = data.draw(axes_of(x))
    indices = random_indices(data, x.shape[axis], [max(size - 1, 1) for size in x.shape])
    for op_type in ("Gather", "GatherElements"):
        expected = runtime(op_type, x, indices, axis=axis, opset=13)
        assert_matches(backend.run(op_type, x, indices.astype(np.int32), axis=axis), expected)


@given(x=tensors(min_rank=2, max_rank=4, min_size=1), data=st.data())
def test_gather_nd_agrees_with_onnxruntime(library, x, data):
    batch_dims = x.ndim - data.draw(st.integers(1, x.ndim))
    sizes = x.shape[batch_dims : data.draw(st.integers(batch_dims + 1, x.ndim))]
    indices = np.stack([random_indices(data, n, (*x.shape[:batch_dims], 2)) for n in sizes], -1)
    expected = runtime("GatherND", x, indices, batch_dims=batch_dims, opset=13)
    assert_matches(library.run("GatherND", x, indices, batch_dims=batch_dims), expected)


@given(
    x=tensors(min_rank=1, max_rank=2, min_size=1),
    reduction=st.sampled_from(["none", *UFUNCS]),
    data=st.data(),
)
def test_scatter_elements_agrees_with_onnxruntime(backend, x, reduction, data):
    axis = data.draw(axes_of(x))
    shape = [max(size - 1, 1) for size in x.shape]
    shape[axis] = 5
    inputs = x, random_indices(data, x.shape[axis], shape), counting(*shape, dtype=x.dtype)
    expected = runtime("ScatterElements", *inputs, axis=axis, reduction=reduction, opset=18)
    assert_matches(
        backend.run("ScatterElements", *inputs, axis=axis, reduction=reduction), expected
    )


@pytest.mark.x32
@pytest.mark.parametrize("reduction", ["none", *UFUNCS])
def test_scatter_nd_applies_duplicates_in_order_and_passes_nan_on(backend, reduction):
    x, rows = counting(3, 2), ints(2, 0, -1, 2, 0, 2, 2)
    updates = -counting(7, 2) % 5 + 1
    updates[2, 0] = x[0, 1] = np.nan
    expected = x.copy()
    for row, update in zip(rows, updates, strict=True):
        expected[row] = UFUNCS[reduction](expected[row], update) if reduction in UFUNCS else update
    y = backend.run("ScatterND", x, rows[:, None], updates, reduction=reduction)
    assert_matches(y, expected)


@pytest.mark.parametrize(
    ("dtype", "reduction", "values", "expected"),
    [
        (bool, "add", [False, True, True], True),
        (bool, "mul", [True, False, True], False),
        (object, "add", ["a", "b", "c"], "abc"),
        (object, "none", ["a", "b", "c"], "c"),
        (np.complex64, "mul", [1j, 1j, 2], -2),
        (np.uint16, "add", [65535, 1, 1], 1),
        (ml_dtypes.bfloat16, "add", [256, 1, 1], 258),
        (np.int8, "mean", [-128, -128, -127], -128),
        (np.int64, "mean", [INT64_MAX, INT64_MAX, INT64_MAX - 1], INT64_MAX - 1),
        (np.uint64, "mean", [2**64 - 1] * 3, 2**64 - 1),
        (np.float32, "mean", [3e38] * 3, 3e38),
        (np.float32, "mean", [3e38, 3e38, -np.inf], -np.inf),
    ],
)
def test_reductions_of_each_kind_of_type(backend, dtype, reduction, values, expected):
    values = np.array(values, dtype)
    y = backend.run("ScatterElements", values[:1], ints(0, 0), values[1:], reduction=reduction)
    assert_matches(y, np.array([expected], dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("count", [2, 9])
def test_scattered_mean_of_the_largest_float_is_that_float(backend, dtype, count):
    x, indices = np.full(count + 1, np.finfo(dtype).max), np.zeros(count, np.int64)
    y = backend.run("ScatterElements", x[:1], indices, x[1:], reduction="mean")
    assert_matches(y, x[:1])


def test_scatter_of_many_duplicates(backend):
    indices = np.random.default_rng(0).integers(0, 50_000, 100_000)
    x, ones = np.zeros(50_000, np.int64), np.ones_like(indices)
    y = backend.run("ScatterElements", x, indices, ones, reduction="add")
    assert_matches(y, np.bincount(indices, minlength=x.size))


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize(
    ("reduction", "of_data", "of_updates"),
    [("none", [0, 1], [0, 1]), ("mul", [0, 1], [6, 0]), ("max", [0, 1], [0, 1])],
)
def test_scatter_gradients_with_duplicates(backend, reduction, of_data, of_updates):
    x, updates = backend.array(floats(2, 5)), backend.array(floats(0, 3))

    def total(x, updates):
        return backend.call("ScatterElements", x, ints(0, 0), updates, reduction=reduction).sum()

    grad = import_module("torch.func" if backend.name == "torch" else "jax").grad
    assert_matches(grad(total, argnums=(0, 1))(x, updates), (floats(*of_data), floats(*of_updates)))


@pytest.mark.parametrize("sorted_", [0, 1])
def test_unique_slices_agree_with_onnxruntime(library, sorted_):
    x = floats([2, 1, 2, 1, 2], [0, 5, 0, 5, 0], [3, 1, 1, 1, 3])
    expected = runtime("Unique", x, axis=-1, sorted=sorted_, outputs=4, opset=11)
    assert_matches(library.run("Unique", x, axis=-1, sorted=sorted_, outputs=4), expected)


@pytest.mark.parametrize(
    "x",
    [
        floats(np.nan, 0.0, np.nan, -0.0, -np.inf),
        np.array([1j, 1, -1j, 1, 1j], np.complex64),
        np.array([True, False, True, True, False]),
        np.array(["b", "", "a", "b", "é"], object),
        floats(),
        np.array(3, np.float32),
    ],
)
def test_unique_agrees_with_numpy(library, x):
    values, *positions = np.unique(x.ravel(), True, True, True)
    assert_matches(library.run("Unique", x, outputs=4), (values, *positions))
