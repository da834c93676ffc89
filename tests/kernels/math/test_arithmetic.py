"""Arithmetic and mathematical functions."""

import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx_aa as aa
from tests.kernels.elementwise_inputs import (
    HALVES,
    INF,
    NAN,
    SOME_INTEGERS,
    f32,
    floats,
    gradient,
    require,
    sample,
    seeds,
    shapes,
    wrapped,
)
from tests.oracles import reference, runtime
from tests.support import assert_matches


def edge_pairs(dtype):
    """A column and a row of the integers at which arithmetic goes wrong."""
    info = np.iinfo(dtype)
    edges = wrapped([info.min, -7, -1, 0, 1, 2, 7, 67, info.max], dtype)
    return edges[:, None], edges


def exactly(function, a, b):
    return wrapped([[function(int(p), int(q)) for q in b] for p in a[:, 0]], a.dtype)


def quotient(a, b):
    return math.trunc(Fraction(a, b)) if b else 0


def power(a, b):
    if b >= 0:
        return pow(a, b, 2**64)
    return a ** (b % 2) if abs(a) == 1 else 0


@pytest.mark.parametrize("dtype", SOME_INTEGERS)
@pytest.mark.parametrize(
    ("op_type", "attributes", "function"),
    [
        ("Add", {}, operator.add),
        ("Sub", {}, operator.sub),
        ("Mul", {}, operator.mul),
        ("Div", {}, quotient),
        ("Mod", {}, lambda a, b: a % b if b else 0),
        ("Mod", {"fmod": 1}, lambda a, b: a - quotient(a, b) * b if b else 0),
    ],
)
def test_integers_wrap_and_divide_by_zero_to_zero(library, dtype, op_type, attributes, function):
    a, b = edge_pairs(dtype)
    assert_matches(library.run(op_type, a, b, **attributes), exactly(function, a, b))


@pytest.mark.parametrize("exponent_dtype", SOME_INTEGERS)
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_powers_are_exact_for_every_exponent(library, dtype, exponent_dtype):
    a, b = edge_pairs(dtype)[0], edge_pairs(exponent_dtype)[1]
    assert_matches(library.run("Pow", a, b), exactly(power, a, b))


@pytest.mark.x32
def test_int64_arithmetic_needs_no_64_bit_device(library):
    a, b = np.array([-7, 3]), np.array([2, 19])
    assert library.run("Div", a, b).tolist() == [-3, 0]
    assert library.run("Pow", a, b).tolist() == [49, 3**19]
    assert library.run("Pow", a, f32([2, 0.5])).tolist() == [49, 1]
    assert library.run("Clip", a, np.array(0)).tolist() == [0, 3]


def test_integer_to_a_float_power_is_exact_if_whole_and_else_truncated(library):
    y = library.run("Pow", np.array([3, 10, 2, -2]), f32([37, 0.5, -1, 3]))
    assert_matches(y, np.array([3**37, 3, 0, -8]))


def test_large_integer_exponent_keeps_its_parity(backend):
    assert_matches(backend.run("Pow", f32([-1, -1]), np.array([2**24 + 1, 2**24])), f32([-1, 1]))


@pytest.mark.parametrize("exponent", [f32(2), f32([3]), f32(0.5), np.array(3), f32([[2]]), f32(-1)])
def test_scalar_exponents_give_the_general_result(backend, exponent):
    x = f32([-1.5, 0, 2, NAN])
    assert_matches(backend.run("Pow", x, exponent), runtime("Pow", x, exponent, opset=15))


@pytest.mark.only("torch", "jax")
def test_a_scalar_exponent_or_bound_still_gets_its_gradient(backend):
    x = f32([0.5, 3])
    if backend.name == "torch":
        from torch.func import grad
    else:
        from jax import grad
    two = backend.array(f32(2))
    in_exponent = grad(lambda y: backend.call("Pow", x, y).sum())(two)
    assert_matches(in_exponent, (x**2 * np.log(x)).sum())
    assert_matches(grad(lambda low: backend.call("Clip", x, low).sum())(two), f32(1))


@pytest.mark.parametrize(("fmod", "function"), [(0, np.mod), (1, np.fmod)])
def test_float_remainders_keep_special_values_and_the_sign_of_zero(library, fmod, function):
    b = f32([-INF, -6, -0.0, 0, 0.1, 3, 1e9, INF, NAN])
    with np.errstate(invalid="ignore"):
        expected = function(b[:, None], b)
    y = library.run("Mod", b[:, None], b, fmod=fmod)
    assert_matches(y, expected, rtol=0, atol=0)
    assert_matches(np.signbit(y[expected == 0]), np.signbit(expected[expected == 0]))


@given(
    op_type=st.sampled_from(["Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "Mean"]),
    shape=shapes,
    other=st.sampled_from([(), (3,), (2, 1, 1)]),
    dtype=floats,
    seed=seeds,
)
def test_binary_operators_broadcast(library, op_type, shape, other, dtype, seed):
    a, b = sample(seed, shape, dtype), sample(seed + 1, other, dtype)
    expected = reference(op_type, *np.broadcast_arrays(a, b), opset=21)
    assert_matches(library.run(op_type, a, b), expected)


@pytest.mark.parametrize(
    ("shape", "attributes", "aligned"),
    [
        ((2, 2, 2), {}, (2, 2, 2)),
        ((2,), {"broadcast": 1}, (1, 1, 2)),
        ((2,), {"broadcast": 1, "axis": 0}, (2, 1, 1)),
        ((2,), {"broadcast": 1, "axis": -2}, (1, 2, 1)),
        ((2, 2), {"broadcast": 1, "axis": 0}, (2, 2, 1)),
        ((1, 1), {"broadcast": 1, "axis": 2}, (1, 1, 1)),
    ],
)
def test_broadcasting_starts_at_axis_before_opset_7(library, shape, attributes, aligned):
    a, b = abs(sample(0, (2, 2, 2), np.float32)), sample(1, shape, np.float32)
    for op_type, function in [("Sub", np.subtract), ("Pow", np.power), ("Less", np.less)]:
        y = library.run(op_type, a, b, opset=6, **attributes)
        assert_matches(y, function(a, b.reshape(aligned)))


@pytest.mark.parametrize(
    ("op_type", "shape", "keywords", "message"),
    [
        ("Add", (3,), {"opset": 6}, "broadcast=1"),
        ("Add", (2, 2, 3), {"opset": 6, "broadcast": 1}, "does not broadcast"),
        ("Add", (2, 3), {"opset": 6, "broadcast": 1, "axis": 1}, "earlier axis"),
        ("Add", (2,), {}, r"\[2, 3\].*\[2\]"),
        ("Max", (3,), {"opset": 7}, "data_1"),
        ("Mod", (3,), {"fmod": 2}, "fmod is 2"),
        ("Clip", (3,), {}, '"min" has the shape'),
    ],
)
def test_bad_arguments_are_refused(library, op_type, shape, keywords, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run(op_type, np.ones((2, 3), np.float32), np.ones(shape, np.float32), **keywords)


@pytest.mark.parametrize("op_type", ["Min", "Max"])
def test_min_and_max_keep_nan(library, op_type):
    assert_matches(library.run(op_type, f32([NAN, 1]), f32([1, NAN])), f32([NAN, NAN]))


@pytest.mark.parametrize("dtype", HALVES)
def test_sum_of_halves_rounds_once(library, dtype):
    require(library, dtype)
    terms = [np.array([value], dtype) for value in (2048, 1, -2048)]
    assert_matches(library.run("Sum", *terms), terms[1])


def test_sign_keeps_nan_and_takes_unsigned_integers(library):
    assert_matches(library.run("Sign", f32([-INF, 0, 2, NAN])), f32([-1, 0, 1, NAN]))
    assert_matches(library.run("Sign", np.uint32([0, 2**32 - 1])), np.uint32([0, 1]))


@pytest.mark.parametrize("op_type", ["Neg", "Abs"])
def test_the_lowest_integer_is_its_own_opposite(library, op_type):
    assert_matches(library.run(op_type, np.int8([-128, -1])), np.int8([-128, 1]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_is_accurate_to_the_last_places(backend, dtype):
    # More elements than one of NumPy's blocks, and not a multiple of it.
    sizes = np.concatenate([np.linspace(0, 7, 20_001), np.geomspace(1e-30, 1e38, 300), [INF, NAN]])
    x = np.stack([sizes, -sizes]).astype(dtype).T
    expected = np.vectorize(math.erf)(x).astype(dtype)
    assert_matches(backend.run("Erf", x), expected, rtol=4 * np.finfo(dtype).eps, atol=0)


@pytest.mark.only("torch", "jax")
def test_erf_has_the_right_gradient_at_every_seam(backend):
    x = np.array([0, 0.5, -1, 1 + 1e-9, -3, 6, 7, -1e100])
    expected = 2 / math.sqrt(math.pi) * np.exp(-x * x)
    assert_matches(gradient(backend, "Erf", x), expected, rtol=1e-11, atol=1e-15)


def test_erf_9_truncates_for_integers(backend):
    y = backend.run("Erf", np.int32([-9, 0, 1, 9]), opset=9)
    assert_matches(y, np.int32([-1, 0, 0, 1]))


@pytest.mark.parametrize(
    ("low", "high"), [(-1, 1), (None, 1), (-1, None), (1, -1), (-INF, INF)], ids=str
)
def test_clip_treats_infinity_and_nan_as_onnxruntime_does(backend, low, high):
    x = f32([-INF, -2, 0.5, INF, NAN])
    bounds = [None if bound is None else f32(bound) for bound in (low, high)]
    expected = runtime("Clip", x, *bounds, opset=13)
    assert_matches(backend.run("Clip", x, *bounds), expected)
    named = {name: bound for name, bound in [("min", low), ("max", high)] if bound is not None}
    for opset in (1, 6):
        assert_matches(backend.run("Clip", x, opset=opset, **named), expected)


def test_clip_to_a_nan_bound_is_nan(backend):
    for bounds in itertools.permutations([f32(0), f32(NAN)]):
        assert_matches(backend.run("Clip", f32([-1, 1]), *bounds), f32([NAN, NAN]))


@pytest.mark.parametrize("dtype", SOME_INTEGERS)
def test_clip_keeps_every_digit_of_integers(backend, dtype):
    x = edge_pairs(dtype)[1]
    bound = np.array(np.iinfo(dtype).max - 1, dtype)
    assert_matches(backend.run("Clip", x, None, bound), np.minimum(x, bound))
    assert_matches(backend.run("Clip", x, bound[None]), np.maximum(x, bound))


@pytest.mark.x32
def test_clip_reaches_the_largest_unsigned_integer_without_64_bits(library):
    x = np.uint32([0, 2**31, 2**32 - 1])
    assert_matches(library.run("Clip", x, np.uint32(7)), np.uint32([7, 2**31, 2**32 - 1]))


@pytest.mark.parametrize("dtype", HALVES)
def test_clip_of_halves(backend, dtype):
    require(backend, dtype)
    y = backend.run("Clip", np.array([-1, 2], dtype), np.array(0, dtype))
    assert_matches(y, np.array([0, 2], dtype))


@pytest.mark.only("torch", "jax")
def test_clip_passes_the_gradient_at_its_bounds(backend):
    x = f32([-1, 0, 3, 6, 7])
    assert_matches(gradient(backend, "Clip", x, f32(0), f32(6)), f32([0, 1, 1, 1, 0]))
