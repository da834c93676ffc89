"""Finds values among a fixed list of keys."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import NUMPY_DTYPES, Array, DType, HostArray

Finder = Callable[[Array], Array]


def finder(ctx: Context, keys: HostArray, dtype: DType) -> Finder:
    """A function that gives each element's position among the keys, or else their number.

    The last of equal keys counts, and NaN finds NaN. It holds tables: keep it with `ctx.once`.
    """
    if keys.dtype == object:
        return _string_finder(keys)
    xp, absent = ctx.xp, len(keys)
    with np.errstate(over="ignore"):
        held = keys.astype(NUMPY_DTYPES[ctx.type_of(ctx.asarray([], dtype))])
    # No input can equal an integer that its dtype cannot hold.
    usable = ~np.isnan(held) if held.dtype.kind == "f" else held == keys
    candidates = np.flatnonzero(usable)[::-1]
    distinct, first = np.unique(held[candidates], return_index=True)
    ordered = ctx.asarray(distinct, dtype)
    # Whatever sorts past the last key meets a spare entry.
    padded = ctx.asarray(np.append(distinct, held.dtype.type(0)), dtype)
    positions = ctx.asarray(np.append(candidates[first], absent))
    nans = np.flatnonzero(np.isnan(held))

    def find(x: Array) -> Array:
        flat = xp.reshape(x, (-1,))
        slots = xp.astype(xp.searchsorted(ordered, flat), ctx.index_dtype, copy=False)
        is_key = ctx.primitives.take(padded, slots, axis=0) == flat
        found = xp.where(is_key, ctx.primitives.take(positions, slots, axis=0), absent)
        if nans.size:
            found = xp.where(xp.isnan(flat), int(nans[-1]), found)
        return xp.reshape(found, x.shape)

    return find


def _string_finder(keys: HostArray) -> Finder:
    positions = {key: position for position, key in enumerate(keys)}

    def find(x: HostArray) -> HostArray:
        found = [positions.get(text, len(keys)) for text in x.flat]
        return np.array(found, dtype=np.int64).reshape(x.shape)

    return find
