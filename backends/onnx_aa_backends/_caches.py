"""Buffers in which key-value caches grow. Each cache is a view of a buffer's first rows."""

from __future__ import annotations

from threading import Lock

from onnx_aa.core.value_types import Array

LEAST_BYTES = 2**17
"""A smaller cache is copied as fast as it is looked up."""

_lock = Lock()


def with_room(length: int) -> int:
    """How many rows a new buffer gets. Over many tokens, each row is copied about five times."""
    return length + length // 4 + 16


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
