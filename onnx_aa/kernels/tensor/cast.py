"""Conversions between element types: Cast, CastLike and BitCast."""

from __future__ import annotations

from decimal import Decimal

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import SMALL_FLOATS, Array, HostArray
from onnx_aa.kernels._conversion import (
    UNSIGNED_ZERO,
    convert,
    count_reached,
    from_codes,
    magnitude_bits,
    values_by_code,
)
from onnx_aa.kernels._kernel import Anywhere, kernel, type_from
from onnx_aa.primitives.bits import SIGNED

_SPECIAL = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


@kernel("Cast", since=24, halves=True, exact_types=True, output_types=type_from("to"))
def cast(
    ctx: Context, input: Array, to: DataType, saturate: bool = True, round_mode: str = "up"
) -> Array:
    """Each element as the type `to`.

    To a float, it is rounded once, to the nearest with ties to even. Past the range it becomes
    infinite, or in a float8 type the largest value if `saturate`, and else NaN or infinity.
    `round_mode` applies to float8e8m0 alone.

    To an integer, a float is truncated toward zero, and an integer keeps its low bits. To bool, all
    but zero is true. Strings are read and written as decimal numbers.
    """
    source = ctx.input_types[0]
    if source == to and (to != DataType.FLOAT8E5M2 or not saturate):  # Its infinities saturate.
        return input
    if to == DataType.STRING:
        return _format(input)
    if source == DataType.STRING:
        input = _parse(input, to)
    return convert(ctx, input, to, saturate=saturate, round_mode=round_mode)


@kernel("Cast", since=1, halves=True, exact_types=True, output_types=type_from("to"))
def cast_1(ctx: Context, input: Array, to: DataType, saturate: bool = True) -> Array:
    """Each element as the type `to`.

    Before opset 24, infinity becomes NaN in the float8 types without -0, even under `saturate`.
    """
    if to in UNSIGNED_ZERO:
        input = _parse(input, to) if ctx.input_types[0] == DataType.STRING else input
        y = convert(ctx, input, to, saturate=saturate)
        is_float = ctx.type_of(input).is_floating_point()
        return ctx.xp.where(ctx.xp.isinf(input), ctx.xp.nan, y) if is_float else y
    return cast(ctx, input, to, saturate)


@kernel("CastLike", since=24, halves=True, exact_types=True)
def cast_like(
    ctx: Context, input: Array, target_type: Anywhere, saturate: bool = True, round_mode: str = "up"
) -> Array:
    """Cast to the element type of `target_type`."""
    return cast(ctx, input, ctx.output_types[0], saturate, round_mode)


@kernel("CastLike", since=15, halves=True, exact_types=True)
def cast_like_15(ctx: Context, input: Array, target_type: Anywhere, saturate: bool = True) -> Array:
    """Cast to the element type of `target_type`, by Cast's rules from before opset 24."""
    return cast_1(ctx, input, ctx.output_types[0], saturate)


def _format(numbers: HostArray) -> HostArray:
    """Floats get eight digits, as in onnxruntime, and no exponent, as the specification says."""

    def text(number: float) -> str:
        if isinstance(number, int):
            return str(int(number))
        plain = np.format_float_positional(number, 8, unique=False, fractional=False, trim="-")
        return _SPECIAL.get(plain, plain)

    return np.array(np.frompyfunc(text, 1, 1)(np.asarray(numbers).astype(object)), dtype=object)


def _parse(texts: HostArray, to: DataType) -> HostArray:
    """As float64, or for an integer type as the low 64 bits of the whole part."""

    def number(text: str) -> float:
        try:
            value = float(text)
            return int(Decimal(text)) % 2**64 if to.is_integer() and int(value) else value
        except (ValueError, OverflowError) as error:
            raise InvalidArgumentError(
                f"cannot read the string {text!r:.80} as {to.name.lower()}. Write numbers like "
                '"12", "3.14" or "1e-5"; float types also take "NaN", "INF" and "-INF".'
            ) from error

    numbers = np.frompyfunc(number, 1, 1)(texts)
    return np.array(numbers, dtype=np.uint64 if to.is_integer() else np.float64)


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
