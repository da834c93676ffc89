"""Comparisons, logic and bit operations."""

from __future__ import annotations

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._elementwise import binary_kernel, narrowest_type
from onnx_aa.kernels._kernel import kernel


@binary_kernel("Equal", halves=True)
def equal(ctx: Context, a: Array, b: Array) -> Array:
    """a == b. NaN equals nothing, and -0 equals 0."""
    return ctx.xp.equal(a, b)


@binary_kernel("Greater", halves=True)
def greater(ctx: Context, a: Array, b: Array) -> Array:
    """a > b, which is false if either is NaN."""
    return a > b


@binary_kernel("Less", halves=True)
def less(ctx: Context, a: Array, b: Array) -> Array:
    """a < b, which is false if either is NaN."""
    return a < b


@kernel("GreaterOrEqual", halves=True, broadcasts=True)
def greater_or_equal(ctx: Context, a: Array, b: Array) -> Array:
    """a >= b, which is false if either is NaN."""
    return a >= b


@kernel("LessOrEqual", halves=True, broadcasts=True)
def less_or_equal(ctx: Context, a: Array, b: Array) -> Array:
    """a <= b, which is false if either is NaN."""
    return a <= b


@kernel("IsNaN", halves=True)
def is_nan(ctx: Context, x: Array) -> Array:
    """True where x is NaN."""
    return ctx.xp.isnan(x)


@kernel("IsInf", halves=True)
def is_inf(ctx: Context, x: Array, detect_negative: bool, detect_positive: bool) -> Array:
    """True where x is inf, if `detect_positive`, or -inf, if `detect_negative`."""
    xp = ctx.xp
    if detect_negative and detect_positive:
        return xp.isinf(x)
    if detect_negative or detect_positive:
        return x == (xp.inf if detect_positive else -xp.inf)
    return xp.zeros_like(x, dtype=xp.bool)


@kernel("Where", halves=True, broadcasts=True)
def where(ctx: Context, condition: Array, x: Array, y: Array) -> Array:
    """x where the condition is true, and y elsewhere. All three broadcast."""
    return ctx.xp.where(condition, x, y)


@binary_kernel("And")
def and_(ctx: Context, a: Array, b: Array) -> Array:
    """True where both a and b are."""
    return a & b


@kernel("BitwiseAnd", broadcasts=True)
def bitwise_and(ctx: Context, a: Array, b: Array) -> Array:
    """The bits that are set in both a and b."""
    return a & b


@binary_kernel("Or")
def or_(ctx: Context, a: Array, b: Array) -> Array:
    """True where a or b is, or both."""
    return a | b


@kernel("BitwiseOr", broadcasts=True)
def bitwise_or(ctx: Context, a: Array, b: Array) -> Array:
    """The bits that are set in a or b, or both."""
    return a | b


@binary_kernel("Xor")
def xor(ctx: Context, a: Array, b: Array) -> Array:
    """True where exactly one of a and b is."""
    return a ^ b


@kernel("BitwiseXor", broadcasts=True)
def bitwise_xor(ctx: Context, a: Array, b: Array) -> Array:
    """The bits that are set in exactly one of a and b."""
    return a ^ b


@kernel("Not")
def not_(ctx: Context, x: Array) -> Array:
    """True where x is false."""
    return ~x


@kernel("BitwiseNot")
def bitwise_not(ctx: Context, x: Array) -> Array:
    """x with every bit flipped."""
    return ~x


@kernel("BitShift", broadcasts=True)
def bit_shift(ctx: Context, x: Array, y: Array, direction: str) -> Array:
    """x << y or x >> y, by `direction`. A right shift keeps the sign.

    A shift by a negative amount, or by the type's width or more, shifts out every bit.
    """
    xp = ctx.xp
    if direction not in ("LEFT", "RIGHT"):
        raise InvalidArgumentError(f'direction is "{direction}". Choose "LEFT" or "RIGHT".')
    # The standard does not define a shift by a negative amount, or by the whole width.
    last = narrowest_type(ctx, x).bitwidth - 1
    in_range = (y >= 0) & (y <= last)
    amount = xp.where(in_range, y, last)
    if direction == "LEFT":
        return xp.where(in_range, x << amount, 0)
    return xp.where(in_range | (x < 0), x >> amount, 0)
