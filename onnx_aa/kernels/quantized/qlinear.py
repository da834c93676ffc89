"""onnxruntime's QLinear family: dequantise, compute in floats, and quantise again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._checks import as_scalar
from onnx_aa.kernels._kernel import F, contrib
from onnx_aa.kernels.nn._windows import WindowAttributes, by_channel
from onnx_aa.kernels.nn.pooling import average_pool_1, global_average_pool, max_pool
from onnx_aa.kernels.nn.softmax import softmax, softmax_1
from onnx_aa.kernels.quantized.conv import qlinear_conv
from onnx_aa.kernels.quantized.quantization import BYTES, dequantized, to_quantized
from onnx_aa.kernels.tensor.slicing import concat

_BINARY = (
    "A: T, A_scale: float, A_zero_point?: T, B: T, B_scale: float, B_zero_point?: T, "
    "C_scale: float, C_zero_point?: T -> C: T"
)
_UNARY = "X: T, x_scale: float, x_zero_point?: T, y_scale: float, y_zero_point?: T -> Y: T"


class _UnaryScales(TypedDict, total=False):
    x_scale: Array
    x_zero_point: Array
    y_scale: Array
    y_zero_point: Array


class _BinaryScales(TypedDict, total=False):
    a_scale: Array
    a_zero_point: Array
    b_scale: Array
    b_zero_point: Array
    c_scale: Array
    c_zero_point: Array


def _qlinear(op_type: str, signature: str) -> Callable[[F], F]:
    return contrib(op_type, signature, dict.fromkeys(("T", "T1", "T2"), BYTES), exact_types=True)


@_qlinear("QLinearAdd", _BINARY)
def qlinear_add(ctx: Context, a: Array, b: Array, **scales: Unpack[_BinaryScales]) -> Array:
    """quantize(dequantize(A) + dequantize(B)). The zero point is added before rounding."""
    c = _real(ctx, "A", a, scales) + _real(ctx, "B", b, scales)
    return _quantized(ctx, "C", c, scales, shift_first=True)


@_qlinear("QLinearMul", _BINARY)
def qlinear_mul(ctx: Context, a: Array, b: Array, **scales: Unpack[_BinaryScales]) -> Array:
    """quantize(dequantize(A) * dequantize(B)). The zero point is added before rounding."""
    c = _real(ctx, "A", a, scales) * _real(ctx, "B", b, scales)
    return _quantized(ctx, "C", c, scales, shift_first=True)


@_qlinear(
    "QLinearWhere",
    "condition: bool, X: T, x_scale: float, x_zero_point: T, Y: T, y_scale: float, "
    "y_zero_point: T, z_scale: float, z_zero_point: T -> Z: T",
)
def qlinear_where(
    ctx: Context,
    condition: Array,
    x: Array,
    y: Array,
    z_scale: Array,
    z_zero_point: Array,
    **scales: Unpack[_UnaryScales],
) -> Array:
    """quantize(Where(condition, dequantize(X), dequantize(Y)))."""
    z = ctx.xp.where(condition, _real(ctx, "x", x, scales), _real(ctx, "y", y, scales))
    return _quantized(ctx, "z", z, {"z_scale": z_scale, "z_zero_point": z_zero_point})


@_qlinear("QLinearConcat", "Y_scale: float, Y_zero_point: T, inputs...: any -> Y: T")
def qlinear_concat(
    ctx: Context, y_scale: Array, y_zero_point: Array, inputs: Sequence[Array], axis: int
) -> Array:
    """quantize(Concat(dequantize(x) for each x)). Each comes with its scale and zero point."""
    type_, count = ctx.input_types[1], len(inputs) // 3
    if ctx.input_types[2:] != (type_, DataType.FLOAT, type_) * count:
        raise InvalidArgumentError(
            f'"inputs" has the types {[t.name.lower() for t in ctx.input_types[2:]]}. Give triples '
            f"of a tensor, its float scale and its zero point, with {type_.name.lower()} for both."
        )
    parts = [dequantized(ctx, "inputs", *inputs[3 * i : 3 * i + 3]) for i in range(count)]
    scales = {"y_scale": y_scale, "y_zero_point": y_zero_point}
    return _quantized(ctx, "Y", concat(ctx, parts, axis), scales)


@_qlinear("QLinearSigmoid", _UNARY)
def qlinear_sigmoid(ctx: Context, x: Array, **scales: Unpack[_UnaryScales]) -> Array:
    """quantize(Sigmoid(dequantize(X)))."""
    return _quantized(ctx, "y", ctx.primitives.sigmoid(_real(ctx, "x", x, scales)), scales)


@_qlinear("QLinearLeakyRelu", _UNARY)
def qlinear_leaky_relu(
    ctx: Context, x: Array, alpha: float = 0.01, **scales: Unpack[_UnaryScales]
) -> Array:
    """quantize(LeakyRelu(dequantize(X)))."""
    y = ctx.primitives.leaky_relu(_real(ctx, "x", x, scales), alpha)
    return _quantized(ctx, "y", y, scales)


@_qlinear("QLinearSoftmax", _UNARY)
def qlinear_softmax(
    ctx: Context, x: Array, axis: int = -1, opset: int = 13, **scales: Unpack[_UnaryScales]
) -> Array:
    """quantize(Softmax(dequantize(X))), for the Softmax of that `opset`."""
    y = (softmax if opset >= 13 else softmax_1)(ctx, _real(ctx, "x", x, scales), axis)
    return _quantized(ctx, "y", y, scales)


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
    """quantize(AveragePool(dequantize(X))). The zero point is added before rounding."""

    def pool(x: Array) -> Array:
        return average_pool_1(ctx, x, ceil_mode, count_include_pad, **window)

    y = by_channel(ctx, pool, dequantized(ctx, "x", x, x_scale, x_zero_point), channels_last)
    scales = {"y_scale": y_scale, "y_zero_point": y_zero_point}
    return _quantized(ctx, "y", y, scales, shift_first=True)


@_qlinear("QLinearGlobalAveragePool", _UNARY)
def qlinear_global_average_pool(
    ctx: Context, x: Array, channels_last: bool = False, **scales: Unpack[_UnaryScales]
) -> Array:
    """quantize(GlobalAveragePool(dequantize(X)))."""
    x = _real(ctx, "x", x, scales)
    y = by_channel(ctx, lambda x: global_average_pool(ctx, x), x, channels_last)
    return _quantized(ctx, "y", y, scales)


@_qlinear("NhwcMaxPool", "x: T -> y: T")
def nhwc_max_pool(
    ctx: Context, x: Array, ceil_mode: bool = False, **window: Unpack[WindowAttributes]
) -> Array:
    """MaxPool of bytes whose channels are on the last axis."""
    return by_channel(ctx, lambda x: max_pool(ctx, x, ceil_mode, **window), x, channels_last=True)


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
    """ONNX's QLinearConv, where `channels_last` puts the channels of x and y on the last axis."""
    others = (x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, b)
    return by_channel(
        ctx, lambda x: qlinear_conv(ctx, x, *others, group, **window), x, channels_last
    )


def _real(ctx: Context, name: str, x: Array, scales: Mapping[str, Any]) -> Array:
    """Dequantise an input by the scale and the zero point that are named after it."""
    key = name.lower()
    return dequantized(ctx, name, x, scales[f"{key}_scale"], scales.get(f"{key}_zero_point"))


def _quantized(
    ctx: Context, name: str, y: Array, scales: Mapping[str, Any], *, shift_first: bool = False
) -> Array:
    """Quantise an output. `shift_first` adds its zero point before rounding, like onnxruntime."""
    steps = ctx.xp.divide(y, as_scalar(ctx, f"{name}_scale", scales[f"{name.lower()}_scale"]))
    zero_point = as_scalar(ctx, f"{name}_zero_point", scales.get(f"{name.lower()}_zero_point"))
    if shift_first and zero_point is not None:
        steps, zero_point = steps + ctx.xp.astype(zero_point, steps.dtype), None
    return to_quantized(ctx, steps, zero_point)
