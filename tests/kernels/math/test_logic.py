"""Comparisons, logic and bit operations."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx_aa as aa
from tests.kernels.elementwise_inputs import (
    INF,
    INTEGERS,
    NAN,
    SOME_INTEGERS,
    f32,
    sample,
    seeds,
    shapes,
    wrapped,
)
from tests.oracles import reference
from tests.support import assert_matches

COMPARISONS = ["Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual"]


@pytest.mark.parametrize("op_type", COMPARISONS)
def test_zeros_are_equal_and_nan_compares_false(library, op_type):
    y = library.run(op_type, f32([0.0, NAN, NAN, 1]), f32([-0.0, NAN, 1, NAN]))
    assert_matches(y, np.array(["Equal" in op_type, False, False, False]))


@given(
    op_type=st.sampled_from([*COMPARISONS, "BitwiseAnd", "BitwiseOr", "BitwiseXor"]),
    shape=shapes,
    dtype=st.sampled_from(INTEGERS),
    seed=seeds,
)
def test_integer_operators_match_the_reference(library, op_type, shape, dtype, seed):
    a, b = sample(seed, shape, dtype), sample(seed + 1, shape[-1:], dtype)
    assert_matches(library.run(op_type, a, b), reference(op_type, a, b, opset=21))


def test_equal_and_where_take_strings(library):
    texts, other = np.array(["é", "b"], dtype=object), np.array("é", dtype=object)
    assert_matches(library.run("Equal", texts, other), np.array([True, False]))
    assert_matches(library.run("Equal", other, other), np.array(True))
    assert_matches(library.run("Where", np.array(False), texts, other), np.array(["é", "é"]))
    assert_matches(library.run("Where", np.array(False), other, other), other)


def test_and_1_broadcasts_from_an_axis(library):
    a, b = np.ones((2, 2), bool), np.array([True, False])
    assert_matches(library.run("And", a, b, broadcast=1, axis=0, opset=1), a & b[:, None])


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("negative", [False, True])
@pytest.mark.parametrize("positive", [False, True])
def test_is_inf_detects_the_chosen_signs(library, dtype, negative, positive):
    x = np.array([-INF, INF, NAN, 1], dtype)
    y = library.run("IsInf", x, detect_negative=int(negative), detect_positive=int(positive))
    assert_matches(y, np.array([negative, positive, False, False]))


@pytest.mark.parametrize("dtype", SOME_INTEGERS)
def test_shifts_past_the_width_leave_only_the_sign(library, dtype):
    info = np.iinfo(dtype)
    x = wrapped([info.min, -5, 5, info.max], dtype)
    y = wrapped([-1, 0, 1, info.bits - 1, info.bits, 100], dtype)
    amounts = [int(amount) if 0 <= amount < info.bits else info.bits for amount in y]
    left = wrapped([[int(p) << q for q in amounts] for p in x], dtype)
    right = wrapped([[int(p) >> q for q in amounts] for p in x], dtype)
    assert_matches(library.run("BitShift", x[:, None], y, direction="LEFT"), left)
    assert_matches(library.run("BitShift", x[:, None], y, direction="RIGHT"), right)
    assert_matches(library.run("BitwiseNot", x), wrapped([~int(p) for p in x], dtype))


def test_bad_arguments_are_refused(library):
    one = np.uint8([1])
    with pytest.raises(aa.InvalidArgumentError, match='"UP"'):
        library.run("BitShift", one, one, direction="UP")
    with pytest.raises(aa.InvalidArgumentError, match="bool"):
        library.run("Not", one)
    with pytest.raises(aa.InvalidArgumentError, match="same type"):
        library.run("Equal", one, np.int8([1]))
