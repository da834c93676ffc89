"""Exact conversion between numeric element types, in arithmetic on the types that carry them."""

from __future__ import annotations

import ml_dtypes
import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import HALVES, NUMPY_DTYPES, SMALL_FLOATS, Array, HostArray
from onnx_aa.kernels._checks import check_choice
from onnx_aa.primitives.bits import SIGNED

UNSIGNED_ZERO = frozenset({DataType.FLOAT8E4M3FNUZ, DataType.FLOAT8E5M2FNUZ})
"""The types that spend the code of -0 on NaN."""

_POWERS = np.ldexp(1.0, np.arange(-127, 128))
"""The values of float8e8m0."""


def convert(
    ctx: Context, x: Array, to: DataType, *, saturate: bool = True, round_mode: str = "up"
) -> Array:
    """Numbers as Cast converts them, with one rounding.

    Integers that are carried by a wider type are left for the binder to wrap.
    """
    xp, source = ctx.xp, ctx.type_of(x)
    if to in SMALL_FLOATS:
        x = x if source == DataType.DOUBLE else _to_single(ctx, x)
        if to == DataType.FLOAT8E8M0:
            return _to_power_of_two(ctx, x, saturate, round_mode)
        return xp.astype(_to_small_float(ctx, x, to, saturate), xp.float32, copy=False)
    if to in HALVES and source == DataType.DOUBLE:
        x = _away_from_ties(ctx, x, to)
    elif to == DataType.BFLOAT16 and source.is_integer():
        x = _to_single(ctx, x)
    elif to.is_integer() and source.is_floating_point():
        x = _to_integer(ctx, x, to)
    return xp.astype(x, ctx.dtype(to), copy=False)


def look_up(ctx: Context, table: Array, indices: Array) -> Array:
    """The entries of a 1-D table, in the shape of `indices`, which must be in range."""
    xp = ctx.xp
    flat = xp.astype(xp.reshape(indices, (-1,)), ctx.index_dtype, copy=False)
    return xp.reshape(xp.take(table, flat), indices.shape)


def values_by_code(type_: DataType) -> HostArray:
    """What each bit pattern of a float type of up to 16 bits stands for, as float32."""
    dtype = NUMPY_DTYPES[type_]
    codes = np.arange(2**type_.bitwidth, dtype=f"u{dtype.itemsize}")
    return codes.view(dtype).astype(np.float32)


def from_codes(ctx: Context, codes: Array, type_: DataType) -> Array:
    """Read unsigned integers as the bits of such a type."""
    return look_up(ctx, ctx.primitives.code_values(type_), codes)


@primitive
def code_values(ctx: Context, type_: DataType) -> Array:
    """`values_by_code`, on the device."""
    return ctx.asarray(values_by_code(type_))


@primitive
def float_spacings(ctx: Context, type_: DataType, held_in: DataType) -> Array:
    """For each exponent of a float type, the distance between its values there."""
    info = ml_dtypes.finfo(NUMPY_DTYPES[type_])  # type: ignore[no-untyped-call]
    steps = np.ldexp(1.0, np.arange(info.minexp, info.maxexp) - info.nmant)
    return ctx.asarray(steps, ctx.dtype(held_in))


def magnitude_bits(ctx: Context, x: Array) -> Array:
    """Integers in the order of |x|. Unlike floats, they tell subnormals apart on XLA."""
    bits = ctx.primitives.bitcast(x, to=SIGNED[ctx.type_of(x).bitwidth])
    return bits & ctx.xp.iinfo(bits.dtype).max


def count_reached(ctx: Context, thresholds: Array, x: Array) -> Array:
    """For each element, how many of the sorted thresholds it equals or exceeds."""
    xp = ctx.xp
    return xp.reshape(xp.searchsorted(thresholds, xp.reshape(x, (-1,)), side="right"), x.shape)


def _to_single(ctx: Context, x: Array) -> Array:
    """As float32, such that rounding on to 8 bits or fewer gives what rounding `x` would."""
    xp, source = ctx.xp, ctx.type_of(x)
    if source.is_integer() and source.bitwidth > 24:
        # Low bits that float32 has no room for are replaced by one that says if any was set.
        size = xp.abs(xp.astype(x, xp.float32))
        for dropped in range(12, source.bitwidth - 12, 12):
            mask = 2**dropped - 1
            marked = x | ((x & mask) + mask)
            x = xp.where(size >= 2.0 ** (dropped + 12), marked - (marked & mask), x)
    return xp.astype(x, xp.float32, copy=False)


def _spacing(ctx: Context, x: Array, to: DataType) -> Array:
    """The distance between the values of a narrow float type around `x`."""
    xp, info = ctx.xp, ml_dtypes.finfo(NUMPY_DTYPES[to])  # type: ignore[no-untyped-call]
    table = ctx.primitives.float_spacings(to, ctx.type_of(x))
    smallest = float(info.smallest_normal)
    size = xp.abs(x)
    size = xp.clip(xp.where(size > smallest, size, smallest), max=float(info.max))
    # log2 can err only next to a power of two, to which either spacing then rounds.
    return look_up(ctx, table, xp.log2(size) - info.minexp)


def _to_small_float(ctx: Context, x: Array, to: DataType, saturate: bool) -> Array:
    xp, largest = ctx.xp, float(to.max)
    step = _spacing(ctx, x, to)
    y = xp.round(x / step) * step
    if saturate or to.bitwidth < 8:
        y = xp.clip(y, -largest, largest)
    else:
        overflow = xp.full_like(y, xp.inf if to == DataType.FLOAT8E5M2 else xp.nan)
        y = xp.where(xp.abs(y) > largest, xp.copysign(overflow, x), y)
    if to.bitwidth < 8:  # There is no NaN. As in ml_dtypes, it becomes a zero of the other sign.
        return xp.where(xp.isnan(x), -xp.copysign(xp.zeros_like(x), x), y)
    return xp.where(y == 0, 0.0, y) if to in UNSIGNED_ZERO else y


def _away_from_ties(ctx: Context, x: Array, to: DataType) -> Array:
    """Move doubles toward their nearest half, because libraries convert by way of float32.

    Returning the rounded values instead would lose the gradient.
    """
    xp = ctx.xp
    step = _spacing(ctx, x, to)
    offset = x / step - xp.round(x / step)
    return xp.where(offset > 0.25, x - step / 8, xp.where(offset < -0.25, x + step / 8, x))


def _to_power_of_two(ctx: Context, x: Array, saturate: bool, round_mode: str) -> Array:
    """To float8e8m0. Negative numbers are unspecified, and lose their sign."""
    xp, source = ctx.xp, ctx.type_of(x)

    def bits(values: HostArray) -> HostArray:
        return values.astype(NUMPY_DTYPES[source]).view(NUMPY_DTYPES[SIGNED[source.bitwidth]])

    powers = bits(_POWERS)
    starts = {"up": powers[:-1] + 1, "down": powers[1:], "nearest": bits(1.5 * _POWERS[:-1])}
    check_choice("round_mode", round_mode, starts)
    size = magnitude_bits(ctx, x)
    thresholds = ctx.asarray(starts[round_mode], size.dtype)
    y = look_up(ctx, ctx.asarray(_POWERS), count_reached(ctx, thresholds, size))
    lost = xp.isnan(x) if saturate else (size < int(powers[0])) | (size > int(powers[-1]))
    return xp.where(lost, xp.nan, y)


def _to_integer(ctx: Context, x: Array, to: DataType) -> Array:
    """Truncate to int32 or int64, from which the target keeps the low bits.

    Results out of range are undefined, but the same on every backend. They follow onnxruntime on
    x86: NaN and what the intermediate type cannot hold become its minimum. Types below a byte
    follow ONNX's test cases, where all that is out of range becomes 0.
    """
    xp = ctx.xp
    if ctx.type_of(x) in HALVES:
        x = xp.astype(x, xp.float32)
    signed = ctx.index_dtype if to.bitwidth == 64 else xp.int32
    if to.bitwidth < 8:
        return xp.astype(xp.where((x > int(to.min) - 1) & (x < int(to.max) + 1), x, 0.0), signed)
    limit = -float(xp.iinfo(signed).min)
    if to in (DataType.UINT32, DataType.UINT64):
        x = xp.where(x < 2 * limit, xp.where(x >= limit, xp.trunc(x) - 2 * limit, x), 0.0)
    return xp.astype(xp.where(xp.abs(x) < limit, x, -limit), signed)
