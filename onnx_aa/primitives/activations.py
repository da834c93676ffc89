"""Elementwise functions that real models spend their time in. Each keeps the dtype of `x`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from onnx_ir import DataType

from onnx_aa.context import Context, primitive
from onnx_aa.primitives.matmul import widen
from onnx_aa.value_types import Array

GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
"""The constants of GELU's tanh approximation."""

_ERF_IS_ONE = 6.0
"""From here on, erf rounds to 1 even in float64."""


@primitive
def relu(ctx: Context, x: Array) -> Array:
    """max(x, 0). NaN stays, and the gradient at zero is 0."""
    return ctx.xp.astype(ctx.xp.where(x <= 0, 0, x), x.dtype, copy=False)


@primitive
def leaky_relu(ctx: Context, x: Array, alpha: float) -> Array:
    """`alpha * x` where x is negative, and x elsewhere."""
    if 0 < alpha <= 1:  # On a CPU, maximum is several times faster than where.
        return ctx.xp.maximum(x, x * alpha)
    return ctx.xp.where(x < 0, x * alpha, x)


@primitive
def clip(ctx: Context, x: Array, low: Array | float, high: Array | float) -> Array:
    """min(high, max(x, low)), for scalar bounds. NaN in any of the three gives NaN."""
    xp = ctx.xp
    y = xp.where((x < low) | (low != low), low, x)
    return xp.astype(xp.where((y > high) | (high != high), high, y), x.dtype, copy=False)


@primitive
def power(ctx: Context, x: Array, exponent: Array) -> Array:
    """A float32 or float64 to a power of any real dtype."""
    xp = ctx.xp
    # A library may take a square root, which gives NaN for -inf where C's pow gives inf.
    x = xp.where((x == -xp.inf) & (xp.astype(exponent, x.dtype) == 0.5), xp.inf, x)
    if exponent.dtype == x.dtype:
        return xp.pow(x, exponent)
    wide = ctx.widest_float  # float32 would round a large odd exponent to an even one.
    return xp.astype(xp.pow(xp.astype(x, wide), xp.astype(exponent, wide)), x.dtype)


@primitive
def sigmoid(ctx: Context, x: Array) -> Array:
    """1 / (1 + exp(-x))."""
    xp, wide = ctx.xp, widen(ctx, x)
    # exp never overflows here. Not abs, whose gradient at zero differs between libraries.
    is_negative = wide < 0
    small = xp.exp(xp.where(is_negative, wide, -wide))
    return xp.astype(xp.where(is_negative, small, 1.0) / (small + 1.0), x.dtype, copy=False)


@primitive
def gelu(ctx: Context, x: Array, *, approximate: bool) -> Array:
    """x times the normal distribution function of x, or times its tanh approximation."""
    xp, wide = ctx.xp, widen(ctx, x)
    if approximate:
        share = ctx.primitives.sigmoid(gelu_logit(wide))
    else:
        share = (ctx.primitives.erf(wide * math.sqrt(0.5)) + 1.0) * 0.5
    return xp.astype(wide * share, x.dtype, copy=False)


def gelu_logit(x: Array) -> Array:
    """Its sigmoid is the approximation's (1 + tanh(...)) / 2, without that sum's cancellation."""
    return x * (x * x * (2 * GELU_SCALE * GELU_CUBIC) + 2 * GELU_SCALE)


@primitive
def erf(ctx: Context, x: Array) -> Array:
    """The error function, to a few units in the last place."""
    xp, wide = ctx.xp, widen(ctx, x)
    series, tail = _erf_polynomials(ctx.type_of(wide) == DataType.DOUBLE)
    size = xp.abs(wide)
    is_far = size > 1.0

    # Each branch sees only arguments from its own range, which keeps its gradient finite.
    near = xp.where(is_far, 0.0, wide)
    near = near + near * _polynomial(series, near * near)

    far = xp.where(is_far, xp.where(size > _ERF_IS_ONE, _ERF_IS_ONE, size), 1.0)
    far = xp.exp(-(far * far)) * _polynomial(tail, _to_unit_interval(far)) - 1.0
    return xp.astype(xp.where(is_far, xp.where(wide < 0, far, -far), near), x.dtype, copy=False)


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    y = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        y = x * y + coefficient
    return y


def _to_unit_interval(x: Array) -> Array:
    """Maps [1, 6] to [-1, 1], so that erfc(x) exp(x²) becomes nearly a straight line."""
    return (x * 11.0 - 26.0) / (x * 5.0 + 10.0)


@cache
def _erf_polynomials(is_double: bool) -> tuple[list[float], list[float]]:
    """Taylor's series of erf(x) / x - 1 in x² up to 1, and erfc(x) exp(x²) fitted beyond."""
    terms, degree = (19, 15) if is_double else (11, 7)
    scale = 2 / math.sqrt(math.pi)
    series = [scale * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(terms)]
    series[0] -= 1

    points = np.geomspace(1, _ERF_IS_ONE, 400)
    values = np.array([math.erfc(x) * math.exp(x * x) for x in points])
    powers = np.vander(_to_unit_interval(points), degree + 1, increasing=True)
    tail = np.linalg.lstsq(powers, values)[0]
    tail += np.linalg.lstsq(powers, values - powers @ tail)[0]  # Removes the solver's rounding.
    return series, tail.tolist()
