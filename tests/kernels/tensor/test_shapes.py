"""Operators that reshape, reorder, cut, join and pad."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx_aa as aa
from tests.kernels.movement import (
    INT64_MAX,
    INT64_MIN,
    axes_of,
    counting,
    floats,
    ints,
    refused,
    tensors,
)
from tests.oracles import runtime
from tests.support import assert_matches

X = counting(2, 3)
IMAGE = counting(1, 4, 2, 2)


@pytest.mark.parametrize(
    ("op_type", "opset", "inputs", "attributes", "expected"),
    [
        ("Reshape", 1, [X], {"shape": [-1, 2]}, X.reshape(3, 2)),
        ("Reshape", 5, [X[:1, :1], ints()], {}, X[0, 0]),
        ("Reshape", 14, [X[:0], ints(-1, 3, 2)], {}, X[:0].reshape(0, 3, 2)),
        ("Flatten", 13, [X], {"axis": 2}, X.reshape(6, 1)),
        ("Flatten", 13, [X[0, 0, ...]], {"axis": 0}, X[:1, :1]),
        ("Squeeze", 11, [X[None, :, None]], {"axes": [-2]}, X[None]),
        ("Squeeze", 13, [X[None, :, None], ints()], {}, X),
        ("Unsqueeze", 12, [X], {"axes": [-1, 0]}, X[None, ..., None]),
        ("Size", 13, [X[0, 0, ...]], {}, np.int64(1)),
        ("Shape", 15, [X], {"start": -9, "end": -1}, ints(2)),
        ("Transpose", 13, [X[0, 0, ...]], {}, X[0, 0]),
        ("Expand", 8, [X[:, :1], ints(0)], {}, X[:, :0]),
        ("Tile", 1, [X, floats(2), floats(1)], {}, np.tile(X, (1, 2))),
        ("Tile", 6, [X, ints(0, 2)], {}, np.tile(X, (0, 2))),
        ("Concat", 1, [X, X], {}, np.hstack([X, X])),
        ("Concat", 13, [X[:1, :0], X, X[:0, :0], X], {"axis": 1}, np.hstack([X, X])),
        ("Concat", 13, [X[:1, :0], X[:, :0]], {"axis": 1}, X[:1, :0]),
        ("Slice", 1, [X], {"starts": [1], "ends": [99]}, X[1:]),
        ("Slice", 13, [X, ints(-9), ints(-9), ints(1), ints(-1)], {}, X[:, :1]),
        ("Slice", 13, [X, ints(1), ints(9), ints(1), ints(INT64_MAX)], {}, X[:, 1:2]),
        ("Pad", 1, [X], {"paddings": [0, 1, 0, 0]}, np.pad(X, [(0, 0), (1, 0)])),
        ("Pad", 2, [X[0]], {"pads": [0, 1], "value": 9.0}, floats(1, 2, 3, 9)),
        ("Pad", 11, [X[0], ints(-4, 2), floats(9)], {}, floats(9)),
        ("Pad", 11, [X[0], ints(5, -4)], {}, floats(0, 0, 0, 0)),
        ("Pad", 19, [X[0], ints(-1, 3)], {"mode": "wrap"}, floats(2, 3, 2, 3, 2)),
        ("Pad", 11, [ints(1), ints(0, 1), ints(2**62 + 1)], {}, ints(1, 2**62 + 1)),
        ("CenterCropPad", 18, [X, ints(3, 2)], {}, floats([1, 2], [4, 5], [0, 0])),
        ("Trilu", 14, [X, ints(INT64_MIN)], {}, X),
        ("Trilu", 14, [X > 1], {"upper": 0}, np.tril(X > 1)),
    ],
)
def test_old_versions_and_corners(backend, op_type, opset, inputs, attributes, expected):
    assert_matches(backend.run(op_type, *inputs, opset=opset, **attributes), expected)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Reshape", [X, [4, -1]], {}, r"6 elements of \[2, 3\]"),
        ("Reshape", [X, [-1, -1]], {}, "no other negative"),
        ("Reshape", [X, [-2, -3]], {}, "no other negative"),
        ("Reshape", [X, [2, 3, 0]], {}, "copies a size"),
        ("Reshape", [X[:0], [0, -1]], {"allowzero": 1}, "could be any size"),
        ("Flatten", [X], {"axis": 3}, "from -2 to 2"),
        ("Squeeze", [X, [0]], {}, "only axes of size 1"),
        ("Unsqueeze", [X, [0, -4]], {}, "same axis twice"),
        ("Transpose", [X], {"perm": [0, 0]}, "once"),
        ("Expand", [X, [2]], {}, "does not broadcast"),
        ("Expand", [X[:, :1], [-1]], {}, "none negative"),
        ("Tile", [X, [2]], {}, "for each axis"),
        ("Concat", [X, floats()], {"axis": 0}, "same rank"),
        ("Concat", [X, X[:1]], {"axis": 1}, "every other axis"),
        ("Concat", [X, X[:0]], {"axis": 1}, "every other axis"),
        ("Slice", [X, [0], [1], [0], [0]], {}, "no step of 0"),
        ("Slice", [X, [0, 0], [1]], {}, "equally many"),
        ("Split", [X], {}, "how many parts"),
        ("Split", [X, [1, 2]], {}, "with that sum"),
        ("Split", [X, [3, -1]], {}, "0 or more"),
        ("Split", [X, [1, 1]], {"num_outputs": 2}, "only one of them"),
        ("Split", [counting(5)], {"num_outputs": 4}, "only the last is smaller"),
        ("Split", [X], {"axis": 1, "outputs": 2, "opset": 13}, "no 2 equal parts"),
        ("Pad", [X, [1, 1]], {}, "Give 4 amounts"),
        ("Pad", [X, [-2, 0, -1, 0]], {}, "remove more"),
        ("Pad", [X, [-2, 0, 1, 0]], {"mode": "edge"}, 'nothing for "edge"'),
        ("Pad", [X, [0] * 4], {"mode": "symmetric"}, "symmetric"),
        ("Pad", [X, [0] * 4, X[0]], {}, "constant_value"),
        ("CenterCropPad", [X, [2]], {}, "one size"),
        ("DepthToSpace", [IMAGE], {"blocksize": 3}, "multiple of 9"),
        ("SpaceToDepth", [IMAGE], {"blocksize": 0}, "1 or more"),
        ("SpaceToDepth", [X], {"blocksize": 1}, "N, C, H, W"),
        ("Trilu", [X[0]], {}, "at least 2"),
    ],
)
def test_refusals(library, op_type, inputs, attributes, message):
    with refused(message):
        library.run(op_type, *inputs, **attributes)


@pytest.mark.parametrize(
    ("op_type", "sizes"),
    [("Expand", [2**40, 1, 1]), ("Tile", [2**40, 1]), ("Pad", [2**40, 0, 0, 0])],
)
def test_huge_results_are_refused_before_they_are_made(library, op_type, sizes):
    with pytest.raises(aa.LimitError):
        library.run(op_type, X, sizes)


@pytest.mark.parametrize("opset", [1, 2, 11, 13, 18])
def test_split_takes_its_sizes_by_name_at_any_opset(library, opset):
    parts = library.run("Split", X, split=[1, 0, 2], axis=1, opset=opset)
    assert_matches(parts, (X[:, :1], X[:, :0], X[:, 1:]))


@pytest.mark.parametrize("outputs", [1, 3])
def test_split_gives_as_many_outputs_as_parts(library, outputs):
    with pytest.raises(aa.InvalidOutputCountError):
        library.run("Split", X, split=[1, 1], outputs=outputs)


@pytest.mark.x32
def test_slice_sentinels_need_no_64_bits(library):
    model = """g (float[2,3] x) => (float[2,2] y) {
        start = Constant<value_ints = [9223372036854775807, 1]>()
        end = Constant<value_ints = [-9223372036854775808, 9223372036854775807]>()
        step = Constant<value_ints = [-1, 1]>()
        y = Slice(x, start, end, , step)
    }"""
    assert_matches(library.run_model(model, {"x": X}), [X[::-1, 1:]])
    assert_matches(library.run("Slice", X, [1], [INT64_MAX]), X[1:])


@pytest.mark.parametrize(
    "dtype",
    [
        object,
        np.complex64,
        np.uint16,
        np.uint64,
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e5m2,
        ml_dtypes.int4,
        ml_dtypes.uint2,
    ],
)
def test_unusual_types_keep_their_values(backend, dtype):
    x = counting(1, 3, dtype=dtype)
    zero = np.full((1, 1), "" if dtype is object else 0, dtype)
    assert_matches(backend.run("Transpose", x), x.T)
    assert_matches(backend.run("Pad", x, [0, 1, 0, 0]), np.hstack([zero, x]))
    assert_matches(backend.run("Pad", x, [0, 1, 0, 0], x[0, 2:]), x[:, [2, 0, 1, 2]])
    assert_matches(backend.run("Pad", x, [0, 1, 0, 0], mode="reflect"), x[:, [1, 0, 1, 2]])


def test_float8e8m0_is_padded_with_zero_bits(backend):
    x = np.ones(1, ml_dtypes.float8_e8m0fnu)
    assert backend.run("Pad", x, [1, 0]).view(np.uint8).tolist() == [0, 127]


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_space_to_depth_undoes_depth_to_space(library, mode):
    x = counting(1, 8, 1, 2)
    spread = runtime("DepthToSpace", x, blocksize=2, mode=mode, opset=13)
    assert_matches(library.run("DepthToSpace", x, blocksize=2, mode=mode), spread)
    assert_matches(library.run("SpaceToDepth", spread, blocksize=2, mode=mode), x)


@given(x=tensors(min_rank=1), data=st.data())
def test_slice_agrees_with_onnxruntime(library, x, data):
    axes = data.draw(st.permutations(range(x.ndim)))[: data.draw(st.integers(1, x.ndim))]

    def one_each(values):
        return ints(*(data.draw(st.sampled_from(values)) for _ in axes))

    bounds = [-1, 0, 1, 2, -2, -5, 5, INT64_MIN]
    inputs = x, one_each(bounds), one_each(bounds[::-1]), ints(*axes), one_each([-1, 1, 2, -2])
    assert_matches(library.run("Slice", *inputs), runtime("Slice", *inputs, opset=13))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@given(x=tensors(min_rank=1, max_rank=2, min_size=1), data=st.data())
def test_pad_agrees_with_numpy_past_the_length_of_the_axis(backend, mode, x, data):
    axis = data.draw(axes_of(x))
    pairs = [(0, 0)] * x.ndim
    pairs[axis] = data.draw(st.tuples(st.sampled_from([7, 1, 0]), st.sampled_from([2, 0])))
    y = backend.run("Pad", x, pairs[axis], None, [axis], mode=mode)
    assert_matches(y, np.pad(x, pairs, mode))


@given(x=tensors(), data=st.data())
def test_movement_agrees_with_numpy(library, x, data):
    perm = data.draw(st.permutations(range(x.ndim)))
    repeats = [data.draw(st.sampled_from([2, 1, 0])) for _ in x.shape]
    view, expected = library.call("Transpose", x, perm=perm), x.transpose(perm)
    assert_matches(view, expected)
    assert_matches(library.run("Reshape", view, [-1]), expected.ravel())
    assert_matches(library.run("Tile", view, ints(*repeats)), np.tile(expected, repeats))
    stacked = library.call("Expand", view, [2, *[1] * x.ndim])
    assert_matches(stacked, np.stack([expected] * 2))
    joined = library.run("Concat", stacked, stacked, axis=-1)
    assert_matches(joined, np.concatenate([np.stack([expected] * 2)] * 2, axis=-1))
