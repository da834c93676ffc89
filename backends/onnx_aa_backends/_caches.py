"""Buffers in which key-value caches grow. Each cache is a view of a buffer's first rows."""

from __future__ import annotations

LEAST_BYTES = 2**17
"""A smaller cache is copied as fast as it is looked up."""


def with_room(length: int) -> int:
    """How many rows a new buffer gets. Over many tokens, each row is copied about five times."""
    return length + length // 4 + 16
