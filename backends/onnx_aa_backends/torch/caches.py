"""Key-value caches that grow without being copied, on a CPU.

Each is a lazy copy of its buffer: torch gives it memory of its own as soon as anyone writes to it.
Pickling a tensor writes its whole buffer, so a buffer changes only while no cache shows it. Two
take turns: the next cache goes into that of the cache before last, which lacks only a few rows.
"""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch.utils.dlpack import from_dlpack

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.attention import extend_cache
from onnx_aa_backends._caches import LEAST_BYTES, with_room
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch._private import data_address, is_lazy_copy
from onnx_aa_backends.torch.modes import is_plain_inference


class _Buffer(NamedTuple):
    tensor: Array
    alias: Array
    """The same memory, which can be written without torch making a copy."""
    length: int


_buffers: WeakKeyDictionary[Any, _Buffer] = WeakKeyDictionary()
"""By each cache's storage. The first continuation takes the entry, so no two share a spare."""
_spares: WeakKeyDictionary[Any, tuple[_Buffer, ref[Any]]] = WeakKeyDictionary()
"""By each cache's storage: the buffer of the cache that it continues, and that one's storage."""


@override(extend_cache)
def torch_extend_cache(ctx: Context, past: Array, new: Array) -> Array:
    if not (
        is_lazy_copy and past.is_cpu and past.dtype is new.dtype and is_plain_inference([past, new])
    ):
        return NotImplemented
    if past.nbytes < LEAST_BYTES:
        return NotImplemented
    middle, length = past.shape[2], past.shape[2] + new.shape[2]
    storage = past.untyped_storage()
    own = _buffers.pop(storage, None) if is_lazy_copy(past) else None
    own = own if own and _is_whole(past, own) else None
    spare, shown_by = _spares.pop(storage, (None, lambda: None))
    with torch.inference_mode(False), torch.no_grad():
        if not (own and spare) or shown_by() is not None or spare.tensor.shape[2] < length:
            tensor = past.new_zeros((*past.shape[:2], with_room(length), past.shape[3]))
            spare = _Buffer(tensor, from_dlpack(tensor), 0)
        spare.alias[:, :, spare.length : middle] = past[:, :, spare.length :]
        spare.alias[:, :, middle:length] = new
        cache = _private.lazy_copy(spare.tensor)[:, :, :length]
    _buffers[cache.untyped_storage()] = spare._replace(length=length)
    if own:
        _spares[cache.untyped_storage()] = own, ref(storage)
    return cache


def _is_whole(past: Array, buffer: _Buffer) -> bool:
    """Whether it is a view of all the buffer's filled rows, to which nothing was written."""
    rows = buffer.alias[:, :, : buffer.length]
    is_alike = (past.dtype, past.shape, past.stride()) == (rows.dtype, rows.shape, rows.stride())
    return bool(is_alike and not past.storage_offset() and data_address(past) == data_address(rows))
