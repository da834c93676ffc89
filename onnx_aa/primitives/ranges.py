"""Sums and norms whose steps stay within a float's range wherever their results do.

Each tries the plain formula first. It rescales if that left the range, or if looking would stall a
device or break a trace. The scales are powers of two, which round nothing and have no gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf, log2, prod
from typing import NamedTuple, TypeAlias

from onnx_aa.core.context import Context
from onnx_aa.core.symbols import (
    larger,
)
from onnx_aa.core.value_types import Array

Axes: TypeAlias = tuple[int, ...]

HEADROOM = 2.0**40
"""More than the number of terms in any sum."""
SAFE_SUM = 2.0**-90
"""A sum of at least this has lost nothing that matters to terms that underflowed."""


def is_known_finite(ctx: Context, y: Array, least: float = -inf) -> bool:
    """Whether the values of `y` may be read, and are all finite and above `least`."""
    if not ctx.may_check(y):
        return False
    values = ctx.to_host(y)
    return not values.size or bool(least < values.min() and values.max() < inf)


def with_headroom(
    ctx: Context, add_up: Callable[..., Array], *terms: Array
) -> tuple[Array, Array | None]:
    """`add_up(*terms)` in units so large that no partial sum overflows, and those units.

    The result of `add_up` must broadcast with its terms. None stands for units of 1.
    """
    y = add_up(*terms)
    if is_known_finite(ctx, y):
        return y, None
    xp, fits = ctx.xp, ctx.xp.isfinite(y)
    # XLA would take a constant unit out of the sum. It may also add scaled terms one by one.
    unit = xp.where(fits, xp.ones_like(y), HEADROOM)
    return xp.where(fits, y, add_up(*(x / unit for x in terms))), unit


def without_overflow(ctx: Context, add_up: Callable[..., Array], *terms: Array) -> Array:
    """`add_up(*terms)`, a sum or a mean, which is infinite only if its true value is too large."""
    y, unit = with_headroom(ctx, add_up, *terms)
    return y if unit is None else y * unit


def count_along(x: Array, axes: Axes) -> int:
    shape = x.shape
    return prod([shape[axis] for axis in axes])


def average(ctx: Context, x: Array, axes: Axes) -> Array:
    """The mean over `axes`, which are kept. The mean of nothing is zero."""
    if not axes:
        return x
    xp, count = ctx.xp, larger(count_along(x, axes), 1)
    return without_overflow(ctx, lambda x: xp.divide(xp.sum(x, axis=axes, keepdims=True), count), x)


def magnitude(ctx: Context, x: Array, axes: Axes, least: float = 0.0) -> Array:
    """A power of two near the largest of `least` and the sizes along `axes`, which are kept."""
    xp = ctx.xp
    if not count_along(x, axes):
        return xp.sum(x, axis=axes, keepdims=True) + 1.0
    tiny = float(xp.finfo(x.dtype).smallest_normal)
    peak = xp.max(xp.abs(x), axis=axes, keepdims=True)
    # A compiler may multiply by the reciprocal, so that must be a normal number too.
    low, high = max(least, tiny), 2.0 ** -(log2(tiny) + 1)
    peak = xp.where(peak > low, xp.where(peak < high, peak, high), low)
    return 2.0 ** xp.floor(xp.log2(peak))


class Powers(NamedTuple):
    """The sum of `|x| ** p` is `total * unit ** p`, and `scaled` is `x / unit`."""

    scaled: Array
    total: Array
    unit: Array | float


def sum_of_powers(ctx: Context, x: Array, axes: Axes, p: float) -> Powers:
    """For a positive `p`, over `axes`, which are kept."""
    xp = ctx.xp

    def add_up(x: Array) -> Array:
        return xp.sum(x * x if p == 2 else xp.abs(x) ** p, axis=axes, keepdims=True)

    if ctx.may_check(x) and is_known_finite(ctx, total := add_up(x), SAFE_SUM):
        return Powers(x, total, 1.0)
    unit = magnitude(ctx, x, axes)
    if p > 2 and count_along(x, axes):  # A high power of anything but 1 may leave the range.
        peak = xp.max(xp.abs(x / unit), axis=axes, keepdims=True)
        peak = xp.where(xp.isfinite(peak) & (peak > 0), peak, 1.0)
        scaled, unit = x / unit / peak, unit * peak
    else:
        scaled = x / unit
    return Powers(scaled, add_up(scaled), unit)


def norm(ctx: Context, x: Array, axes: Axes, p: float) -> Array:
    """The Lp norm over `axes`, which are kept."""
    if not axes:
        return ctx.xp.abs(x)
    _, total, unit = sum_of_powers(ctx, x, axes, p)
    return total ** (1 / p) * unit


def to_unit_norm(ctx: Context, x: Array, axis: int, p: int) -> Array:
    """Divide by the L1 or L2 norm along an axis. Zeros stay."""
    xp = ctx.xp
    scaled, total, _ = sum_of_powers(ctx, x, (axis,), p)
    return xp.where(total == 0, 0.0, xp.divide(scaled, total if p == 1 else xp.sqrt(total)))
