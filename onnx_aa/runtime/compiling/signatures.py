"""What compiled code is specific to, about the values that it is given."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TypeVar

import numpy as np
from onnx_ir import DataType

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend, Changes
from onnx_aa.core.sequences import LISTS
from onnx_aa.core.value_types import HOST_ARRAYS, Array, HostArray, Symbolic, Value
from onnx_aa.runtime.compiling.phases import Phase

K = TypeVar("K")

_LONGEST_SEQUENCE = 64
_MOST_SIZES = 16
_SYMBOLIC = range(2, 2**24)
"""The sizes that a symbol may stand for. An axis of 0 or 1 elements behaves unlike the others."""


def is_long_sequence(value: Value) -> bool:
    """Such a one is kept out of signatures, or a loop would go through it on every trip."""
    return isinstance(value, LISTS) and len(value) > _LONGEST_SEQUENCE


def shape_of(value: Value) -> Hashable:
    if isinstance(value, LISTS):
        return list, *map(shape_of, value)
    return getattr(value, "shape", None)


def content_of(value: Value) -> Hashable:
    if isinstance(value, LISTS):
        return list, *map(content_of, value)
    if not isinstance(value, HOST_ARRAYS):
        # Sizes can be compared too. Anything else makes the signature one of a kind.
        return value if isinstance(value, int | tuple | None) else object()
    return value.shape, tuple(value.flat) if value.dtype == object else value.tobytes()


@dataclass(frozen=True)
class Outline:
    """The inputs of a phase, as their sizes and all else."""

    family: Hashable
    numbers: Mapping[tuple[int, int], int]
    """The sizes on the host, by slot and position."""
    shapes: Sequence[tuple[int, ...]]
    """Those of the arrays on the device."""

    @classmethod
    def of(cls, phase: Phase, slots: Sequence[Value]) -> Outline:
        family: list[Hashable] = []
        numbers = {}
        for slot in (*phase.by_value, *phase.by_shape):
            sizes = _sizes_in(phase, slot, slots[slot])
            if sizes is None:
                family.append((content_of if slot in phase.by_value else shape_of)(slots[slot]))
            else:
                family.append(sizes.shape)
                numbers.update({(slot, i): size for i, size in enumerate(sizes.ravel().tolist())})
        tensors = [slots[slot] for slot in phase.tensors]
        shapes = [tuple(x.shape) for x in transfer.device_arrays(tensors)]
        return cls((*family, *map(_kind_of, tensors)), numbers, shapes)


class History:
    """Which sizes of a family of inputs have varied, and their latest change."""

    def __init__(self, first: Outline) -> None:
        self._latest = first
        self._numbers: dict[tuple[int, int], int] = {}
        self._axes: list[dict[int, int]] = [{} for _ in first.shapes]

    def note(self, new: Outline) -> None:
        old, self._latest = self._latest, new
        if (old.numbers, old.shapes) == (new.numbers, new.shapes):
            return
        _note_changes(self._numbers, old.numbers, new.numbers)
        for axes, before, after in zip(self._axes, old.shapes, new.shapes, strict=True):
            _note_changes(axes, dict(enumerate(before)), dict(enumerate(after)))

    def variation(self, now: Outline) -> Variation | None:
        """None if no size can be symbolic."""
        numbers = {key: n for key, n in self._numbers.items() if now.numbers[key] in _SYMBOLIC}
        changes = [
            {axis: change for axis, change in axes.items() if shape[axis] in _SYMBOLIC}
            for axes, shape in zip(self._axes, now.shapes, strict=True)
        ]
        changes += [{0: change} for change in numbers.values()]
        return Variation(now, tuple(numbers), changes) if any(changes) else None


@dataclass(frozen=True)
class Variation:
    """The sizes that are symbolic in one compilation.

    A compiler knows only the sizes of arrays. So each that is on the host gets an array of that
    length, its carrier, as a further argument.
    """

    example: Outline
    carried: tuple[tuple[int, int], ...]
    changes: Changes

    def covers(self, outline: Outline) -> bool:
        """As far as the host's values go."""
        return outline.family == self.example.family and all(
            size in _SYMBOLIC if key in self.carried else size == self.example.numbers[key]
            for key, size in outline.numbers.items()
        )

    def carriers(self, backend: Backend, outline: Outline) -> list[Array]:
        return [backend.upload(np.zeros(outline.numbers[key], bool)) for key in self.carried]

    def put_symbols(self, phase: Phase, slots: list[Value], carriers: Iterator[Array]) -> None:
        symbols = {key: next(carriers).shape[0] for key in self.carried}
        for slot in {slot for slot, _ in symbols}:
            sizes = _sizes_in(phase, slot, slots[slot])
            assert sizes is not None
            items = [symbols.get((slot, i), size) for i, size in enumerate(sizes.ravel().tolist())]
            if slot in phase.by_value:
                is_short = DataType.INT32 in (phase.by_value[slot], transfer.type_of(sizes))
                type_ = DataType.INT32 if is_short else DataType.INT64
                slots[slot] = Symbolic.of(items, sizes.shape, type_)
            else:
                slots[slot] = SimpleNamespace(shape=tuple(items), ndim=len(items))


def _sizes_in(phase: Phase, slot: int, value: Value) -> HostArray | None:
    if slot not in phase.by_value:
        return np.array(value.shape, np.int64) if hasattr(value, "shape") else None
    if not isinstance(value, (*HOST_ARRAYS, int, tuple)):
        return None
    sizes = np.asarray(value)
    return sizes if sizes.dtype in (np.int64, np.int32) and sizes.size <= _MOST_SIZES else None


def _kind_of(value: Value) -> Hashable:
    if isinstance(value, LISTS):
        return list, *map(_kind_of, value)
    return content_of(value) if transfer.is_on_host(value) else (value.dtype, value.ndim)


def _note_changes(changes: dict[K, int], old: Mapping[K, int], new: Mapping[K, int]) -> None:
    changes.update({key: n - old[key] for key, n in new.items() if n != old[key] or key in changes})
