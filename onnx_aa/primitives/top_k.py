"""Selection of the largest or smallest elements."""

from __future__ import annotations

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.symbols import (
    has_symbols,
)
from onnx_aa.core.value_types import Array


@primitive
def top_k(ctx: Context, x: Array, k: int, *, largest: bool) -> Array:
    """The indices of the k most extreme elements along the last axis, the most extreme first.

    Ties give the lower index first, and NaN is larger than everything else.
    """
    order = ctx.xp.argsort(x, axis=-1, descending=largest, stable=True)
    if has_symbols((k, x.shape[-1])):  # A slice would have the smaller of the two as its size.
        return ctx.primitives.take(order, ctx.xp.arange(k, device=ctx.device), axis=-1)
    return order[..., :k]
