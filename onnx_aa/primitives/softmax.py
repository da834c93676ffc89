"""Softmax and its logarithm. A row without any finite value, or with +inf, gives NaN."""

from __future__ import annotations

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.matmul import widen


@primitive
def softmax(ctx: Context, x: Array, *, axis: int) -> Array:
    """Scale exp(x) to sum to one along `axis`, keeping the dtype."""
    xp = ctx.xp
    if x.shape[axis] == 0:  # An empty axis has no maximum.
        return x
    wide = widen(ctx, x)
    weights = xp.exp(wide - xp.max(wide, axis=axis, keepdims=True))
    return xp.astype(weights / xp.sum(weights, axis=axis, keepdims=True), x.dtype, copy=False)


@primitive
def log_softmax(ctx: Context, x: Array, *, axis: int) -> Array:
    """log(softmax(x)), keeping the dtype. Results near zero keep their digits.

    The libraries' own functions round those results to zero, so none of them stands in for this.
    """
    xp = ctx.xp
    if x.shape[axis] == 0:
        return x
    wide = widen(ctx, x)
    shifted = wide - xp.max(wide, axis=axis, keepdims=True)
    # A maximum adds exactly 1 to the sum, which would swallow small terms. It is counted apart.
    ones = xp.astype(shifted == 0, shifted.dtype)
    small = xp.sum(xp.exp(shifted) - ones, axis=axis, keepdims=True)
    ties = xp.sum(ones, axis=axis, keepdims=True) - 1.0
    return xp.astype(shifted - xp.log1p(small + ties), x.dtype, copy=False)
