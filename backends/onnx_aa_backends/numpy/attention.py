"""Attention in blocks that stay in the cache, with few passes over the scores."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.primitives.attention import as_bias, attention, both_masks, causal_mask
from onnx_aa_backends._overrides import override

_BLOCK = 2**17
"""How many scores are worked on at a time."""
_LEAST_ROWS = 256
"""Products with fewer rows spend too long on packing the keys and values."""
_MOST_KEYS = 2**15
"""BLAS adds the weights of more keys too roughly."""
_SAFE = 25.0
"""Up to this score, and down to the sum that its negative gives, exp needs no shift."""
_LEAST_TOTAL = np.exp(-_SAFE)
_NEGLIGIBLE = -64.0
"""Beside a weight of 1. Lesser ones lead to subnormal numbers, which are slow."""


@override(attention)
def numpy_attention(
    ctx: Context,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    scale: float,
    is_causal: bool = False,
) -> Array:
    (batch, heads, queries, _), (_, groups, keys, width) = q.shape, v.shape
    if q.dtype != np.float32 or not (q.size and v.size) or keys > _MOST_KEYS:
        return NotImplemented
    ctx.reserve((batch, heads, queries, keys), q.dtype)
    mask = both_masks(ctx, mask, causal_mask(ctx, q, k)) if is_causal else mask
    bias = None if mask is None else as_bias(ctx, mask, q)
    grouped = (batch, groups, heads // groups, queries)
    if bias is not None:
        bias = np.broadcast_to(bias, (batch, heads, queries, keys)).reshape(*grouped, keys)
    q, k, v = (q * scale).reshape(*grouped, -1), k.mT[:, :, None], v[:, :, None]
    y, ones = np.empty((*grouped, width), q.dtype), np.ones((keys, 1), q.dtype)
    is_narrow = True
    for block in _blocks(grouped, keys):
        shared = block[:2]
        for _ in range(2):
            weights = q[block] @ k[shared]
            if bias is not None:
                weights += bias[block]
            is_narrow = is_narrow and weights.max() <= _SAFE
            if is_narrow:
                np.exp(weights, out=weights)
            elif not _shifted_exp(weights):
                return NotImplemented
            totals = weights @ ones
            if totals.min() >= _LEAST_TOTAL:
                break
            is_narrow = False
        np.divide(weights @ v[shared], totals, out=y[block])
    # Weights that do not sum to 1 yet may overflow with large values.
    return y.reshape(batch, heads, queries, width) if np.isfinite(y).all() else NotImplemented


def _shifted_exp(scores: HostArray) -> bool:
    """In place, with 1 for each row's maximum. False if one of those is not finite."""
    peaks = scores.max(-1, keepdims=True)
    scores -= peaks
    np.exp(scores.clip(_NEGLIGIBLE, 0, out=scores), out=scores)
    scores -= np.exp(np.float32(_NEGLIGIBLE))  # What is hidden weighs exactly 0.
    return bool(np.isfinite(peaks).all())


def _blocks(grouped: tuple[int, ...], keys: int) -> Iterator[tuple[Any, ...]]:
    """Indices into [batch, groups, heads of a group, queries], each for about a block of scores."""
    batch, groups, each, queries = grouped
    rows = max(_BLOCK // (each * keys), _LEAST_ROWS)
    group_run = max(_BLOCK // (each * queries * keys), 1)
    item_run = max(group_run // groups, 1)
    for item in range(0, batch, item_run):
        for group in range(0, groups, group_run):
            for row in range(0, queries, rows):
                items, some = slice(item, item + item_run), slice(group, group + group_run)
                yield items, some, slice(None), slice(row, row + rows)
