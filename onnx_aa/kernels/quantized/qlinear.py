"""onnxruntime's QLinear family: dequantise, compute in floats, and quantise again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import add, mul
from typing import Any, Unpack

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._axes import move_axis
from onnx_aa.kernels._kernel import MICROSOFT, F, kernel
from onnx_aa.kernels._shape_checks import check_rank
from onnx_aa.kernels.nn._windows import WindowAttributes
from onnx_aa.kernels.nn.pooling import average_pool_1, global_average_pool, max_pool
from onnx_aa.kernels.nn.softmax import softmax, softmax_1
from onnx_aa.kernels.quantized.conv import qlinear_conv
from onnx_aa.kernels.quantized.quantization import BYTES, dequantized, per_tensor, to_quantized
from onnx_aa.kernels.tensor.slicing import concat

_BINARY = (
    "A: T, A_scale: float, A_zero_point?: T, B: T, B_scale: float, B_zero_point?: T, "
    "C_scale: float, C_zero_point?: T -> C: T"
)
_UNARY = "X: T, x_scale: float, x_zero_point?: T, y_scale: float, y_zero_point?: T -> Y: T"


def _qlinear(op_type: str, signature: str, **facts: Any) -> Callable[[F], F]:
    constraints = {"T": BYTES, "T1": BYTES, "T2": BYTES}
    return kernel(op_type, domain=MICROSOFT, signature=signature, constraints=constraints, **facts)


def _register_binary(op_type: str, combine: Callable[[Array, Array], Array]) -> None:
    @_qlinear(op_type, _BINARY)
    def binary(
        ctx: Context,
        a: Array,
        a_scale: Array,
        a_zero_point: Array | None,
        b: Array,
        b_scale: Array,
        b_zero_point: Array | None,
        c_scale: Array,
        c_zero_point: Array | None,
    ) -> Array:
        _reserve_broadcast(ctx, a, b)
        a = dequantized(ctx, "A", a, a_scale, a_zero_point)
        b = dequantized(ctx, "B", b, b_scale, b_zero_point)
        return _quantized(ctx, "C", combine(a, b), c_scale, c_zero_point, shift_first=True)


_register_binary("QLinearAdd", add)
_register_binary("QLinearMul", mul)


@_qlinear(
    "QLinearWhere",
    "condition: bool, X: T, x_scale: float, x_zero_point: T, Y: T, y_scale: float, "
    "y_zero_point: T, z_scale: float, z_zero_point: T -> Z: T",
)
def qlinear_where(
    ctx: Context,
    condition: Array,
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    y: Array,
    y_scale: Array,
    y_zero_point: Array,
    z_scale: Array,
    z_zero_point: Array,
) -> Array:
    _reserve_broadcast(ctx, x, y, condition)
    x = dequantized(ctx, "x", x, x_scale, x_zero_point)
    y = dequantized(ctx, "y", y, y_scale, y_zero_point)
    return _quantized(ctx, "z", ctx.xp.where(condition, x, y), z_scale, z_zero_point)


@_qlinear("QLinearConcat", "Y_scale: float, Y_zero_point: T, inputs...: any -> Y: T")
def qlinear_concat(
    ctx: Context, y_scale: Array, y_zero_point: Array, inputs: Sequence[Array], axis: int
) -> Array:
    type_, count = ctx.input_types[1], len(inputs) // 3
    if ctx.input_types[2:] != (type_, DataType.FLOAT, type_) * count:
        raise InvalidArgumentError(
            f'"inputs" has the types {[t.name.lower() for t in ctx.input_types[2:]]}. Give triples '
            f"of a tensor, its float scale and its zero point, with {type_.name.lower()} for both."
        )
    parts = [dequantized(ctx, "inputs", *inputs[3 * i : 3 * i + 3]) for i in range(count)]
    return _quantized(ctx, "Y", concat(ctx, parts, axis), y_scale, y_zero_point)


@_qlinear("QLinearSigmoid", _UNARY)
def qlinear_sigmoid(
    ctx: Context,
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None,
    y_scale: Array,
    y_zero_point: Array | None,
) -> Array:
    y = ctx.primitives.sigmoid(dequantized(ctx, "x", x, x_scale, x_zero_point))
    return _quantized(ctx, "y", y, y_scale, y_zero_point)


@_qlinear("QLinearLeakyRelu", _UNARY)
def qlinear_leaky_relu(
    ctx: Context,
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None,
    y_scale: Array,
    y_zero_point: Array | None,
    alpha: float = 0.01,
) -> Array:
    y = ctx.primitives.leaky_relu(dequantized(ctx, "x", x, x_scale, x_zero_point), alpha)
    return _quantized(ctx, "y", y, y_scale, y_zero_point)


@_qlinear("QLinearSoftmax", _UNARY)
def qlinear_softmax(
    ctx: Context,
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None,
    y_scale: Array,
    y_zero_point: Array | None,
    axis: int = -1,
    opset: int = 13,  # That of the Softmax which it stands for.
) -> Array:
    x = dequantized(ctx, "x", x, x_scale, x_zero_point)
    y = softmax(ctx, x, axis) if opset >= 13 else softmax_1(ctx, x, axis)
    return _quantized(ctx, "y", y, y_scale, y_zero_point)


@_qlinear("QLinearAveragePool", _UNARY)
def qlinear_average_pool(
    ctx: Context,
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None,
    y_scale: Array,
    y_zero_point: Array | None,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    channels_last: bool = False,
    **window: Unpack[WindowAttributes],
) -> Array:
    def pool(x: Array) -> Array:
        return average_pool_1(ctx, x, ceil_mode, count_include_pad, **window)

    y = _by_channel(ctx, pool, dequantized(ctx, "x", x, x_scale, x_zero_point), channels_last)
    return _quantized(ctx, "y", y, y_scale, y_zero_point, shift_first=True)


@_qlinear("QLinearGlobalAveragePool", _UNARY)
def qlinear_global_average_pool(
    ctx: Context,
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None,
    y_scale: Array,
    y_zero_point: Array | None,
    channels_last: bool = False,
) -> Array:
    x = dequantized(ctx, "x", x, x_scale, x_zero_point)
    y = _by_channel(ctx, lambda x: global_average_pool(ctx, x), x, channels_last)
    return _quantized(ctx, "y", y, y_scale, y_zero_point)


@_qlinear("NhwcMaxPool", "x: T -> y: T")
def nhwc_max_pool(
    ctx: Context, x: Array, ceil_mode: bool = False, **window: Unpack[WindowAttributes]
) -> Array:
    return _by_channel(ctx, lambda x: max_pool(ctx, x, ceil_mode, **window), x, channels_last=True)


@_qlinear(
    "QLinearConv",
    "x: T1, x_scale: float, x_zero_point: T1, w: T2, w_scale: float, w_zero_point: T2, "
    "y_scale: float, y_zero_point: T, B?: int32 -> y: T",
)
def microsoft_qlinear_conv(
    ctx: Context,
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    w: Array,
    w_scale: Array,
    w_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    b: Array | None,
    group: int = 1,
    channels_last: bool = False,
    **window: Unpack[WindowAttributes],
) -> Array:
    others = (x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, b)
    return _by_channel(
        ctx, lambda x: qlinear_conv(ctx, x, *others, group, **window), x, channels_last
    )


def _quantized(
    ctx: Context,
    prefix: str,
    y: Array,
    scale: Array,
    zero_point: Array | None,
    *,
    shift_first: bool = False,
) -> Array:
    """`shift_first` adds the zero point before rounding, as onnxruntime does in some operators."""
    steps = ctx.xp.divide(y, per_tensor(ctx, f"{prefix}_scale", scale))
    zero_point = per_tensor(ctx, f"{prefix}_zero_point", zero_point)
    if shift_first and zero_point is not None:
        steps, zero_point = steps + ctx.xp.astype(zero_point, steps.dtype), None
    return to_quantized(ctx, steps, zero_point)


def _by_channel(
    ctx: Context, function: Callable[[Array], Array], x: Array, channels_last: bool
) -> Array:
    """Apply a function that has the channels on axis 1."""
    check_rank("X", x, 3)
    if not channels_last:
        return function(x)
    return move_axis(ctx.xp, function(move_axis(ctx.xp, x, -1, 1)), 1, -1)


def _reserve_broadcast(ctx: Context, *arrays: Array) -> None:
    ctx.reserve(ctx.xp.broadcast_arrays(*arrays)[0].shape, ctx.xp.float32)
