"""Reductions, running sums and ranking."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import onnx_aa as aa
from tests.kernels.elementwise_inputs import (
    HALVES,
    INF,
    NAN,
    SOME_INTEGERS,
    f32,
    gradient,
    require,
    sample,
    seeds,
    wrapped,
)
from tests.oracles import runtime
from tests.support import assert_matches

IDENTITIES = {
    "ReduceSum": 0,
    "ReduceProd": 1,
    "ReduceMean": 0,
    "ReduceMax": -INF,
    "ReduceMin": INF,
    "ReduceSumSquare": 0,
    "ReduceL1": 0,
    "ReduceL2": 0,
    "ReduceLogSum": -INF,
    "ReduceLogSumExp": -INF,
}


@given(
    op_type=st.sampled_from(sorted(IDENTITIES)),
    axes=st.lists(st.integers(-3, 2), max_size=3),
    keepdims=st.integers(0, 1),
    noop=st.integers(0, 1),
    dtype=st.sampled_from([np.float32, np.float64]),
    seed=seeds,
)
def test_reductions_match_onnxruntime(library, op_type, axes, keepdims, noop, dtype, seed):
    inputs = abs(sample(seed, (2, 2, 3), dtype)), np.array(axes, np.int64)
    keywords = {"keepdims": keepdims, "noop_with_empty_axes": noop, "opset": 18}
    assert_matches(library.run(op_type, *inputs, **keywords), runtime(op_type, *inputs, **keywords))


@pytest.mark.parametrize("op_type", IDENTITIES)
def test_integer_reductions_with_axes_as_an_attribute(library, op_type):
    x = np.int32([[-3, 9, 2], [4, -4, 1]])
    keywords = {"axes": [-1], "keepdims": 0, "opset": 11}
    real = runtime(op_type, x.astype(np.float64), **keywords)
    assert_matches(library.run(op_type, x, **keywords), real.astype(np.int32))


@pytest.mark.parametrize(("op_type", "identity"), IDENTITIES.items())
def test_an_empty_axis_gives_the_identity(library, op_type, identity):
    x = np.zeros((0, 3), np.float32)
    assert_matches(library.run(op_type, x, [0]), np.full((1, 3), identity, np.float32))
    assert_matches(library.run(op_type, x, [1], keepdims=0), f32([]))


@pytest.mark.parametrize(
    ("dtype", "lowest", "highest"),
    [
        (bool, False, True),
        (np.int8, -128, 127),
        (np.uint32, 0, 2**32 - 1),
        (np.uint64, 0, 2**64 - 1),
    ],
)
def test_the_extremes_of_nothing_are_the_limits_of_the_type(library, dtype, lowest, highest):
    x = np.zeros((0, 2), dtype)
    assert_matches(library.run("ReduceMax", x, [0]), np.full((1, 2), lowest, dtype))
    assert_matches(library.run("ReduceMin", x, [0]), np.full((1, 2), highest, dtype))


@pytest.mark.parametrize(
    ("op_type", "function"),
    [("ReduceSumSquare", np.square), ("ReduceL2", np.abs), ("ReduceLogSumExp", np.positive)],
)
def test_reducing_no_axes_still_takes_the_other_steps(library, op_type, function):
    x = f32([-3, 2])
    assert_matches(library.run(op_type, x, noop_with_empty_axes=1), function(x))
    assert_matches(library.run(op_type, f32(-3)), function(f32(-3)))


def test_a_repeated_axis_counts_once(library):
    inputs = sample(0, (2, 3), np.float32), np.array([1, -1])
    assert_matches(library.run("ReduceMean", *inputs), runtime("ReduceMean", *inputs, opset=18))


@pytest.mark.parametrize("size", [3, 5000])  # Libraries treat long rows with other code.
def test_nan_is_both_the_largest_and_the_smallest(library, size):
    x = np.tile(np.arange(size, dtype=np.float32), (2, 1))
    x[0, 1] = NAN
    assert_matches(library.run("ReduceMax", x, [1]), f32([[NAN], [size - 1]]))
    assert_matches(library.run("ReduceMin", x, [1]), f32([[NAN], [0]]))
    assert_matches(library.run("ArgMax", x, axis=1), np.array([[1], [size - 1]]))
    assert_matches(library.run("ArgMin", x, axis=1), np.array([[1], [0]]))


def test_integer_sums_wrap_but_their_mean_truncates_exactly(library):
    x = np.int32([[2**31 - 1, 2**31 - 1], [-3, -4]])
    assert_matches(library.run("ReduceSum", x, [1]), np.int32([[-2], [-7]]))
    assert_matches(library.run("ReduceMean", x, [1]), np.int32([[2**31 - 1], [-3]]))
    assert_matches(library.run("ReduceMean", np.array([2**60, 2**60 + 2])), np.array([2**60 + 1]))


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_accumulate_in_float32(library, dtype):
    require(library, dtype)
    x = np.ones((4096, 2), dtype)
    assert_matches(library.run("ReduceSum", x, [0]), np.full((1, 2), 4096, dtype))
    assert_matches(library.run("CumSum", x, 0)[-1], np.full(2, 4096, dtype))


def test_log_sum_exp_survives_large_and_infinite_values(library):
    x = f32([[1000, 1000], [-1000, -INF], [-INF, -INF], [INF, 0], [INF, NAN]])
    expected = f32([1000 + np.log(2), -1000, -INF, INF, NAN])
    assert_matches(library.run("ReduceLogSumExp", x, [1], keepdims=0), expected)


@pytest.mark.only("torch", "jax")
def test_gradients_stay_finite_at_zero_norms_and_masks(library):
    x = f32([[0, 0], [3, -4]])
    assert_matches(gradient(library, "ReduceL2", x, [1]), f32([[0, 0], [0.6, -0.8]]))
    x = f32([[-INF, -INF], [1, 1]])
    assert_matches(gradient(library, "ReduceLogSumExp", x, [1]), f32([[0, 0], [0.5, 0.5]]))
    y = gradient(library, "LogCumSumExp", f32([-INF, -INF, 1, 1]), weights=[0, 0, 1, 1])
    assert_matches(y, f32([0, 0, 1.5, 0.5]))


@given(
    op_type=st.sampled_from(["CumSum", "CumProd"]),
    shape=st.sampled_from([(2, 3), (0, 3), (2, 1, 3)]),
    axis=st.integers(-2, 1),
    exclusive=st.integers(0, 1),
    reverse=st.integers(0, 1),
    dtype=st.sampled_from([np.float32, np.int32, np.uint32, np.int64]),
    seed=seeds,
)
def test_running_totals_reduce_each_prefix(
    library, op_type, shape, axis, exclusive, reverse, dtype, seed
):
    x = sample(seed, shape, dtype)
    function = np.sum if op_type == "CumSum" else np.prod
    rows = np.moveaxis(x, axis, 0)
    expected = np.empty_like(rows)
    for index in range(len(rows)):
        covered = rows[index + exclusive :] if reverse else rows[: index + 1 - exclusive]
        expected[index] = function(covered, axis=0, dtype=dtype)
    y = library.run(op_type, x, axis, exclusive=exclusive, reverse=reverse)
    assert_matches(y, np.moveaxis(expected, 0, axis))


@pytest.mark.parametrize("op_type", ["CumSum", "CumProd"])
def test_exclusive_running_totals_of_an_empty_axis_are_empty(library, op_type):
    x = np.zeros((0, 3), np.float32)
    assert_matches(library.run(op_type, x, 0, exclusive=1, reverse=1), x)


def test_log_cum_sum_exp_is_stable_in_every_prefix(library):
    x = f32([[-INF, -1000, -1000, 0, 1000], [0, INF, INF, NAN, 0]]).T
    expected = np.stack([special.logsumexp(x[: end + 1], axis=0) for end in range(5)])
    assert_matches(library.run("LogCumSumExp", x), expected)


def ranked(x, k, largest):
    """Python's stable sort of each row, with NaN above everything."""

    def order(row):
        keys = [(1, 0) if value != value else (0, value) for value in row]
        return sorted(range(len(row)), key=keys.__getitem__, reverse=bool(largest))[:k]

    indices = np.array([order(row) for row in x.tolist()], np.int64).reshape(len(x), k)
    return np.take_along_axis(x, indices, 1), indices


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(
    "row",
    [
        [3, 1, 4, 8, 5, 9, 2, 6],
        [7, 1, 7, 1, 7, 1, 7, 1],
        [9, 9, 8, 1, 1, 2, 5, 5],
        [-0.0, 0, -0.0, 0, 0, -0.0, 0, 0],
        [1, -NAN, INF, NAN, -INF, 2, 3, 4],
        [NAN, NAN, 1, NAN, NAN, NAN, NAN, NAN],
    ],
)
def test_top_k_lists_the_lower_index_first(backend, row, largest):
    x = f32([row, row[::-1]])
    assert_matches(backend.run("TopK", x, 3, largest=largest, sorted=0), ranked(x, 3, largest))


@pytest.mark.parametrize("dtype", SOME_INTEGERS)
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_orders_the_limits_of_integers(backend, dtype, largest):
    info = np.iinfo(dtype)
    x = wrapped([[info.max - 1, info.min, 5, info.max, info.min + 1, 6]], dtype)
    assert_matches(backend.run("TopK", x, 2, largest=largest), ranked(x, 2, largest))


@given(
    k=st.sampled_from([2, 0, 6]),
    columns=st.sampled_from([2, 0]),
    dtype=st.sampled_from([np.float32, np.float64, np.uint8]),
    seed=seeds,
)
def test_top_k_along_the_first_axis(backend, k, columns, dtype, seed):
    x = sample(seed, (6, columns), dtype)
    expected = [part.T for part in ranked(x.T, k, True)]
    assert_matches(backend.run("TopK", x, np.array([k]), axis=0), expected)


@pytest.mark.only("torch")
def test_top_k_runs_under_vmap(backend):
    from torch import vmap

    x = sample(0, (2, 6), np.float32)
    assert_matches(
        vmap(lambda row: backend.call("TopK", row, 2))(backend.array(x)), ranked(x, 2, 1)
    )


def test_top_k_1_takes_k_as_an_attribute(library):
    x = f32([[1, 3, 2]])
    assert_matches(library.run("TopK", x, k=2, opset=1), ranked(x, 2, True))


@pytest.mark.x32
def test_indices_and_limits_need_no_64_bit_device(library):
    x = np.array([4, 9, 9, 1])
    assert library.run("ArgMax", x, select_last_index=1).tolist() == [2]
    assert [part.tolist() for part in library.run("TopK", x, 2)] == [[9, 9], [1, 2]]
    assert library.run("ReduceMean", x).tolist() == [5]
    assert library.run("ReduceL2", x).tolist() == [13]
    lowest = library.run("ReduceMax", x[:0])
    assert lowest.tolist() == [np.iinfo(lowest.dtype).min]


@pytest.mark.parametrize(
    ("op_type", "arguments", "keywords", "message"),
    [
        ("ReduceSum", [[2]], {}, "axis 2 is out of range"),
        ("CumSum", [-3], {}, "axis -3 is out of range"),
        ("LogCumSumExp", [], {"axis": 2}, "axis 2 is out of range"),
        ("ArgMax", [], {"axis": 0}, "is empty"),
        ("TopK", [4], {}, "k is 4"),
        ("TopK", [-1], {}, "k is -1"),
    ],
)
def test_bad_arguments_are_refused(library, op_type, arguments, keywords, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run(op_type, np.zeros((0, 3), np.float32), *arguments, **keywords)
