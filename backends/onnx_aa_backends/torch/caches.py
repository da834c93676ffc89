"""Key-value caches that grow in place, on a CPU.

Each is a lazy copy of its buffer: torch gives it memory of its own as soon as anyone writes to it.
New rows go in through an alias that torch does not know of, where no earlier cache can see them.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.dlpack import from_dlpack

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.attention import extend_cache
from onnx_aa_backends._caches import LEAST_BYTES, Filling, with_room
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch.modes import is_plain_inference

_is_lazy: Any = getattr(torch._C, "_is_cow_tensor", None)
_buffers: WeakKeyDictionary[Any, tuple[Array, Array, Filling]] = WeakKeyDictionary()
"""By each cache's storage: its buffer, the alias, and how far they are filled."""


@override(extend_cache)
def torch_extend_cache(ctx: Context, past: Array, new: Array) -> Array:
    if not (
        _is_lazy and past.is_cpu and past.dtype is new.dtype and is_plain_inference([past, new])
    ):
        return NotImplemented
    if past.nbytes < LEAST_BYTES:
        return NotImplemented
    length = past.shape[2] + new.shape[2]
    found = _buffers.get(past.untyped_storage()) if _is_lazy(past) else None
    with torch.inference_mode(False), torch.no_grad():
        if not (found and _starts(past, found[0]) and found[2].append(found[1], past, new)):
            buffer = past.new_zeros((*past.shape[:2], with_room(length), past.shape[3]))
            alias = from_dlpack(buffer)
            alias[:, :, : past.shape[2]], alias[:, :, past.shape[2] : length] = past, new
            found = buffer, alias, Filling(length)
        cache = found[0]._lazy_clone()[:, :, :length]
    _buffers[cache.untyped_storage()] = found
    return cache


def _starts(past: Array, buffer: Array) -> bool:
    """Whether it is a view of the buffer's first rows, to which nothing was written."""
    is_alike = past.dtype is buffer.dtype and past.stride() == buffer.stride()
    address = torch._C._data_address  # type: ignore[attr-defined]
    return bool(is_alike and not past.storage_offset() and address(past) == address(buffer))
