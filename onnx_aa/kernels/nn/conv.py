"""Convolutions of all kinds, and Col2Im, which adds up windows as a transposed one does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import product
from math import prod
from operator import add, ge, mul
from typing import Any, Unpack

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import as_numbers
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._checks import check_choice, check_shape
from onnx_aa.kernels._kernel import contrib, kernel
from onnx_aa.kernels.nn._windows import (
    SAME,
    Ints,
    WindowAttributes,
    check_groups,
    conv_windows,
    per_axis,
    place_filter,
    place_windows,
    spatial_sizes,
    split_padding,
)
from onnx_aa.kernels.nn.activations import fused_activation
from onnx_aa.primitives.windows import Windows, add_bias


@kernel("Conv", halves=True)
def conv(
    ctx: Context,
    x: Array,
    w: Array,
    b: Array | None = None,
    group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Array:
    """Y[n, m, o] = B[m] + sum(X[n, c, o * stride + k * dilation - pad] * W[m, c, k]).

    The sum is over the taps k, and the channels c of the group that the map m belongs to. X is 0 in
    its padding. With SAME_UPPER or SAME_LOWER an axis gives ceil(size / stride) results, and an odd
    element of padding goes to its end or its start. A negative pad cuts X.
    """
    x, windows = conv_windows(ctx, x, w, b, group, **window)
    return ctx.primitives.conv(x, w, b, group=group, **windows.placement)


@contrib("FusedConv", "X: T, W: T, B?: T, Z?: T -> Y: T", {"T": FLOATS})
def fused_conv(
    ctx: Context,
    x: Array,
    w: Array,
    b: Array | None = None,
    z: Array | None = None,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Array:
    """activation(Conv(X, W, B) + Z). `activation_params` are the parameters of the activation."""
    y = conv(ctx, x, w, b, group, **window)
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
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **window: Unpack[WindowAttributes],
) -> Array:
    """Y[n, m, i * stride + k * dilation - pad] += X[n, c, i] * W[c, m, k], starting from B[m].

    This is the gradient of Conv by its input. The pads are cut from the result, and
    `output_padding` lengthens its end. Given `output_shape`, the pads follow from it. With
    SAME_UPPER or SAME_LOWER, that shape is size * stride.
    """
    windows, auto_pad = place_filter(x.shape, w.shape, **window), window.get("auto_pad", "NOTSET")
    channels, counts = x.shape[1], x.shape[2:]
    check_groups("group", group, channels)
    check_shape("W", w, (channels, "maps / group", *windows.kernel))
    check_shape("B", b, (w.shape[1] * group,))
    if output_shape:
        if len(output_shape) == x.ndim:  # Some files list the batch and the channels too.
            output_shape = output_shape[2:]
        output_shape = per_axis("output_shape", output_shape, len(counts), least=0)
    elif auto_pad in SAME:
        output_shape = tuple(map(mul, counts, windows.strides))
    windows = _crop(windows, counts, auto_pad, output_padding, output_shape)
    return ctx.primitives.conv_transpose(x, w, b, group=group, **windows.placement)


def _crop(
    windows: Windows, counts: Ints, auto_pad: str, output_padding: Ints, output_shape: Ints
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
    ctx: Context, input: Array, image_shape: Ints, block_shape: Ints, **window: Any
) -> Array:
    """Add up blocks [batch, channels * taps, blocks] as images [batch, channels, *image_shape].

    Tap k of block i goes to the element i * stride + k * dilation - pad. Booleans are joined by or.
    """
    xp, rank = ctx.xp, max(len(image_shape), 1)
    sizes = per_axis("image_shape", image_shape, rank, least=0)
    block_shape = per_axis("block_shape", block_shape, rank, least=1)
    windows = place_windows(sizes, block_shape, **window)
    counts, taps = windows.counts(sizes), prod(block_shape)
    check_shape("input", input, ("batch", f"channels * {taps}", prod(counts)))
    channels, rest = input.shape[1] // taps, input.shape[1] % taps
    if rest:
        raise InvalidArgumentError(
            f'"input" has {input.shape[1]} rows. Give it a multiple of {taps}, the size of a block '
            f"of shape {list(block_shape)}."
        )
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
    """A depthwise convolution along time, in which each step sees itself and earlier ones only.

    `past_state` holds the steps before the input, and is zeros if absent. The second result is the
    state for the next call. The activation is none, or x * sigmoid(x).
    """
    check_choice("activation", activation, ("none", "silu", "swish"))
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
        past_state = xp.zeros(state_shape, dtype=input.dtype, device=ctx.device)
    if 0 in input.shape:
        return input, past_state

    history = xp.concat([past_state, input], axis=2)
    z = ctx.primitives.conv(history, weight, bias, group=channels, **windows.placement)
    output = z if activation == "none" else z * ctx.primitives.sigmoid(z)
    return output, history[..., length:] if state_shape[2] else past_state


@kernel("DeformConv", since=19)
def deform_conv(
    ctx: Context,
    x: Array,
    w: Array,
    offset: Array,
    b: Array | None = None,
    mask: Array | None = None,
    group: int = 1,
    offset_group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Array:
    """Conv in which each tap of each window is moved by `offset`, and scaled by `mask`.

    X is read by linear interpolation, and is 0 outside. The channels of X fall into `offset_group`
    groups, each with its own offsets, which are given as [group, tap, axis] for each window.
    """
    per_axis("pads", window.get("pads"), 2 * len(spatial_sizes(x.shape)), least=0)
    _, windows = conv_windows(ctx, x, w, b, group, **window)
    xp, (batch, channels, *sizes), maps = ctx.xp, x.shape, w.shape[0]
    counts, rank = windows.counts(sizes), len(sizes)
    taps, length = prod(windows.kernel), prod(counts)
    check_groups("offset_group", offset_group, channels)
    check_shape("offset", offset, (batch, offset_group * taps * rank, *counts))
    check_shape("mask", mask, (batch, offset_group * taps, *counts))

    offsets = xp.reshape(offset, (batch, offset_group, taps, rank, length))
    tap_numbers = np.indices(windows.kernel).reshape(rank, taps, 1)
    window_numbers = np.indices(counts).reshape(rank, 1, length)
    points_shape = (batch, offset_group, 1, taps * length)
    points = []
    for axis, (_, stride, dilation, (before, _)) in enumerate(zip(*windows, strict=True)):
        at = window_numbers[axis] * stride + tap_numbers[axis] * dilation - before
        unmoved = ctx.asarray(at, x.dtype)
        points.append(xp.reshape(unmoved + offsets[..., axis, :], points_shape))
    planes = xp.reshape(x, (batch, offset_group, channels // offset_group, prod(sizes)))
    samples = ctx.primitives.read_linearly(planes, points, sizes)
    if mask is not None:
        samples = samples * xp.reshape(mask, points_shape)

    depth = prod(w.shape[1:])
    filters = xp.reshape(w, (group, maps // group, depth))
    y = ctx.primitives.matmul(filters, xp.reshape(samples, (batch, group, depth, length)))
    return add_bias(ctx, xp.reshape(y, (batch, maps, *counts)), b)


@primitive
def read_linearly(
    ctx: Context, planes: Array, points: Sequence[Array], sizes: Sequence[int]
) -> Array:
    """Read images, flattened on the last axis, at fractional coordinates. Outside, they are 0."""
    xp, outside = ctx.xp, prod(sizes)
    zeros = xp.zeros((*planes.shape[:-1], 1), dtype=planes.dtype, device=ctx.device)
    planes = xp.concat([planes, zeros], axis=-1)
    neighbours = [_neighbours(ctx, point, sizes, axis) for axis, point in enumerate(points)]
    result = 0
    for corner in product(*neighbours):
        offsets, weights = zip(*corner, strict=True)
        index = reduce(add, offsets)
        values = ctx.primitives.take_along_axis(
            planes, xp.where(index < outside, index, outside), axis=-1
        )
        result = result + values * reduce(mul, weights)
    return result


def _neighbours(
    ctx: Context, point: Array, sizes: Sequence[int], axis: int
) -> list[tuple[Array, Array]]:
    """The two elements around a coordinate: what each adds to a flat position, and its weight."""
    xp, size = ctx.xp, sizes[axis]
    point = ctx.primitives.clip(point, -2.0, size + 1.0)  # An infinite offset has no fraction.
    low = xp.floor(point)
    fraction = point - low
    neighbours = []
    for at, weight in ((low, 1 - fraction), (low + 1, fraction)):
        is_inside = (at >= 0) & (at < size)
        index = xp.astype(xp.where(is_inside, at, 0.0), ctx.index_dtype)
        offset = xp.where(is_inside, index * prod(sizes[axis + 1 :]), prod(sizes))
        neighbours.append((offset, weight))
    return neighbours
