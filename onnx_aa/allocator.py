"""Lets the C allocator reuse the memory of freed tensors."""

from __future__ import annotations

from functools import cache

import numpy as np

_LARGEST_REUSED_BLOCK = 2**25 - 2**16
"""Just under the 32 MiB up to which glibc adapts."""


@cache
def keep_freed_memory() -> None:
    """Allocate and free one large block, without touching it.

    glibc hands freed memory back to the system, at the price of a page fault for every 4 KiB that
    the next run writes, until it has seen a block this large freed. That can cost more than the
    arithmetic. See "dynamic mmap threshold" in mallopt(3); a user's own settings switch it off.
    """
    np.empty(_LARGEST_REUSED_BLOCK, dtype=np.uint8)
