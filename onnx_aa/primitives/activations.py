"""Elementwise functions that real models spend their time in. Each keeps the dtype of `x`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import HALVES, Array
from onnx_aa.primitives.matmul import upcast

GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
"""The constants of GELU's tanh approximation."""

_ERFC_IS_ZERO = 28.0
"""From here on, erfc rounds to 0 even in float64."""


@primitive
def relu(ctx: Context, x: Array) -> Array:
    """max(x, 0). NaN stays."""
    return ctx.xp.astype(ctx.xp.where(x <= 0, 0, x), x.dtype, copy=False)


@primitive
def leaky_relu(ctx: Context, x: Array, alpha: float) -> Array:
    """`alpha * x` where x is negative, and x elsewhere."""
    # Zero may go either way, unless alpha would change its sign or make it NaN.
    return ctx.xp.where(x <= 0 if 0 < alpha < math.inf else x < 0, x * alpha, x)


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
    wide = ctx.widest_float
    y = xp.astype(xp.pow(xp.astype(x, wide), xp.astype(exponent, wide)), x.dtype)
    if ctx.type_of(exponent).is_floating_point():
        return y
    # A float rounds a large odd exponent to an even one.
    return xp.where((x < 0) & ~xp.signbit(y) & (exponent % 2 == 1), -y, y)


@primitive
def sigmoid(ctx: Context, x: Array) -> Array:
    """1 / (1 + exp(-x))."""
    xp, wide = ctx.xp, upcast(ctx, x)
    # exp never overflows here, and neither branch has a kink.
    is_negative = wide < 0
    small = xp.exp(xp.where(is_negative, wide, -wide))
    return xp.astype(xp.where(is_negative, small, 1.0) / (small + 1.0), x.dtype, copy=False)


@primitive
def gelu(ctx: Context, x: Array, *, approximate: bool) -> Array:
    """x times the normal distribution function of x, or times its tanh approximation."""
    xp, wide = ctx.xp, upcast(ctx, x)
    if approximate:
        share = ctx.primitives.sigmoid(gelu_logit(wide))
    else:
        share = ctx.primitives.erfc(wide * -math.sqrt(0.5)) * 0.5
    return xp.astype(wide * share, x.dtype, copy=False)


def ends_in_halves(ctx: Context, x: Array) -> bool:
    """Whether GELU is rounded to halves. Far below zero, 1e-7 is many of their steps."""
    return not HALVES.isdisjoint((ctx.type_of(x), *ctx.output_types))


def gelu_logit(x: Array) -> Array:
    """Its sigmoid is the approximation's (1 + tanh(...)) / 2, without that sum's cancellation."""
    return x * (x * x * (2 * GELU_SCALE * GELU_CUBIC) + 2 * GELU_SCALE)


@primitive
def erf(ctx: Context, x: Array) -> Array:
    """The error function, to a few units in the last place."""
    xp, wide = ctx.xp, upcast(ctx, x)
    size = xp.abs(wide)
    is_far = size > 1.0

    # Each branch sees only arguments from its own range, which keeps its gradient finite.
    near = xp.where(is_far, 0.0, wide)
    near = near + near * _polynomial(_ERF_SERIES[ctx.type_of(wide) == DataType.DOUBLE], near * near)

    far = _erfc_of_size(xp, xp.where(is_far, size, 1.0)) - 1.0
    return xp.astype(xp.where(is_far, xp.where(wide < 0, far, -far), near), x.dtype, copy=False)


@primitive
def erfc(ctx: Context, x: Array) -> Array:
    """1 - erf(x) of a float32 or float64. Results near zero keep their digits."""
    return fitted_erfc(ctx.xp, x)


def fitted_erfc(xp: Any, x: Array) -> Array:
    is_negative = x < 0
    tail = _erfc_of_size(xp, xp.where(is_negative, -x, x))
    return xp.where(is_negative, -tail + 2.0, tail)


def _erfc_of_size(xp: Any, x: Array) -> Array:
    x = xp.where(x > _ERFC_IS_ZERO, _ERFC_IS_ZERO, x)
    inverse = (x + 3.0) ** -1
    fit = _polynomial(_ERFC_FITS[x.dtype == xp.float64], (x - 3.0) * inverse)
    return xp.exp(-(x * x)) * (fit * inverse)


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    y = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        y = x * y + coefficient
    return y


def _erf_series(is_double: bool) -> list[float]:
    """Taylor's series of erf(x) / x - 1 in x², with enough terms for an x up to 1."""
    scale, terms = 2 / math.sqrt(math.pi), 19 if is_double else 11
    series = [scale * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(terms)]
    series[0] -= 1
    return series


def _erfc_fit(is_double: bool) -> list[float]:
    """erfc(x) exp(x²) (x + 3) as a polynomial in (x - 3) / (x + 3), until erfc underflows."""
    last, degree = (26, 21) if is_double else (10, 8)
    crowded_at_ends = (1 - np.cos(np.linspace(0, math.pi, 600))) / 2
    points = 1 / np.interp(crowded_at_ends, (0, 1), (1 / 3, 1 / (last + 3))) - 3
    points = points.astype(np.float32).astype(np.float64)  # Their squares are exact.
    values = np.array([math.erfc(x) * math.exp(x * x) * (x + 3) for x in points])
    powers = np.vander((points - 3) / (points + 3), degree + 1, increasing=True) / values[:, None]
    fit = np.linalg.lstsq(powers, np.ones_like(values))[0]
    fit += np.linalg.lstsq(powers, 1 - powers @ fit)[0]  # Removes the solver's rounding.
    return fit.tolist()  # type: ignore[no-any-return]


_ERF_SERIES = _erf_series(is_double=False), _erf_series(is_double=True)
_ERFC_FITS = _erfc_fit(is_double=False), _erfc_fit(is_double=True)
