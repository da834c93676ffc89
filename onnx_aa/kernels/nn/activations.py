"""Activation functions, as operators and as the names that other operators' attributes give."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._checks import check_broadcasts, check_shape
from onnx_aa.kernels._elementwise import is_integer
from onnx_aa.kernels._kernel import contrib, kernel
from onnx_aa.primitives.recurrent import Activation


@kernel("Relu", halves=True)
def relu(ctx: Context, x: Array) -> Array:
    """max(x, 0). NaN stays NaN."""
    return ctx.primitives.relu(x)


@kernel("LeakyRelu")
def leaky_relu(ctx: Context, x: Array, alpha: float) -> Array:
    """alpha * x where x < 0, and x elsewhere."""
    return ctx.primitives.leaky_relu(x, alpha)


@kernel("PRelu", since=7, halves=True)
def prelu(ctx: Context, x: Array, slope: Array) -> Array:
    """slope * x where x < 0, and x elsewhere. `slope` broadcasts to x."""
    check_broadcasts("slope", slope, x.shape)
    return ctx.xp.where(x < 0, x * slope, x)


@kernel("PRelu", since=1, halves=True)
def prelu_1(ctx: Context, x: Array, slope: Array) -> Array:
    """slope * x where x < 0, and x elsewhere. Before opset 7, a vector is by channel."""
    if x.ndim > 2 and tuple(slope.shape) == (x.shape[1],):
        slope = ctx.xp.reshape(slope, (x.shape[1], *(1,) * (x.ndim - 2)))
    return prelu(ctx, x, slope)


@kernel("Elu")
def elu(ctx: Context, x: Array, alpha: float) -> Array:
    """alpha * (exp(x) - 1) where x < 0, and x elsewhere."""
    return ctx.xp.where(x < 0, alpha * ctx.xp.expm1(-ctx.primitives.relu(-x)), x)


@kernel("Selu")
def selu(ctx: Context, x: Array, alpha: float, gamma: float) -> Array:
    """gamma * alpha * (exp(x) - 1) where x < 0, and gamma * x elsewhere."""
    return elu(ctx, x, alpha) * gamma


@kernel("Celu")
def celu(ctx: Context, x: Array, alpha: float) -> Array:
    """alpha * (exp(x / alpha) - 1) where x < 0, and x elsewhere."""
    return ctx.xp.where(x < 0, alpha * ctx.xp.expm1(ctx.primitives.relu(-x) / -alpha), x)


@kernel("ThresholdedRelu")
def thresholded_relu(ctx: Context, x: Array, alpha: float) -> Array:
    """x where x > alpha, and 0 elsewhere."""
    return ctx.xp.where(x > alpha, x, 0.0)


@kernel("Shrink")
def shrink(ctx: Context, input: Array, bias: float, lambd: float) -> Array:
    """x + bias where x < -lambd, x - bias where x > lambd, else 0. Integers are truncated."""
    xp = ctx.xp
    if is_integer(ctx, input):
        real = xp.astype(input, ctx.widest_float)
        raised, lowered = (_add_and_truncate(ctx, input, real, step) for step in (bias, -bias))
    else:
        real, raised, lowered = input, input + bias, input - bias
    return xp.where(real < -lambd, raised, xp.where(real > lambd, lowered, 0))


def _add_and_truncate(ctx: Context, x: Array, real: Array, step: float) -> Array:
    """In integers, because `real`, which is `x` as a float, may have lost digits."""
    whole = math.floor(step)
    y = x + ctx.asarray(whole, x.dtype)
    return y if whole == step else y + ctx.xp.astype(real < -step, x.dtype)


@kernel("Sigmoid", halves=True)
def sigmoid(ctx: Context, x: Array) -> Array:
    """1 / (1 + exp(-x))."""
    return ctx.primitives.sigmoid(x)


@kernel("HardSigmoid")
def hard_sigmoid(ctx: Context, x: Array, alpha: float, beta: float) -> Array:
    """max(0, min(1, alpha * x + beta))."""
    return ctx.primitives.clip(x * alpha + beta, 0.0, 1.0)


@kernel("HardSwish")
def hard_swish(ctx: Context, x: Array) -> Array:
    """x * max(0, min(1, x / 6 + 1 / 2))."""
    return x * hard_sigmoid(ctx, x, 1 / 6, 0.5)


@kernel("Swish")
def swish(ctx: Context, x: Array, alpha: float) -> Array:
    """x * sigmoid(alpha * x)."""
    return x * ctx.primitives.sigmoid(x if alpha == 1 else x * alpha)


@contrib("QuickGelu", "X: T -> Y: T", {"T": FLOATS})
def quick_gelu(ctx: Context, x: Array, alpha: float = 1.702) -> Array:
    """x * sigmoid(alpha * x), which at the default alpha is close to Gelu."""
    return swish(ctx, x, alpha)


@kernel("SwiGLU")
def swiglu(ctx: Context, a: Array, b: Array, alpha: float) -> Array:
    """a * sigmoid(alpha * a) * b."""
    check_shape("B", b, a.shape)
    return swish(ctx, a, alpha) * b


@kernel("Softplus")
def softplus(ctx: Context, x: Array) -> Array:
    """log(1 + exp(x)), taken as max(x, 0) + log(1 + exp(-|x|)), which cannot overflow."""
    xp = ctx.xp
    zero = xp.zeros((), dtype=x.dtype, device=ctx.device)
    larger, smaller = xp.maximum(x, zero), xp.minimum(x, zero)
    return larger + xp.log1p(xp.exp(smaller - larger))


@kernel("Mish")
def mish(ctx: Context, x: Array) -> Array:
    """x * tanh(log(1 + exp(x)))."""
    return x * ctx.xp.tanh(softplus(ctx, x))


@kernel("Softsign")
def softsign(ctx: Context, input: Array) -> Array:
    """x / (1 + |x|)."""
    return input / (ctx.xp.abs(input) + 1.0)


@kernel("Gelu", halves=True)
def gelu(ctx: Context, x: Array, approximate: str) -> Array:
    """x * (1 + erf(x / sqrt(2))) / 2: x times the normal distribution function of x.

    With approximate="tanh", tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)) stands in for the erf.
    """
    if approximate not in ("none", "tanh"):
        raise InvalidArgumentError(f'approximate is "{approximate}". Choose "none" or "tanh".')
    return ctx.primitives.gelu(x, approximate=approximate == "tanh")


@kernel("GeGLU")
def geglu(ctx: Context, a: Array, b: Array, approximate: str) -> Array:
    """Gelu(a) * b."""
    check_shape("B", b, a.shape)
    return gelu(ctx, a, approximate) * b


@contrib("Gelu", "X: T -> Y: T", {"T": FLOATS}, halves=True)
def exact_gelu(ctx: Context, x: Array) -> Array:
    """x * (1 + erf(x / sqrt(2))) / 2."""
    return ctx.primitives.gelu(x, approximate=False)


@contrib("BiasGelu", "A: T, B: T -> C: T", {"T": FLOATS})
def bias_gelu(ctx: Context, a: Array, b: Array) -> Array:
    """Gelu(a + b), with a bias b for the last axis."""
    check_shape("B", b, a.shape[-1:])
    return ctx.primitives.gelu(a + b, approximate=False)


@contrib("FastGelu", "X: T, bias?: T -> Y: T", {"T": FLOATS})
def fast_gelu(ctx: Context, x: Array, bias: Array | None = None) -> Array:
    """Gelu(x + bias) in its tanh approximation, with a bias for the last axis."""
    check_shape("bias", bias, x.shape[-1:])
    return ctx.primitives.gelu(x if bias is None else x + bias, approximate=True)


Table: TypeAlias = Mapping[str, tuple[Callable[..., Array], Mapping[str, float]]]
"""By name: a function, and the defaults of its parameters."""


def _from_threshold(ctx: Context, x: Array, alpha: float) -> Array:
    # Unlike the operator of this name, the recurrent layers keep a value at the threshold.
    return ctx.xp.where(x >= alpha, x, 0.0)


_COMMON: Table = {
    "Relu": (relu, {}),
    "Tanh": (lambda ctx, x: ctx.xp.tanh(x), {}),
    "Sigmoid": (sigmoid, {}),
    "LeakyRelu": (leaky_relu, {"alpha": 0.01}),
    "HardSigmoid": (hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
}
_RECURRENT: Table = {
    **_COMMON,
    "Affine": (lambda ctx, x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "ThresholdedRelu": (_from_threshold, {"alpha": 1.0}),
    "ScaledTanh": (
        lambda ctx, x, alpha, beta: alpha * ctx.xp.tanh(beta * x),
        {"alpha": 1.0, "beta": 1.0},
    ),
    "Elu": (elu, {"alpha": 1.0}),
    "Softsign": (softsign, {}),
    "Softplus": (softplus, {}),
}
_FUSED: Table = {
    **_COMMON,
    "HardSwish": (hard_swish, {}),
    "Clip": (
        lambda ctx, x, low, high: ctx.primitives.clip(x, low, high),
        {"low": -math.inf, "high": math.inf},
    ),
}
GEMM_ACTIVATIONS: Table = {
    **{name: entry for name, entry in _RECURRENT.items() if name != "Affine"},
    "ParametricSoftplus": (
        lambda ctx, x, alpha, beta: alpha * softplus(ctx, beta * x),
        {"alpha": 1.0, "beta": 1.0},
    ),
    "Selu": (selu, {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323}),
    "ThresholdedRelu": (thresholded_relu, {"alpha": 1.0}),
}


def recurrent_activations(
    ctx: Context, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each function that has an alpha or a beta takes the next one, or else its default."""
    remaining = {"alpha": iter(alphas), "beta": iter(betas)}
    functions: list[Activation] = []
    for name in names:
        function, defaults = _look_up(_RECURRENT, name)
        values = {key: next(remaining[key], default) for key, default in defaults.items()}
        functions.append(partial(function, ctx, **values))
    return functions


def fused_activation(ctx: Context, name: str, values: Sequence[float]) -> Activation:
    function, parameters = _look_up(_FUSED, name)
    if parameters and len(values) != len(parameters):
        raise InvalidArgumentError(
            f'"activation_params" is {list(values)}. For {name}, give {" and ".join(parameters)}.'
        )
    return partial(function, ctx, **dict(zip(parameters, values, strict=False)))


def _look_up(table: Table, name: str) -> tuple[Callable[..., Array], Mapping[str, float]]:
    for known, entry in table.items():
        if known.lower() == name.lower():  # Some exporters write "sigmoid".
            return entry
    raise InvalidArgumentError(f'"{name}" is not an activation. Choose from: {", ".join(table)}.')
