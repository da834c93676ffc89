"""Attention in small blocks of scores, and key-value caches that grow in place."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from threading import Lock
from typing import Any

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array, HostArray, read_only
from onnx_aa.primitives.attention import as_bias, attention, both_masks, causal_mask, extend_cache
from onnx_aa.tuned.attention import LEAST_CACHE_BYTES, with_room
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


_lock = Lock()
_fillings: dict[int, Filling] = {}
"""By the `id` of each buffer."""


class Filling:
    """How far a buffer is filled. Rows are written once, so no view ever sees a change."""

    def __init__(self, length: int) -> None:
        self._length = length

    def append(self, buffer: Array, past: Array, new: Array) -> bool:
        """Write after `past`, a view from the buffer's start, unless another run has done so."""
        start = past.shape[2]
        stop = start + new.shape[2]
        if past.shape != (*buffer.shape[:2], start, buffer.shape[3]) or stop > buffer.shape[2]:
            return False
        with _lock:
            if start != self._length:
                return False
            self._length = stop
        buffer[:, :, start:stop] = new
        return True


@override(extend_cache)
def numpy_extend_cache(ctx: Context, past: Array, new: Array) -> Array:
    """The caches share their rows, and so are read-only."""
    if past.nbytes < LEAST_CACHE_BYTES or past.dtype != new.dtype:
        return NotImplemented
    length, buffer = past.shape[2] + new.shape[2], past.base
    if not (is_growing_cache(past) and _fillings[id(buffer)].append(buffer, past, new)):
        buffer = np.zeros((*past.shape[:2], with_room(length), past.shape[3]), past.dtype)
        np.concatenate([past, new], 2, out=buffer[:, :, :length])
        _fillings[id(buffer)] = Filling(length)
        weakref.finalize(buffer, _fillings.pop, id(buffer), None)
    return read_only(buffer[:, :, :length])


def is_growing_cache(x: HostArray) -> bool:
    """Whether it is a read-only view of a buffer's first rows."""
    buffer: Array = x.base
    return (
        id(buffer) in _fillings
        and not x.flags.writeable
        and (x.dtype, x.strides) == (buffer.dtype, buffer.strides)
        and x.ctypes.data == buffer.ctypes.data
    )
