"""Div, Atan, Less and Greater as the parts of an atan2 that an exporter has spelt out.

With these, `atan(y / x)`, turned by π where x < 0, up if y > 0 and else down, is atan2 on the axes
and at infinity too. They are registered for no operator: the loader gives them to single nodes.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._kernel import Kernel


def slope(ctx: Context, a: Array, b: Array) -> Array:
    """a / b, kept finite. 0 / 0 is 0 and ∞ / ∞ is 1, each with the sign of a quotient."""
    xp = ctx.xp
    is_origin, is_corner = (a == 0) & (b == 0), xp.isinf(a) & xp.isinf(b)
    a = xp.where(is_origin | is_corner, xp.astype(is_corner, a.dtype) * _sign(ctx, a), a)
    b = xp.where(is_origin | is_corner, _sign(ctx, b), b)
    largest = float(ctx.output_types[0].max)
    return ctx.primitives.clip(xp.divide(a, b), -largest, largest)


def angle(ctx: Context, input: Array) -> Array:
    """The angle in [-π/2, π/2] of a slope."""
    return ctx.xp.atan(input)


def is_left(ctx: Context, a: Array, b: Array) -> Array:
    """`b` is zero, and -0 counts as less than that."""
    return (a <= b) & ctx.xp.signbit(a)


def is_above(ctx: Context, a: Array, b: Array) -> Array:
    """`b` is zero, and +0 counts as greater than that."""
    return (a >= b) & ~ctx.xp.signbit(a)


def _sign(ctx: Context, x: Array) -> Array:
    return 1 - 2 * ctx.xp.astype(ctx.xp.signbit(x), x.dtype)


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Div": slope,
    "Atan": angle,
    "Less": is_left,
    "Greater": is_above,
}
PARTS = {
    op_type: Kernel(function=function, op_type=op_type, since=7)
    for op_type, function in _FUNCTIONS.items()
}
