"""Activation functions and the softmax family."""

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
    f32,
    floats,
    gradient,
    require,
    sample,
    seeds,
    shapes,
)
from tests.oracles import runtime
from tests.support import assert_matches


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def elu(x, alpha):
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


DEFINITIONS = [
    ("Relu", {}, lambda x: np.maximum(x, 0)),
    ("LeakyRelu", {"alpha": 0.25}, lambda x: np.where(x < 0, x / 4, x)),
    ("LeakyRelu", {"alpha": 2.0}, lambda x: np.where(x < 0, x * 2, x)),
    ("Elu", {"alpha": 1.0}, lambda x: elu(x, 1)),
    ("Selu", {"opset": 1}, lambda x: 1.0507 * elu(x, 1.6732)),
    ("Celu", {"alpha": 2.0}, lambda x: 2 * elu(x / 2, 1)),
    ("Sigmoid", {}, special.expit),
    ("HardSwish", {}, lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    ("Swish", {"alpha": 0.5}, lambda x: x * special.expit(x / 2)),
    ("Softplus", {}, lambda x: np.logaddexp(x, 0)),
    ("Mish", {}, lambda x: x * np.tanh(np.logaddexp(x, 0))),
    ("Softsign", {}, lambda x: x / (1 + abs(x))),
    ("Gelu", {}, lambda x: x * special.ndtr(x)),
    ("Gelu", {"approximate": "tanh"}, tanh_gelu),
]
each_definition = pytest.mark.parametrize(("op_type", "attributes", "function"), DEFINITIONS)
EXTREMES = f32([-1e4, -100, -5, -0.5, 0, 0.5, 5, 100, 1e4, NAN])


@each_definition
def test_extreme_values_neither_overflow_nor_lose_nan(backend, op_type, attributes, function):
    with np.errstate(invalid="ignore"):
        expected = f32(function(EXTREMES.astype(np.float64)))
    assert_matches(backend.run(op_type, EXTREMES, **attributes), expected)


@given(definition=st.sampled_from(DEFINITIONS), shape=shapes, dtype=floats, seed=seeds)
def test_any_shape_and_precision(backend, definition, shape, dtype, seed):
    op_type, attributes, function = definition
    x = sample(seed, shape, dtype)
    expected = function(x.astype(np.float64)).astype(dtype)
    assert_matches(backend.run(op_type, x, **attributes), expected)


@pytest.mark.parametrize("shape", [(), (0, 3)])
@pytest.mark.only("numpy", "torch")
@each_definition
def test_scalars_and_empty_tensors(backend, op_type, attributes, function, shape):
    x = sample(0, shape, np.float32)
    assert_matches(backend.run(op_type, x, **attributes), f32(function(x.astype(np.float64))))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("op_type", "function"),
    [
        ("Relu", lambda x: np.maximum(x, 0)),
        ("Erf", special.erf),
        ("Sigmoid", special.expit),
        ("Gelu", lambda x: x * special.ndtr(x)),
        ("LogSoftmax", special.log_softmax),
    ],
)
def test_halves_are_rounded_once(backend, op_type, function, dtype):
    require(backend, dtype)
    x = np.linspace(-3, 3, 10).astype(dtype)
    expected = function(x.astype(np.float64)).astype(dtype)
    assert_matches(backend.run(op_type, x), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", HALVES)
def test_softmax_of_very_many_halves(backend, dtype):
    require(backend, dtype)
    many = np.zeros(2**17, dtype=dtype)  # Their sum is too large for float16.
    assert_matches(backend.run("Softmax", many), many + dtype(2**-17), rtol=0, atol=0)


@pytest.mark.only("torch", "jax")
@each_definition
def test_gradients_are_finite_and_right(backend, op_type, attributes, function):
    x, step = EXTREMES.astype(np.float64), 1e-6
    x[-1] = 1
    expected = (function(x + step) - function(x - step)) / (2 * step)
    actual = aa.to_numpy(gradient(backend, op_type, x, **attributes))
    has_kink = op_type in ("Relu", "LeakyRelu", "Selu")
    is_smooth = (x != 0) | (not has_kink)
    assert_matches(actual[is_smooth], expected[is_smooth])
    assert np.isfinite(actual).all()


@pytest.mark.only("torch", "jax")
def test_relu_has_no_gradient_at_zero(backend):
    assert_matches(gradient(backend, "Relu", f32([-1, 0, 1])), f32([0, 0, 1]))


def test_relu_keeps_infinity_and_integers(backend):
    assert_matches(backend.run("Relu", f32([-INF, INF])), f32([0, INF]))
    assert_matches(backend.run("Relu", np.array([-3, 2**62 + 1])), np.array([0, 2**62 + 1]))


@pytest.mark.parametrize(("size", "error"), [(1_001, 3e-7), (40_001, 1.5e-6)])
def test_exact_gelu_is_accurate_at_either_size(backend, size, error):
    # torch and NumPy both treat large tensors with other code.
    x = np.linspace(-12, 12, 2 * size, dtype=np.float32)[::-2]
    expected = f32(x * special.ndtr(x.astype(np.float64)))
    assert_matches(backend.run("Gelu", x), expected, rtol=1e-6, atol=error)


@pytest.mark.only("jax", "strict")
def test_exact_gelu_keeps_the_digits_of_small_results(backend):
    x = np.linspace(-12, 12, 4099, dtype=np.float32)
    expected = f32(x * special.ndtr(x.astype(np.float64)))
    assert_matches(backend.run("Gelu", x), expected, rtol=3e-5, atol=0)


@pytest.mark.parametrize(
    ("op_type", "has_bias", "attributes"),
    [
        ("Gelu", False, {}),
        ("BiasGelu", True, {}),
        ("FastGelu", False, {}),
        ("FastGelu", True, {}),
        ("QuickGelu", False, {}),
        ("QuickGelu", False, {"alpha": 1.0}),
    ],
)
def test_microsoft_gelus_match_onnxruntime(backend, op_type, has_bias, attributes):
    inputs = [sample(0, (2, 3), np.float32), sample(1, (3,), np.float32)][: 1 + has_bias]
    keywords = {"domain": "com.microsoft", "opset": 1, **attributes}
    assert_matches(backend.run(op_type, *inputs, **keywords), runtime(op_type, *inputs, **keywords))


def test_prelu_slopes_belong_to_channels_only_before_opset_7(library):
    x, slope = -np.ones((1, 2, 2), np.float32), f32([2, 3])
    assert_matches(library.run("PRelu", x, slope, opset=6), x * slope[:, None])
    assert_matches(library.run("PRelu", x, slope, opset=7), x * slope)


@pytest.mark.parametrize("dtype", [np.int8, np.uint32])
@pytest.mark.parametrize(("bias", "lambd"), [(1.5, 0.5), (2.0, 2.0), (-0.5, 1.5)])
def test_shrink_truncates_integers(library, dtype, bias, lambd):
    x = np.array([-5, -2, -1, 0, 1, 2, 5] if dtype == np.int8 else [0, 2, 3, 9], dtype)
    expected = runtime("Shrink", x, bias=bias, lambd=lambd, opset=9)
    assert_matches(library.run("Shrink", x, bias=bias, lambd=lambd), expected)


def test_shrink_keeps_every_digit_of_int64(library):
    assert_matches(library.run("Shrink", np.array([2**62 + 3]), bias=1.5), np.array([2**62 + 1]))


@pytest.mark.parametrize(
    ("op_type", "other", "keywords", "message"),
    [
        ("PRelu", [(2, 2, 3)], {}, '"slope" has the shape'),
        ("SwiGLU", [(3,)], {}, '"B" has the shape'),
        ("GeGLU", [(1, 3)], {}, '"B" has the shape'),
        ("BiasGelu", [(1,)], {"domain": "com.microsoft"}, '"B" has the shape'),
        ("FastGelu", [(2, 3)], {"domain": "com.microsoft"}, '"bias" has the shape'),
        ("Gelu", [], {"approximate": "fast"}, '"fast"'),
        ("Softmax", [], {"axis": 2}, "axis 2 is out of range"),
        ("Hardmax", [], {"axis": -3, "opset": 11}, "axis -3 is out of range"),
    ],
)
def test_bad_arguments_are_refused(library, op_type, other, keywords, message):
    inputs = [np.ones(shape, np.float32) for shape in [(2, 3), *other]]
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run(op_type, *inputs, **keywords)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize(("opset", "axis"), [(1, 0), (11, -2), (11, 2), (13, 1)])
def test_softmax_family_flattens_only_before_opset_13(backend, op_type, opset, axis):
    x = sample(0, (2, 2, 3), np.float32)
    expected = runtime(op_type, x, axis=axis, opset=opset)
    assert_matches(backend.run(op_type, x, axis=axis, opset=opset), expected)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_family_takes_empty_tensors(backend, op_type, axis):
    x = np.zeros((0, 3), np.float32)
    assert_matches(backend.run(op_type, x, axis=axis), x)


MASKED = np.array([[0, -INF, 0], [-INF, 1000, -INF], [1, 2, -INF]])


def test_masked_elements_get_no_share_and_a_wholly_masked_row_is_nan(backend):
    x = np.concatenate([MASKED[:2], [[-INF] * 3]])
    expected = np.array([[0.5, 0, 0.5], [0, 1, 0], [NAN] * 3])
    assert_matches(backend.run("Softmax", x), expected)
    with np.errstate(divide="ignore"):
        assert_matches(backend.run("LogSoftmax", x), np.log(expected))


@pytest.mark.only("torch", "jax")
def test_masks_and_ties_keep_the_gradients_right(backend):
    shares = special.softmax(MASKED, axis=-1)
    weights = np.arange(9.0).reshape(3, 3)
    expected = shares * (weights - (weights * shares).sum(-1, keepdims=True))
    assert_matches(gradient(backend, "Softmax", MASKED, weights=weights), expected)
    expected = weights - shares * weights.sum(-1, keepdims=True)
    assert_matches(gradient(backend, "LogSoftmax", MASKED, weights=weights), expected)
