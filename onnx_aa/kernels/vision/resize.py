"""Resize, and Upsample before it."""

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
from onnx_aa.core.value_types import INTEGERS, Array
from onnx_aa.kernels._axes import normalize_axes
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.kernels.vision._interpolation import from_inexact, to_inexact
from onnx_aa.primitives.resize import (
    ROUNDINGS,
    TRANSFORMATIONS,
    Method,
    Stretch,
    source_coordinates,
)

_WHOLE = (0.0, 1.0)


@kernel("Upsample", since=1)
def upsample_1(ctx: Context, x: Array, height_scale: float, width_scale: float, mode: str) -> Array:
    check_shape("X", x, ["N", "C", "H", "W"])
    mode = "linear" if mode == "bilinear" else mode
    return upsample_7(ctx, x, (1.0, 1.0, height_scale, width_scale), mode)


@kernel("Upsample", since=7)
def upsample_7(ctx: Context, x: Array, scales: tuple[float, ...], mode: str) -> Array:
    if any(scale < 1 for scale in scales):
        raise InvalidArgumentError(
            f"the scales {list(scales)} would shrink an axis. Give scales of at least 1, or use "
            "Resize."
        )
    return resize_10(ctx, x, scales, mode)


@kernel("Resize", since=10)
def resize_10(ctx: Context, x: Array, scales: tuple[float, ...], mode: str) -> Array:
    check_choice("mode", mode, ("nearest", "linear"))
    stretches = dict(enumerate(_by_scales(x.shape, scales, [_WHOLE] * x.ndim)))
    method = Method(mode, "asymmetric")
    if mode == "nearest":
        # onnxruntime rounds coordinates up along the axes that shrink, and down along the others.
        shrunk = {axis: stretch for axis, stretch in stretches.items() if stretch.factor < 1}
        x = _resize(ctx, x, shrunk, method._replace(nearest_mode="ceil"))
        stretches = {axis: stretch for axis, stretch in stretches.items() if axis not in shrunk}
    return _resize(ctx, x, stretches, method)


@kernel("Resize", since=11)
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
    lengths = [x.shape[axis] for axis in axes]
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
    ctx.reserve(shape, x.dtype)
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
