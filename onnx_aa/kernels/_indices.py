"""Checks on indices, which some libraries would silently clamp or drop."""

from __future__ import annotations

import numpy as np

from onnx_aa.context import Context
from onnx_aa.errors import InvalidArgumentError
from onnx_aa.value_types import Array


def check_indices(ctx: Context, indices: Array, size: int, *, negative: bool = True) -> None:
    """Refuse indices outside an axis of this size, wherever their values may be read."""
    if 0 in indices.shape:
        return
    if size == 0:
        raise InvalidArgumentError(
            f"indices of shape {list(indices.shape)} point into an axis of size 0, which has no "
            "elements. Give it some, or give no indices."
        )
    if not ctx.may_check(indices):
        return
    # On the host, because under `jit` even arithmetic on constants has no value.
    values = indices if type(indices) is np.ndarray else ctx.to_host(indices)
    low, high = (values.min(), values.max()) if values.size > 1 else (values.item(),) * 2
    first = -size if negative else 0
    if low < first or high >= size:
        raise InvalidArgumentError(
            f"index {low if low < first else high} is out of range for an axis of size {size}. "
            f"Give indices from {first} to {size - 1}."
        )


def normalize_indices(ctx: Context, indices: Array, size: int) -> Array:
    """Check indices, and count them from the front in `ctx.index_dtype`."""
    check_indices(ctx, indices, size)
    indices = ctx.xp.astype(indices, ctx.index_dtype, copy=False)
    return ctx.xp.where(indices < 0, indices + size, indices)
