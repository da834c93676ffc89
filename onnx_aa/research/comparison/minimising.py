"""Delta debugging: takes items away from a list for as long as it still has some property."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def minimise(items: Sequence[T], holds: Callable[[list[T]], bool]) -> list[T]:
    """Leave out ever shorter stretches, the last first, until no one item can go."""
    kept, length = list(items), len(items)
    while kept:
        length = (min(length, len(kept)) + 1) // 2
        before = len(kept)
        for start in reversed(range(0, before, length)):
            if holds(fewer := kept[:start] + kept[start + length :]):
                kept = fewer
        if length == 1 and len(kept) == before:
            break
    return kept
