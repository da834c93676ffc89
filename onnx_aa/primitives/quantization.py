"""The steps of quantised inference: conversions, products of bytes, and weights in blocks."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import INTEGERS, Array, DType
from onnx_aa.primitives.windows import add_bias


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
    zero, levels = (xp.full((), n, dtype=x.dtype, device=ctx.device) for n in (0, 255))
    values = zero if 0 in x.shape else x
    low = xp.minimum(xp.min(values), zero)
    high = xp.maximum(xp.max(values), zero)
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


@primitive
def block_linear(
    ctx: Context,
    x: Array,
    codes: Array,
    scales: Array,
    zero_points: Array | None,
    bias: Array | None,
    *,
    bits: int,
    may_round: bool,
) -> Array:
    """`x @ weight.T + bias` in float32, for the weight that `unpack_blocks` gives.

    `x` is [..., in], where the last block may be partial. With `may_round`, an override may
    multiply in bfloat16.
    """
    weight = unpack_blocks(ctx, codes, scales, zero_points, bits=bits)[:, : x.shape[-1]]
    y = ctx.primitives.matmul(x, ctx.xp.matrix_transpose(weight))
    return y if bias is None else y + bias


def unpack_blocks(
    ctx: Context, codes: Array, scales: Array, zero_points: Array | None, *, bits: int
) -> Array:
    """[out, in] floats, from uint8 codes [out, blocks, bytes] and scales [out, blocks]."""
    xp, middles = ctx.xp, zero_points_of(ctx, zero_points, scales, bits)
    steps = xp.astype(split_fields(ctx, codes, bits), scales.dtype) - middles[..., None]
    return xp.reshape(steps * scales[..., None], (steps.shape[0], steps.shape[1] * steps.shape[2]))


def zero_points_of(ctx: Context, given: Array | None, scales: Array, bits: int) -> Array:
    """One float for each scale. They come as that, packed by row, or not at all."""
    if given is None:
        return ctx.xp.full_like(scales, 2 ** (bits - 1))
    if ctx.type_of(given) == DataType.UINT8:
        given = split_fields(ctx, given, bits)[:, : scales.shape[1]]
    return ctx.xp.astype(given, scales.dtype, copy=False)


def split_fields(ctx: Context, words: Array, bits: int, *, run: int = 1, width: int = 8) -> Array:
    """Cut the low `width` bits of each word along the last axis into fields, lowest first.

    With `run`, that many words give their first fields, then their second fields, and so on.
    """
    if bits == width:
        return words
    xp, (*rest, size) = ctx.xp, words.shape
    runs = xp.reshape(words, (*rest, size // run, run))
    fields = [(runs >> shift) & (2**bits - 1) for shift in range(0, width, bits)]
    return xp.reshape(xp.stack(fields, axis=-2), (*rest, size * len(fields)))
