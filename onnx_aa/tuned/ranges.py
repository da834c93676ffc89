"""Keeps sums, norms and products within a float's range wherever their results are.

Each rescue runs the plain form, and repeats the work in other units only if that left the range.
The units are powers of two, which round nothing and have no gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf, log2, prod, sqrt
from typing import Any

from onnx_aa.core.context import Context
from onnx_aa.core.overrides import Function, rescue
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._kernel import versions_of
from onnx_aa.kernels.nn import pooling, softmax
from onnx_aa.kernels.tensor.indexing import scatter_mean
from onnx_aa.primitives import reductions
from onnx_aa.primitives.normalization import Standardized, standardize, unit_norm
from onnx_aa.primitives.reductions import Axes, count_along
from onnx_aa.primitives.windows import Windows
from onnx_aa.tuned.windows import Parts, reduce_windows

HEADROOM = 2.0**40
"""More than the number of terms in any sum."""
SAFE_SUM = 2.0**-90
"""A sum of at least this has lost nothing that matters to terms that underflowed."""


def margin(mean: Array, variance: Array) -> Array:
    """Positive where the rounding of a mean is nothing beside the deviation."""
    return variance * 2.0**10 - mean * mean


@rescue(reductions.total, reductions.mean, pooling.average_pool, softmax.weighted_mean)
def _linear(ctx: Context, plain: Function, x: Array, *args: Any, **kwargs: Any) -> Array:
    y = plain(x, *args, **kwargs)
    return _with_headroom(ctx, y, lambda unit: plain(x / unit, *args, **kwargs) * unit)


@rescue(*versions_of("Sum"))
def _elementwise_sum(ctx: Context, plain: Function, data: Sequence[Array]) -> Array:
    """Two terms overflow only where their sum does."""
    return plain(data) if len(data) < 3 else _elementwise_mean(ctx, plain, data)


@rescue(*versions_of("Mean"))
def _elementwise_mean(ctx: Context, plain: Function, data: Sequence[Array]) -> Array:
    return _with_headroom(ctx, plain(data), lambda unit: plain([x / unit for x in data]) * unit)


@rescue(scatter_mean)
def _scatter_mean(ctx: Context, plain: Function, x: Array, targets: Array, updates: Array) -> Array:
    y = plain(x, targets, updates)
    return _with_headroom(ctx, y, lambda unit: plain(x / unit, targets, updates / unit) * unit)


@rescue(reductions.log_total)
def _log_total(ctx: Context, plain: Function, x: Array, axes: Axes) -> Array:
    if ctx.is_in_range(y := plain(x, axes)):
        return y
    xp, fits = ctx.xp, ctx.xp.isfinite(reductions.total(ctx, x, axes))
    unit = xp.where(fits, xp.ones_like(y), HEADROOM)
    return xp.where(fits, y, plain(x / unit, axes) + xp.log(unit))


def _with_headroom(ctx: Context, y: Array, in_units: Callable[[Array], Array]) -> Array:
    """`y` where it is finite, and elsewhere the same sum in units too large to overflow."""
    if ctx.is_in_range(y):
        return y
    xp, fits = ctx.xp, ctx.xp.isfinite(y)
    # XLA would take a constant unit out of the sum.
    unit = xp.where(xp.all(fits), xp.ones((), dtype=y.dtype, device=ctx.device), HEADROOM)
    return xp.where(fits, y, in_units(unit))


@rescue(reductions.product)
def _product(ctx: Context, plain: Function, x: Array, axes: Axes) -> Array:
    """Through logarithms, where finite factors overflowed or underflowed on the way."""
    xp, along = ctx.xp, {"axis": axes, "keepdims": True}
    y, tiny = plain(x, axes), float(xp.finfo(x.dtype).smallest_normal)
    if ctx.is_in_users_trace(y) or _is_sound(ctx, xp.abs(y), tiny, xp.any, x, axes):
        return y
    is_plain = xp.isfinite(y) & ((xp.abs(y) >= tiny) | xp.any(x == 0, **along))
    is_plain = is_plain | ~xp.all(xp.isfinite(x), **along)
    # Each formula sees only its own rows, which keeps the other's gradient finite.
    sizes = xp.astype(xp.where(is_plain | (x == 0), 1.0, xp.abs(x)), ctx.widest_float)
    size = xp.astype(xp.exp(xp.sum(xp.log(sizes), **along)), x.dtype)
    signs = xp.astype(x > 0, x.dtype) - xp.astype(x < 0, x.dtype)
    y = plain(xp.where(is_plain, x, signs), axes)
    return y * xp.where(y == 0, 1.0, size)


@rescue(reductions.norm)
def _norm(ctx: Context, plain: Function, x: Array, axes: Axes, p: float) -> Array:
    y = plain(x, axes, p)
    if _is_sound(ctx, y, SAFE_SUM ** (1 / p), ctx.xp.all, x, axes):
        return y
    unit, peak = _magnitude(ctx, x, axes), 1.0
    if p > 2 and count_along(x, axes):  # A high power of anything but 1 may leave the range.
        peak = ctx.xp.max(ctx.xp.abs(x / unit), axis=axes, keepdims=True)
        peak = ctx.xp.where(ctx.xp.isfinite(peak) & (peak > 0), peak, 1.0)
    return plain(x / unit / peak, axes, p) * (unit * peak)


@rescue(unit_norm)
def _unit_norm(ctx: Context, plain: Function, x: Array, axis: int, p: int) -> tuple[Array, Array]:
    y, length = plain(x, axis, p)
    if _is_sound(ctx, length, SAFE_SUM ** (1 / p), ctx.xp.all, x, (axis,)):
        return y, length
    unit = _magnitude(ctx, x, (axis,))
    y, length = plain(x / unit, axis, p)
    return y, length * unit


def _is_sound(
    ctx: Context, y: Array, least: float, quantifier: Function, x: Array, axes: Axes
) -> bool:
    """Whether `y` is in range, or else 0 because any or all of its elements of `x` are."""
    if (ctx.may_read(y) or ctx.is_in_users_trace(y)) and ctx.is_in_range(y, least):
        return True
    is_zero = (y == 0) & quantifier(x == 0, axis=axes, keepdims=True)
    return ctx.is_in_range(ctx.xp.where(is_zero, 1.0, y), least)


@rescue(standardize)
def _standardize(
    ctx: Context,
    plain: Function,
    x: Array,
    axes: Axes,
    epsilon: float,
    *,
    center: bool = True,
    offset: float = 0.0,
) -> Standardized:
    xp = ctx.xp
    found: Standardized = plain(x, axes, epsilon, center=center, offset=offset)
    if ctx.is_in_users_trace(found.y):
        return found
    is_centered = not center or ctx.is_in_range(margin(found.mean, found.variance + epsilon), 0.0)
    if is_centered and ctx.is_in_range(found.variance, SAFE_SUM - epsilon):
        return found

    unit = _magnitude(ctx, x, axes, sqrt(abs(epsilon)))
    centered, mean = x / unit, 0.0
    # The second round takes off the first one's rounding, beside which epsilon may be nothing.
    for _ in range(2 * center):
        rest = reductions.mean(ctx, centered, axes)
        centered, mean = centered - rest, mean + rest
    variance = reductions.mean(ctx, centered * centered, axes)
    true_variance = variance * unit * unit
    if center:  # In large units epsilon underflows, and a flat row has nothing else.
        back = xp.where(variance == 0, unit, 1.0)
        centered, mean, unit = centered * back, mean * unit, unit / back
    deviation = xp.sqrt(variance + epsilon / unit / unit) + offset / unit
    return Standardized(centered / deviation, mean, true_variance, deviation * unit)


def _magnitude(ctx: Context, x: Array, axes: Axes, least: float = 0.0) -> Array:
    """A power of two near the largest of `least` and the sizes along `axes`, which are kept."""
    xp = ctx.xp
    if not count_along(x, axes):
        return xp.sum(x, axis=axes, keepdims=True) + 1.0
    tiny = float(xp.finfo(x.dtype).smallest_normal)
    peak = xp.max(xp.abs(x), axis=axes, keepdims=True) if axes else xp.abs(x)
    # A compiler may multiply by the reciprocal, so that must be a normal number too.
    low, high = max(least, tiny), 2.0 ** -(log2(tiny) + 1)
    peak = xp.where(peak > low, xp.where(peak < high, peak, high), low)
    return 2.0 ** xp.floor(xp.log2(peak))


@rescue(pooling.norm_pool)
def _norm_pool(ctx: Context, plain: Function, x: Array, windows: Windows, p: float) -> Array:
    if p <= 1 or 0 in x.shape or ctx.is_in_users_trace(x):
        return plain(x, windows, p)
    xp, magnitudes, info = ctx.xp, ctx.xp.abs(x), ctx.xp.finfo(x.dtype)
    low = float(info.smallest_normal) ** (1 / p)
    high = (float(info.max) / 2 / prod(windows.kernel)) ** (1 / p)
    if ctx.assume((magnitudes < high) & ((magnitudes > low) | (magnitudes == 0))):
        return plain(x, windows, p)

    def join(first: Parts, second: Parts) -> Parts:
        """The norm of two norms. Only their ratio is raised to a power."""
        (a,), (b,) = first, second
        larger, smaller = xp.where(a < b, b, a), xp.where(a < b, a, b)
        is_plain = (larger > 0) & (larger < inf)
        larger, smaller = xp.where(is_plain, larger, 1.0), xp.where(is_plain, smaller, 0.0)
        return [xp.where(is_plain, larger * ((smaller / larger) ** p + 1) ** (1 / p), a + b)]

    return reduce_windows(ctx, [magnitudes], windows, join, [0])[0]


@rescue(pooling.local_response)
def _local_response(
    ctx: Context, plain: Function, x: Array, size: int, alpha: float, beta: float, bias: float
) -> tuple[Array, Array]:
    y, base = plain(x, size, alpha, beta, bias)
    if ctx.is_in_range(base):
        return y, base
    # Where squares overflow, they are taken in larger units, beside which the bias is nothing.
    xp, fits, root = ctx.xp, ctx.xp.isfinite(base), float(ctx.xp.finfo(x.dtype).max) ** 0.5
    unit = xp.where(fits, xp.ones_like(x), root) ** beta
    _, smaller = plain(x / root, size, alpha, beta, 0.0)
    return x / unit / xp.where(fits, base, smaller) ** beta / unit, base
