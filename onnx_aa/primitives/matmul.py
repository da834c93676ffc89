"""Matrix products. Halves accumulate in float32, and integers are exact."""

from __future__ import annotations

from functools import reduce
from math import prod
from operator import add

from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import as_numbers, is_at_least
from onnx_aa.core.value_types import HALVES, INTEGERS, Array

_RUN = 2**8
LONGER_THAN_ANY_LAYER = 2**15


def upcast(ctx: Context, x: Array) -> Array:
    """A half as float32; anything else as it is."""
    is_half = ctx.type_of(x) in HALVES
    return ctx.xp.astype(x, ctx.dtype(DataType.FLOAT)) if is_half else x


def can_multiply(a: Array, b: Array) -> bool:
    """Whether the first has as many columns as the second has rows."""
    return bool(a.ndim and b.ndim and a.shape[-1] == b.shape[-min(b.ndim, 2)])


@primitive
def matmul(ctx: Context, a: Array, b: Array, *, bound: int | None = None) -> Array:
    """NumPy's `matmul` of two arrays of one dtype, which the result keeps.

    Integers wrap as their dtype does. They are multiplied faster given `bound`, a promise that no
    element of either operand has a larger magnitude: 255 for bytes less their zero point.
    """
    xp = ctx.xp
    if not can_multiply(a, b):
        raise InvalidArgumentError(
            f"cannot multiply matrices of the shapes {list(a.shape)} and {list(b.shape)}. The "
            "first must have as many columns as the second has rows."
        )
    if ctx.type_of(a) in INTEGERS:
        return _integer_matmul(ctx, a, b, bound)
    with ctx.full_precision():
        return xp.astype(xp.matmul(upcast(ctx, a), upcast(ctx, b)), a.dtype, copy=False)


@primitive
def linear(ctx: Context, x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`x @ weight + bias`, for a weight of shape [in, out] and a bias that broadcasts to that."""
    if bias is None:
        return ctx.primitives.matmul(x, weight)
    y = ctx.primitives.matmul(upcast(ctx, x), upcast(ctx, weight)) + upcast(ctx, bias)
    return ctx.xp.astype(y, x.dtype, copy=False)


def may_drift(ctx: Context, a: Array, b: Array, longest: int = LONGER_THAN_ANY_LAYER) -> bool:
    """Whether a product is long and thin. Libraries may add the terms of such a one one by one."""
    depth = a.shape[-1] if a.ndim else 0
    if type(depth) is not int or depth <= longest or not can_multiply(a, b):
        return False
    rows, columns = prod(a.shape[-2:-1]), prod(b.shape[1:][-1:])
    # The results of its runs then take no more memory than the operands.
    return (
        is_at_least(_RUN * (rows + columns), rows * columns) and ctx.type_of(a).is_floating_point()
    )


def steady_matmul(ctx: Context, a: Array, b: Array, longest: int = LONGER_THAN_ANY_LAYER) -> Array:
    """`matmul`, taken in short runs if it may drift."""
    if not may_drift(ctx, a, b, longest):
        return ctx.primitives.matmul(a, b)
    xp, (runs, rest) = ctx.xp, divmod(a.shape[-1], _RUN)
    left = upcast(ctx, a if a.ndim > 1 else a[None, :])
    right = upcast(ctx, b if b.ndim > 1 else b[:, None])
    whole = runs * _RUN
    rows = xp.reshape(left[..., :whole], (*left.shape[:-1], runs, _RUN))
    columns = xp.reshape(right[..., :whole, :], (*right.shape[:-2], runs, _RUN, right.shape[-1]))
    y = xp.sum(ctx.primitives.matmul(xp.moveaxis(rows, -2, -3), columns), axis=-3)
    y = y + ctx.primitives.matmul(left[..., whole:], right[..., whole:, :]) if rest else y
    y = y if a.ndim > 1 else y[..., 0, :]
    return xp.astype(y if b.ndim > 1 else y[..., 0], a.dtype, copy=False)


def _integer_matmul(ctx: Context, a: Array, b: Array, bound: int | None) -> Array:
    # Libraries multiply integer matrices slowly or, on GPUs, not at all. So the operands are cut
    # into digits small enough for floats to multiply exactly.
    xp, dtype, type_ = ctx.xp, a.dtype, ctx.type_of(a)
    digit_bits = 16 if ctx.has(DataType.DOUBLE) else 8
    bound = bound or max(-int(type_.min), int(type_.max))
    if bound <= 2**digit_bits:
        return xp.astype(ctx.primitives.bounded_matmul(a, b, bound), dtype, copy=False)

    shifts = range(0, type_.bitwidth, digit_bits)
    a, b = (xp.astype(x, ctx.index_dtype, copy=False) for x in (a, b))
    left, right = ([(x >> shift) & (2**digit_bits - 1) for shift in shifts] for x in (a, b))
    parts = [
        xp.astype(ctx.primitives.bounded_matmul(p, q, 2**digit_bits), ctx.index_dtype) << (i + j)
        for i, p in zip(shifts, left, strict=True)
        for j, q in zip(shifts, right, strict=True)
        if i + j < type_.bitwidth
    ]
    return xp.astype(reduce(add, parts), dtype, copy=False)


@primitive
def bounded_matmul(ctx: Context, a: Array, b: Array, bound: int) -> Array:
    """The exact product of integers up to `bound`: as floats, in runs too short to round."""
    xp, (depth,) = ctx.xp, as_numbers(a.shape[-1:], "for the depth of an integer product")
    # Up to 256 the operands also survive the TF32 and bfloat16 that accelerators put for float32.
    if ctx.has(DataType.DOUBLE) and bound > 256:
        float_, integer, run = ctx.dtype(DataType.DOUBLE), ctx.index_dtype, 2**53 // bound**2
    else:
        float_, integer, run = xp.float32, xp.int32, 2**24 // bound**2
    a, b = xp.astype(a, float_), xp.astype(b, float_)
    if depth <= run:
        return xp.astype(ctx.primitives.matmul(a, b), integer)
    parts = []
    for start in range(0, depth, run):
        span = slice(start, min(start + run, depth))
        product = ctx.primitives.matmul(a[..., span], b[span] if b.ndim == 1 else b[..., span, :])
        parts.append(xp.astype(product, ctx.index_dtype))
    return reduce(add, parts)
