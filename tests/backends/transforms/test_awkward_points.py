"""Gradients where a plain implementation gives NaN, and NaN where a library would lose it."""

import numpy as np
import pytest
from scipy import special

from tests.backends.transforms.libraries import at_once, grad, vmap
from tests.support import assert_matches

differentiable = pytest.mark.only("torch", "jax")
f = np.float32
X = f([-2, 0, 0.25, 4, 200])
POSITIVE = X.clip(min=0.25).astype(float)
CONSTANTS = "<float zero = {0}, float half = {0.5}, float one = {1}, float big = {20}>"


def gradient_of(runner, function):
    return grad(runner, lambda x: function(x).sum())


def model_function(runner, nodes):
    session = runner.session(f"g (float[N] x) => (y) {CONSTANTS} {{ {nodes} }}")
    return lambda x: session.run(None, {"x": x})[0]


@differentiable
@pytest.mark.parametrize(
    ("branch", "slope"),
    [
        ("t = Sqrt(x)", 0.5 / np.sqrt(POSITIVE)),
        ("t = Pow(x, half)", 0.5 / np.sqrt(POSITIVE)),
        ("t = Log(x)", 1 / POSITIVE),
        ("t = Reciprocal(x)", -1 / POSITIVE**2),
        ("s = Sin(x)  t = Div(s, x)", (np.cos(POSITIVE) - np.sinc(POSITIVE / np.pi)) / POSITIVE),
        ("l = Log(x)  t = Mul(x, l)", np.log(POSITIVE) + 1),
        ("r = Sqrt(x)  t = Sin(r)", np.cos(np.sqrt(POSITIVE)) * 0.5 / np.sqrt(POSITIVE)),
        ("s = Add(x, one)  t = Acosh(s)", 1 / np.sqrt((POSITIVE + 1) ** 2 - 1)),
    ],
)
def test_unused_branch_of_where_does_not_reach_the_gradient(backend, branch, slope):
    function = model_function(backend, f"{branch}  c = Greater(x, zero)  y = Where(c, t, zero)")
    gradient = at_once(backend, gradient_of(backend, function))(backend.array(X))
    assert_matches(gradient, f(np.where(X > 0, slope, 0)))


@differentiable
@pytest.mark.parametrize("op_type", ["Tanh", "Erf", "Sigmoid", "Softplus", "Mish", "Gelu"])
def test_nan_passes_through_an_activation_only_if_it_is_used(library, op_type):
    nodes = f"r = Sqrt(x)  t = {op_type}(r)  c = Less(x, zero)  y = Where(c, zero, t)"
    gradient = at_once(library, gradient_of(library, model_function(library, nodes)))
    assert_matches(gradient(library.array(f([-1, np.nan]))), f([0, np.nan]))


@differentiable
def test_unused_branch_may_overflow(library):
    nodes = "e = Exp(x)  s = Add(e, one)  t = Log(s)  c = Less(x, big)  y = Where(c, t, x)"
    gradient = gradient_of(library, model_function(library, nodes))(library.array(X))
    assert_matches(gradient, special.expit(X))


@differentiable
def test_weight_in_an_unused_branch_gets_a_finite_gradient(library):
    x, call = library.array(X), library.call

    def loss(weight):
        def row(x):
            return call("Where", x > 0, call("Mul", weight, call("Log", x)), 0.0)

        return vmap(library, row)(x[None]).sum()

    assert_matches(
        at_once(library, grad(library, loss))(library.array(np.array(f(3)))), np.log(X[2:]).sum()
    )


@differentiable
def test_guarded_operators_have_second_derivatives(library):
    nodes = "l = Log(x)  t = Mul(x, l)  c = Greater(x, zero)  y = Where(c, t, zero)"
    second = gradient_of(library, gradient_of(library, model_function(library, nodes)))
    assert_matches(at_once(library, second)(library.array(X))[2:], 1 / X[2:])


@pytest.mark.only("jax")
def test_square_of_a_negative_number_has_a_forward_derivative(library):
    import jax

    square = jax.jit(lambda x, y: library.call("Pow", x, y))
    assert_matches(jax.jvp(lambda x: square(x, f(2)), [X], [np.ones_like(X)])[1], 2 * X)


@differentiable
@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("masked", [-np.inf, np.finfo(f).min])
def test_masked_softmax(backend, op_type, masked):
    is_kept = np.array([[True, False, True], [False, False, False]])
    x, weights = f([[1, 2, 3], [4, 5, 6]]), f([[1, 2, 4], [1, 2, 4]])

    def function(x):
        y = backend.call(op_type, x + backend.array(f(np.where(is_kept, 0, masked))))
        return backend.call("Where", is_kept, y, 0.0) * backend.array(weights)

    p, w = special.softmax([1, 3]), np.array([1, 4])
    expected = np.zeros_like(x)
    expected[is_kept] = p * (w - p @ w) if op_type == "Softmax" else w - p * w.sum()
    assert_matches(at_once(backend, gradient_of(backend, function))(backend.array(x)), expected)


@differentiable
@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_unused_softmax_row_that_is_nan_has_no_gradient(backend, op_type, bad):
    def function(x):
        return backend.call("Where", np.array([False]), backend.call(op_type, x), 0.0)

    gradient = at_once(backend, gradient_of(backend, function))(backend.array(f([[1, bad, 3]])))
    assert_matches(gradient, np.zeros((1, 3), f))


@differentiable
def test_attention_to_nothing_has_no_gradient(backend):
    mask = np.array([[True, True], [False, False]])
    x = np.random.default_rng(0).normal(size=(1, 1, 2, 4)).astype(f)
    function = gradient_of(backend, lambda q: backend.call("Attention", q, x, x, mask))
    gradient = np.asarray(at_once(backend, function)(backend.array(x)))[0, 0]
    assert np.isfinite(gradient).all()
    assert gradient[0].all()
    assert not gradient[1].any()


@differentiable
@pytest.mark.parametrize(
    ("op_type", "attributes", "expected"),
    [
        ("MaxPool", {"kernel_shape": [2], "strides": [2]}, [1, 0, 1, 0]),
        ("MaxPool", {"kernel_shape": [3], "pads": [1, 1]}, [2, 1, 1, 0]),
        ("MaxPool", {"kernel_shape": [2], "dilations": [2]}, [1, 1, 0, 0]),
        ("GlobalMaxPool", {}, [0.25] * 4),
        ("ReduceMax", {}, [0.25] * 4),
        ("LpPool", {"kernel_shape": [2]}, [0] * 4),
        ("GlobalLpPool", {}, [0] * 4),
        ("ReduceL2", {}, [0] * 4),
        ("Relu", {}, [0] * 4),
    ],
)
def test_ties_at_zero(backend, op_type, attributes, expected):
    function = gradient_of(backend, lambda x: backend.call(op_type, x, **attributes))
    gradient = at_once(backend, function)(backend.array(np.zeros((1, 1, 4), f)))
    assert_matches(gradient, f([[expected]]))


@differentiable
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-12)])
def test_erf_where_its_approximations_meet(backend, dtype, tolerance):
    x = np.array([0, 1e-30, 0.999, 1, 1.001, 2, 5.999, 6, 6.001, 1e18, np.inf])
    x = np.concatenate([x, -x]).astype(dtype)
    gradient = at_once(backend, gradient_of(backend, lambda x: backend.call("Erf", x)))
    expected = np.exp(-x * x) * dtype(2 / np.sqrt(np.pi))
    assert_matches(gradient(backend.array(x)), expected, rtol=tolerance, atol=tolerance)


@differentiable
@pytest.mark.full_on_jax
def test_adaptive_roi_align_has_a_gradient_by_its_regions(library):
    ramp = np.tile(np.arange(6, dtype=f), (1, 1, 6, 1))
    function = gradient_of(
        library, lambda rois: library.call("RoiAlign", ramp, rois, np.int64([0]))
    )
    assert_matches(function(library.array(f([[1.2, 1.2, 3.7, 3.7]]))), f([[0.5, 0, 0.5, 0]]))


LONG = np.ones((1, 1, 72, 72), f)
LONG[0, 0, 30, 30] = np.nan
WHOLE = [0, 0, 71, 71]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("ReduceMax", [LONG], {}),
        ("ReduceMin", [LONG], {}),
        ("GlobalMaxPool", [LONG], {}),
        ("MaxPool", [LONG], {"kernel_shape": [72, 72]}),
        (
            "MaxPool",
            [np.tile(f([1, np.nan]), (1, 4, 72, 36))],
            {"kernel_shape": [2, 2], "strides": [2, 2]},
        ),
        ("Softmax", [LONG.reshape(1, -1)], {}),
        ("Normalizer", [LONG.reshape(1, -1)], {"norm": "MAX", "domain": "ai.onnx.ml"}),
        ("DynamicQuantizeLinear", [LONG], {}),
        ("RoiAlign", [LONG, f([WHOLE]), np.int64([0])], {"mode": "max", "sampling_ratio": 36}),
        (
            "MaxRoiPool",
            [np.full((1, 2048, 1, 1), np.nan, f), f([[0] * 5])],
            {"pooled_shape": [1, 1]},
        ),
    ],
)
@pytest.mark.full_on_jax
def test_nan_survives_a_large_maximum(backend, op_type, inputs, attributes):
    result = backend.run(op_type, *inputs, **attributes)
    assert np.isnan(result[1] if isinstance(result, tuple) else result).all()
