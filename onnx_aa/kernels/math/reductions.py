"""The Reduce operators, and running sums and products."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import TypeAlias

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.symbols import as_numbers
from onnx_aa.core.value_types import Array, DType
from onnx_aa.kernels._checks import normalize_axis
from onnx_aa.kernels._elementwise import is_integer, narrowest_type, through_floats
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels.math.arithmetic import truncated_quotient
from onnx_aa.primitives.reductions import Axes, count_along, log_total_exp

Reduction: TypeAlias = Callable[[Context, Array, Axes], Array]


def _reduction(op_type: str) -> Callable[[Reduction], Reduction]:
    """Register a function of at least one axis, each counted from the front and kept."""

    def register(function: Reduction) -> Reduction:
        @kernel(op_type, definition=function)
        def reduce(
            ctx: Context,
            data: Array,
            keepdims: bool,
            axes: tuple[int, ...] = (),
            noop_with_empty_axes: bool = False,
        ) -> Array:
            if not axes and (noop_with_empty_axes or not data.ndim):
                # Each element is reduced alone, so steps such as squaring still apply.
                data, axes, keepdims = ctx.xp.expand_dims(data, axis=0), (0,), False
            # No axis stands for all. A repeated one counts once, as in onnxruntime.
            axes = tuple(sorted({normalize_axis(a, data.ndim) for a in axes or range(data.ndim)}))
            y = function(ctx, data, axes)
            return y if keepdims else ctx.xp.squeeze(y, axis=axes)

        return function

    return register


@_reduction("ReduceSum")
def reduce_sum(ctx: Context, x: Array, axes: Axes) -> Array:
    """sum(x) over `axes`. Integers wrap around."""
    return _sum(ctx, x, axes) if is_integer(ctx, x) else ctx.primitives.total(x, axes)


@_reduction("ReduceProd")
def reduce_prod(ctx: Context, x: Array, axes: Axes) -> Array:
    """prod(x) over `axes`. Integers wrap around."""
    if is_integer(ctx, x):
        return ctx.xp.prod(x, axis=axes, keepdims=True, dtype=_total_dtype(ctx, x))
    return ctx.primitives.product(x, axes)


@_reduction("ReduceMean")
def reduce_mean(ctx: Context, x: Array, axes: Axes) -> Array:
    """sum(x) / count over `axes`. For integers it is exact, and truncated toward zero."""
    return integer_mean(ctx, x, axes) if is_integer(ctx, x) else ctx.primitives.mean(x, axes)


@_reduction("ReduceMax")
def reduce_max(ctx: Context, x: Array, axes: Axes) -> Array:
    """max(x) over `axes`. NaN wins, and the maximum of nothing is the type's lowest value."""
    if ctx.type_of(x) == DataType.BOOL:
        return ctx.xp.any(x, axis=axes, keepdims=True)
    if not count_along(x, axes):
        lowest = int(narrowest_type(ctx, x).min) if is_integer(ctx, x) else -inf
        return _reduce_nothing(ctx, x, axes, lowest)
    return ctx.xp.max(x, axis=axes, keepdims=True)


@_reduction("ReduceMin")
def reduce_min(ctx: Context, x: Array, axes: Axes) -> Array:
    """min(x) over `axes`. NaN wins, and the minimum of nothing is the type's highest value."""
    if ctx.type_of(x) == DataType.BOOL:
        return ctx.xp.all(x, axis=axes, keepdims=True)
    if not count_along(x, axes):
        highest = int(narrowest_type(ctx, x).max) if is_integer(ctx, x) else inf
        return _reduce_nothing(ctx, x, axes, highest)
    return ctx.xp.min(x, axis=axes, keepdims=True)


@_reduction("ReduceSumSquare")
def reduce_sum_square(ctx: Context, x: Array, axes: Axes) -> Array:
    """sum(x ** 2) over `axes`."""
    return _sum(ctx, x * x, axes)


@_reduction("ReduceL1")
def reduce_l1(ctx: Context, x: Array, axes: Axes) -> Array:
    """sum(|x|) over `axes`."""
    return _sum(ctx, ctx.xp.abs(x), axes)


@_reduction("ReduceL2")
def reduce_l2(ctx: Context, x: Array, axes: Axes) -> Array:
    """sqrt(sum(x ** 2)) over `axes`. For integers it is exact, and rounded down."""
    return integer_norm(ctx, x, axes) if is_integer(ctx, x) else ctx.primitives.norm(x, axes, 2)


@_reduction("ReduceLogSum")
def reduce_log_sum(ctx: Context, x: Array, axes: Axes) -> Array:
    """log(sum(x)) over `axes`."""
    return through_floats(ctx, lambda real: ctx.primitives.log_total(real, axes), x)


@_reduction("ReduceLogSumExp")
def reduce_log_sum_exp(ctx: Context, x: Array, axes: Axes) -> Array:
    """log(sum(exp(x))) over `axes`, as max(x) + log(sum(exp(x - max(x))))."""

    def log_sum_exp(real: Array) -> Array:
        peak = reduce_max(ctx, real, axes)
        peak = ctx.xp.where(ctx.xp.isfinite(peak), peak, 0.0)
        return log_total_exp(ctx, real - peak, axes) + peak

    return through_floats(ctx, log_sum_exp, x)


def _sum(ctx: Context, x: Array, axes: Axes) -> Array:
    return ctx.xp.sum(x, axis=axes, keepdims=True, dtype=_total_dtype(ctx, x))


def _total_dtype(ctx: Context, x: Array) -> DType:
    """Left to themselves, libraries total integers in 64 bits, which a device may lack."""
    if not is_integer(ctx, x) or ctx.has(DataType.INT64):
        return None
    return ctx.dtype(DataType.INT32 if ctx.type_of(x).is_signed() else DataType.UINT32)


def _reduce_nothing(ctx: Context, x: Array, axes: Axes, identity: float) -> Array:
    zeros = ctx.xp.sum(x, axis=axes, keepdims=True, dtype=x.dtype)
    return zeros + ctx.asarray(identity, x.dtype)


@kernel("CumSum")
def cum_sum(ctx: Context, x: Array, axis: int, exclusive: bool, reverse: bool) -> Array:
    """y[i] = x[0] + ... + x[i] along `axis`.

    `exclusive` leaves out x[i] itself, and `reverse` starts from the other end.
    """
    return _accumulate(ctx, ctx.xp.cumulative_sum, x, axis, exclusive, reverse)


@kernel("CumProd")
def cum_prod(ctx: Context, x: Array, axis: int, exclusive: bool, reverse: bool) -> Array:
    """y[i] = x[0] * ... * x[i] along `axis`.

    `exclusive` leaves out x[i] itself, and `reverse` starts from the other end.
    """
    return _accumulate(ctx, ctx.xp.cumulative_prod, x, axis, exclusive, reverse)


def _accumulate(
    ctx: Context, running: Callable[..., Array], x: Array, axis: int, exclusive: bool, reverse: bool
) -> Array:
    xp, axis = ctx.xp, normalize_axis(axis, x.ndim)
    y = xp.flip(x, axis=axis) if reverse else x
    y = running(y, axis=axis, dtype=x.dtype, include_initial=exclusive)
    if exclusive:
        y = _first(y, x.shape[axis], axis)
    return xp.flip(y, axis=axis) if reverse else y


@kernel("LogCumSumExp")
def log_cum_sum_exp(ctx: Context, x: Array, axis: int) -> Array:
    """y[i] = log(exp(x[0]) + ... + exp(x[i])) along `axis`."""
    # No single shift suits every prefix. So each round doubles the span that an element covers,
    # by joining it with the span before it.
    xp, axis = ctx.xp, normalize_axis(axis, x.ndim)
    (size,), span = as_numbers([x.shape[axis]], "of elements to add up"), 1
    while span < size:
        nothing = xp.full_like(_first(x, span, axis), -xp.inf)
        x = xp.logaddexp(x, xp.concat([nothing, _first(x, size - span, axis)], axis=axis))
        span *= 2
    return x


def _first(x: Array, count: int, axis: int) -> Array:
    return x[(*(slice(None),) * axis, slice(count), ...)]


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
