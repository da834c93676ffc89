"""Brings a library's namespace up to the standard, so that no kernel need know its gaps.

One gap is a sum that drifts. NumPy adds one element at a time off the contiguous axis, and in every
running sum, so a float32 total stops growing at 2**24 times its terms. Here a long axis is added in
short runs, then their totals, and so on.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onnx_aa.core.value_types import Array, DType


def amended(xp: Any, **members: Any) -> Any:
    """A namespace like `xp`, with these members in place of its own."""
    namespace = ModuleType(xp.__name__)

    def borrow(name: str) -> Any:
        return vars(namespace).setdefault(name, getattr(xp, name))

    vars(namespace).update(members, __getattr__=borrow)
    return namespace


def keeping_nan(xp: Any, reduce: Any, x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    """`xp.max` or `xp.min` in which NaN wins, as the standard says."""
    y = reduce(x, axis=axis, keepdims=keepdims)
    if xp.isdtype(x.dtype, ("bool", "integral")):
        return y
    return xp.where(xp.any(xp.isnan(x), axis=axis, keepdims=keepdims), xp.full_like(y, np.nan), y)


def with_nan_extremes(xp: Any) -> Any:
    """A namespace like `xp`, for a library whose `max` and `min` may drop NaN."""
    return amended(xp, max=partial(keeping_nan, xp, xp.max), min=partial(keeping_nan, xp, xp.min))


_SHORT = 128
"""A sum of this many terms is left to the library."""
_RUN = 64
"""How many terms of a longer one are added one after another."""
_FLOATS = ("real floating", "complex floating")

_namespaces: dict[int, ModuleType] = {}
"""By the `id` of the namespace that each stands for, and keeps alive."""


def with_steady_sums(xp: Any) -> Any:
    """A namespace like `xp`, with our `sum`, `mean`, `var`, `std` and `cumulative_sum`."""
    if id(xp) not in _namespaces:
        steady = amended(
            xp,
            sum=partial(_sum, xp),
            mean=partial(_mean, xp),
            var=partial(_var, xp),
            std=lambda *args, **options: xp.sqrt(_var(xp, *args, **options)),
            cumulative_sum=partial(_cumulative_sum, xp),
        )
        _namespaces[id(xp)] = _namespaces[id(steady)] = steady
    return _namespaces[id(xp)]


def _sum(
    xp: Any, x: Array, /, axis: Any = None, dtype: DType = None, keepdims: bool = False, **more: Any
) -> Array:
    if type(x) is np.ndarray and axis in (-1, (x.ndim - 1,)) and x.flags.c_contiguous:
        return np.add.reduce(x, axis, dtype, keepdims=keepdims, **more)  # The commonest sum.
    axes = () if more else _drifting_axes(xp, x, axis, dtype)
    if not axes:
        return xp.sum(x, axis=axis, dtype=dtype, keepdims=keepdims, **more)
    for each in axes:
        x = _sum_in_runs(xp, x, each, dtype)
    return x if keepdims else xp.squeeze(x, axis=axes)


def _mean(xp: Any, x: Array, /, axis: Any = None, keepdims: bool = False, **more: Any) -> Array:
    axes = () if more else _drifting_axes(xp, x, axis)
    if not axes:
        return xp.mean(x, axis=axis, keepdims=keepdims, **more)
    return _sum(xp, x, axes, keepdims=keepdims) / _count(x, axes)


def _var(
    xp: Any,
    x: Array,
    /,
    axis: Any = None,
    correction: float = 0,
    keepdims: bool = False,
    **more: Any,
) -> Array:
    axes = () if more else _drifting_axes(xp, x, axis)
    if not axes:
        return xp.var(x, axis=axis, correction=correction, keepdims=keepdims, **more)
    distances = xp.abs(x - _mean(xp, x, axes, keepdims=True))
    return _sum(xp, distances**2, axes, keepdims=keepdims) / max(_count(x, axes) - correction, 0)


def _cumulative_sum(
    xp: Any,
    x: Array,
    /,
    *,
    axis: int | None = None,
    dtype: DType = None,
    include_initial: bool = False,
) -> Array:
    along = 0 if axis is None and x.ndim == 1 else axis
    if along is not None and _is_rounded(xp, x, dtype):
        along = normalize_axis_index(along, x.ndim)
        if x.shape[along] > _SHORT:
            return _accumulate_in_runs(xp, x, along, dtype, include_initial)
    return xp.cumulative_sum(x, axis=axis, dtype=dtype, include_initial=include_initial)


def _drifting_axes(xp: Any, x: Array, axis: Any, dtype: DType = None) -> Sequence[int]:
    """The axes of a sum, or none if the library may be left to it."""
    if not _is_rounded(xp, x, dtype):
        return ()
    rank = x.ndim
    given = range(rank) if axis is None else axis if isinstance(axis, tuple | list) else (axis,)
    axes = sorted([normalize_axis_index(each, rank) for each in given])
    count = _count(x, axes)
    if count <= _SHORT or len(set(axes)) < len(axes):  # The library refuses a repeated axis.
        return ()
    # NumPy adds contiguous rows in pairs.
    if isinstance(x, np.ndarray) and x.flags.c_contiguous and count == prod(x.shape[axes[0] :]):
        return ()
    return tuple(axes)


def _is_rounded(xp: Any, x: Array, dtype: DType) -> bool:
    """Whether there are enough terms to matter, and they are added as floats."""
    if (getattr(x, "size", None) or 0) <= _SHORT:
        return False
    if isinstance(x, np.ndarray):  # `isdtype` is slow, and refuses the types of ml_dtypes.
        return (x.dtype if dtype is None else np.dtype(dtype)).kind in "fc"
    return bool(xp.isdtype(x.dtype if dtype is None else dtype, _FLOATS))


def _count(x: Array, axes: Sequence[int]) -> int:
    return int(prod([x.shape[axis] for axis in axes]))


def _sum_in_runs(xp: Any, x: Array, axis: int, dtype: DType) -> Array:
    """The sum along one axis, which is kept."""
    size = x.shape[axis]
    is_row = isinstance(x, np.ndarray) and x.strides[axis] == x.itemsize and axis == x.ndim - 1
    if size <= _SHORT or is_row:
        return xp.sum(x, axis=axis, dtype=dtype, keepdims=True)
    # A run takes terms that lie far apart, which leaves the library long loops over neighbours.
    terms = min(_RUN, size // 8)
    whole = size - size % terms
    runs = _split(xp, _span(x, axis, 0, whole), axis, terms, whole // terms)
    total = _sum_in_runs(xp, xp.sum(runs, axis=axis, dtype=dtype), axis, dtype)
    if whole == size:
        return total
    return total + xp.sum(_span(x, axis, whole, size), axis=axis, dtype=dtype, keepdims=True)


def _accumulate_in_runs(xp: Any, x: Array, axis: int, dtype: DType, include_initial: bool) -> Array:
    size = x.shape[axis] + include_initial
    count = -(-size // _RUN)
    before, after = (
        xp.zeros_like(_span(x, axis, 0, width)) for width in (include_initial, -size % _RUN)
    )
    padded = xp.concat([before, x, after], axis=axis)
    y = xp.cumulative_sum(_split(xp, padded, axis, count, _RUN), axis=axis + 1, dtype=dtype)
    totals = _span(_span(y, axis, 0, count - 1), axis + 1, _RUN - 1, _RUN)
    y += _cumulative_sum(xp, totals, axis=axis, include_initial=True)
    return _span(xp.reshape(y, padded.shape), axis, 0, size)


def _span(x: Array, axis: int, start: int, stop: int) -> Array:
    return x[(*(slice(None),) * axis, slice(start, int(stop)), ...)]


def _split(xp: Any, x: Array, axis: int, outer: int, inner: int) -> Array:
    return xp.reshape(x, (*x.shape[:axis], outer, inner, *x.shape[axis + 1 :]))
