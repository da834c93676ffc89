"""Running sums and products along an axis."""

from __future__ import annotations

from collections.abc import Callable

from onnx_aa.core.context import Context
from onnx_aa.core.symbols import (
    as_numbers,
)
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._axes import normalize_axis
from onnx_aa.kernels._kernel import kernel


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
