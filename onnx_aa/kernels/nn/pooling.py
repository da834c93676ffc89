"""Pools, their inverse, and LRN, which pools across channels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, nan, prod
from typing import Unpack

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import has_negative, is_at_least
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._checks import check_shape
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels.nn._windows import Ints, WindowAttributes, place_windows, spatial_sizes
from onnx_aa.primitives.windows import Windows


@kernel("MaxPool", halves=True)
def max_pool(
    ctx: Context,
    x: Array,
    ceil_mode: bool = False,
    storage_order: int = 0,
    **window: Unpack[WindowAttributes],
) -> Array | tuple[Array, Array]:
    """The maximum of each window, and optionally its index in the flattened input.

    Padding takes no part. NaN wins, and of equal maxima the first. A window that holds only padding
    gives the lowest value of the type, and the index -1. With `storage_order=1`, an index counts
    the spatial axes in column-major order.
    """
    if storage_order not in (0, 1):
        raise InvalidArgumentError(
            f'"storage_order" is {storage_order}. Choose 0 (row major) or 1 (column major).'
        )
    windows, _ = ctx.primitives.pool_windows(x.shape, ceil_mode, **window)
    if ctx.num_outputs < 2:
        return ctx.primitives.max_pool(x, windows=windows)
    return _max_pool_with_indices(ctx, x, windows, storage_order)


def _max_pool_with_indices(
    ctx: Context, x: Array, windows: Windows, storage_order: int
) -> tuple[Array, Array]:
    xp, (batch, channels, *sizes) = ctx.xp, x.shape
    maxima, found = ctx.primitives.find_maxima(x, windows=windows)
    if 0 in x.shape:
        return maxima, xp.full_like(found, -1)
    is_padding = found == prod(sizes)
    if storage_order:
        found = sum(
            found // prod(sizes[axis + 1 :]) % size * prod(sizes[:axis])
            for axis, size in enumerate(sizes)
        )
    planes = xp.arange(batch * channels, dtype=ctx.index_dtype, device=ctx.device) * prod(sizes)
    found = found + xp.reshape(planes, (batch, channels, *[1] * len(sizes)))
    return maxima, xp.where(is_padding, -1, found)


@kernel("AveragePool", since=19)
def average_pool_19(
    ctx: Context,
    x: Array,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    **window: Unpack[WindowAttributes],
) -> Array:
    """sum(window) / count(window), for each window.

    The count is of the elements on the input, and with `count_include_pad` of the padding too. With
    `ceil_mode` the last window may overhang the padding. As in onnxruntime, that part does not
    count, except in a dilated pool, where ONNX's conformance suite takes it for padding.
    """
    windows, declared = ctx.primitives.pool_windows(x.shape, ceil_mode, **window)
    padding = windows.pads if ceil_mode and max(windows.dilations) > 1 else declared.pads
    return ctx.primitives.average_pool(x, windows, padding if count_include_pad else None)


@kernel("AveragePool")
def average_pool_1(
    ctx: Context,
    x: Array,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    **window: Unpack[WindowAttributes],
) -> Array:
    """sum(window) / count(window), for each window.

    Before opset 19, as in onnxruntime, the overhang of a window that is longer than the padded
    input counts as padding, unless `ceil_mode` is set.
    """
    windows, declared = ctx.primitives.pool_windows(x.shape, ceil_mode, **window)
    padding = declared.pads if ceil_mode else windows.pads
    return ctx.primitives.average_pool(x, windows, padding if count_include_pad else None)


@primitive
def average_pool(
    ctx: Context, x: Array, windows: Windows, padding: Sequence[tuple[int, int]] | None
) -> Array:
    """The sum of each window over its count, which includes the `padding` if one is given."""
    sums = ctx.primitives.sum_pool(x, windows=windows)
    return ctx.xp.divide(sums, ctx.primitives.count_taps(x, windows, padding))


@primitive
def count_taps(
    ctx: Context, x: Array, windows: Windows, padding: Sequence[tuple[int, int]] | None
) -> Array | float:
    """How many taps of each window lie on x or on `padding`, but at least 1. It broadcasts."""
    sizes, rest = uncounted(x.shape[2:], windows, padding)
    ones = ctx.xp.ones((1, 1, *sizes), dtype=x.dtype, device=ctx.device)
    return ctx.xp.clip(ctx.primitives.sum_pool(ones, windows=rest), 1.0)


def uncounted(
    sizes: Ints, windows: Windows, padding: Sequence[tuple[int, int]] | None
) -> tuple[Ints, Windows]:
    """The sizes with the padding that counts, and the same windows with the rest of theirs."""
    if padding is None:
        return sizes, windows
    pairs = zip(windows.pads, padding, strict=True)
    rest = [(pads[0] - own[0], pads[1] - own[1]) for pads, own in pairs]
    return windows._replace(pads=padding).padded(sizes), windows._replace(pads=rest)


@kernel("LpPool")
def lp_pool(
    ctx: Context,
    x: Array,
    ceil_mode: bool = False,
    p: float = 2,
    **window: Unpack[WindowAttributes],
) -> Array:
    """sum(|x| ** p) ** (1 / p) over each window."""
    windows, _ = ctx.primitives.pool_windows(x.shape, ceil_mode, **window)
    _check_order(p)
    return ctx.primitives.norm_pool(x, windows, p)


@primitive
def norm_pool(ctx: Context, x: Array, windows: Windows, p: float) -> Array:
    """sum(|x| ** p) ** (1 / p) over each window."""
    return ctx.primitives.sum_pool(ctx.xp.abs(x) ** p, windows=windows) ** (1 / p)


def _check_order(p: float) -> None:
    if not p > 0:
        raise InvalidArgumentError(f'"p" is {p:g}, which gives no norm. Make it positive.')


@kernel("GlobalLpPool")
def global_lp_pool(ctx: Context, x: Array, p: float = 2) -> Array:
    """sum(|x| ** p) ** (1 / p) over all spatial axes, which are kept with size 1."""
    _check_order(p)
    return _global_pool(ctx, x, partial(ctx.primitives.norm, p=p), of_nothing=0.0)


@kernel("GlobalAveragePool")
def global_average_pool(ctx: Context, x: Array) -> Array:
    """The mean over all spatial axes, which are kept with size 1. Of no elements it is NaN."""
    return _global_pool(ctx, x, ctx.primitives.mean, of_nothing=nan)


@kernel("GlobalMaxPool", halves=True)
def global_max_pool(ctx: Context, x: Array) -> Array:
    """The maximum over all spatial axes, which are kept with size 1. Of no elements it is -inf."""

    def peak(x: Array, axes: Ints) -> Array:
        return ctx.xp.max(x, axis=axes, keepdims=True)

    return _global_pool(ctx, x, peak, of_nothing=-inf)


def _global_pool(ctx: Context, x: Array, pool: Callable[..., Array], of_nothing: float) -> Array:
    axes = tuple(range(2, 2 + len(spatial_sizes(x.shape))))
    if 0 in x.shape:
        shape = (*x.shape[:2], *[1] * len(axes))
        return ctx.xp.full(shape, of_nothing, dtype=x.dtype, device=ctx.device)
    return pool(x, axes)


@kernel("MaxUnpool", since=9, halves=True)
def max_unpool(
    ctx: Context,
    x: Array,
    i: Array,
    output_shape: Ints = (),
    **window: Unpack[WindowAttributes],
) -> Array:
    """Zeros, with each element of X at the flat index that I gives, as MaxPool wrote it.

    The shape is `output_shape`, or else the smallest that the windows could have come from.
    """
    xp, counts = ctx.xp, spatial_sizes(x.shape)
    check_shape("I", i, x.shape)
    windows = place_windows(counts, **window)
    shape = output_shape or (*x.shape[:2], *windows.covered(counts))
    if len(shape) != x.ndim or shape[:2] != x.shape[:2] or has_negative(shape):
        raise InvalidArgumentError(
            f'"X" of shape {list(x.shape)} cannot be unpooled to the shape {list(shape)}. Give an '
            '"output_shape" with the same rank, batch and channels, and no negative size.'
        )
    i = checked_indices(ctx, i, prod(shape), negative=False)
    zeros = xp.zeros(prod(shape), dtype=x.dtype, device=ctx.device)
    flat = (prod(x.shape),)
    return xp.reshape(
        ctx.primitives.scatter(zeros, xp.reshape(i, flat), xp.reshape(x, flat)), shape
    )


@kernel("LRN")
def lrn(ctx: Context, x: Array, size: int, alpha: float, beta: float, bias: float) -> Array:
    """x / (bias + alpha / size * sum(x ** 2)) ** beta, with the sum over neighbouring channels.

    Those of channel c are c - floor((size - 1) / 2) to c + ceil((size - 1) / 2), if they exist.
    """
    if size < 1:
        raise InvalidArgumentError(f'"size" is {size}. Sum over at least one channel.')
    if x.ndim < 2:
        raise InvalidArgumentError(
            f'"X" has the shape {list(x.shape)}. Give it a batch axis and a channel axis.'
        )
    return ctx.primitives.local_response(x, size, alpha, beta, bias)[0]


@primitive
def local_response(
    ctx: Context, x: Array, size: int, alpha: float, beta: float, bias: float
) -> tuple[Array, Array]:
    """x / base ** beta, and that base: bias + alpha / size * sum(x ** 2) over `size` channels."""
    xp, (batch, channels, *sizes) = ctx.xp, x.shape
    # A window that reaches further than all the channels only adds zeros.
    before, after = (
        channels if is_at_least(n // 2, channels) else n // 2 for n in (size - 1, size)
    )
    windows = Windows((before + 1 + after, 1), (1, 1), (1, 1), ((before, after), (0, 0)))
    squares = xp.reshape(x * x, (batch, 1, channels, prod(sizes)))
    sums = xp.reshape(ctx.primitives.sum_pool(squares, windows=windows), x.shape)
    base = bias + alpha / size * sums
    return x / base**beta, base
