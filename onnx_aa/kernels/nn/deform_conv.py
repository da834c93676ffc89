"""Deformable convolution: each tap is moved by an offset, and read by linear interpolation."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import product
from math import prod
from operator import add, mul

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.kernels.nn._windows import Ints, check_groups, conv_windows, per_axis, spatial_sizes
from onnx_aa.primitives.conv import add_bias


@kernel("DeformConv", since=19)
def deform_conv(
    ctx: Context,
    x: Array,
    w: Array,
    offset: Array,
    b: Array | None = None,
    mask: Array | None = None,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    offset_group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    pads = per_axis("pads", pads, 2 * len(spatial_sizes(x)), least=0)
    placement = {"dilations": dilations, "pads": pads, "strides": strides}
    _, windows = conv_windows(
        ctx, x, w, b, auto_pad="NOTSET", group=group, kernel_shape=kernel_shape, **placement
    )
    xp, (batch, channels, *sizes), maps = ctx.xp, x.shape, w.shape[0]
    counts, rank = windows.counts(sizes), len(sizes)
    taps, length = prod(windows.kernel), prod(counts)
    check_groups("offset_group", offset_group, channels)
    check_shape("offset", offset, (batch, offset_group * taps * rank, *counts))
    check_shape("mask", mask, (batch, offset_group * taps, *counts))
    ctx.reserve((batch, channels, taps, length), x.dtype)

    offsets = xp.reshape(offset, (batch, offset_group, taps, rank, length))
    tap_numbers = np.indices(windows.kernel).reshape(rank, taps, 1)
    window_numbers = np.indices(counts).reshape(rank, 1, length)
    points_shape = (batch, offset_group, 1, taps * length)
    points = []
    for axis, at in enumerate(windows.positions(sizes)):
        unmoved = ctx.asarray(at[tap_numbers[axis], window_numbers[axis]], x.dtype)
        points.append(xp.reshape(unmoved + offsets[..., axis, :], points_shape))
    planes = xp.reshape(x, (batch, offset_group, channels // offset_group, prod(sizes)))
    samples = _interpolate(ctx, planes, points, sizes)
    if mask is not None:
        samples = samples * xp.reshape(mask, points_shape)

    depth = prod(w.shape[1:])
    filters = xp.reshape(w, (group, maps // group, depth))
    y = ctx.primitives.matmul(filters, xp.reshape(samples, (batch, group, depth, length)))
    return add_bias(ctx, xp.reshape(y, (batch, maps, *counts)), b)


def _interpolate(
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
