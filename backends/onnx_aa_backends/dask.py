"""Dask arrays. A run builds a graph, and computes only what decides a shape or a branch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import array_api_compat.dask.array
import dask.array
import numpy as np

from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import Error
from onnx_aa.core.namespaces import amended
from onnx_aa.core.value_types import Array, HostArray

da: Any = dask.array
_xp: Any = array_api_compat.dask.array


def start(device: Any) -> Backend:
    if device not in (None, "cpu"):
        raise ValueError('Dask has only "cpu"')
    return Backend.from_namespace(
        "dask",
        _NAMESPACE,
        upload=lambda array: _wrapped(np.array(array)),
        upload_constant=_wrapped,
        download=lambda x: np.asarray(x.compute()),
        release=lambda x, borrowed: x.copy(),
        lacks=frozenset({"Det", "Inverse"}),
        is_traced=lambda x: True,
        computes_when_read=True,
        refuse_later=_refuse_later,
    )


def _wrapped(array: HostArray) -> Array:
    return da.from_array(array, chunks=-1, name=False)  # A name would be a hash of all its bytes.


def _refuse_later(x: Array, is_faulty: Array, error: Error) -> Array:
    def checked(block: HostArray, flag: HostArray) -> HostArray:
        if flag:
            raise error
        return block

    return da.map_blocks(checked, x, is_faulty, meta=x._meta)


def _take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    axis %= x.ndim
    others = np.broadcast_shapes(
        *((*a.shape[:axis], 1, *a.shape[axis + 1 :]) for a in (x, indices))
    )
    x, indices = (
        _xp.broadcast_to(a, (*others[:axis], a.shape[axis], *others[axis + 1 :]))
        for a in (x, indices)
    )
    return _by_blocks(np.take_along_axis, x, indices, range(x.ndim), axis)


def _take(x: Array, indices: Array, /, *, axis: int | None = None) -> Array:
    axis = (axis or 0) % x.ndim
    return _by_blocks(np.take, x, indices, [axis], axis)


def _by_blocks(
    take: Callable[..., Any], x: Array, indices: Array, spanned: Iterable[int], axis: int
) -> Array:
    """Each block gets the whole of `axis`. The indices lie along the `spanned` axes."""
    axes = tuple(range(x.ndim))
    whole = tuple(x.ndim if each == axis else each for each in axes)
    return da.blockwise(
        take, axes, x, whole, indices, tuple(spanned), concatenate=True, axis=axis, meta=x._meta
    )


def _reshape(x: Array, shape: tuple[int, ...], *, copy: bool | None = None) -> Array:
    """Dask only merges or splits axes, so any other change goes by way of one."""
    try:
        return x.reshape(shape)
    except NotImplementedError:
        return x.reshape(-1).reshape(shape)


def _unless_empty(name: str) -> Callable[..., Array]:
    """Dask refuses the extremes of an array with no rows."""

    def reduce(x: Array, **options: Any) -> Array:
        if x.size:
            return getattr(_xp, name)(x, **options)
        return _wrapped(getattr(np, name)(np.empty(x.shape, x.dtype), **options))

    return reduce


def _nonzero(x: Array) -> tuple[Array, ...]:
    return tuple(indices.compute_chunk_sizes() for indices in da.nonzero(x))


_NAMESPACE = amended(
    _xp,
    take=_take,
    take_along_axis=_take_along_axis,
    reshape=_reshape,
    nonzero=_nonzero,
    **{name: _unless_empty(name) for name in ("max", "min", "argmax", "argmin")},
)
