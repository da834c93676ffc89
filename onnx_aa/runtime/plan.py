"""A lowered graph, and the loop that runs it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property, partial
from threading import get_ident
from time import perf_counter
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from onnx_aa.core.backend import Backend
from onnx_aa.core.run import current_run, running
from onnx_aa.core.value_types import Type, Value
from onnx_aa.dispatch.binder import Bound
from onnx_aa.dispatch.fallback import explain

NOTHING = 0
"""The slot that always holds None, for omitted inputs."""


class Kind(Enum):
    DEVICE = auto()
    """A kernel on the backend."""
    SHAPE = auto()
    """Shape arithmetic: on the host, unless an input turns out to be on the device."""
    FALLBACK = auto()
    """A kernel on the host, because the backend cannot run it."""
    UPLOAD = auto()
    DOWNLOAD = auto()
    CONVERT = auto()
    """Between a size as Python's numbers and as an array."""


@dataclass(slots=True, eq=False)
class Step:
    kind: Kind
    run: Callable[..., Sequence[Value]]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    node: ir.Node | None
    """The node that it runs, or that it moves a value for."""
    where: str
    bound: Bound | None = None
    """None for a transfer, and for a node whose input types only running will tell."""
    bodies: Mapping[str, Plan] = field(default_factory=dict)
    decides: bool = False
    """It makes a host parameter or a condition, or what one is computed from on the host."""
    frees: tuple[int, ...] = ()
    """The slots that no later step reads."""
    rescue: Callable[[Exception, Sequence[Value]], Sequence[Value]] | None = None
    """Takes what `run` raised and its inputs, and falls back or raises."""

    @property
    def fallback(self) -> str | None:
        """Why it is known, before any run, to need NumPy."""
        return self.bound.fallback if self.bound and self.kind is Kind.FALLBACK else None


Stage: TypeAlias = Callable[[list[Value]], None]
"""Runs some consecutive steps on the slots."""
Schedule: TypeAlias = Callable[["Plan"], Sequence[Stage]]
"""A way to run a plan's steps: one by one, watched, or compiled."""


def step_by_step(plan: Plan) -> Sequence[Stage]:
    return [partial(run_steps, plan.steps, plan.backend)]


@dataclass(frozen=True)
class Plan:
    """Steps over numbered slots. Each run has slots of its own, so threads may share it."""

    backend: Backend
    steps: Sequence[Step]
    size: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    output_types: tuple[Type, ...]
    constants: Mapping[int, Callable[[], Value]]
    """How to get each constant. None is read or uploaded before the first run."""
    schedule: Schedule = step_by_step
    wide_outputs: frozenset[int] | None = None
    """If it needs the 64-bit types that its backend narrows: the outputs that may not fit."""

    @cached_property
    def stages(self) -> Sequence[Stage]:
        return self.schedule(self)

    @cached_property
    def initial_slots(self) -> list[Value]:
        return [self.constants[i]() if i in self.constants else None for i in range(self.size)]

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        """Takes admitted values, on the host or the device."""
        slots = self.initial_slots.copy()
        for slot, value in zip(self.inputs, inputs, strict=True):
            slots[slot] = value
        for stage in self.stages:
            stage(slots)
        return list(map(slots.__getitem__, self.outputs))


def with_frees(steps: Sequence[Step], disposable: Collection[int]) -> list[Step]:
    """Copies of the steps that free each disposable slot after its last use among them."""
    pending, copies = set(disposable), []
    for step in reversed(steps):
        frees = pending.intersection([*step.inputs, *step.outputs])
        pending -= frees
        copies.append(replace(step, frees=tuple(frees)))
    return copies[::-1]


def _after_failure(
    step: Step, error: Exception, backend: Backend, inputs: Sequence[Value]
) -> Sequence[Value]:
    try:
        if step.rescue is None:
            raise error
        return step.rescue(error, inputs)
    except Exception as final:
        call = step.bound.call if step.bound else None
        explained = explain(final, step.where, backend, call, inputs)
        raise explained from explained.__cause__


def observing(observer: Callable[[Iterable[Step], Sequence[Value]], Iterable[Step]]) -> running:
    """A scope in which it times or stops the runs, down to their subgraphs."""
    return running(observers=(*current_run().observers, observer))


def run_steps(steps: Iterable[Step], backend: Backend, slots: list[Value]) -> None:
    read = slots.__getitem__
    for observer in current_run().observers:
        steps = observer(steps, slots)
    for step in steps:
        try:
            results = step.run(*map(read, step.inputs))
        except Exception as error:
            results = _after_failure(step, error, backend, list(map(read, step.inputs)))
        if len(outputs := step.outputs) == 1:  # Most are, and `zip` costs as much as a small sum.
            slots[outputs[0]] = results[0]
        else:
            for slot, value in zip(outputs, results, strict=False):
                slots[slot] = value
        results = value = None  # type: ignore[assignment]
        for slot in step.frees:
            slots[slot] = None


RUN_LOOP = "(run loop)"
_TRANSFERS = {
    Kind.UPLOAD: "(to the device)",
    Kind.DOWNLOAD: "(to the host)",
    Kind.CONVERT: "(sizes to and from arrays)",
}
_PLACES = {Kind.SHAPE: " (shapes)", Kind.FALLBACK: " (fallback)"}


class Span(NamedTuple):
    """One step with all that happens within it, or a whole run."""

    step: Step | None
    start: float
    seconds: float
    thread: int
    shapes: Sequence[Sequence[int] | None] = ()
    """Those of its inputs."""

    @property
    def operator(self) -> str:
        if self.step is None:
            return RUN_LOOP
        if self.step.kind in _TRANSFERS:
            return _TRANSFERS[self.step.kind]
        assert self.step.node is not None, "only a transfer may have no node"
        return self.step.node.op_type + _PLACES.get(self.step.kind, "")


class Timeline:
    def __init__(self, backend: Backend) -> None:
        self._wait = backend.wait
        self.start = perf_counter()
        self.spans: list[Span] = []
        """In the order in which they ended."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Time one run. The device is waited for after each step."""
        start = perf_counter()
        with observing(self._timed):
            yield
        self.spans.append(Span(None, start, perf_counter() - start, get_ident()))

    def _timed(self, steps: Iterable[Step], slots: Sequence[Value]) -> Iterator[Step]:
        for step in steps:
            shapes = [getattr(slots[slot], "shape", None) for slot in step.inputs]
            start = perf_counter()
            yield step
            self._wait([slots[slot] for slot in step.outputs])
            self.spans.append(Span(step, start, perf_counter() - start, get_ident(), shapes))
