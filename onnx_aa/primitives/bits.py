"""Between floats and their bit patterns, which the array API standard cannot view.

The definitions use arithmetic. So every NaN becomes the quiet one of its sign, and a device
that flushes subnormals, as XLA does on the CPU, reads them as zero. Native views keep every bit.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import NUMPY_DTYPES, Array

SIGNED = {8: DataType.INT8, 16: DataType.INT16, 32: DataType.INT32, 64: DataType.INT64}
"""The signed integer type of each width."""


@primitive
def bitcast(ctx: Context, x: Array, *, to: DataType) -> Array:
    """View a float or complex64 as the signed integer of its width, or the reverse."""
    xp, source = ctx.xp, ctx.type_of(x)
    if source == DataType.COMPLEX64:
        real, imag = (xp.astype(_encode(ctx, part(x)), xp.int64) for part in (xp.real, xp.imag))
        return (real & 0xFFFFFFFF) | (imag << 32)
    if to == DataType.COMPLEX64:
        halves = (xp.astype(half, xp.int32) for half in (x, x >> 32))
        return _complex(ctx, *(_decode(ctx, half, DataType.FLOAT) for half in halves))
    return _encode(ctx, x) if to.is_integer() else _decode(ctx, x, to)


@primitive
def binades(ctx: Context, type_: DataType) -> Array:
    """For each finite exponent field, the power of two that scales the significand."""
    info = ml_dtypes.finfo(NUMPY_DTYPES[type_])  # type: ignore[no-untyped-call]
    exponents = np.maximum(np.arange(info.minexp - 1, info.maxexp), info.minexp)
    dtype = ctx.dtype(DataType.DOUBLE if type_ == DataType.DOUBLE else DataType.FLOAT)
    return ctx.asarray(np.ldexp(1.0, exponents), dtype)


def _encode(ctx: Context, x: Array) -> Array:
    xp, type_ = ctx.xp, ctx.type_of(x)
    integer, digits = ctx.dtype(SIGNED[type_.bitwidth]), type_.mantissa_bitwidth
    binades = ctx.primitives.binades(type_)
    flat = xp.reshape(xp.astype(x, binades.dtype), (-1,))
    size = xp.where(xp.isfinite(flat), xp.abs(flat), 0.0)
    below = xp.astype(xp.searchsorted(binades[2:], size, side="right"), ctx.index_dtype)
    # The leading one of a normal significand completes the exponent field.
    significand = size / xp.take(binades, below + 1) * 2.0**digits
    bits = (xp.astype(below, integer) << digits) + xp.astype(significand, integer)
    infinity = binades.shape[0] << digits
    bits = xp.where(xp.isinf(flat), infinity, bits)
    bits = xp.where(xp.isnan(flat), infinity | 1 << (digits - 1), bits)
    return xp.reshape(xp.where(xp.signbit(flat), bits | xp.iinfo(integer).min, bits), x.shape)


def _decode(ctx: Context, bits: Array, type_: DataType) -> Array:
    xp, digits = ctx.xp, type_.mantissa_bitwidth
    binades = ctx.primitives.binades(type_)
    special = binades.shape[0]
    flat = xp.reshape(bits, (-1,))
    field = xp.astype((flat >> digits) & special, ctx.index_dtype)
    fraction = xp.astype(flat & (2**digits - 1), binades.dtype) * 2.0**-digits
    scale = xp.take(binades, xp.where(field == special, 0, field))
    size = xp.where(field == 0, fraction, fraction + 1.0) * scale
    size = xp.where(field == special, xp.inf, size)
    size = xp.where((field == special) & (fraction != 0), xp.nan, size)
    return xp.astype(xp.reshape(xp.where(flat < 0, -size, size), bits.shape), ctx.dtype(type_))


def _complex(ctx: Context, real: Array, imag: Array) -> Array:
    # Multiplying an imaginary part that is not finite by i would spoil the real part. Adding the
    # parts can lose the sign of a zero.
    xp = ctx.xp
    rotated = xp.astype(xp.where(xp.isfinite(imag), imag, 0.0), xp.complex64) * 1j
    for value, found in ((np.inf, imag > 0), (-np.inf, imag < 0), (np.nan, xp.isnan(imag))):
        special = ctx.asarray(complex(0, value), rotated.dtype)
        rotated = xp.where(found & ~xp.isfinite(imag), special, rotated)
    return xp.astype(real, xp.complex64) + rotated
