"""Convolutions of quantised tensors."""

from __future__ import annotations

from typing import Unpack

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._checks import as_scalar, check_shape
from onnx_aa.kernels._kernel import FUSED, kernel
from onnx_aa.kernels.nn._windows import WindowAttributes, conv_windows
from onnx_aa.kernels.quantized.matmul import in_steps
from onnx_aa.kernels.quantized.quantization import per_channel, to_quantized
from onnx_aa.primitives.quantization import integer_conv


@kernel("ConvInteger", since=10, exact_types=True)
def conv_integer(
    ctx: Context,
    x: Array,
    w: Array,
    x_zero_point: Array | None = None,
    w_zero_point: Array | None = None,
    group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Array:
    """Conv of x - x_zero_point with w - w_zero_point, exactly, as int32.

    `w_zero_point` may have a value for each output channel. The padding stands for the real 0.
    """
    x, windows = conv_windows(ctx, x, w, group=group, **window)
    x_zero_point = as_scalar(ctx, "x_zero_point", x_zero_point)
    w_zero_point = per_channel(ctx, "w_zero_point", w_zero_point, w.shape[:1])
    return integer_conv(ctx, x, w, x_zero_point, w_zero_point, group=group, **windows.placement)


@kernel("QLinearConv", since=10, exact_types=True)
def qlinear_conv(
    ctx: Context,
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    w: Array,
    w_scale: Array,
    w_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    b: Array | None = None,
    group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Array:
    """Conv of the dequantised `x` and `w`, quantised by `y_scale` and `y_zero_point`.

    That is saturate(round((sums + B) * (x_scale * w_scale / y_scale)) + y_zero_point), for the
    sums of ConvInteger. `w_scale` may have a value for each output channel.
    """
    x, windows = conv_windows(ctx, x, w, group=group, **window)
    x_zero_point = as_scalar(ctx, "x_zero_point", x_zero_point)
    w_zero_point = per_channel(ctx, "w_zero_point", w_zero_point, w.shape[:1])
    check_shape("B", b, w.shape[:1])
    scale = as_scalar(ctx, "x_scale", x_scale) * per_channel(ctx, "w_scale", w_scale, w.shape[:1])
    factor = in_steps(ctx, scale, y_scale)
    steps = ctx.primitives.quantized_conv(
        x, w, x_zero_point, w_zero_point, b, factor, None, group=group, **windows.placement
    )
    return to_quantized(ctx, steps, as_scalar(ctx, "y_zero_point", y_zero_point))


@kernel(
    "QuantizedConv",
    domain=FUSED,
    signature="X: T1, W: T2, x_zero_point?: T1, w_zero_point?: T2, scale: float, bias?: float "
    "-> Y: float",
    exact_types=True,
)
def fused_quantized_conv(
    ctx: Context,
    x: Array,
    w: Array,
    x_zero_point: Array | None,
    w_zero_point: Array | None,
    scale: Array,
    bias: Array | None = None,
    *,
    per_map: bool = False,
    group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Array:
    """ConvInteger(X, W, x_zero_point, w_zero_point) * scale + bias. Rewrites make it.

    Without `per_map`, the scale is the operand of a Mul, which would not spread it by channel.
    """
    x, windows = conv_windows(ctx, x, w, bias, group=group, **window)
    check_shape("scale", scale, (), w.shape[:1] if per_map else ())
    x_zero_point = as_scalar(ctx, "x_zero_point", x_zero_point)
    w_zero_point = per_channel(ctx, "w_zero_point", w_zero_point, w.shape[:1])
    return ctx.primitives.quantized_conv(
        x, w, x_zero_point, w_zero_point, None, scale, bias, group=group, **windows.placement
    )
