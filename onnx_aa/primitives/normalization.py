"""Softmax and other rescalings of a tensor by its own statistics. Halves compute in float32."""

from __future__ import annotations

from typing import NamedTuple

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.matmul import upcast
from onnx_aa.primitives.reductions import Axes, log_total_exp, mean, norm


class Standardized(NamedTuple):
    """A tensor, and its statistics along some axes, which are kept with size 1."""

    y: Array
    mean: Array
    variance: Array
    deviation: Array


@primitive
def standardize(
    ctx: Context, x: Array, axes: Axes, epsilon: float, *, center: bool = True, offset: float = 0.0
) -> Standardized:
    """(x - mean) / (sqrt(variance + epsilon) + offset). Without `center`, the mean counts as 0."""
    average = mean(ctx, x, axes) if center else 0.0
    centered = x - average if center else x
    variance = mean(ctx, centered * centered, axes)
    deviation = ctx.xp.sqrt(variance + epsilon)
    deviation = deviation + offset if offset else deviation
    return Standardized(centered / deviation, average, variance, deviation)


@primitive
def unit_norm(ctx: Context, x: Array, axis: int, p: int) -> tuple[Array, Array]:
    """x / norm(x) along an axis, and that norm. A row of zeros stays."""
    length = norm(ctx, x, (axis,), p)
    return ctx.xp.where(length == 0, 0.0, ctx.xp.divide(x, length)), length


def trailing_axes(x: Array, axis: int) -> Axes:
    return tuple(range(axis % x.ndim, x.ndim))


@primitive
def layer_norm(
    ctx: Context, x: Array, scale: Array | None, bias: Array | None, *, axis: int, epsilon: float
) -> Array:
    """Give the axes from `axis` on mean 0 and variance 1, then apply what broadcasts to `x`."""
    y = ctx.primitives.standardize(upcast(ctx, x), trailing_axes(x, axis), epsilon).y
    y = y if scale is None else y * upcast(ctx, scale)
    return ctx.xp.astype(y if bias is None else y + upcast(ctx, bias), x.dtype, copy=False)


@primitive
def rms_norm(ctx: Context, x: Array, scale: Array | None, *, axis: int, epsilon: float) -> Array:
    """Divide the axes from `axis` on by their root mean square, then multiply by `scale`."""
    y = ctx.primitives.standardize(upcast(ctx, x), trailing_axes(x, axis), epsilon, center=False).y
    return ctx.xp.astype(y if scale is None else y * upcast(ctx, scale), x.dtype, copy=False)


@primitive
def softmax(ctx: Context, x: Array, *, axis: int) -> Array:
    """exp(x) / sum(exp(x)) along `axis`. A row with +inf, or with no finite value, gives NaN."""
    xp = ctx.xp
    if x.shape[axis] == 0:  # An empty axis has no maximum.
        return x
    wide = upcast(ctx, x)
    weights = xp.exp(wide - xp.max(wide, axis=axis, keepdims=True))
    return xp.astype(weights / xp.sum(weights, axis=axis, keepdims=True), x.dtype, copy=False)


@primitive
def log_softmax(ctx: Context, x: Array, *, axis: int) -> Array:
    """log(softmax(x)), keeping the dtype. Results near zero keep their digits.

    The libraries' own functions round those results to zero, so none of them stands in for this.
    """
    xp = ctx.xp
    if x.shape[axis] == 0:
        return x
    wide = upcast(ctx, x)
    shifted = wide - xp.max(wide, axis=axis, keepdims=True)
    return xp.astype(shifted - log_total_exp(ctx, shifted, (axis,)), x.dtype, copy=False)
