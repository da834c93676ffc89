"""The Reduce operators."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import TypeAlias

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array, DType
from onnx_aa.kernels._axes import normalize_axis
from onnx_aa.kernels._elementwise import is_integer, narrowest_type, through_floats
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels.math._integer_reductions import integer_mean, integer_norm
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
    return ctx.primitives.extreme(x, largest=True, axis=axes, keepdims=True)


@_reduction("ReduceMin")
def reduce_min(ctx: Context, x: Array, axes: Axes) -> Array:
    """min(x) over `axes`. NaN wins, and the minimum of nothing is the type's highest value."""
    if ctx.type_of(x) == DataType.BOOL:
        return ctx.xp.all(x, axis=axes, keepdims=True)
    if not count_along(x, axes):
        highest = int(narrowest_type(ctx, x).max) if is_integer(ctx, x) else inf
        return _reduce_nothing(ctx, x, axes, highest)
    return ctx.primitives.extreme(x, largest=False, axis=axes, keepdims=True)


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
