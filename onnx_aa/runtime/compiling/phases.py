"""Orders a plan's steps into phases, and says what the code of each is specific to.

Each step goes into the earliest phase of its kind that has its inputs. Even phases are
interpreted and odd ones traced; the plan's inputs and constants belong to phase 0.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TypeVar

import numpy as np
from onnx_ir import DataType

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend, Changes
from onnx_aa.core.sequences import LISTS
from onnx_aa.core.value_types import HOST_ARRAYS, UNKNOWN, Array, HostArray, Symbolic, Type, Value
from onnx_aa.dispatch.parameters import Role
from onnx_aa.runtime.plan import NOTHING, Kind, Plan, Step, with_frees

_ARITHMETIC = (Kind.SHAPE, Kind.CONVERT)


@dataclass(frozen=True)
class Phase:
    steps: Sequence[Step]
    is_traced: bool
    by_value: Mapping[int, Type]
    """The slots from before it that decide a shape or a branch, or are shape arithmetic."""
    by_shape: tuple[int, ...]
    """Those of which it reads only the shape."""
    tensors: tuple[int, ...]
    """The others, short of constants: the arguments of the compiled function."""
    outputs: tuple[int, ...]
    frees: frozenset[int]

    @property
    def inputs(self) -> tuple[int, ...]:
        return *self.by_value, *self.by_shape, *self.tensors


def phases(plan: Plan, alone: Collection[Step] = (), known: Collection[int] = ()) -> list[Phase]:
    """`alone` are steps that must be interpreted, and `known` inputs that are on the host."""
    order = _Order(plan, alone, known)
    groups: dict[int, list[Step]] = defaultdict(list)
    for step in plan.steps:
        groups[order.place(step)].append(step)
    disposable = {slot for step in plan.steps for slot in step.frees}
    found = []
    for number in sorted(groups, reverse=True):
        steps = with_frees(groups[number], disposable)
        found.append(order.describe(steps, is_traced=number % 2 == 1))
        disposable -= found[-1].frees
    return found[::-1]


class _Order:
    def __init__(self, plan: Plan, alone: Collection[Step], known: Collection[int]) -> None:
        assert plan.backend.compiler is not None
        self._has_control_flow = plan.backend.compiles_control_flow
        self._left = plan.backend.compiler.leaves
        self._alone = alone
        self._constants = {NOTHING, *plan.constants}
        self._phase: dict[int, int] = defaultdict(int)
        self._known = {*self._constants, *known}
        """What follows from shapes and constants alone."""
        self._on_host = set(self._known)
        """What is bound to be made by NumPy, and so cannot come from a traced tensor."""
        self._on_device: set[int] = set()
        """What kernels read as it is, so that no host value can stand in for it."""
        self._traced: set[int] = set()
        """What has no value within its own phase."""

    def place(self, step: Step) -> int:
        ready = max((self._phase[slot] for slot in step.inputs), default=0)
        is_known = False
        if step in self._alone or _stands_alone(step):
            phase = _interpreted(ready)
        elif reads_shape_only(step):
            phase, is_known = _traced(ready), True
        elif step.kind is Kind.UPLOAD:
            phase = ready
        elif step.kind is Kind.DEVICE:
            phase = _traced(ready) if self._can_trace(step, ready) else _interpreted(ready)
        elif self._known.issuperset(step.inputs):
            phase, is_known = _traced(ready), True
        else:
            phase = ready if self._can_join(step, ready) else _interpreted(ready)

        self._phase.update(dict.fromkeys(step.outputs, phase))
        if is_known:
            self._known.update(step.outputs)
        elif phase % 2 == 1 and not step.decides:
            self._traced.update(step.outputs)
        if is_known or (step.kind in _ARITHMETIC and self._on_host.issuperset(step.inputs)):
            self._on_host.update(step.outputs)
        if step.kind is Kind.UPLOAD or (step.kind is Kind.DEVICE and not has_bodies(step)):
            self._on_device.update(step.outputs)
        return phase

    def describe(self, steps: Sequence[Step], is_traced: bool) -> Phase:
        made = {slot for step in steps for slot in step.outputs}
        by_value: dict[int, Type] = {}
        read, tensors = set(), set()
        for step in steps:
            for index, slot in enumerate(step.inputs):
                if slot in made or slot in self._constants:
                    continue
                read.add(slot)
                if slot in self._known or self._needs_value(step, index):
                    by_value[slot] = by_value.get(slot) or _input_type(step, index)
                elif not reads_shape_only(step):
                    tensors.add(slot)
        frees = frozenset(slot for step in steps for slot in step.frees)
        return Phase(
            steps,
            is_traced,
            by_value,
            by_shape=tuple(sorted(read - tensors - by_value.keys())),
            tensors=tuple(sorted(tensors - by_value.keys())),
            outputs=tuple(sorted(made - frees)),
            frees=frees,
        )

    def _can_trace(self, step: Step, ready: int) -> bool:
        assert step.bound is not None
        call = step.bound.call
        if call.operator.op_type in self._left or (call.is_data_dependent and not call.bodies):
            return False
        conditions = _slots_with_role(step, Role.CONDITION)
        is_decided = not any(self._is_unreadable(slot, ready) for slot in conditions)
        return is_decided or self._has_control_flow

    def _can_join(self, step: Step, ready: int) -> bool:
        """Whether host work that depends on a tensor's values fits into the phase of its inputs."""
        if step.bound is not None and step.bound.call.operator.kernel.data_dependent:
            return False
        if self._on_host.issuperset(step.inputs):
            return False
        return not (step.decides and any(self._is_unreadable(s, ready) for s in step.inputs))

    def _is_unreadable(self, slot: int, phase: int) -> bool:
        return slot in self._on_device or (slot in self._traced and self._phase[slot] == phase)

    def _needs_value(self, step: Step, index: int) -> bool:
        slot = step.inputs[index]
        is_parameter = slot in _slots_with_role(step, Role.HOST, Role.CONDITION)
        return slot not in self._on_device and (is_parameter or step.decides)


def reads_shape_only(step: Step) -> bool:
    return step.bound is not None and step.bound.call.operator.reads_shape_only


def has_bodies(step: Step) -> bool:
    return step.bound is not None and bool(step.bound.call.bodies)


def is_recurrent(step: Step) -> bool:
    return step.bound is not None and step.bound.call.operator.op_type in ("RNN", "GRU", "LSTM")


def is_users(step: Step) -> bool:
    """Whether it may be anything but a built-in kernel."""
    return step.bound is not None and not step.bound.call.operator.is_built_in


def draws_by_itself(step: Step) -> bool:
    """Whether its random numbers cannot become arguments of a compiled function."""
    return _is_random(step) and (step.kind is not Kind.DEVICE or is_users(step))


def _stands_alone(step: Step) -> bool:
    """Code that takes random numbers serves one size, and is not stored. So only Dropout stays in
    its stretch, since most never draw."""
    if step.bound is None:
        return step.kind is Kind.DEVICE
    draws = _is_random(step) and step.bound.call.operator.op_type != "Dropout"
    return draws or step.kind is Kind.FALLBACK or draws_by_itself(step)


def _is_random(step: Step) -> bool:
    return step.bound is not None and step.bound.call.operator.kernel.random


def _slots_with_role(step: Step, *wanted: Role) -> Iterator[int]:
    roles = () if step.bound is None or reads_shape_only(step) else step.bound.roles
    return (slot for slot, role in zip(step.inputs, roles, strict=False) if role in wanted)


def _input_type(step: Step, index: int) -> Type:
    types = () if step.bound is None else step.bound.call.input_types
    return (types[index] if index < len(types) else None) or UNKNOWN


def _interpreted(ready: int) -> int:
    return ready + ready % 2


def _traced(ready: int) -> int:
    return ready + 1 - ready % 2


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
    content = tuple(value.flat) if value.dtype == object else value.tobytes()
    return value.shape, value.dtype, content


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
    length, a dummy, as a further argument.
    """

    example: Outline
    symbolic: tuple[tuple[int, int], ...]
    changes: Changes

    def covers(self, outline: Outline) -> bool:
        """As far as the host's values go."""
        return outline.family == self.example.family and all(
            size in _SYMBOLIC if key in self.symbolic else size == self.example.numbers[key]
            for key, size in outline.numbers.items()
        )

    def dummies(self, backend: Backend, outline: Outline) -> list[Array]:
        return [backend.upload(np.zeros(outline.numbers[key], bool)) for key in self.symbolic]

    def put_symbols(self, phase: Phase, slots: list[Value], dummies: Iterator[Array]) -> None:
        symbols = {key: next(dummies).shape[0] for key in self.symbolic}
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
