"""Selection of the largest or smallest elements."""

from __future__ import annotations

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import Array


@primitive
def top_k(ctx: Context, x: Array, k: int, *, largest: bool) -> Array:
    """The indices of the k most extreme elements along the last axis, the most extreme first.

    Ties give the lower index first, and NaN is larger than everything else.
    """
    return ctx.xp.argsort(x, axis=-1, descending=largest, stable=True)[..., :k]
