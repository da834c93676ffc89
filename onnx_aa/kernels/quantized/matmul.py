"""Products of quantised matrices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import mul
from typing import Any

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array, Type
from onnx_aa.kernels._checks import as_scalar, check_broadcasts, check_shape, check_together
from onnx_aa.kernels._kernel import FUSED, contrib, kernel
from onnx_aa.kernels.quantized.quantization import (
    BYTES,
    SINGLE,
    dynamic_quantize_linear,
    per_channel,
    to_quantized,
)
from onnx_aa.primitives.quantization import centered


@kernel("MatMulInteger", since=10, exact_types=True)
def matmul_integer(
    ctx: Context,
    a: Array,
    b: Array,
    a_zero_point: Array | None = None,
    b_zero_point: Array | None = None,
) -> Array:
    """(A - a_zero_point) @ (B - b_zero_point), exactly, as int32.

    A zero point serves its whole operand, each row of A, or each column of B.
    """
    return _drop_vector_axes(ctx, _product(ctx, a, b, a_zero_point, b_zero_point), a, b)


@kernel("QLinearMatMul", since=10, exact_types=True)
def qlinear_matmul(
    ctx: Context,
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
) -> Array:
    """The product of the dequantised `a` and `b`, quantised by `y_scale` and `y_zero_point`.

    That is saturate(round(sums * (a_scale * b_scale / y_scale)) + y_zero_point), for the sums of
    MatMulInteger. A scale serves its whole operand, each row of `a`, or each column of `b`.
    """
    _check_ranks(a, b)
    scale = _per_row(ctx, "a_scale", a_scale, a) * _per_column(ctx, "b_scale", b_scale, b)
    factor = in_steps(ctx, scale, y_scale)
    steps = _scaled_product(ctx, a, b, (a_zero_point, b_zero_point), None, factor=factor)
    y = to_quantized(ctx, steps, as_scalar(ctx, "y_zero_point", y_zero_point))
    return _drop_vector_axes(ctx, y, a, b)


@contrib(
    "MatMulIntegerToFloat",
    "A: T1, B: T2, a_scale: T3, b_scale: T3, a_zero_point?: T1, b_zero_point?: T2, "
    "bias?: T3 -> Y: T3",
    {"T1": BYTES, "T2": BYTES, "T3": (DataType.FLOAT, DataType.FLOAT16)},
    exact_types=True,
)
def matmul_integer_to_float(
    ctx: Context,
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero_point: Array | None = None,
    b_zero_point: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """(A - a_zero_point) @ (B - b_zero_point) * (a_scale * b_scale) + bias, with exact sums."""
    # It stands for MatMulInteger, Cast and Mul, so either scale may be the one per column.
    zero_points = a_zero_point, b_zero_point
    y = _scaled_product(ctx, a, b, zero_points, bias, a_scale=a_scale, b_scale=b_scale)
    return _drop_vector_axes(ctx, y, a, b)


@contrib(
    "DynamicQuantizeMatMul",
    "A: T1, B: T2, b_scale: T1, b_zero_point?: T2, bias?: T1 -> Y: T1",
    {"T1": (DataType.FLOAT,), "T2": BYTES},
    exact_types=True,
)
def dynamic_quantize_matmul(
    ctx: Context,
    a: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """A @ dequantised B + bias, after A is rounded to bytes as by DynamicQuantizeLinear."""
    a, a_scale, a_zero_point = dynamic_quantize_linear(ctx, a)
    return matmul_integer_to_float(ctx, a, b, a_scale, b_scale, a_zero_point, b_zero_point, bias)


def _float_unless_quantized(attributes: Mapping[str, Any], input_types: Sequence[Any]) -> Type:
    return DataType((len(input_types) > 8 and input_types[8]) or DataType.FLOAT)


@contrib(
    "QGemm",
    "A: TA, a_scale: float, a_zero_point: TA, B: TB, b_scale: float, b_zero_point: TB, "
    "C?: int32, y_scale?: float, y_zero_point?: TZ -> Y: TY",
    {"TA": BYTES, "TB": BYTES, "TZ": BYTES, "TY": (*BYTES, DataType.FLOAT)},
    output_types=_float_unless_quantized,
    exact_types=True,
)
def quantized_gemm(
    ctx: Context,
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    c: Array | None,
    y_scale: Array | None,
    y_zero_point: Array | None,
    alpha: float = 1.0,
    transa: bool = False,
    transb: bool = False,
) -> Array:
    """alpha * a_scale * b_scale * ((A - a_zero_point) @ (B - b_zero_point) + C).

    `transA` and `transB` transpose an operand first. With `y_scale`, the result is quantised.
    """
    check_shape("A", a, ("rows", "columns"))
    check_shape("B", b, ("rows", "columns"))
    check_together(y_scale=y_scale, y_zero_point=y_zero_point)
    a = ctx.xp.matrix_transpose(a) if transa else a
    b = ctx.xp.matrix_transpose(b) if transb else b
    sums = _product(ctx, a, b, as_scalar(ctx, "a_zero_point", a_zero_point), b_zero_point)
    check_broadcasts("C", c, sums.shape)
    sums = sums if c is None else sums + c
    scale = as_scalar(ctx, "a_scale", alpha * a_scale) * _per_column(ctx, "b_scale", b_scale, b)
    if y_scale is None:
        return ctx.xp.astype(sums, scale.dtype) * scale
    steps = ctx.xp.astype(sums, scale.dtype) * in_steps(ctx, scale, y_scale)
    return to_quantized(ctx, steps, as_scalar(ctx, "y_zero_point", y_zero_point))


@kernel(
    "QuantizedLinear",
    domain=FUSED,
    signature="A: T1, B: T2, a_zero_point?: T1, b_zero_point?: T2, scale: float, bias?: float "
    "-> Y: float",
    exact_types=True,
)
def fused_quantized_linear(
    ctx: Context,
    a: Array,
    b: Array,
    a_zero_point: Array | None,
    b_zero_point: Array | None,
    scale: Array,
    bias: Array | None = None,
    *,
    matrix_only: bool = False,
) -> Array:
    """(A - a_zero_point) @ (B - b_zero_point) * scale + bias. Rewrites make it."""
    if not _is_layer(ctx, a, b, a_zero_point, b_zero_point, scale) or (matrix_only and a.ndim != 2):
        raise InvalidArgumentError("its inputs do not fit the fused kernel.")
    check_shape("bias", bias, b.shape[1:])
    return _layer(ctx, a, b, a_zero_point, b_zero_point, scale, bias)


def in_steps(ctx: Context, scale: Array, y_scale: Array) -> Array:
    """The factor from sums in units of `scale` to the output's. onnxruntime rounds it too."""
    return ctx.xp.divide(scale, as_scalar(ctx, "y_scale", y_scale))


def _is_layer(
    ctx: Context, a: Array, b: Array, a_zero_point: Array | None, *columns: Array | None
) -> bool:
    """Whether it is rows of bytes times a matrix, with at most a value for each column."""
    if a.ndim < 2 or b.ndim != 2 or a.shape[-1] != b.shape[0]:
        return False
    return (
        ctx.type_of(a) in BYTES
        and ctx.type_of(b) in BYTES
        and (a_zero_point is None or tuple(a_zero_point.shape) in SINGLE)
        and all(x is None or tuple(x.shape) in (*SINGLE, b.shape[1:]) for x in columns)
    )


def _layer(
    ctx: Context, a: Array, b: Array, a_zero: Array, b_zero: Array, scale: Array, bias: Array
) -> Array:
    """The scaled product, for operands of which `_is_layer` holds."""
    a_zero = as_scalar(ctx, "a_zero_point", a_zero)
    b_zero = _per_column(ctx, "b_zero_point", b_zero, b)
    return ctx.primitives.quantized_linear(a, b, a_zero, b_zero, scale, bias)


def _scaled_product(
    ctx: Context, a: Array, b: Array, zero_points: tuple[Any, Any], bias: Array, **scales: Array
) -> Array:
    """`_product(...)` times the product of the scales, plus the bias, in the scales' dtype."""
    if _is_layer(ctx, a, b, *zero_points, *scales.values()):
        check_shape("bias", bias, b.shape[-1:])
        return _layer(ctx, a, b, *zero_points, reduce(mul, scales.values()), bias)
    sums = _product(ctx, a, b, *zero_points)
    for name, scale in scales.items():
        check_broadcasts(name, scale, sums.shape)
    check_shape("bias", bias, sums.shape[-1:])
    scale = reduce(mul, scales.values())
    y = ctx.xp.astype(sums, scale.dtype, copy=False) * scale
    return y if bias is None else y + bias


def _check_ranks(a: Array, b: Array) -> None:
    if not a.ndim or not b.ndim:
        raise InvalidArgumentError(
            f"the operands have the shapes {list(a.shape)} and {list(b.shape)}. Give each at "
            "least one axis."
        )


def _product(
    ctx: Context, a: Array, b: Array, a_zero_point: Array | None, b_zero_point: Array | None
) -> Array:
    """The product of the operands less their zero points. Vectors count as matrices."""
    xp = ctx.xp
    _check_ranks(a, b)
    a_zero_point = _per_row(ctx, "a_zero_point", a_zero_point, a)
    b_zero_point = _per_column(ctx, "b_zero_point", b_zero_point, b)
    a = a[None, :] if a.ndim == 1 else a
    b = b[:, None] if b.ndim == 1 else b
    if ctx.type_of(a) in BYTES and ctx.type_of(b) in BYTES:
        return ctx.primitives.quantized_matmul(a, b, a_zero_point, b_zero_point)
    return ctx.primitives.matmul(
        centered(ctx, a, a_zero_point, xp.float32), centered(ctx, b, b_zero_point, xp.float32)
    )


def _per_row(ctx: Context, name: str, values: Array | None, a: Array) -> Array:
    shapes = (a.shape[-2:-1], (*a.shape[:-1], 1)) if a.ndim > 1 else ()
    values = per_channel(ctx, name, values, *shapes)
    return values[:, None] if values is not None and values.ndim == 1 else values


def _per_column(ctx: Context, name: str, values: Array | None, b: Array) -> Array:
    shapes = (b.shape[-1:], (*b.shape[:-2], 1, b.shape[-1])) if b.ndim > 1 else ()
    return per_channel(ctx, name, values, *shapes)


def _drop_vector_axes(ctx: Context, y: Array, a: Array, b: Array) -> Array:
    y = ctx.xp.squeeze(y, axis=-2) if a.ndim == 1 else y
    return ctx.xp.squeeze(y, axis=-1) if b.ndim == 1 else y
