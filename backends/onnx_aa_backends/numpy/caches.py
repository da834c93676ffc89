"""Key-value caches that grow in place. They share their rows, and so are read-only."""

from __future__ import annotations

import weakref
from threading import Lock

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array, HostArray, read_only
from onnx_aa.primitives.attention import extend_cache
from onnx_aa_backends._caches import LEAST_BYTES, with_room
from onnx_aa_backends._overrides import override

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
    if past.nbytes < LEAST_BYTES or past.dtype != new.dtype:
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
