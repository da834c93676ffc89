"""The form that an ONNX sequence has inside a run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from onnx_aa.core.value_types import ON_HOST, Value


class SharedList:
    """A list that never changes, and shares its items with those that it is made from.

    A loop may add to its end, take from either end, and ask where it lies, all in constant time.
    """

    __slots__ = ("_items", "_start", "_stop", "hosted")

    def __init__(self, items: list[Value], start: int, stop: int, hosted: int) -> None:
        self._items, self._start, self._stop = items, start, stop
        self.hosted = hosted
        """How many of its items are on the host."""

    @classmethod
    def of(cls, items: Iterable[Value]) -> SharedList:
        if isinstance(items, SharedList):
            return items
        own = list(items)
        return cls(own, 0, len(own), sum(isinstance(item, ON_HOST) for item in own))

    def __len__(self) -> int:
        return self._stop - self._start

    def __iter__(self) -> Iterator[Value]:
        return iter(self._items[self._start : self._stop])

    def __getitem__(self, index: int) -> Value:
        return self._items[range(self._start, self._stop)[index]]

    def inserted(self, place: int, item: Value) -> SharedList:
        items, start, stop = self._items, self._start, self._stop
        hosted = self.hosted + isinstance(item, ON_HOST)
        if place == len(self) and stop == len(items):  # No other list sees past its end.
            items.append(item)
            return SharedList(items, start, stop + 1, hosted)
        own = items[start:stop]
        own.insert(place, item)
        return SharedList(own, 0, len(own), hosted)

    def erased(self, place: int) -> SharedList:
        items, start, stop = self._items, self._start, self._stop
        hosted = self.hosted - isinstance(self[place], ON_HOST)
        # Erased items stay alive while their storage is shared, so they may fill half of it.
        if place in (0, len(self) - 1) and 2 * len(self) > len(items):
            return SharedList(items, start + (place == 0), stop - (place != 0), hosted)
        own = items[start:stop]
        del own[place]
        return SharedList(own, 0, len(own), hosted)


Sequence.register(SharedList)

LISTS = (list, SharedList)
"""A sequence is either. Kernels return plain lists, and users see no others."""


def plain(value: Value) -> Any:
    """A sequence as a list, and any other value as it is."""
    return list(value) if isinstance(value, SharedList) else value


def tensors_in(values: Iterable[Value]) -> Iterator[Value]:
    """The values, with the items of each sequence in its place."""
    for value in values:
        if isinstance(value, (*LISTS, tuple)):
            yield from value
        else:
            yield value
