"""Gets memory back: that of freed tensors for the next run, and that of dropped models."""

from __future__ import annotations

import gc
import mmap
import sys
from contextlib import suppress
from functools import cache
from typing import ClassVar
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir

_LARGEST_REUSED_BLOCK = 2**25 - 2**16
"""Just under the 32 MiB up to which glibc adapts."""
_OBJECT = 32
"""The bytes of a small Python object."""
_WORTH_COLLECTING = 2**24
"""With torch or JAX imported, a collection takes tenths of a second. Less may lie meanwhile."""

mapped_files: WeakKeyDictionary[mmap.mmap, int] = WeakKeyDictionary()
"""The read-only maps that weights lie in, each with its address."""


def release_pages(address: int, size: int) -> None:
    """Let go of a weight that is now held in another form, if its file can supply it again."""
    for reference in mapped_files.keyrefs():  # A list, as other threads may load models.
        mapped = reference()
        if mapped is not None and 0 <= (offset := address - mapped_files[mapped]) < len(mapped):
            with suppress(AttributeError, OSError):  # Windows has no such call.
                mapped.madvise(mmap.MADV_DONTNEED, offset - offset % mmap.PAGESIZE, size)


@cache
def keep_freed_memory() -> None:
    """Allocate and free one large block, without touching it.

    glibc hands freed memory back to the system, at the price of a page fault for every 4 KiB that
    the next run writes, until it has seen a block this large freed. That can cost more than the
    arithmetic. See "dynamic mmap threshold" in mallopt(3); a user's own settings switch it off.
    """
    np.empty(_LARGEST_REUSED_BLOCK, dtype=np.uint8)


class HoldsWeights:
    """Frees its weights when it is dropped.

    A graph's nodes and values refer to each other, so only the garbage collector frees them. It
    counts objects and not bytes, and may leave gigabytes lying.
    """

    _weight_bytes = 0
    _uncollected: ClassVar[int] = 0

    def __del__(self) -> None:
        HoldsWeights._uncollected += self._weight_bytes
        if HoldsWeights._uncollected >= _WORTH_COLLECTING and not sys.is_finalizing():
            HoldsWeights._uncollected = 0
            vars(self).clear()
            gc.collect()


def stored_bytes(model: ir.Model) -> int:
    """About what a model's constants and lists of attributes take."""
    total = 0
    for graph in model.graphs():
        values = [*graph.initializers.values(), *(v for node in graph for v in node.outputs)]
        tensors = (value.const_value for value in values if value.const_value is not None)
        total += sum(tensor.size * _item_bytes(tensor) for tensor in tensors)
        attributes = (attribute.value for node in graph for attribute in node.attributes.values())
        total += sum(
            _OBJECT * len(value) for value in attributes if isinstance(value, list | tuple)
        )
    return total


def _item_bytes(tensor: ir.TensorProtocol) -> int:
    return _OBJECT if tensor.dtype == ir.DataType.STRING else tensor.dtype.numpy().itemsize
