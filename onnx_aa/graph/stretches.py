"""Cuts a plan into stretches in which every shape follows from a signature of their inputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_aa.dispatcher.parameters import Role
from onnx_aa.graph.plan import NOTHING, Kind, Plan, Step
from onnx_aa.sequences import LISTS
from onnx_aa.value_types import Value

_LONGEST_SEQUENCE = 64


@dataclass(frozen=True)
class Stretch:
    steps: Sequence[Step]
    is_static: bool
    """Whether the signature decides all its shapes. If not, it is a single step."""
    shape_steps: frozenset[Step]
    """The shape arithmetic whose results the signature decides."""
    by_shape: tuple[int, ...]
    """The slots from before it whose shapes are in its signature."""
    by_value: tuple[int, ...]
    """Those whose values are: they decide a shape, and are on the host."""
    outputs: tuple[int, ...]
    """The slots that it fills for later steps, or as results."""
    frees: frozenset[int]
    """The slots that nothing after it reads."""

    def signature(self, slots: Sequence[Value]) -> Hashable:
        shapes = [shape_of(slots[slot]) for slot in self.by_shape]
        return *shapes, *[content_of(slots[slot]) for slot in self.by_value]


def has_dynamic_shapes(step: Step) -> bool:
    """Whether the shapes of its results may depend on the values in its tensors."""
    if step.bound is None:
        return step.kind not in (Kind.UPLOAD, Kind.DOWNLOAD)
    kernel = step.bound.call.operator.kernel
    return bool(kernel.data_dependent or kernel.host_only or step.bound.call.bodies)


def split(plan: Plan, stands_alone: Callable[[Step], bool] = has_dynamic_shapes) -> list[Stretch]:
    """The plan's steps in order. A stretch also ends where one of its tensors decides a shape."""
    known = {NOTHING, *plan.constants}
    shape_steps: set[Step] = set()
    groups: list[tuple[bool, list[Step]]] = []
    computed: set[int] = set()
    for step in plan.steps:
        is_static = not stands_alone(step)
        continues = is_static and groups and groups[-1][0]
        if not continues or not computed.isdisjoint(_host_parameters(step)):
            groups.append((is_static, []))
            computed = set()
        groups[-1][1].append(step)
        if is_static and _is_decided_by_shapes(step, known):
            shape_steps.add(step)
            known.update(step.outputs)
        else:
            computed.update(step.outputs)
    return [_stretch(plan, steps, is_static, shape_steps) for is_static, steps in groups]


def reads_shape_only(step: Step) -> bool:
    return step.bound is not None and step.bound.call.operator.reads_shape_only


def _is_decided_by_shapes(step: Step, known: set[int]) -> bool:
    if step.kind is not Kind.SHAPE or step.bound is None:
        return False
    operator = step.bound.call.operator
    is_pure = operator.is_built_in and not operator.kernel.random
    return is_pure and (operator.reads_shape_only or known.issuperset(step.inputs))


def _host_parameters(step: Step) -> list[int]:
    roles = () if step.bound is None else step.bound.roles
    return [slot for slot, role in zip(step.inputs, roles, strict=False) if role is Role.HOST]


def _stretch(plan: Plan, steps: list[Step], is_static: bool, all_shape_steps: set[Step]) -> Stretch:
    shape_steps = frozenset(all_shape_steps.intersection(steps))
    made = {slot for step in steps for slot in step.outputs}
    read = {slot for step in steps for slot in step.inputs} - made
    inputs = {slot for slot in read if slot != NOTHING and slot not in plan.constants}
    deciding = {slot for step in steps for slot in _host_parameters(step)}
    deciding.update(s for step in shape_steps if not reads_shape_only(step) for s in step.inputs)
    frees = frozenset(slot for step in steps for slot in step.frees)
    by_shape, by_value = tuple(sorted(inputs - deciding)), tuple(sorted(inputs & deciding))
    outputs = tuple(sorted(made - frees))
    return Stretch(steps, is_static, shape_steps, by_shape, by_value, outputs, frees)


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
    if not isinstance(value, np.ndarray | np.generic):
        # Only a host array can be compared. Anything else makes the signature one of a kind.
        return None if value is None else object()
    return value.shape, tuple(value.flat) if value.dtype == object else value.tobytes()
