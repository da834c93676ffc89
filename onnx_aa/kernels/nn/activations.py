"""Activation functions, element by element."""

from __future__ import annotations

import math

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._elementwise import is_integer
from onnx_aa.kernels._kernel import MICROSOFT, kernel
from onnx_aa.kernels._shape_checks import check_broadcasts, check_shape

_CONTRIB = {"domain": MICROSOFT, "constraints": {"T": FLOATS}}


@kernel("Relu", halves=True)
def relu(ctx: Context, x: Array) -> Array:
    return ctx.primitives.relu(x)


@kernel("LeakyRelu")
def leaky_relu(ctx: Context, x: Array, alpha: float) -> Array:
    return ctx.primitives.leaky_relu(x, alpha)


@kernel("PRelu", since=7, halves=True)
def prelu(ctx: Context, x: Array, slope: Array) -> Array:
    check_broadcasts("slope", slope, x.shape)
    return ctx.xp.where(x < 0, x * slope, x)


@kernel("PRelu", since=1, halves=True)
def prelu_1(ctx: Context, x: Array, slope: Array) -> Array:
    # Before opset 7, a vector holds one slope for each channel.
    if x.ndim > 2 and tuple(slope.shape) == (x.shape[1],):
        slope = ctx.xp.reshape(slope, (x.shape[1], *(1,) * (x.ndim - 2)))
    return prelu(ctx, x, slope)


@kernel("Elu")
def elu(ctx: Context, x: Array, alpha: float) -> Array:
    return ctx.xp.where(x < 0, alpha * ctx.xp.expm1(-ctx.primitives.relu(-x)), x)


@kernel("Selu")
def selu(ctx: Context, x: Array, alpha: float, gamma: float) -> Array:
    return elu(ctx, x, alpha) * gamma


@kernel("Celu")
def celu(ctx: Context, x: Array, alpha: float) -> Array:
    return ctx.xp.where(x < 0, alpha * ctx.xp.expm1(ctx.primitives.relu(-x) / -alpha), x)


@kernel("ThresholdedRelu")
def thresholded_relu(ctx: Context, x: Array, alpha: float) -> Array:
    return ctx.xp.where(x > alpha, x, 0.0)


@kernel("Shrink")
def shrink(ctx: Context, input: Array, bias: float, lambd: float) -> Array:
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
    return ctx.primitives.sigmoid(x)


@kernel("HardSigmoid")
def hard_sigmoid(ctx: Context, x: Array, alpha: float, beta: float) -> Array:
    return ctx.primitives.clip(x * alpha + beta, 0.0, 1.0)


@kernel("HardSwish")
def hard_swish(ctx: Context, x: Array) -> Array:
    return x * hard_sigmoid(ctx, x, 1 / 6, 0.5)


@kernel("Swish")
def swish(ctx: Context, x: Array, alpha: float) -> Array:
    return x * ctx.primitives.sigmoid(x if alpha == 1 else x * alpha)


@kernel("QuickGelu", signature="X: T -> Y: T", **_CONTRIB)
def quick_gelu(ctx: Context, x: Array, alpha: float = 1.702) -> Array:
    return swish(ctx, x, alpha)


@kernel("SwiGLU")
def swiglu(ctx: Context, a: Array, b: Array, alpha: float) -> Array:
    check_shape("B", b, a.shape)
    return swish(ctx, a, alpha) * b


@kernel("Softplus")
def softplus(ctx: Context, x: Array) -> Array:
    # This is logaddexp(x, 0), which NumPy computes ten times more slowly.
    xp = ctx.xp
    zero = xp.zeros((), dtype=x.dtype, device=ctx.device)
    larger, smaller = xp.maximum(x, zero), xp.minimum(x, zero)
    return larger + xp.log1p(xp.exp(smaller - larger))


@kernel("Mish")
def mish(ctx: Context, x: Array) -> Array:
    return x * ctx.xp.tanh(softplus(ctx, x))


@kernel("Softsign")
def softsign(ctx: Context, input: Array) -> Array:
    return input / (ctx.xp.abs(input) + 1.0)


@kernel("Gelu", halves=True)
def gelu(ctx: Context, x: Array, approximate: str) -> Array:
    if approximate not in ("none", "tanh"):
        raise InvalidArgumentError(f'approximate is "{approximate}". Choose "none" or "tanh".')
    return ctx.primitives.gelu(x, approximate=approximate == "tanh")


@kernel("GeGLU")
def geglu(ctx: Context, a: Array, b: Array, approximate: str) -> Array:
    check_shape("B", b, a.shape)
    return gelu(ctx, a, approximate) * b


@kernel("Gelu", signature="X: T -> Y: T", halves=True, **_CONTRIB)
def exact_gelu(ctx: Context, x: Array) -> Array:
    return ctx.primitives.gelu(x, approximate=False)


@kernel("BiasGelu", signature="A: T, B: T -> C: T", **_CONTRIB)
def bias_gelu(ctx: Context, a: Array, b: Array) -> Array:
    check_shape("B", b, a.shape[-1:])
    return ctx.primitives.gelu(a + b, approximate=False)


@kernel("FastGelu", signature="X: T, bias?: T -> Y: T", **_CONTRIB)
def fast_gelu(ctx: Context, x: Array, bias: Array | None = None) -> Array:
    check_shape("bias", bias, x.shape[-1:])
    return ctx.primitives.gelu(x if bias is None else x + bias, approximate=True)
