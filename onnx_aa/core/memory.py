"""Gets memory back: from caches that fill up, from freed tensors, and from dropped models."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import cache
from threading import Lock
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir

_LARGEST_REUSED_BLOCK = 2**25 - 2**16
"""Just under the 32 MiB up to which glibc adapts."""
OWNER = "onnx_aa.owner"
"""In a model's `meta`: its `TensorOwner`."""

mapped_files: WeakKeyDictionary[mmap.mmap, int] = WeakKeyDictionary()
"""The read-only maps that weights lie in, each with its address."""
after_release: list[Callable[[], object]] = []
"""What a library needs called before it lets go of the NumPy arrays that it has shared."""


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


def trim_heap() -> None:
    """Hand freed memory back to the system. glibc keeps all that lies below a block in use."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class TensorOwner:
    """Empties its tensors when it is dropped, which frees the weights at once.

    A graph's nodes and values refer to each other, so only the garbage collector frees them. It
    counts objects and not bytes, and may leave gigabytes lying. A model is in no such cycle, so it
    holds the owner, as does each of its copies.
    """

    def __init__(self, model: ir.Model) -> None:
        """Take the tensors of a model that was just loaded, and so shares them with no other."""
        self.tensors = list(constant_tensors(model))
        model.meta[OWNER] = self

    def __del__(self) -> None:
        for tensor in self.tensors:
            for slot in ("_raw", "_func", "_tensor"):  # onnx_ir has no public way to do this.
                if hasattr(tensor, slot):
                    delattr(tensor, slot)
        for let_go in after_release or ():  # Python sets it to None as it exits.
            let_go()


def constant_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """The initializers and the values of Constant nodes, those of subgraphs included."""
    for graph in model.graphs():
        values = [*graph.initializers.values(), *(v for node in graph for v in node.outputs)]
        yield from (value.const_value for value in values if value.const_value is not None)


T = TypeVar("T")


class LruCache(OrderedDict[Hashable, T]):
    """Keeps the `size` entries that were last found or put. Threads may share it."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size, self._lock = size, Lock()

    def find(self, key: Hashable) -> T | None:
        with self._lock:
            if (value := self.get(key)) is not None:
                self.move_to_end(key)
            return value

    def put(self, key: Hashable, value: T) -> T:
        with self._lock:
            self[key] = value
            if len(self) > self._size:
                self.popitem(last=False)
            return value
