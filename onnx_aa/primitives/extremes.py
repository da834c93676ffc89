"""The largest and smallest elements, with the same answer for NaN on every library."""

from __future__ import annotations

from typing import Any, TypeAlias

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import Array

Axis: TypeAlias = int | tuple[int, ...] | None


@primitive
def extreme(
    ctx: Context, x: Array, *, largest: bool, axis: Axis = None, keepdims: bool = False
) -> Array:
    """`xp.max` or `xp.min` along axes that are not empty. NaN wins."""
    y = plain_extreme(ctx, x, largest=largest, axis=axis, keepdims=keepdims)
    return restore_nan(ctx.xp, x, y, axis, keepdims) if ctx.type_of(x).is_floating_point() else y


def plain_extreme(ctx: Context, x: Array, *, largest: bool, **options: Any) -> Array:
    """Enough for a library that keeps to the standard."""
    return (ctx.xp.max if largest else ctx.xp.min)(x, **options)


def restore_nan(xp: Any, x: Array, y: Array, axis: Axis, keepdims: bool) -> Array:
    """The standard says that NaN wins, but XLA on the CPU drops it from large reductions."""
    has_nan = xp.any(xp.isnan(x), axis=axis, keepdims=keepdims)
    return xp.where(has_nan, xp.full_like(y, xp.nan), y)
