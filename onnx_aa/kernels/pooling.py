"""Pools, their inverse, and LRN, which pools across channels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import inf, nan, prod

import numpy as np

from onnx_aa.context import Context
from onnx_aa.errors import InvalidArgumentError
from onnx_aa.kernels._indices import check_indices
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.kernels._windows import Ints, place_windows, pool_windows, spatial_sizes
from onnx_aa.primitives.pooling import find_maxima
from onnx_aa.primitives.windows import Windows, join_blocks
from onnx_aa.value_types import Array, HostArray


@kernel("MaxPool", halves=True)
def max_pool(
    ctx: Context,
    x: Array,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
) -> Array | tuple[Array, Array]:
    if storage_order not in (0, 1):
        raise InvalidArgumentError(
            f'"storage_order" is {storage_order}. Choose 0 (row major) or 1 (column major).'
        )
    windows, _ = pool_windows(ctx, x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    if ctx.num_outputs < 2:
        return ctx.primitives.max_pool(x, windows=windows)
    return _max_pool_with_indices(ctx, x, windows, storage_order)


def _max_pool_with_indices(
    ctx: Context, x: Array, windows: Windows, storage_order: int
) -> tuple[Array, Array]:
    xp, (batch, channels, *sizes) = ctx.xp, x.shape
    numbers = np.arange(prod(sizes)).reshape(sizes, order="F" if storage_order else "C")
    numbers = np.append(numbers, -1)  # For a window that holds only padding.
    planes = ctx.asarray(np.arange(batch * channels).reshape(batch, channels, 1, 1) * prod(sizes))
    values, indices = [], []
    for maxima, taps, table in find_maxima(ctx, x, windows):
        found = xp.take_along_axis(ctx.asarray(numbers[table][None, None]), taps, axis=2)
        values.append(maxima)
        indices.append(xp.where(found < 0, found, found + planes))
    shape = (batch, channels, *windows.counts(sizes))
    return join_blocks(ctx, values, shape), join_blocks(ctx, indices, shape)


@kernel("AveragePool")
def average_pool(
    ctx: Context,
    x: Array,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    windows, declared = pool_windows(
        ctx, x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides
    )
    sums = ctx.primitives.sum_pool(x, windows=windows)
    if not count_include_pad:
        counted: Sequence[tuple[int, int]] = ((0, 0),) * len(kernel_shape)
    elif max(windows.dilations) > 1:
        # ONNX's conformance suite counts the overhang of `ceil_mode` in a dilated pool. Exported
        # models, whose pools are not dilated, need onnxruntime's rule, which leaves it out.
        counted = windows.pads
    else:
        counted = declared.pads
    if counted == windows.pads:
        return sums / prod(kernel_shape)
    return sums / ctx.asarray(_divisors(windows, x.shape[2:], counted), x.dtype)


def _divisors(windows: Windows, sizes: Ints, counted: Sequence[tuple[int, int]]) -> HostArray:
    """How many taps of each window lie on the input or on the padding that counts; at least 1."""
    axes = zip(windows.positions(sizes), sizes, counted, strict=True)
    taps = [np.sum((at >= -before) & (at < size + after), 0) for at, size, (before, after) in axes]
    return np.asarray(np.maximum(reduce(np.multiply.outer, taps), 1))


@kernel("LpPool")
def lp_pool(
    ctx: Context,
    x: Array,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints | None = None,
    p: float = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    windows, _ = pool_windows(ctx, x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    return _lp_norm(ctx, x, p, lambda powers: ctx.primitives.sum_pool(powers, windows=windows))


@kernel("GlobalLpPool")
def global_lp_pool(ctx: Context, x: Array, p: float = 2) -> Array:
    axes = _spatial_axes(x)
    return _lp_norm(ctx, x, p, lambda powers: ctx.xp.sum(powers, axis=axes, keepdims=True))


def _lp_norm(ctx: Context, x: Array, p: float, add_up: Callable[[Array], Array]) -> Array:
    if not p > 0:
        raise InvalidArgumentError(f'"p" is {p:g}, which gives no norm. Make it positive.')
    return _power(ctx, add_up(_power(ctx, ctx.xp.abs(x), p)), 1 / p)


def _power(ctx: Context, x: Array, exponent: float) -> Array:
    if exponent >= 1:
        return x**exponent
    is_zero = x == 0  # A root's slope is infinite there.
    return ctx.xp.where(is_zero, 0.0, ctx.xp.where(is_zero, 1.0, x) ** exponent)


@kernel("GlobalAveragePool")
def global_average_pool(ctx: Context, x: Array) -> Array:
    return _global_pool(ctx, x, ctx.xp.mean, of_nothing=nan)


@kernel("GlobalMaxPool", halves=True)
def global_max_pool(ctx: Context, x: Array) -> Array:
    return _global_pool(ctx, x, partial(ctx.primitives.extreme, largest=True), of_nothing=-inf)


def _global_pool(ctx: Context, x: Array, pool: Callable[..., Array], of_nothing: float) -> Array:
    axes = _spatial_axes(x)
    if 0 in x.shape:
        shape = (*x.shape[:2], *[1] * len(axes))
        return ctx.xp.full(shape, of_nothing, dtype=x.dtype, device=ctx.device)
    return pool(x, axis=axes, keepdims=True)


def _spatial_axes(x: Array) -> Ints:
    return tuple(range(2, 2 + len(spatial_sizes(x))))


@kernel("MaxUnpool", since=9, halves=True)
def max_unpool(
    ctx: Context,
    x: Array,
    i: Array,
    kernel_shape: Ints,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    xp, counts = ctx.xp, spatial_sizes(x)
    check_shape("I", i, x.shape)
    windows = place_windows(counts, kernel_shape, pads=pads, strides=strides)
    shape = output_shape or (*x.shape[:2], *windows.covered(counts))
    if len(shape) != x.ndim or shape[:2] != x.shape[:2] or min(shape) < 0:
        raise InvalidArgumentError(
            f'"X" of shape {list(x.shape)} cannot be unpooled to the shape {list(shape)}. Give an '
            '"output_shape" with the same rank, batch and channels, and no negative size.'
        )
    ctx.reserve(shape, x.dtype)
    check_indices(ctx, i, prod(shape), negative=False)
    zeros = xp.zeros(prod(shape), dtype=x.dtype, device=ctx.device)
    flat = (prod(x.shape),)
    return xp.reshape(
        ctx.primitives.scatter(zeros, xp.reshape(i, flat), xp.reshape(x, flat)), shape
    )


@kernel("LRN")
def lrn(ctx: Context, x: Array, size: int, alpha: float, beta: float, bias: float) -> Array:
    if size < 1:
        raise InvalidArgumentError(f'"size" is {size}. Sum over at least one channel.')
    if x.ndim < 2:
        raise InvalidArgumentError(
            f'"X" has the shape {list(x.shape)}. Give it a batch axis and a channel axis.'
        )
    xp, (batch, channels, *sizes) = ctx.xp, x.shape
    # A window that reaches further than all the channels only adds zeros.
    before, after = min((size - 1) // 2, channels), min(size // 2, channels)
    windows = Windows((before + 1 + after, 1), (1, 1), (1, 1), ((before, after), (0, 0)))
    squares = xp.reshape(x * x, (batch, 1, channels, prod(sizes)))
    square_sum = xp.reshape(ctx.primitives.sum_pool(squares, windows=windows), x.shape)
    return x / (bias + alpha / size * square_sum) ** beta
