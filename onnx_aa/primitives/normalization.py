"""Normalisation over the trailing axes. Halves are computed in float32."""

from __future__ import annotations

from math import prod

from onnx_aa.context import Context, primitive
from onnx_aa.primitives.matmul import widen
from onnx_aa.value_types import Array


def average(ctx: Context, x: Array, axes: tuple[int, ...]) -> Array:
    """The mean over `axes`, which are kept. The mean of nothing is zero."""
    if not axes:
        return x
    count = prod(x.shape[axis] for axis in axes)
    return ctx.xp.sum(x, axis=axes, keepdims=True) / max(count, 1)


@primitive
def layer_norm(
    ctx: Context, x: Array, scale: Array | None, bias: Array | None, *, axis: int, epsilon: float
) -> Array:
    """Give the axes from `axis` on mean 0 and variance 1, then apply what broadcasts to `x`."""
    wide = widen(ctx, x)
    centered = wide - average(ctx, wide, tuple(range(axis % x.ndim, x.ndim)))
    y = ctx.primitives.rms_norm(centered, None, axis=axis, epsilon=epsilon)
    y = y if scale is None else y * widen(ctx, scale)
    return ctx.xp.astype(y if bias is None else y + widen(ctx, bias), x.dtype, copy=False)


@primitive
def rms_norm(ctx: Context, x: Array, scale: Array | None, *, axis: int, epsilon: float) -> Array:
    """Divide the axes from `axis` on by their root mean square, then multiply by `scale`."""
    wide = widen(ctx, x)
    mean_square = average(ctx, wide * wide, tuple(range(axis % x.ndim, x.ndim)))
    y = wide / ctx.xp.sqrt(mean_square + epsilon)
    return ctx.xp.astype(y if scale is None else y * widen(ctx, scale), x.dtype, copy=False)
