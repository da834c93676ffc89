"""Between floats and quantised values: per tensor, per axis or in blocks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import FLOATS, HALVES, Array, Type
from onnx_aa.kernels._checks import as_scalar, check_shape, normalize_axis
from onnx_aa.kernels._conversion import convert
from onnx_aa.kernels._kernel import contrib, kernel

BYTES = (DataType.INT8, DataType.UINT8)
NARROW_FLOATS = (DataType.FLOAT, *HALVES)
_STEPS = (*BYTES, DataType.INT16, DataType.UINT16, DataType.INT4, DataType.UINT4)
SINGLE = ((), (1,))
"""The shapes of a scale or zero point that serves a whole tensor."""


def _quantized_type(attributes: Mapping[str, Any], input_types: Sequence[Any]) -> Type:
    named = attributes.get("output_dtype")
    given = input_types[2] if len(input_types) > 2 else None
    if named and given and named != given:
        raise InvalidArgumentError(
            f'"output_dtype" is {named.name.lower()}, but "y_zero_point" is {given.name.lower()}. '
            "Make them agree, or leave one out."
        )
    return DataType(named or given or DataType.UINT8)


def _dequantized_type(attributes: Mapping[str, Any], input_types: Sequence[Any]) -> Type:
    return DataType(attributes.get("output_dtype") or input_types[1])


@kernel("QuantizeLinear", since=23, output_types=_quantized_type, exact_types=True)
def quantize_linear(
    ctx: Context,
    x: Array,
    y_scale: Array,
    y_zero_point: Array | None = None,
    axis: int | None = None,
    block_size: int = 0,
    output_dtype: DataType | None = None,
    precision: DataType | None = None,
    saturate: bool = True,
) -> Array:
    """saturate(round(x / y_scale) + y_zero_point), with ties rounded to even.

    The scale and the zero point serve the whole tensor, each slice along `axis`, or each
    `block_size` slices. The division is in `precision`, or else in the scale's type. To a float8
    or float4 type, the sum is rounded as by Cast. In an integer type, NaN becomes the minimum.
    """
    if precision and precision not in FLOATS:
        raise InvalidArgumentError(
            f'"precision" is {precision.name.lower()}. Choose float, double, float16 or bfloat16.'
        )
    scale, zero_point = _spread(ctx, "y", x, y_scale, y_zero_point, axis, block_size)
    steps = _divide(ctx, x, scale, precision or ctx.input_types[1])
    return to_quantized(ctx, steps, zero_point, saturate)


@kernel("QuantizeLinear", since=10, output_types=_quantized_type, exact_types=True)
def quantize_linear_10(
    ctx: Context, x: Array, y_scale: Array, y_zero_point: Array | None, **attributes: Any
) -> Array:
    """saturate(round(x / y_scale) + y_zero_point), as at opset 23.

    Before that opset the precision is not specified. As in onnxruntime, halves divide as float32.
    """
    precision = DataType.FLOAT if ctx.input_types[1] in HALVES else None
    return quantize_linear(ctx, x, y_scale, y_zero_point, precision=precision, **attributes)


@kernel("DequantizeLinear", since=10, output_types=_dequantized_type, exact_types=True)
def dequantize_linear(
    ctx: Context,
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None = None,
    axis: int | None = None,
    block_size: int = 0,
    output_dtype: DataType | None = None,
) -> Array:
    """(x - x_zero_point) * x_scale.

    The scale and the zero point serve the whole tensor, each slice along `axis`, or each
    `block_size` slices.
    """
    scale, zero_point = _spread(ctx, "x", x, x_scale, x_zero_point, axis, block_size)
    return ctx.primitives.dequantize(x, scale, zero_point)


@contrib(
    "QuantizeLinear",
    "x: T1, y_scale: T1, y_zero_point?: T2 -> y: T2",
    {"T1": (DataType.FLOAT, DataType.FLOAT16), "T2": _STEPS},
    output_types=_quantized_type,
    exact_types=True,
)
def microsoft_quantize_linear(
    ctx: Context, x: Array, y_scale: Array, y_zero_point: Array | None, axis: int = 1
) -> Array:
    """saturate(round(x / y_scale) + y_zero_point), for the tensor or each slice along `axis`."""
    return quantize_linear_10(ctx, x, y_scale, y_zero_point, axis=axis)


@contrib(
    "DequantizeLinear",
    "x: T1, x_scale: T2, x_zero_point?: T1 -> y: T2",
    {"T1": (*_STEPS, DataType.INT32), "T2": (DataType.FLOAT, DataType.FLOAT16)},
    exact_types=True,
)
def microsoft_dequantize_linear(
    ctx: Context, x: Array, x_scale: Array, x_zero_point: Array | None, axis: int = 1
) -> Array:
    """(x - x_zero_point) * x_scale, for the tensor or each slice along `axis`."""
    return dequantize_linear(ctx, x, x_scale, x_zero_point, axis)


@kernel("DynamicQuantizeLinear", since=11, exact_types=True)
def dynamic_quantize_linear(ctx: Context, x: Array) -> tuple[Array, Array, Array]:
    """QuantizeLinear to uint8, with a scale and zero point that span the range of x and 0.

    y_scale = (max - min) / 255, or 1 if all is 0, and y_zero_point = round(-min / y_scale).
    """
    return ctx.primitives.dynamic_quantize(x)  # type: ignore[no-any-return]


def dequantized(
    ctx: Context, prefix: str, x: Array, scale: Array, zero_point: Array | None
) -> Array:
    """As floats, given one scale and zero point, whose names start with `prefix`."""
    return ctx.primitives.dequantize(x, *_spread(ctx, prefix, x, scale, zero_point, None, 0))


def to_quantized(
    ctx: Context, steps: Array, zero_point: Array | None, saturate: bool = True
) -> Array:
    """Values in units of the output's scale, as the output's type."""
    to = ctx.output_types[0]
    if to.is_integer():
        return ctx.primitives.quantize(steps, zero_point, to=to)
    if zero_point is not None:
        steps = steps + ctx.xp.astype(zero_point, steps.dtype, copy=False)
    return convert(ctx, steps, to, saturate=saturate)


def per_channel(ctx: Context, name: str, values: Array | None, *shapes: Sequence[int]) -> Array:
    """A scale or zero point that has one of these shapes, or else a single one as a scalar."""
    if values is None or not shapes or tuple(values.shape) in SINGLE:
        return as_scalar(ctx, name, values)
    check_shape(name, values, (), *shapes)
    return values


def _divide(ctx: Context, x: Array, scale: Array, precision: DataType) -> Array:
    """The quotient in the given precision, as float32 or wider."""
    xp = ctx.xp
    is_wide = precision in (DataType.DOUBLE, DataType.INT32)
    dtype = ctx.widest_float if is_wide else xp.float32
    if precision not in HALVES:
        x, scale = xp.astype(x, dtype, copy=False), xp.astype(scale, dtype, copy=False)
        return ctx.xp.divide(x, scale)

    def rounded(values: Array) -> Array:
        return xp.astype(convert(ctx, values, precision), dtype)

    ctx.require(precision, "dividing at this precision")
    return rounded(ctx.xp.divide(rounded(x), rounded(scale)))


def _spread(
    ctx: Context,
    prefix: str,
    x: Array,
    scale: Array,
    zero_point: Array | None,
    axis: int | None,
    block_size: int,
) -> tuple[Array, Array | None]:
    """Check a scale and its zero point, and make them broadcast to `x`."""
    if block_size < 0:
        raise InvalidArgumentError(
            f'"block_size" is {block_size}. Give a positive size, or 0 for no blocks.'
        )
    if axis is None or tuple(scale.shape) in SINGLE:
        scale = as_scalar(ctx, f"{prefix}_scale", scale)
        return scale, as_scalar(ctx, f"{prefix}_zero_point", zero_point)

    axis = normalize_axis(axis, x.ndim)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    shape = (*before, -(-size // block_size), *after) if block_size else (size,)
    check_shape(f"{prefix}_scale", scale, shape)
    check_shape(f"{prefix}_zero_point", zero_point, shape)

    def spread(values: Array) -> Array:
        if not block_size:
            return ctx.xp.reshape(values, (size,) + (1,) * len(after))
        blocks = ctx.xp.arange(size, device=ctx.device) // max(min(block_size, size), 1)
        return ctx.primitives.take(values, blocks, axis=axis)

    return spread(scale), None if zero_point is None else spread(zero_point)
