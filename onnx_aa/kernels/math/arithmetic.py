"""Elementwise arithmetic on two or more tensors.

Integers wrap on overflow, and give 0 for a division by zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._checks import as_scalar, check_shape
from onnx_aa.kernels._elementwise import binary_kernel, is_integer, narrowest_type, through_floats
from onnx_aa.kernels._kernel import kernel


@binary_kernel("Add", halves=True)
def add(ctx: Context, a: Array, b: Array) -> Array:
    """a + b. Integers wrap on overflow."""
    return a + b


@binary_kernel("Sub", halves=True)
def sub(ctx: Context, a: Array, b: Array) -> Array:
    """a - b. Integers wrap on overflow."""
    return a - b


@binary_kernel("Mul", halves=True)
def mul(ctx: Context, a: Array, b: Array) -> Array:
    """a * b. Integers wrap on overflow."""
    return a * b


@binary_kernel("Div", halves=True)
def div(ctx: Context, a: Array, b: Array) -> Array:
    """a / b. Integers are truncated toward zero, and give 0 for a division by zero."""
    if is_integer(ctx, a):
        return truncated_quotient(ctx, a, b)
    return ctx.xp.divide(a, b)


@kernel("Mod", broadcasts=True)
def mod(ctx: Context, a: Array, b: Array, fmod: int) -> Array:
    """a - b * floor(a / b), which has the sign of b. With `fmod`, a - b * trunc(a / b).

    For b = 0, floats give NaN and integers 0.
    """
    xp = ctx.xp
    if fmod not in (0, 1):
        raise InvalidArgumentError(
            f"fmod is {fmod}. Choose 0 for the sign of the divisor, or 1 for that of the dividend."
        )
    if is_integer(ctx, a):
        return (truncated_remainder if fmod else floored_remainder)(ctx, a, b)
    if fmod:
        sign = xp.where(xp.signbit(a), -1.0, xp.ones_like(a))
        return a * sign % xp.abs(b) * sign
    remainder = a % b
    # Only NumPy gives a zero the sign of the divisor.
    return xp.where((remainder == 0) & (xp.signbit(remainder) != (b < 0)), -remainder, remainder)


@binary_kernel("Pow")
def pow_(ctx: Context, x: Array, y: Array) -> Array:
    """x to the power of y, in the type of x.

    An integer to a whole power is exact, and wraps on overflow. Its other powers are truncated
    toward zero.
    """
    xp = ctx.xp
    if not is_integer(ctx, x):
        return ctx.primitives.power(x, y)
    if is_integer(ctx, y):
        return integer_power(ctx, x, y)
    is_whole = (y == xp.trunc(y)) & (xp.abs(y) < 2.0**31)
    exact = integer_power(ctx, x, xp.astype(xp.where(is_whole, y, 0.0), xp.int32))
    rounded = through_floats(ctx, lambda base: ctx.primitives.power(base, y), x)
    return xp.where(is_whole, exact, xp.astype(rounded, x.dtype))


def _variadic_kernel(
    op_type: str, *, halves: bool = False
) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Register a kernel from opset 8 on, and without broadcasting for earlier opsets."""

    def register(function: Callable[..., Array]) -> Callable[..., Array]:
        @kernel(op_type, since=1, halves=halves, definition=function)
        def legacy(ctx: Context, data: Sequence[Array]) -> Array:
            for index, x in enumerate(data):
                check_shape(f"data_{index}", x, data[0].shape)
            return function(ctx, data)

        return kernel(op_type, since=8, halves=halves, broadcasts=True)(function)

    return register


@_variadic_kernel("Min", halves=True)
def min_(ctx: Context, data: Sequence[Array]) -> Array:
    """The smallest of the inputs, element by element. NaN in any gives NaN."""
    return reduce(ctx.xp.minimum, data)


@_variadic_kernel("Max", halves=True)
def max_(ctx: Context, data: Sequence[Array]) -> Array:
    """The largest of the inputs, element by element. NaN in any gives NaN."""
    return reduce(ctx.xp.maximum, data)


@_variadic_kernel("Sum")
def sum_(ctx: Context, data: Sequence[Array]) -> Array:
    """The sum of the inputs, element by element."""
    return sum(data[1:], start=data[0])


@_variadic_kernel("Mean")
def mean(ctx: Context, data: Sequence[Array]) -> Array:
    """The sum of the inputs divided by their number, element by element."""
    return ctx.xp.divide(sum_(ctx, data), len(data))


@kernel("Clip", since=11, halves=True, exact_types=True)
def clip(ctx: Context, input: Array, min: Array | None = None, max: Array | None = None) -> Array:
    """min(max(input, min), max), so `max` wins if the bounds cross. NaN stays NaN.

    If one bound is given, the other is the type's finite limit.
    """
    return _clip(ctx, input, as_scalar(ctx, "min", min), as_scalar(ctx, "max", max))


@kernel("Clip", since=1, exact_types=True)
def clip_1(ctx: Context, input: Array, min: float | None = None, max: float | None = None) -> Array:
    """min(max(input, min), max). Before opset 11, the bounds are attributes."""
    return _clip(ctx, input, min, max)


def _clip(ctx: Context, x: Array, low: Array | None, high: Array | None) -> Array:
    if low is None and high is None:
        return x
    if low is None or high is None:  # The default is the type's finite limit.
        type_ = narrowest_type(ctx, x)
        limit = type_.min if low is None else type_.max
        # JAX reads a Python integer as signed, which the largest unsigned one overflows.
        default = ctx.asarray(int(limit), x.dtype) if type_.is_integer() else float(limit)
        low, high = (default, high) if low is None else (low, default)
    return ctx.primitives.clip(x, low, high)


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
