"""The Reduce operators."""

from __future__ import annotations

from collections.abc import Callable
from math import inf, prod
from typing import TypeAlias

from onnx_ir import DataType

from onnx_aa.context import Context
from onnx_aa.kernels._axes import normalize_axis
from onnx_aa.kernels._elementwise import is_integer, narrowest_type, through_floats
from onnx_aa.kernels._integers import truncated_quotient
from onnx_aa.kernels._kernel import kernel
from onnx_aa.value_types import Array, DType

Axes: TypeAlias = tuple[int, ...]
Reduction: TypeAlias = Callable[[Context, Array, Axes, bool], Array]


def _reduction(op_type: str) -> Callable[[Reduction], Reduction]:
    """Register a function of at least one axis, each counted from the front, and `keepdims`."""

    def register(function: Reduction) -> Reduction:
        @kernel(op_type)
        def reduce(
            ctx: Context,
            data: Array,
            keepdims: bool,
            axes: tuple[int, ...] = (),
            noop_with_empty_axes: bool = False,
        ) -> Array:
            if axes:  # A repeated axis counts once, as in onnxruntime.
                distinct = {normalize_axis(axis, data.ndim) for axis in axes}
                return function(ctx, data, tuple(sorted(distinct)), keepdims)
            if data.ndim and not noop_with_empty_axes:
                return function(ctx, data, tuple(range(data.ndim)), keepdims)
            # Each element is reduced alone, so steps such as squaring still apply.
            return function(ctx, ctx.xp.expand_dims(data, axis=0), (0,), False)

        return function

    return register


@_reduction("ReduceSum")
def reduce_sum(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    return ctx.xp.sum(x, axis=axes, keepdims=keepdims, dtype=_total_dtype(ctx, x))


@_reduction("ReduceProd")
def reduce_prod(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    return ctx.xp.prod(x, axis=axes, keepdims=keepdims, dtype=_total_dtype(ctx, x))


@_reduction("ReduceMean")
def reduce_mean(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    total = reduce_sum(ctx, x, axes, keepdims)
    count = max(_count(x, axes), 1)  # The mean of nothing is 0, as in onnxruntime.
    if is_integer(ctx, x):
        return truncated_quotient(ctx, total, ctx.asarray(count, total.dtype))
    return total / count


@_reduction("ReduceMax")
def reduce_max(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    if ctx.type_of(x) == DataType.BOOL:
        return ctx.xp.any(x, axis=axes, keepdims=keepdims)
    if not _count(x, axes):
        lowest = int(narrowest_type(ctx, x).min) if is_integer(ctx, x) else -inf
        return _reduce_nothing(ctx, x, axes, keepdims, lowest)
    return ctx.primitives.extreme(x, largest=True, axis=axes, keepdims=keepdims)


@_reduction("ReduceMin")
def reduce_min(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    if ctx.type_of(x) == DataType.BOOL:
        return ctx.xp.all(x, axis=axes, keepdims=keepdims)
    if not _count(x, axes):
        highest = int(narrowest_type(ctx, x).max) if is_integer(ctx, x) else inf
        return _reduce_nothing(ctx, x, axes, keepdims, highest)
    return ctx.primitives.extreme(x, largest=False, axis=axes, keepdims=keepdims)


@_reduction("ReduceSumSquare")
def reduce_sum_square(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    return reduce_sum(ctx, x * x, axes, keepdims)


@_reduction("ReduceL1")
def reduce_l1(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    return reduce_sum(ctx, ctx.xp.abs(x), axes, keepdims)


@_reduction("ReduceL2")
def reduce_l2(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    def norm(real: Array) -> Array:
        return _flat_at_zero(ctx, ctx.xp.sqrt, reduce_sum_square(ctx, real, axes, keepdims), 0.0)

    return through_floats(ctx, norm, x)


@_reduction("ReduceLogSum")
def reduce_log_sum(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    def log_sum(real: Array) -> Array:
        return _flat_at_zero(ctx, ctx.xp.log, reduce_sum(ctx, real, axes, keepdims), -inf)

    return through_floats(ctx, log_sum, x)


@_reduction("ReduceLogSumExp")
def reduce_log_sum_exp(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    xp = ctx.xp

    def log_sum_exp(real: Array) -> Array:
        peak = reduce_max(ctx, real, axes, True)
        peak = xp.where(xp.isfinite(peak), peak, 0.0)
        y = reduce_log_sum(ctx, xp.exp(real - peak), axes, keepdims)
        return y + xp.reshape(peak, y.shape)

    return through_floats(ctx, log_sum_exp, x)


def _total_dtype(ctx: Context, x: Array) -> DType:
    """Left to themselves, libraries total integers in 64 bits, which a device may lack."""
    if not is_integer(ctx, x) or ctx.has(DataType.INT64):
        return None
    return ctx.dtype(DataType.INT32 if ctx.type_of(x).is_signed() else DataType.UINT32)


def _count(x: Array, axes: Axes) -> int:
    shape = x.shape
    return int(prod([shape[axis] for axis in axes]))


def _reduce_nothing(ctx: Context, x: Array, axes: Axes, keepdims: bool, identity: float) -> Array:
    zeros = ctx.xp.sum(x, axis=axes, keepdims=keepdims, dtype=x.dtype)
    return zeros + ctx.asarray(identity, x.dtype)


def _flat_at_zero(
    ctx: Context, function: Callable[[Array], Array], x: Array, at_zero: float
) -> Array:
    """`function(x)`, with a gradient of 0 in place of its infinite one at zero."""
    is_zero = x == 0
    return ctx.xp.where(is_zero, at_zero, function(ctx.xp.where(is_zero, 1.0, x)))
