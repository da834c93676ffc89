"""Sampling at positions that a tensor gives."""

from __future__ import annotations

from functools import reduce
from itertools import product
from math import prod
from operator import add, mul

from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.resize import cubic_far, cubic_near

_CUBIC_A = -0.75


@primitive
def grid_sample(
    ctx: Context, x: Array, grid: Array, *, mode: str, padding_mode: str, align_corners: bool
) -> Array:
    """GridSample of an input that is not empty, on a grid whose values lie within ±8.

    Unless the mode is nearest, `x` is float or complex, of the same precision as `grid`.
    """
    xp = ctx.xp
    batch, channels, *lengths = x.shape
    rows = pixel_rows(ctx, x)
    blank_row = rows.shape[0]
    if padding_mode == "zeros":
        # A row of zeros, because a weight of zero would let an infinity through as NaN.
        blank = "" if ctx.type_of(x) == DataType.STRING else 0
        rows = xp.concat([rows, ctx.asarray([[blank] * channels], x.dtype)])

    points = xp.reshape(grid, (batch, -1, len(lengths)))
    offsets, weights = [], []
    for axis, length in enumerate(lengths):
        unit = points[..., len(lengths) - 1 - axis] + 1  # The grid lists the innermost axis first.
        coordinates = unit / 2 * (length - 1) if align_corners else (unit * length - 1) / 2
        indices, axis_weights = _taps(ctx, coordinates, mode)
        stride = prod(lengths[axis + 1 :])
        if padding_mode == "zeros":
            offsets.append(
                [xp.where((i >= 0) & (i < length), i * stride, blank_row) for i in indices]
            )
        else:
            offsets.append(
                [_inside(ctx, i, length, padding_mode, align_corners) * stride for i in indices]
            )
        weights.append(axis_weights)

    image = xp.arange(batch, dtype=ctx.index_dtype, device=ctx.device)[:, None] * prod(lengths)

    def read(corner: tuple[Array, ...]) -> Array:
        row = reduce(add, corner, image)
        return ctx.primitives.take(rows, xp.where(row < blank_row, row, blank_row), axis=0)

    if mode == "nearest":
        y = read(next(product(*offsets)))
    else:
        corners = zip(product(*offsets), product(*weights), strict=True)
        y = reduce(
            add, (read(corner) * reduce(mul, shares)[..., None] for corner, shares in corners)
        )
    return xp.reshape(xp.permute_dims(y, (0, 2, 1)), (batch, channels, *grid.shape[1:-1]))


def pixel_rows(ctx: Context, x: Array) -> Array:
    """[N, C, ...] as one row of channels for each pixel, which is the fastest form to gather."""
    last = ctx.xp.permute_dims(x, (0, *range(2, x.ndim), 1))
    # Flattening first makes the rows contiguous. A view would stride through every channel.
    return ctx.xp.reshape(ctx.xp.reshape(last, (-1,)), (-1, x.shape[1]))


def _taps(ctx: Context, coordinates: Array, mode: str) -> tuple[list[Array], list[Array]]:
    """The indices that each coordinate reads along one axis, and their weights."""
    xp = ctx.xp
    if mode == "nearest":
        return [xp.astype(xp.round(coordinates), ctx.index_dtype)], []
    floor = xp.floor(coordinates)
    index, part = xp.astype(floor, ctx.index_dtype), coordinates - floor
    rest = -part + 1
    if mode == "linear":
        return [index, index + 1], [rest, part]
    weights = [
        cubic_far(part + 1, _CUBIC_A),
        cubic_near(part, _CUBIC_A),
        cubic_near(rest, _CUBIC_A),
        cubic_far(rest + 1, _CUBIC_A),
    ]
    return [index - 1, index, index + 1, index + 2], weights


def _inside(
    ctx: Context, index: Array, length: int, padding_mode: str, align_corners: bool
) -> Array:
    """The element that stands in for one beyond the border."""
    xp = ctx.xp
    if padding_mode == "border" or length == 1:
        return xp.clip(index, 0, length - 1)
    # The mirror stands on the last element's centre if corners are aligned, else on its far edge.
    period = 2 * (length - 1) if align_corners else 2 * length
    index = index % period
    return xp.where(index < length, index, (period if align_corners else period - 1) - index)
