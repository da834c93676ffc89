"""Reductions of floats over `axes`, which count from the front and are kept with size 1."""

from __future__ import annotations

from math import prod
from typing import TypeAlias

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.symbols import larger
from onnx_aa.core.value_types import Array

Axes: TypeAlias = tuple[int, ...]


def count_along(x: Array, axes: Axes) -> int:
    """How many elements each result of a reduction over these axes takes in."""
    shape = x.shape
    return prod([shape[axis] for axis in axes])


@primitive
def total(ctx: Context, x: Array, axes: Axes) -> Array:
    """sum(x)."""
    return ctx.xp.sum(x, axis=axes, keepdims=True)


@primitive
def mean(ctx: Context, x: Array, axes: Axes) -> Array:
    """sum(x) / count. The mean of nothing is 0, as in onnxruntime."""
    if not axes:
        return x
    return ctx.xp.divide(total(ctx, x, axes), larger(count_along(x, axes), 1))


@primitive
def product(ctx: Context, x: Array, axes: Axes) -> Array:
    """prod(x)."""
    return ctx.xp.prod(x, axis=axes, keepdims=True)


@primitive
def norm(ctx: Context, x: Array, axes: Axes, p: float) -> Array:
    """sum(|x| ** p) ** (1 / p), for a positive `p`."""
    xp = ctx.xp
    if not axes:
        return xp.abs(x)
    if p == 2:
        return xp.sqrt(total(ctx, x * x, axes))
    return total(ctx, xp.abs(x) ** p, axes) ** (1 / p)


@primitive
def log_total(ctx: Context, x: Array, axes: Axes) -> Array:
    """log(sum(x))."""
    return ctx.xp.log(total(ctx, x, axes))


def log_total_exp(ctx: Context, shifted: Array, axes: Axes) -> Array:
    """log(sum(exp(x))) of values whose maximum has been taken off.

    A maximum adds exactly 1 to the sum, which would swallow small terms. So it is counted apart.
    """
    xp = ctx.xp
    ones = xp.astype(shifted == 0, shifted.dtype)
    return xp.log1p(total(ctx, xp.exp(shifted) - ones, axes) + (total(ctx, ones, axes) - 1.0))
