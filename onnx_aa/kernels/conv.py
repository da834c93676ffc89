"""Convolutions, and Col2Im, which adds up windows as a transposed convolution does."""

from __future__ import annotations

from math import prod

from onnx_ir import DataType

from onnx_aa.context import Context
from onnx_aa.errors import InvalidArgumentError
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.kernels._windows import (
    SAME,
    Ints,
    check_groups,
    conv_windows,
    filter_shape,
    per_axis,
    place_windows,
    spatial_sizes,
    split_padding,
)
from onnx_aa.value_types import Array


@kernel("Conv", halves=True)
def conv(
    ctx: Context,
    x: Array,
    w: Array,
    b: Array | None = None,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    windows = conv_windows(
        ctx,
        x,
        w,
        b,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return ctx.primitives.conv(
        x,
        w,
        b,
        strides=windows.strides,
        pads=windows.pads,
        dilations=windows.dilations,
        group=group,
    )
