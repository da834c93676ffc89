"""Resampling on a regular grid: one axis at a time, from index and weight tables."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from fractions import Fraction
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.symbols import (
    cannot_stay_symbolic,
    expect_at_least,
    has_symbols,
    is_at_least,
    larger,
    smaller,
)
from onnx_aa.core.value_types import Array, DType, HostArray

_MOST_KEPT = 16
_SIMPLE = 2**10
"""The largest denominator of a scale along an axis of symbolic size."""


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
        if stretches[axis].is_symbolic:
            x = _resize_symbolic(ctx, x, axis, stretches[axis], method)
        elif method.mode == "nearest":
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


def _resize_symbolic(ctx: Context, x: Array, axis: int, stretch: Stretch, method: Method) -> Array:
    """The device makes the tables, from coordinates that are exact fractions."""
    xp, (length, resized, _, _) = ctx.xp, stretch
    if method.antialias and method.mode != "nearest":
        raise cannot_stay_symbolic([length, resized], "to antialias")
    step, first, unit = _coordinate_line(stretch, method)
    if not ctx.has(DataType.INT64):
        expect_at_least(2**30, step * resized + unit, "Resize needs 64-bit integers at this size.")
    scaled = xp.arange(resized, dtype=ctx.index_dtype, device=ctx.device) * step + first
    if method.transformation == "pytorch_half_pixel":
        scaled = scaled * smaller(resized - 1, 1)

    def read(at: Array) -> Array:
        inside = xp.where(at < 0, 0, xp.where(at < length, at, length - 1))
        return ctx.primitives.take(x, inside, axis=axis)

    if method.mode == "nearest":
        shifts = {"floor": 0, "ceil": 2 * unit - 1, "round_prefer_ceil": unit}
        return read((2 * scaled + shifts.get(method.nearest_mode, unit - 1)) // (2 * unit))
    reach, below = 2 if method.mode == "cubic" else 1, scaled // unit
    fraction = xp.divide(xp.astype(scaled - below * unit, real_dtype(ctx, x)), unit)
    taps = {}
    for tap in range(1 - reach, reach + 1):
        weight = _filter(xp, xp.abs(tap - fraction), method)
        if method.exclude_outside:
            weight = xp.where((below + tap >= 0) & (below + tap < length), weight, 0.0)
        taps[tap] = xp.reshape(weight, (resized, *[1] * (x.ndim - axis - 1)))
    total = sum(taps.values())
    return sum(read(below + tap) * (weight / total) for tap, weight in taps.items())


def _coordinate_line(stretch: Stretch, method: Method) -> tuple[int, int, int]:
    """Integers (a, b, c), such that element i of the output lies at (a * i + b) / c."""
    length, resized, scale, _ = stretch
    above, below = resized, length
    if isinstance(scale[0], float):
        exact = Fraction(scale[0]).limit_denominator(_SIMPLE)
        # Where float32 rounds a scale, it also decides the ties between nearest elements.
        is_close = method.mode != "nearest" and np.float32(exact) == np.float32(scale[0])
        if exact != scale[0] and not is_close:
            raise cannot_stay_symbolic(length, f"for the scale {scale[0]}")
        above, below = exact.as_integer_ratio()
    match method.transformation:
        case "asymmetric":
            return below, 0, above
        case "align_corners":
            return length - 1, 0, larger(resized - 1, 1)
        case "half_pixel" | "pytorch_half_pixel":
            return 2 * below, below - above, 2 * above
        case "tf_half_pixel_for_nn":
            return 2 * below, below, 2 * above
        case "half_pixel_symmetric":
            return 2 * below, (length - 1) * above - (resized - 1) * below, 2 * above
    raise cannot_stay_symbolic([length, resized], "to crop")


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
    weights = _filter(np, np.abs(positions - coordinates) * squeeze, method)
    if method.exclude_outside:
        weights = np.where((positions >= 0) & (positions < stretch.length), weights, 0)
    total = weights.sum(axis=0)
    weights = (weights / np.where(total == 0, 1, total)).reshape(*weights.shape, *[1] * trailing)
    indices = np.clip(positions, 0, stretch.length - 1).astype(np.int64)
    pairs = zip(indices, weights, strict=True) if reach <= 2 else [(indices, weights)]
    return [(ctx.asarray(i), ctx.asarray(w, dtype)) for i, w in pairs]


def _filter(xp: Any, distance: Array, method: Method) -> Array:
    if method.mode == "linear":
        return xp.clip(1 - distance, 0.0, None)
    a = method.cubic_coeff_a
    near, far = cubic_near(distance, a), cubic_far(xp.clip(distance, None, 2.0), a)
    return xp.where(distance <= 1, near, far)
