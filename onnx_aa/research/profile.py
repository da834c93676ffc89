"""Where an interpreted run spends its time, by operator and by node."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

from onnx_aa.core.backend import Backend
from onnx_aa.core.value_types import Value
from onnx_aa.load import ModelSource
from onnx_aa.runtime.lower import Lowering
from onnx_aa.runtime.plan import Kind, Plan, Stage, Step
from onnx_aa.runtime.program import Options, Program

RUN_LOOP = "(run loop)"
_TRANSFERS = {
    Kind.UPLOAD: "(to the device)",
    Kind.DOWNLOAD: "(to the host)",
    Kind.CONVERT: "(sizes to and from arrays)",
}
_PLACES = {Kind.SHAPE: " (shapes)", Kind.FALLBACK: " (fallback)"}


class Cost(NamedTuple):
    """What one operator takes in one run. Time inside a subgraph belongs to the nodes there."""

    operator: str
    calls: int
    seconds: float


class Span(NamedTuple):
    """One call of a node, with all that happens within it."""

    operator: str
    node: str
    start: float
    seconds: float
    shapes: Sequence[Sequence[int] | None]


class Profile(NamedTuple):
    costs: list[Cost]
    """The median over the runs, dearest first."""
    spans: list[Span]
    """Those of the last run."""


def profile(model: ModelSource, backend: Backend, feeds: Mapping[str, Value], runs: int) -> Profile:
    """Time some warm runs of the optimised model."""
    clock = _Clock(backend)
    program = _TimedProgram(model, clock)
    names = [value.name or "" for value in program.outputs]

    samples = []
    for _ in range(1 + runs):
        clock.reset()
        clock.time(RUN_LOOP, "", program.run, backend, feeds, names)
        samples.append(clock.seconds)
    costs = [
        Cost(name, calls, median(sample[name] for sample in samples[1:]))
        for name, calls in clock.calls.items()
    ]
    return Profile(sorted(costs, key=lambda cost: -cost.seconds), clock.spans)


def chrome_trace(profiles: Mapping[str, Profile]) -> str:
    """JSON for Perfetto or chrome://tracing, with a process for each profile."""
    events: list[dict[str, Any]] = []
    for process, (label, (_, spans)) in enumerate(profiles.items(), 1):
        place, origin = {"pid": process, "tid": 1}, min(span.start for span in spans)
        events.append({"ph": "M", "name": "process_name", "args": {"name": label}, **place})
        for operator, node, start, seconds, shapes in sorted(spans, key=lambda span: span.start):
            times = {"ts": 1e6 * (start - origin), "dur": 1e6 * seconds}
            details = {"node": node, "input shapes": shapes}
            events.append({"ph": "X", "name": operator, "args": details, **times, **place})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


class _Clock:
    def __init__(self, backend: Backend) -> None:
        self._wait = backend.wait
        self.reset()

    def reset(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter()
        self.spans: list[Span] = []
        self._counted = 0.0

    def time(self, name: str, node: str, function: Any, *inputs: Value) -> Sequence[Value]:
        """Charge a call to `name`, less what calls within it have charged."""
        before, start = self._counted, perf_counter()
        results: Sequence[Value] = function(*inputs)
        self._wait(results)
        elapsed = perf_counter() - start
        self.seconds[name] += elapsed - (self._counted - before)
        self.calls[name] += 1
        self._counted = before + elapsed
        shapes = [getattr(x, "shape", None) for x in inputs] if node else []
        self.spans.append(Span(name, node, start, elapsed, shapes))
        return results

    def timed(self, step: Step) -> Step:
        name, node = _label(step), step.where
        return replace(step, run=lambda *inputs: self.time(name, node, step.run, *inputs))


class _TimedProgram(Program):
    def __init__(self, model: ModelSource, clock: _Clock) -> None:
        self._clock = clock
        super().__init__(model, None, Options(fallback="allow"))

    def _lowering(self, *arguments: Any, **keywords: Any) -> Lowering:
        lowering = super()._lowering(*arguments, **keywords)

        def schedule(plan: Plan) -> Sequence[Stage]:
            return lowering.schedule(replace(plan, steps=list(map(self._clock.timed, plan.steps))))

        return replace(lowering, schedule=schedule)


def _label(step: Step) -> str:
    if step.kind in _TRANSFERS:
        return _TRANSFERS[step.kind]
    assert step.node is not None, "only a transfer may have no node"
    return step.node.op_type + _PLACES.get(step.kind, "")
