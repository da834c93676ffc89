"""BitCast, also between the types that wider ones carry."""

from __future__ import annotations

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import SMALL_FLOATS, Array
from onnx_aa.kernels._conversion import (
    UNSIGNED_ZERO,
    count_reached,
    from_codes,
    magnitude_bits,
    values_by_code,
)
from onnx_aa.kernels._kernel import kernel, type_from
from onnx_aa.primitives.bits import SIGNED


@kernel("BitCast", since=26, halves=True, exact_types=True, output_types=type_from("to"))
def bitcast(ctx: Context, input: Array, to: DataType) -> Array:
    """The same bits, read as the type `to`, which must have the same width."""
    source = ctx.input_types[0]
    if source == to:
        return input
    if source.bitwidth != to.bitwidth:
        raise InvalidArgumentError(
            f"{source.name.lower()} has {source.bitwidth} bits and {to.name.lower()} has "
            f"{to.bitwidth}. Choose a type of the same width, or use Cast to convert the values."
        )
    if to.bitwidth == 64:
        ctx.require(DataType.INT64, "reinterpreting 64 bits")
        if DataType.DOUBLE in (source, to):
            ctx.require(DataType.DOUBLE, "reinterpreting a double")

    bits = _to_bits(ctx, input, source)
    if to in SMALL_FLOATS:
        return from_codes(ctx, ctx.xp.astype(bits, ctx.xp.int32) & (2**to.bitwidth - 1), to)
    if to.is_integer() or to == DataType.BOOL:
        return ctx.xp.astype(bits, ctx.dtype(to), copy=False)
    return ctx.primitives.bitcast(bits, to=to)


def _to_bits(ctx: Context, x: Array, source: DataType) -> Array:
    """Signed integers whose low bits are those of `x`."""
    signed = SIGNED[max(source.bitwidth, 8)]
    if source in SMALL_FLOATS:
        x = _to_codes(ctx, x, source)
    elif not source.is_integer() and source != DataType.BOOL:
        return ctx.primitives.bitcast(x, to=signed)
    return ctx.xp.astype(x, ctx.dtype(signed), copy=False)


def _to_codes(ctx: Context, x: Array, source: DataType) -> Array:
    """The reverse of `from_codes`. float8e5m2 has three NaNs of each sign; they become one."""
    xp = ctx.xp
    sign = 0 if source == DataType.FLOAT8E8M0 else 2 ** (source.bitwidth - 1)
    positive = values_by_code(source)[1 : sign or None]
    thresholds = ctx.asarray(positive[~np.isnan(positive)].view(np.int32), xp.int32)
    codes = count_reached(ctx, thresholds, magnitude_bits(ctx, x))
    nan = int(np.array(np.nan, source.numpy()).view(np.uint8))
    codes = xp.where(xp.isnan(x), nan, codes)
    is_negative = x < 0 if source in UNSIGNED_ZERO else xp.signbit(x)
    return xp.where(is_negative, codes | sign, codes)
