"""The steps of quantised inference in which every rounding, and every pass, counts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import INTEGERS, Array, DType
from onnx_aa.primitives.conv import add_bias


@primitive
def quantize(ctx: Context, x: Array, zero_point: Array | None, *, to: DataType) -> Array:
    """Round floats to even, add the zero point, and saturate to an integer type of up to 16 bits.

    The zero point broadcasts to `x`. NaN becomes the type's minimum, as in onnxruntime.
    """
    xp, low, high = ctx.xp, float(to.min), float(to.max)
    y = xp.round(x)
    if zero_point is not None:
        y = y + xp.astype(zero_point, y.dtype, copy=False)
    return xp.astype(xp.where(xp.isnan(y), low, xp.clip(y, low, high)), ctx.dtype(to))


@primitive
def dequantize(ctx: Context, x: Array, scale: Array, zero_point: Array | None) -> Array:
    """`(x - zero_point) * scale` in the scale's dtype. Both broadcast to `x`."""
    return centered(ctx, x, zero_point, scale.dtype) * scale


@primitive
def dynamic_quantize(ctx: Context, x: Array) -> tuple[Array, Array, Array]:
    """Floats as uint8 that spans their range and zero, with the scale and the zero point."""
    xp, divide, quantize = ctx.xp, ctx.xp.divide, ctx.primitives.quantize
    zero, levels = ctx.once(
        (dynamic_quantize, x.dtype),
        lambda: (ctx.asarray(0, x.dtype), ctx.asarray(255, x.dtype)),
    )
    values = zero if 0 in x.shape else x
    low = xp.minimum(ctx.primitives.extreme(values, largest=False), zero)
    high = xp.maximum(ctx.primitives.extreme(values, largest=True), zero)
    scale = divide(xp.where(high == low, levels, high - low), levels)
    zero_point = quantize(divide(-low, scale), None, to=DataType.UINT8)
    return quantize(divide(x, scale), zero_point, to=DataType.UINT8), scale, zero_point


def dynamic_steps(least: float, most: float) -> tuple[float, int, bool] | None:
    """For float32 values in this range: the scale, the zero point, and whether any saturates.

    None unless the scale is positive and finite.
    """
    low, high = np.float32(min(least, 0)), np.float32(max(most, 0))
    scale = (high - low) / np.float32(255)
    if not 0 < scale < np.inf:
        return None
    first, last = round(float(low / scale)), round(float(high / scale))
    zero_point = min(-first, 255)
    return float(scale), zero_point, first + zero_point < 0 or last + zero_point > 255


@primitive
def quantized_matmul(
    ctx: Context, a: Array, b: Array, a_zero_point: Array | None, b_zero_point: Array | None
) -> Array:
    """`(a - a_zero_point) @ (b - b_zero_point)` as int32, for matrices of int8 or uint8.

    A zero point has its matrix's dtype. It is a scalar, or has one value for each row of `a`
    ([..., rows, 1]) or each column of `b` ([columns] or [..., 1, columns]).
    """
    a = centered(ctx, a, a_zero_point, ctx.xp.int32)
    b = centered(ctx, b, b_zero_point, ctx.xp.int32)
    return ctx.primitives.matmul(a, b, bound=255)


@primitive
def quantized_conv(
    ctx: Context,
    x: Array,
    w: Array,
    x_zero_point: Array | None,
    w_zero_point: Array | None,
    offset: Array | None,
    scale: Array,
    bias: Array | None,
    *,
    strides: Sequence[int],
    pads: Sequence[tuple[int, int]],
    dilations: Sequence[int],
    group: int,
) -> Array:
    """`float32(integer_conv(...) + offset) * scale + bias`, rounded after each float step.

    `offset` is int32. It and `bias` are [maps], and `scale` is that or a scalar.
    """
    placement = {"strides": strides, "pads": pads, "dilations": dilations, "group": group}
    sums = integer_conv(ctx, x, w, x_zero_point, w_zero_point, **placement)
    if offset is not None:
        sums = add_bias(ctx, sums, ctx.xp.astype(offset, sums.dtype, copy=False))
    y = ctx.xp.astype(sums, scale.dtype) * per_map(ctx, scale, x.ndim - 2)
    return add_bias(ctx, y, bias)


def integer_conv(
    ctx: Context,
    x: Array,
    w: Array,
    x_zero_point: Array | None,
    w_zero_point: Array | None,
    **placement: object,
) -> Array:
    """`conv` of bytes less their zero points, as int32. Those are scalars, or [maps] for `w`."""
    # For a gradient, floats stand in for an operand.
    dtype = ctx.xp.int32 if {ctx.type_of(x), ctx.type_of(w)} <= INTEGERS else ctx.xp.float32
    # Centring comes first, so that the padding stands for the real value 0.
    x = centered(ctx, x, x_zero_point, dtype)
    w = centered(ctx, w, per_map(ctx, w_zero_point, w.ndim - 1), dtype)
    return ctx.primitives.conv(x, w, None, bound=255, **placement)


@cache
def steps_of(type_: DataType) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    return int(type_.min), int(type_.max)


def per_map(ctx: Context, values: Array | None, later_axes: int) -> Array:
    """One value, or one for each output channel, ready to broadcast over the later axes."""
    if values is None or not values.ndim:
        return values
    return ctx.xp.reshape(values, (*values.shape, *[1] * later_axes))


def centered(ctx: Context, x: Array, zero_point: Array | None, dtype: DType) -> Array:
    """`x - zero_point`, in a dtype that is wide enough for it."""
    xp = ctx.xp
    x = xp.astype(x, dtype, copy=False)
    return x if zero_point is None else x - xp.astype(zero_point, dtype, copy=False)
