"""Convolutions of quantised tensors."""

from __future__ import annotations

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import INTEGERS, Array
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.kernels.nn._windows import Ints, conv_windows
from onnx_aa.kernels.quantized.matmul import requantize
from onnx_aa.kernels.quantized.quantization import SINGLE, per_tensor
from onnx_aa.primitives.quantization import centered


@kernel("ConvInteger", since=10)
def conv_integer(
    ctx: Context,
    x: Array,
    w: Array,
    x_zero_point: Array | None = None,
    w_zero_point: Array | None = None,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    # For a gradient, floats stand in for an operand.
    dtype = ctx.xp.int32 if {ctx.type_of(x), ctx.type_of(w)} <= INTEGERS else ctx.xp.float32
    # Centring comes first, so that the padding stands for the real value 0.
    x = centered(ctx, x, per_tensor(ctx, "x_zero_point", x_zero_point), dtype)
    windows = conv_windows(
        ctx,
        x,
        w,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if w_zero_point is not None:
        w_zero_point = _per_map(ctx, "w_zero_point", w_zero_point, w.shape[0], w.ndim - 1)
    return ctx.primitives.conv(
        x,
        centered(ctx, w, w_zero_point, dtype),
        None,
        strides=windows.strides,
        pads=windows.pads,
        dilations=windows.dilations,
        group=group,
        bound=255,
    )


@kernel("QLinearConv", since=10)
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
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    attributes = (auto_pad, dilations, group, kernel_shape, pads, strides)
    sums = conv_integer(ctx, x, w, x_zero_point, w_zero_point, *attributes)
    maps, spatial = w.shape[0], w.ndim - 2
    if b is not None:
        check_shape("B", b, (maps,))
        sums = sums + _per_map(ctx, "B", b, maps, spatial)
    scale = per_tensor(ctx, "x_scale", x_scale) * _per_map(ctx, "w_scale", w_scale, maps, spatial)
    return requantize(ctx, sums, scale, y_scale, y_zero_point)


def _per_map(ctx: Context, name: str, values: Array, maps: int, later_axes: int) -> Array:
    """One value, or one for each output channel, ready to broadcast over the later axes."""
    check_shape(name, values, *SINGLE, (maps,))
    return ctx.xp.reshape(values, (*values.shape, *[1] * later_axes))
