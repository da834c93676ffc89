"""The steps of quantised inference in which every rounding, and every pass, counts."""

from __future__ import annotations

from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import Array, DType


@primitive
def exact_divide(ctx: Context, x: Array, divisor: Array) -> Array:
    """`x / divisor`, correctly rounded: multiplying by the reciprocal would move ties.

    The divisor broadcasts to `x`.
    """
    # Broadcasting first hides the chance to do so from libraries that compile each call.
    return x / ctx.xp.broadcast_to(divisor, x.shape)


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
def dynamic_quantize(ctx: Context, x: Array) -> tuple[Array, Array, Array]:
    """Floats as uint8 that spans their range and zero, with the scale and the zero point."""
    xp, divide, quantize = ctx.xp, ctx.primitives.exact_divide, ctx.primitives.quantize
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


def centered(ctx: Context, x: Array, zero_point: Array | None, dtype: DType) -> Array:
    """`x - zero_point`, in a dtype that is wide enough for it."""
    xp = ctx.xp
    x = xp.astype(x, dtype, copy=False)
    return x if zero_point is None else x - xp.astype(zero_point, dtype, copy=False)
