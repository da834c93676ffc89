"""Resampling: Resize and Upsample on a regular grid, GridSample on any, and AffineGrid."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf, isfinite

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import (
    as_numbers,
    has_negative,
    is_symbol,
    is_zero,
    simplified,
    through_floats,
)
from onnx_aa.core.value_types import INTEGERS, NUMPY_DTYPES, Array, HostArray
from onnx_aa.kernels._checks import check_choice, check_shape, normalize_axes
from onnx_aa.kernels._elementwise import wide_integers_as_floats
from onnx_aa.kernels._kernel import kernel
from onnx_aa.primitives.resampling import (
    ROUNDINGS,
    TRANSFORMATIONS,
    Method,
    Stretch,
    real_dtype,
    source_coordinates,
)

_WHOLE = (0.0, 1.0)


@kernel("Upsample", since=1, exact_types=True)
def upsample_1(ctx: Context, x: Array, height_scale: float, width_scale: float, mode: str) -> Array:
    """Enlarge images [N, C, H, W] by a scale for the height and one for the width."""
    check_shape("X", x, ["N", "C", "H", "W"])
    mode = "linear" if mode == "bilinear" else mode
    return upsample_7(ctx, x, (1.0, 1.0, height_scale, width_scale), mode)


@kernel("Upsample", since=7, exact_types=True)
def upsample_7(ctx: Context, x: Array, scales: tuple[float, ...], mode: str) -> Array:
    """Enlarge each axis by its scale. Element i reads the input at i / scale, nearest or linear."""
    if any(scale < 1 for scale in scales):
        raise InvalidArgumentError(
            f"the scales {list(scales)} would shrink an axis. Give scales of at least 1, or use "
            "Resize."
        )
    return resize_10(ctx, x, scales, mode)


@kernel("Resize", since=10, exact_types=True)
def resize_10(ctx: Context, x: Array, scales: tuple[float, ...], mode: str) -> Array:
    """Scale each axis to floor(size * scale). Element i reads the input at i / scale.

    The mode is nearest or linear. As in onnxruntime, nearest rounds up along the axes that shrink,
    and down along the others.
    """
    check_choice("mode", mode, ("nearest", "linear"))
    stretches = dict(enumerate(_by_scales([*map(simplified, x.shape)], scales, [_WHOLE] * x.ndim)))
    method = Method(mode, "asymmetric")
    if mode == "nearest":
        shrunk = {axis: stretch for axis, stretch in stretches.items() if stretch.factor < 1}
        x = _resize(ctx, x, shrunk, method._replace(nearest_mode="ceil"))
        stretches = {axis: stretch for axis, stretch in stretches.items() if axis not in shrunk}
    return _resize(ctx, x, stretches, method)


@kernel("Resize", since=11, exact_types=True)
def resize_11(
    ctx: Context,
    x: Array,
    roi: tuple[float, ...] = (),
    scales: tuple[float, ...] = (),
    sizes: tuple[int, ...] = (),
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float,
    exclude_outside: bool,
    extrapolation_value: float,
    antialias: bool = False,
    axes: tuple[int, ...] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Array:
    """Resample each of `axes` to its size in `sizes`, or to floor(size * scale).

    Along an axis, element i of the result lies at this position of the input:

        half_pixel            (i + 0.5) / scale - 0.5
        half_pixel_symmetric  (i - (resized - 1) / 2) / scale + (size - 1) / 2
        pytorch_half_pixel    as half_pixel, but 0 for a result of one element
        align_corners         i * (size - 1) / (resized - 1)
        asymmetric            i / scale
        tf_half_pixel_for_nn  (i + 0.5) / scale
        tf_crop_and_resize    (start + i * (end - start) / (resized - 1)) * (size - 1), from `roi`

    It is the nearest element by `nearest_mode`, or a sum of its neighbours with linear or cubic
    weights. `antialias` widens that filter by 1 / scale where an axis shrinks. Neighbours outside
    are the edge, or with `exclude_outside` have no weight. A crop outside gives
    `extrapolation_value`. `keep_aspect_ratio_policy` takes the least or the greatest scale.
    """
    transformation = coordinate_transformation_mode
    check_choice("mode", mode, ("nearest", "linear", "cubic"))
    check_choice("coordinate_transformation_mode", transformation, TRANSFORMATIONS)
    if mode == "nearest":
        check_choice("nearest_mode", nearest_mode, ROUNDINGS)
    if bool(scales) == bool(sizes) and x.ndim:
        raise InvalidArgumentError(
            f'"scales" is {list(scales)} and "sizes" is {list(sizes)}. Give exactly one of them.'
        )

    axes = normalize_axes(axes, x.ndim) if axes else tuple(range(x.ndim))
    lengths = [simplified(x.shape[axis]) for axis in axes]
    is_crop = transformation == "tf_crop_and_resize"
    spans = _spans(roi if is_crop else (), len(axes))
    if sizes:
        each = _by_sizes(lengths, sizes, spans, keep_aspect_ratio_policy)
    else:
        each = _by_scales(lengths, scales, spans)
    stretches = dict(zip(axes, each, strict=True))

    method = Method(mode, transformation, nearest_mode, cubic_coeff_a, antialias, exclude_outside)
    y = _resize(ctx, x, stretches, method)
    return _extrapolate(ctx, y, stretches, extrapolation_value) if is_crop else y


def _check_count(name: str, values: Sequence[float], count: int) -> None:
    if len(values) != count:
        raise InvalidArgumentError(
            f'"{name}" is {list(values)}, but the axes to resize call for {count} values. Give '
            "that many."
        )


def _spans(roi: Sequence[float], count: int) -> list[tuple[float, float]]:
    if not roi:
        return [_WHOLE] * count
    _check_count("roi", roi, 2 * count)
    if not all(map(isfinite, roi)):
        raise InvalidArgumentError(f'"roi" is {list(roi)}. Give finite coordinates.')
    return list(zip(roi[:count], roi[count:], strict=True))


def _by_scales(
    lengths: Sequence[int], scales: Sequence[float], spans: Sequence[tuple[float, float]]
) -> list[Stretch]:
    _check_count("scales", scales, len(lengths))
    stretches = []
    for length, scale, (start, end) in zip(lengths, scales, spans, strict=True):
        if not 0 < scale < inf:
            raise InvalidArgumentError(f'"scales" is {list(scales)}. Give finite scales above 0.')
        if end < start:
            raise InvalidArgumentError(
                f'"roi" runs backward from {start} to {end}, so "scales" gives a negative size. '
                'Give "sizes" instead.'
            )
        resized = _scaled_length(length, end - start, scale)
        stretches.append(Stretch(length, resized, (scale, 1), (start, end)))
    return stretches


def _scaled_length(length: int, share: float, scale: float) -> int:
    # In float32, as in onnxruntime: 10 times the float32 nearest to 0.7 is then 7, not 6.9999999.
    if is_symbol(length):
        if (share * scale).is_integer():
            return length * int(share * scale)
        return through_floats(length, lambda sizes: (sizes * share * scale).astype(np.float32))
    product = length * share * scale
    return int(np.float32(product) if product < 2**24 else product)


def _by_sizes(
    lengths: Sequence[int], sizes: Sequence[int], spans: Sequence[tuple[float, float]], policy: str
) -> list[Stretch]:
    check_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    _check_count("sizes", sizes, len(lengths))
    pairs = list(zip(sizes, lengths, strict=True))
    if has_negative(sizes) or any(is_zero(length) and size for size, length in pairs):
        raise InvalidArgumentError(
            f"cannot resize axes of the sizes {list(lengths)} to {list(sizes)}. Give no negative "
            "size, and 0 for an empty axis."
        )
    scales = [(1, 1) if is_zero(simplified(n - length)) else (n, length) for n, length in pairs]
    if policy != "stretch":
        as_numbers([*sizes, *lengths], "to keep an aspect ratio")
        choose = min if policy == "not_larger" else max
        above, below = choose(scales, key=lambda scale: scale[0] / scale[1])
        scales = [(above, below)] * len(scales)
        sizes = [(2 * length * above + below) // (2 * below) for length in lengths]
    return list(map(Stretch, lengths, sizes, scales, spans))


def _resize(ctx: Context, x: Array, stretches: Mapping[int, Stretch], method: Method) -> Array:
    stretches = {axis: s for axis, s in stretches.items() if not s.is_unscaled or s.roi != _WHOLE}
    if all(
        is_zero(simplified(s.resized - s.length)) and s.roi == _WHOLE for s in stretches.values()
    ):
        return x
    shape = tuple(stretches[i].resized if i in stretches else n for i, n in enumerate(x.shape))
    if 0 in shape:
        return ctx.xp.zeros(shape, dtype=x.dtype, device=ctx.device)
    if method.mode == "nearest":
        return ctx.primitives.resize(x, stretches, method)

    type_ = ctx.input_types[0]
    y = ctx.primitives.resize(to_inexact(ctx, x, type_, method.mode), stretches, method)
    # onnxruntime truncates integers in this one form, and rounds them in the others.
    return from_inexact(ctx, y, type_, truncate=method.mode == "linear" and not method.antialias)


def _extrapolate(ctx: Context, y: Array, stretches: Mapping[int, Stretch], value: float) -> Array:
    """Put `value` wherever a crop reaches beyond the input."""
    for axis, stretch in stretches.items():
        if 0 in y.shape or all(0 <= bound <= 1 for bound in stretch.roi):
            continue
        coordinates = source_coordinates(stretch, "tf_crop_and_resize").astype(np.float32)
        outside = (coordinates < 0) | (coordinates > stretch.length - 1)
        mask = ctx.asarray(outside.reshape(-1, *[1] * (y.ndim - axis - 1)))
        y = ctx.xp.where(mask, _filler(ctx, value, y), y)
    return y


def _filler(ctx: Context, value: float, like: Array) -> Array:
    type_ = ctx.input_types[0]
    if type_ in INTEGERS:
        exact = ctx.asarray(np.nan_to_num(value), ctx.widest_float)
        return from_inexact(ctx, exact, type_, truncate=True)
    return ctx.asarray("" if type_ == DataType.STRING else value, like.dtype)


_MODES_16 = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}


@kernel("GridSample", since=16, exact_types=True)
def grid_sample_16(
    ctx: Context, x: Array, grid: Array, mode: str, padding_mode: str, align_corners: bool
) -> Array:
    """Read X at the positions that `grid` gives, from -1 to 1 across each spatial axis.

    Before opset 20 the modes are named bilinear, nearest and bicubic. torch exports volumes with
    these names too.
    """
    check_choice("mode", mode, _MODES_16)
    return grid_sample_20(ctx, x, grid, _MODES_16[mode], padding_mode, align_corners)


@kernel("GridSample", since=20, exact_types=True)
def grid_sample_20(
    ctx: Context, x: Array, grid: Array, mode: str, padding_mode: str, align_corners: bool
) -> Array:
    """Read X at the positions that `grid` gives, from -1 to 1 across each spatial axis.

    A position lists the innermost axis first. With `align_corners`, ±1 are the centres of the
    outermost elements, and otherwise their outer edges. The modes are linear, nearest, which rounds
    half to even, and cubic with a = -0.75. Outside, X is zeros, its border or its reflection.
    Integers are interpolated as floats and then truncated. A position of NaN counts as -1.
    """
    xp, rank, type_ = ctx.xp, x.ndim - 2, ctx.input_types[0]
    check_choice("mode", mode, ("linear", "nearest", "cubic"))
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    if rank < 1:
        check_shape("X", x, ["N", "C", "D1", "..."])
    check_shape("grid", grid, [x.shape[0], *(f"D{i + 1}_out" for i in range(rank)), rank])
    shape = (*x.shape[:2], *grid.shape[1:-1])
    if 0 in shape:
        return xp.zeros(shape, dtype=x.dtype, device=ctx.device)
    if 0 in x.shape:
        raise InvalidArgumentError(
            f'"X" has the shape {list(x.shape)}, so there is nothing to sample. Give each spatial '
            "axis at least one element."
        )
    grid = _near_the_image(ctx, grid, padding_mode)
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    if mode == "nearest":
        return ctx.primitives.grid_sample(x, grid, **options)
    x = to_inexact(ctx, x, type_, mode)
    y = ctx.primitives.grid_sample(x, xp.astype(grid, real_dtype(ctx, x), copy=False), **options)
    return from_inexact(ctx, y, type_, truncate=True)


def _near_the_image(ctx: Context, grid: Array, padding_mode: str) -> Array:
    """Positions that sample the same values, and are small enough to become indices."""
    xp = ctx.xp
    if padding_mode == "reflection":  # The mirrored images repeat every 4 units.
        grid = xp.where(xp.isfinite(grid), grid, -1.0)
        return grid - 4 * xp.round(grid / 4)
    return xp.clip(xp.where(xp.isnan(grid), -1.0, grid), -8.0, 8.0)


@kernel("AffineGrid", since=20)
def affine_grid(ctx: Context, theta: Array, size: tuple[int, ...], align_corners: bool) -> Array:
    """theta @ (x, y, 1), or (x, y, z, 1), at the centre of each pixel: a grid for GridSample.

    The coordinates run from -1 to 1, as `align_corners` has them there.
    """
    if len(size) not in (4, 5) or min(size) < 0:
        raise InvalidArgumentError(
            f'"size" is {list(size)}. Give [N, C, H, W] or [N, C, D, H, W], none of them negative.'
        )
    batch, _, *lengths = size
    rank = len(lengths)
    check_shape("theta", theta, [batch, rank, rank + 1])

    theta = ctx.xp.reshape(theta, (batch, *[1] * rank, rank, rank + 1))
    grid = theta[..., rank]
    for column, length in enumerate(reversed(lengths)):
        positions = _pixel_centres(length, align_corners).reshape(length, *[1] * (column + 1))
        grid = grid + theta[..., column] * ctx.asarray(positions, theta.dtype)
    return grid


def _pixel_centres(length: int, align_corners: bool) -> HostArray:
    if not align_corners:
        return (2 * np.arange(length) + 1) / length - 1
    # A lone pixel is both corners at once. torch, whose operator this is, puts it between them.
    return np.linspace(-1, 1, length) if length != 1 else np.zeros(1)


_NOISE = 1e-4
"""How far rounding may leave a weighted sum of bytes short of the whole number that it equals."""


def to_inexact(ctx: Context, x: Array, type_: DataType, mode: str) -> Array:
    """Integers and booleans as floats, so that they can be weighted."""
    if type_ == DataType.STRING:
        raise InvalidArgumentError(
            f'strings cannot be interpolated with the mode "{mode}". Use the mode "nearest".'
        )
    if type_ not in INTEGERS and type_ != DataType.BOOL:
        return x
    return (
        ctx.xp.astype(x, ctx.xp.float32) if type_.bitwidth <= 8 else wide_integers_as_floats(ctx, x)
    )


def from_inexact(ctx: Context, y: Array, type_: DataType, *, truncate: bool) -> Array:
    """The reverse of `to_inexact`. Integers saturate, as cubic weights can overshoot."""
    xp = ctx.xp
    if type_ == DataType.BOOL:
        return xp.abs(y) > _NOISE
    if type_ not in INTEGERS:
        return y
    y = xp.trunc(xp.where(y < 0, y - _NOISE, y + _NOISE)) if truncate else xp.round(y)
    storage = xp.iinfo(ctx.dtype(type_))
    low, high = max(int(type_.min), storage.min), min(int(type_.max), storage.max)
    # The largest integer may have no float of its own. The next float up would overflow.
    beyond = NUMPY_DTYPES[ctx.type_of(y)].type(high + 1)
    largest = float(np.nextafter(beyond, np.zeros_like(beyond)))
    return xp.astype(xp.clip(y, float(low), largest), ctx.dtype(type_))
