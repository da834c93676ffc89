"""Resampling on a regular grid: one axis at a time, from index and weight tables."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import Array, DType, HostArray

_MOST_KEPT = 16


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
        grows = stretches[axis].resized > stretches[axis].length
        return grows, -axis if grows else axis

    for axis in sorted(stretches, key=urgency):
        if method.mode == "nearest":
            indices = _kept(ctx, axis, _nearest_table, stretches[axis], method)
            x = ctx.primitives.take(x, indices, axis=axis)
        else:
            x = _interpolate(ctx, x, axis, stretches[axis], method)
    return x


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


def nearest_indices(stretch: Stretch, method: Method) -> HostArray:
    """The input element that each output element copies."""
    # A float32 scale such as 0.7 is slightly off, and so would be every tie that it was meant to
    # give. Dividing in float32, as onnxruntime does, rounds that error away.
    dtype = np.float32 if stretch.scale[1] == 1 else np.float64
    coordinates = source_coordinates(stretch, method.transformation, dtype)
    if method.transformation == "tf_crop_and_resize":
        coordinates = coordinates.astype(np.float32)
    rounded = ROUNDINGS[method.nearest_mode](coordinates.astype(np.float64))
    return np.clip(rounded, 0, stretch.length - 1).astype(np.int64)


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


def _interpolate(ctx: Context, x: Array, axis: int, stretch: Stretch, method: Method) -> Array:
    take, trailing = ctx.primitives.take, x.ndim - axis - 1
    taps = _kept(ctx, axis, _tap_tables, stretch, method, real_dtype(ctx, x), trailing)
    if len(taps) == 1:
        indices, weights = taps[0]
        return ctx.xp.sum(take(x, indices, axis=axis) * weights, axis=axis)
    first, *rest = taps
    y = take(x, first[0], axis=axis) * first[1]
    for indices, weights in rest:
        y = y + take(x, indices, axis=axis) * weights
    return y


def _kept(ctx: Context, axis: int, build: Callable[..., Any], *arguments: Any) -> Any:
    """Tables for the first few sizes stay on the device. Equal nodes of a pyramid meet one each."""
    key, seen = (build, axis, *arguments), ctx.once(_kept, set[Any])
    if len(seen) < _MOST_KEPT:
        seen.add(key)
    return ctx.once(key, lambda: build(ctx, *arguments)) if key in seen else build(ctx, *arguments)


def _nearest_table(ctx: Context, stretch: Stretch, method: Method) -> Array:
    ctx.reserve([stretch.resized], ctx.index_dtype)
    return ctx.asarray(nearest_indices(stretch, method))


def _tap_tables(
    ctx: Context, stretch: Stretch, method: Method, dtype: DType, trailing: int
) -> list[tuple[Array, Array]]:
    """Indices and weights: a pair for each tap or, for a wide filter, one pair for all of them."""
    squeeze = min(stretch.factor, 1.0) if method.antialias else 1.0
    reach = ceil((2 if method.mode == "cubic" else 1) / squeeze)
    ctx.reserve([2 * reach, stretch.resized], ctx.index_dtype)
    coordinates = source_coordinates(stretch, method.transformation)
    positions = np.floor(coordinates) + np.arange(1 - reach, reach + 1)[:, None]
    weights = _filter(np.abs(positions - coordinates) * squeeze, method)
    if method.exclude_outside:
        weights = np.where((positions >= 0) & (positions < stretch.length), weights, 0)
    total = weights.sum(axis=0)
    weights = (weights / np.where(total == 0, 1, total)).reshape(*weights.shape, *[1] * trailing)
    indices = np.clip(positions, 0, stretch.length - 1).astype(np.int64)
    pairs = zip(indices, weights, strict=True) if reach <= 2 else [(indices, weights)]
    return [(ctx.asarray(i), ctx.asarray(w, dtype)) for i, w in pairs]


def _filter(distance: HostArray, method: Method) -> HostArray:
    if method.mode == "linear":
        return (1 - distance).clip(min=0)
    a = method.cubic_coeff_a
    near: HostArray = cubic_near(distance, a)
    far: HostArray = cubic_far(distance.clip(max=2), a)
    return np.where(distance <= 1, near, far)
