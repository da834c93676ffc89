"""Convolutions, and Col2Im, which adds up windows as a transposed convolution does."""

from __future__ import annotations

from math import prod
from operator import ge, mul

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import (
    as_numbers,
)
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._kernel import MICROSOFT, kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.kernels.nn._named_activations import fused_activation
from onnx_aa.kernels.nn._windows import (
    SAME,
    Ints,
    check_groups,
    conv_windows,
    filter_shape,
    per_axis,
    place_signed_windows,
    place_windows,
    spatial_sizes,
    split_padding,
)
from onnx_aa.primitives.windows import Windows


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
    x, windows = conv_windows(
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
    return ctx.primitives.conv(x, w, b, group=group, **windows.placement)


@kernel(
    "FusedConv",
    domain=MICROSOFT,
    signature="X: T, W: T, B?: T, Z?: T -> Y: T",
    constraints={"T": FLOATS},
)
def fused_conv(
    ctx: Context,
    x: Array,
    w: Array,
    b: Array | None = None,
    z: Array | None = None,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    y = conv(ctx, x, w, b, auto_pad, dilations, group, kernel_shape, pads, strides)
    if z is not None:
        check_shape("Z", z, y.shape)
        y = y + z
    return fused_activation(ctx, activation, activation_params)(y) if activation else y


@kernel("ConvTranspose", halves=True)
def conv_transpose(
    ctx: Context,
    x: Array,
    w: Array,
    b: Array | None = None,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    counts, kernel_shape = spatial_sizes(x), filter_shape(x, w, kernel_shape)
    batch, channels = x.shape[:2]
    check_groups("group", group, channels)
    check_shape("W", w, (channels, "maps / group", *kernel_shape))
    check_shape("B", b, (w.shape[1] * group,))
    windows = place_signed_windows(counts, kernel_shape, auto_pad, dilations, pads, strides)
    if output_shape:
        if len(output_shape) == x.ndim:  # Some files list the batch and the channels too.
            output_shape = output_shape[2:]
        output_shape = per_axis("output_shape", output_shape, len(counts), least=0)
    elif auto_pad in SAME:
        output_shape = tuple(map(mul, counts, windows.strides))
    windows = _crop(windows, counts, auto_pad, output_padding, output_shape)
    ctx.reserve((batch, w.shape[1] * group, *windows.covered(counts)), x.dtype)
    return ctx.primitives.conv_transpose(x, w, b, group=group, **windows.placement)


def _crop(
    windows: Windows,
    counts: Ints,
    auto_pad: str,
    output_padding: Ints | None,
    output_shape: Ints | None,
) -> Windows:
    """Make the pads say all that a transposed convolution cuts from, or adds to, its result."""
    extras = per_axis("output_padding", output_padding, len(counts), least=0)
    limits = list(map(max, windows.strides, windows.dilations))
    if any(map(ge, extras, limits)):
        raise InvalidArgumentError(
            f'"output_padding" is {list(extras)}. Keep it below {limits}, the larger of the stride '
            "and the dilation on each axis."
        )
    pads = []
    for axis, size in enumerate(windows.covered(counts)):
        before, after = windows.pads[axis]
        whole = before + size + after + extras[axis]
        if output_shape:
            # An output that is longer than the windows reach grows at its end.
            before, _ = split_padding(max(whole - output_shape[axis], 0), auto_pad)
            after = whole - before - output_shape[axis]
        elif before + after > whole:
            raise InvalidArgumentError(
                f"the pads cut {before + after} elements from spatial axis {axis}, which has only "
                f"{whole}. Use a larger input or less padding."
            )
        pads.append((before, after - extras[axis]))
    return windows._replace(pads=tuple(pads))


@kernel("Col2Im", since=18)
def col2im(
    ctx: Context,
    input: Array,
    image_shape: Ints,
    block_shape: Ints,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    xp, rank = ctx.xp, max(len(image_shape), 1)
    sizes = per_axis("image_shape", image_shape, rank, least=0)
    block_shape = per_axis("block_shape", block_shape, rank, least=1)
    windows = place_windows(sizes, block_shape, "NOTSET", dilations, pads, strides)
    counts, taps = windows.counts(sizes), prod(block_shape)
    check_shape("input", input, ("batch", f"channels * {taps}", prod(counts)))
    channels, rest = input.shape[1] // taps, input.shape[1] % taps
    if rest:
        raise InvalidArgumentError(
            f'"input" has {input.shape[1]} rows. Give it a multiple of {taps}, the size of a block '
            f"of shape {list(block_shape)}."
        )
    ctx.reserve((input.shape[0], channels, *sizes), input.dtype)
    columns = xp.reshape(input, (input.shape[0], channels, *block_shape, *counts))
    if ctx.input_types[0] == DataType.BOOL:
        return ctx.primitives.fold(xp.astype(columns, xp.int32), windows=windows, sizes=sizes) > 0
    return ctx.primitives.fold(columns, windows=windows, sizes=sizes)


@kernel("CausalConvWithState", since=27)
def causal_conv_with_state(
    ctx: Context,
    input: Array,
    weight: Array,
    bias: Array | None = None,
    past_state: Array | None = None,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Array, Array]:
    if activation not in ("none", "silu", "swish"):
        raise InvalidArgumentError(
            f'"activation" is "{activation}". Choose from: none, silu, swish.'
        )
    check_shape("input", input, ("batch", "channels", "length"))
    xp, (batch, channels, length) = ctx.xp, input.shape
    check_shape("weight", weight, (channels, 1, "k"))
    check_shape("bias", bias, (channels,))
    windows = place_windows(
        (length,), as_numbers(weight.shape[2:], "for the size of a filter"), dilations=(dilation,)
    )
    state_shape = (batch, channels, windows.spans[0] - 1)
    check_shape("past_state", past_state, state_shape)
    if past_state is None:
        ctx.reserve(state_shape, input.dtype)
        past_state = xp.zeros(state_shape, dtype=input.dtype, device=ctx.device)
    if 0 in input.shape:
        return input, past_state

    history = xp.concat([past_state, input], axis=2)
    z = ctx.primitives.conv(history, weight, bias, group=channels, **windows.placement)
    output = z if activation == "none" else z * ctx.primitives.sigmoid(z)
    return output, history[..., length:] if state_shape[2] else past_state
