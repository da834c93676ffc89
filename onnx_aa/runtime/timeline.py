"""When each step of a run began, and how long it took."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from threading import get_ident
from time import perf_counter
from typing import NamedTuple

from onnx_aa.core.backend import Backend
from onnx_aa.core.value_types import Value
from onnx_aa.runtime.plan import Kind, Step, observing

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
