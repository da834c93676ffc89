"""Resampling on a regular grid, one axis at a time, and at positions that a tensor gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import reduce
from itertools import product
from math import ceil, prod
from operator import add, mul
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.symbols import has_symbols, is_at_least
from onnx_aa.core.value_types import Array, DType, HostArray


class Stretch(NamedTuple):
    """How one axis changes."""

    length: int
    resized: int
    scale: tuple[float, float]
    """A fraction, so that a ratio of two sizes stays exact."""
    roi: tuple[float, float] = (0.0, 1.0)

    @property
    def factor(self) -> float:
        return self.scale[0] / self.scale[1]

    @property
    def is_unscaled(self) -> bool:
        return not has_symbols(self.scale) and self.factor == 1

    @property
    def is_symbolic(self) -> bool:
        return has_symbols((self.length, self.resized))


class Method(NamedTuple):
    """The attributes of Resize that say how values are computed."""

    mode: str
    transformation: str
    nearest_mode: str = "floor"
    cubic_coeff_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False


_TIE = 1e-6
"""onnxruntime takes a coordinate this near a half for a tie."""

ROUNDINGS: dict[str, Callable[[HostArray], HostArray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
TRANSFORMATIONS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)


@primitive
def resize(ctx: Context, x: Array, stretches: Mapping[int, Stretch], method: Method) -> Array:
    """Resample the given axes, none of them empty. Positions outside read the nearest edge.

    Unless the mode is nearest, `x` is float32, float64 or complex.
    """

    def urgency(axis: int) -> tuple[bool, int]:
        # Shrink first and grow last. Inner axes gather slowly, so they meet the smallest tensor.
        grows = not is_at_least(stretches[axis].length, stretches[axis].resized)
        return grows, -axis if grows else axis

    for axis in sorted(stretches, key=urgency):
        x = ctx.primitives.resize_axis(x, axis, stretches[axis], method)
    return x


@primitive
def resize_axis(ctx: Context, x: Array, axis: int, stretch: Stretch, method: Method) -> Array:
    """Along one axis: the nearest elements, or the weighted sums of their neighbours."""
    if method.mode == "nearest":
        return ctx.primitives.take(x, ctx.primitives.nearest_indices(stretch, method), axis=axis)
    indices, weights = ctx.primitives.filter_taps(stretch, method, real_dtype(ctx, x))
    weights = weights[(..., *[None] * (x.ndim - axis - 1))]
    return ctx.xp.sum(ctx.primitives.take(x, indices, axis=axis) * weights, axis=axis)


def source_coordinates(stretch: Stretch, transformation: str, dtype: Any = np.float64) -> HostArray:
    """Where along the input each element of the output lies."""
    length, resized, (above, below), (start, end) = stretch
    x: HostArray = np.arange(resized, dtype=dtype)
    if transformation == "tf_crop_and_resize":
        first, last = start * (length - 1), end * (length - 1)
        return np.linspace(first, last, resized) if resized > 1 else np.array([(first + last) / 2])
    if transformation in ("align_corners", "pytorch_half_pixel") and resized == 1:
        return x
    if transformation == "align_corners":
        return x * float(length - 1) / float(resized - 1)
    if transformation == "asymmetric":
        return x * below / above
    if transformation == "half_pixel_symmetric":  # It scales about the middle.
        return (x - (resized - 1) / 2) * below / above + (length - 1) / 2
    centres = (x + 0.5) * below / above
    return centres if transformation == "tf_half_pixel_for_nn" else centres - 0.5


@primitive
def nearest_indices(ctx: Context, stretch: Stretch, method: Method) -> Array:
    """The input element that each output element copies."""
    # A float32 scale such as 0.7 is slightly off, and so would be every tie that it was meant to
    # give. Dividing in float32, as onnxruntime does, rounds that error away.
    dtype = np.float32 if stretch.scale[1] == 1 else np.float64
    coordinates = source_coordinates(stretch, method.transformation, dtype)
    if method.transformation == "tf_crop_and_resize":
        coordinates = coordinates.astype(np.float32)
    rounded = ROUNDINGS[method.nearest_mode](coordinates.astype(np.float64))
    return ctx.asarray(np.clip(rounded, 0, stretch.length - 1).astype(np.int64))


def cubic_near(distance: Array, a: float) -> Array:
    """Keys' cubic convolution weight, for a distance from 0 to 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_far(distance: Array, a: float) -> Array:
    """Keys' cubic convolution weight, for a distance from 1 to 2."""
    return a * (distance - 1) * (distance - 2) * (distance - 2)


def real_dtype(ctx: Context, x: Array) -> DType:
    """The dtype of the weights for a float or complex array."""
    is_double = ctx.type_of(x) in (DataType.DOUBLE, DataType.COMPLEX128)
    return ctx.widest_float if is_double else ctx.dtype(DataType.FLOAT)


@primitive
def filter_taps(
    ctx: Context, stretch: Stretch, method: Method, dtype: DType
) -> tuple[Array, Array]:
    """The elements [taps, resized] that each result weighs, and their weights, which sum to 1."""
    squeeze, reach = filter_width(stretch, method)
    coordinates = source_coordinates(stretch, method.transformation)
    positions = np.floor(coordinates) + np.arange(1 - reach, reach + 1)[:, None]
    weights = filter_weight(np, np.abs(positions - coordinates) * squeeze, method)
    if method.exclude_outside:
        weights = np.where((positions >= 0) & (positions < stretch.length), weights, 0)
    total = weights.sum(axis=0)
    indices = np.clip(positions, 0, stretch.length - 1).astype(np.int64)
    return ctx.asarray(indices), ctx.asarray(weights / np.where(total == 0, 1, total), dtype)


def filter_width(stretch: Stretch, method: Method) -> tuple[float, int]:
    """What scales the distances, and how many elements on each side the filter then reaches."""
    squeeze = min(stretch.factor, 1.0) if method.antialias else 1.0
    return squeeze, ceil((2 if method.mode == "cubic" else 1) / squeeze)


def filter_weight(xp: Any, distance: Array, method: Method) -> Array:
    """The weight of an element at a distance: a triangle, or Keys' cubic."""
    if method.mode == "linear":
        return xp.clip(1 - distance, 0.0, None)
    a = method.cubic_coeff_a
    near, far = cubic_near(distance, a), cubic_far(xp.clip(distance, None, 2.0), a)
    return xp.where(distance <= 1, near, far)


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
