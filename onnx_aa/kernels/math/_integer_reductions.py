"""The mean and the L2 norm of integers: exact, though their sums may fit no type of the device."""

from __future__ import annotations

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._elementwise import narrowest_type
from onnx_aa.kernels.math._integers import truncated_quotient
from onnx_aa.primitives.reductions import Axes, count_along

_MOST_CORRECTION = 2.0**20
"""More than rounding takes a norm from its true value, if that fits the type."""


def integer_mean(ctx: Context, x: Array, axes: Axes) -> Array:
    """Truncated toward zero, over `axes`, which are kept."""
    xp, count = ctx.xp, max(count_along(x, axes), 1)
    if count == 1 or (ctx.has(DataType.INT64) and narrowest_type(ctx, x).bitwidth < 64):
        total = xp.sum(x, axis=axes, keepdims=True, dtype=x.dtype if count == 1 else xp.int64)
        return truncated_quotient(ctx, total, ctx.asarray(count, total.dtype))
    if count > 2**30:
        ctx.require(DataType.INT64, "the mean of so many integers")

    # Each element gives its share of the mean, and leaves a remainder. The shares' sum may wrap on
    # the way, but ends in range. The remainders are added in runs too short to overflow.
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    rows = count_along(x, tuple(kept))
    terms = xp.reshape(xp.permute_dims(x, (*kept, *axes)), (rows, count))
    mean = xp.sum(terms // count, axis=1, dtype=x.dtype)
    while (width := terms.shape[1]) > 1:
        run = min(width, int(ctx.type_of(x).max) // (count - 1))
        padded = xp.concat([terms % count, xp.zeros_like(terms[:, : -width % run])], axis=1)
        terms = xp.sum(xp.reshape(padded, (rows, -(-width // run), run)), axis=2, dtype=x.dtype)
        mean = mean + xp.sum(terms // count, axis=1, dtype=x.dtype)
    is_rounded_away = (mean < 0) & (terms[:, 0] % count != 0)
    return xp.reshape(mean + xp.astype(is_rounded_away, x.dtype), shape)


def integer_norm(ctx: Context, x: Array, axes: Axes) -> Array:
    """Rounded down, over `axes`, which are kept. One that is too large gives the type's largest."""
    xp, type_ = ctx.xp, narrowest_type(ctx, x)
    if type_.bitwidth == 64:
        ctx.require(DataType.DOUBLE, "the norm of 64-bit integers")
    real = xp.astype(x, ctx.widest_float)
    root = xp.sqrt(xp.sum(real * real, axis=axes, keepdims=True))
    eps = float(xp.finfo(root.dtype).eps)
    y = xp.astype(xp.clip(root, 0.0, int(type_.max) * (1 - eps)), x.dtype)
    if count_along(x, axes) >= 2**23:
        ctx.require(DataType.INT64, "the norm of so many integers")

    bits = 16 if ctx.has(DataType.INT64) else 8
    total = [
        xp.sum(digit, axis=axes, keepdims=True, dtype=digit.dtype)
        for digit in _square(ctx, x, type_, bits)
    ]

    def excess(y: Array) -> Array:
        """The sum of squares less y², as a float with the right sign and few wrong digits."""
        gaps = [a - b for a, b in zip(total, _square(ctx, y, type_, bits), strict=True)]
        value = xp.zeros_like(root)
        for digit in reversed(_carry(gaps, bits)):
            value = value * 2.0**bits + xp.astype(digit, root.dtype)
        return value

    # One step of Newton's method gives the root rounded either down or up.
    step = xp.round(excess(y) / xp.where(root > 0, 2 * root, 1.0))
    up, down = (xp.astype(xp.clip(s, 0.0, _MOST_CORRECTION), y.dtype) for s in (step, -step))
    y = y + xp.minimum(up, ctx.asarray(int(type_.max), y.dtype) - y) - down
    return y - xp.astype(excess(y) < 0, y.dtype)


def _square(ctx: Context, x: Array, type_: DataType, bits: int) -> list[Array]:
    """The digits of x², least first, each of so many bits."""
    xp, size = ctx.xp, ctx.xp.abs(x)  # The lowest integer stays, and has the right bits.
    shifts = range(0, type_.bitwidth, bits)
    digits = [xp.astype((size >> shift) & (2**bits - 1), ctx.index_dtype) for shift in shifts]
    columns: list[Array] = [0] * (2 * len(digits))
    for i, a in enumerate(digits):
        for j, b in enumerate(digits):
            columns[i + j] = a * b + columns[i + j]
    return _carry(columns, bits)


def _carry(columns: list[Array], bits: int) -> list[Array]:
    """Digits in range. The last one takes all that is left over, and the sign."""
    digits, carried = [], 0
    for column in columns[:-1]:
        value = column + carried
        digits.append(value & (2**bits - 1))
        carried = value >> bits
    return [*digits, columns[-1] + carried]
