"""Normalisation over the trailing axes. Halves are computed in float32."""

from __future__ import annotations

from math import sqrt
from typing import NamedTuple

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.symbols import (
    larger,
)
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.matmul import widen
from onnx_aa.primitives.ranges import SAFE_SUM, Axes, count_along, is_known_finite, magnitude

LARGEST_PLAIN = 2.0**48
"""Sums of squares of values up to this do not overflow. A row that is scaled down to it still has
a variance of 0, or one so large that it makes no difference whether epsilon is scaled too."""


def allows_shrinking(epsilon: float) -> bool:
    """Whether epsilon hides squares that underflow, and is nothing beside `LARGEST_PLAIN`."""
    return SAFE_SUM < epsilon <= 1


def margin(mean: Array, variance: Array) -> Array:
    """Positive where the rounding of a mean is nothing beside the deviation."""
    return variance * 2.0**10 - mean * mean


class Moments(NamedTuple):
    """Statistics of a tensor, measured in a `unit` that keeps their squares within range."""

    centered: Array
    mean: Array | float
    variance: Array
    epsilon: Array | float
    unit: Array | float

    def deviation(self, ctx: Context) -> Array:
        return ctx.xp.sqrt(self.variance + self.epsilon)


def moments(ctx: Context, x: Array, axes: Axes, epsilon: float, *, center: bool = True) -> Moments:
    """Over `axes`, which are kept. Without `center`, the mean is taken to be zero."""
    xp, count = ctx.xp, larger(count_along(x, axes), 1)

    def average(x: Array) -> Array:
        return xp.divide(xp.sum(x, axis=axes, keepdims=True), count) if axes else x

    if ctx.may_check(x):
        mean = average(x) if center else 0.0
        centered = x - mean if center else x
        variance = average(centered * centered)
        is_centered = not center or is_known_finite(ctx, margin(mean, variance + epsilon), 0.0)
        if is_centered and is_known_finite(ctx, variance, SAFE_SUM - epsilon):
            return Moments(centered, mean, variance, epsilon, 1.0)

    unit = magnitude(ctx, x, axes, sqrt(abs(epsilon)))
    centered, mean = x / unit, 0.0
    # The second round takes off the first one's rounding, beside which epsilon may be nothing.
    for _ in range(2 * center):
        rest = average(centered)
        centered, mean = centered - rest, mean + rest
    variance = average(centered * centered)
    if center and epsilon:  # In large units epsilon underflows, and a flat row has nothing else.
        back = xp.where(variance == 0, unit, 1.0)
        centered, mean, unit = centered * back, mean * back, unit / back
    return Moments(centered, mean, variance, epsilon / unit / unit, unit)


def trailing_axes(x: Array, axis: int) -> Axes:
    return tuple(range(axis % x.ndim, x.ndim))


@primitive
def layer_norm(
    ctx: Context, x: Array, scale: Array | None, bias: Array | None, *, axis: int, epsilon: float
) -> Array:
    """Give the axes from `axis` on mean 0 and variance 1, then apply what broadcasts to `x`."""
    found = moments(ctx, widen(ctx, x), trailing_axes(x, axis), epsilon)
    y = found.centered / found.deviation(ctx)
    y = y if scale is None else y * widen(ctx, scale)
    return ctx.xp.astype(y if bias is None else y + widen(ctx, bias), x.dtype, copy=False)


@primitive
def rms_norm(ctx: Context, x: Array, scale: Array | None, *, axis: int, epsilon: float) -> Array:
    """Divide the axes from `axis` on by their root mean square, then multiply by `scale`."""
    found = moments(ctx, widen(ctx, x), trailing_axes(x, axis), epsilon, center=False)
    y = found.centered / found.deviation(ctx)
    return ctx.xp.astype(y if scale is None else y * widen(ctx, scale), x.dtype, copy=False)
