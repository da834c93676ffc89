"""Integer division and powers. They wrap on overflow, and give 0 for a division by zero."""

from __future__ import annotations

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array

_DIGIT_BITS = 5
"""JAX's integer power reads only the low six bits of an exponent."""


def truncated_quotient(ctx: Context, a: Array, b: Array) -> Array:
    divisor = _safe_divisor(ctx, b)
    exact_multiple = a - truncated_remainder(ctx, a, b)
    # For the divisors that were replaced, 0 and -1, the product is the answer.
    return ctx.xp.where(divisor == b, exact_multiple // divisor, a * b)


def floored_remainder(ctx: Context, a: Array, b: Array) -> Array:
    """With the sign of `b`."""
    return a % _safe_divisor(ctx, b)


def truncated_remainder(ctx: Context, a: Array, b: Array) -> Array:
    """With the sign of `a`."""
    remainder = floored_remainder(ctx, a, b)
    return ctx.xp.where((remainder != 0) & ((a < 0) != (b < 0)), remainder - b, remainder)


def _safe_divisor(ctx: Context, b: Array) -> Array:
    """1 in place of 0, and of -1, by which a processor cannot divide the lowest integer."""
    traps = (b == 0) | (b == -1) if ctx.type_of(b).is_signed() else b == 0
    return ctx.xp.where(traps, 1, b)


def integer_power(ctx: Context, base: Array, exponent: Array) -> Array:
    """For an exponent of any integer dtype. A negative one gives the truncated reciprocal."""
    xp, radix = ctx.xp, 2**_DIGIT_BITS
    result, factor, digits = 1, base, exponent
    for _ in range(0, ctx.type_of(exponent).bitwidth, _DIGIT_BITS):
        result = xp.pow(factor, xp.astype(digits & (radix - 1), base.dtype)) * result
        factor, digits = factor**radix, digits >> _DIGIT_BITS
    # Powers of 1 and -1 depend on the lowest bit alone, so they are right for either sign.
    return xp.where((exponent < 0) & (xp.abs(base) != 1), 0, result)
