"""Checks of an array's values. A library would clamp a bad index, or drop it, and say nothing.

Each returns its array. Go on with that one, so that a traced program depends on the check.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array


@primitive
def check(ctx: Context, x: Array, is_valid: Array, problem: str) -> Array:
    """Refuse `x` unless `is_valid`, which broadcasts to it, is true throughout."""
    if not ctx.to_host(is_valid).all():
        raise InvalidArgumentError(problem)
    return x


@primitive
def check_range(
    ctx: Context, x: Array, first: int, last: int, describe: Callable[[int | None], str]
) -> Array:
    """Refuse integers outside [first, last]. `describe` gets one of them, if it is known."""
    values = ctx.to_host(x)
    if values.size:
        low, high = (values.min(), values.max()) if values.size > 1 else (values.item(),) * 2
        if low < first or high > last:
            raise InvalidArgumentError(describe(int(low if low < first else high)))
    return x
