"""Where an interpreted run spends its time, by operator."""

from __future__ import annotations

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


def time_by_operator(
    model: ModelSource, backend: Backend, feeds: Mapping[str, Value], runs: int
) -> list[Cost]:
    """The median over some warm runs of the optimised model, dearest first."""
    clock = _Clock(backend)
    program = _TimedProgram(model, clock)
    names = [value.name or "" for value in program.outputs]

    samples = []
    for _ in range(1 + runs):
        clock.reset()
        clock.time(RUN_LOOP, program.run, backend, feeds, names)
        samples.append(clock.seconds)
    costs = [
        Cost(name, calls, median(sample[name] for sample in samples[1:]))
        for name, calls in clock.calls.items()
    ]
    return sorted(costs, key=lambda cost: -cost.seconds)


class _Clock:
    def __init__(self, backend: Backend) -> None:
        self._wait = backend.wait
        self.reset()

    def reset(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter()
        self._counted = 0.0

    def time(self, name: str, function: Any, *inputs: Value) -> Sequence[Value]:
        """Charge a call to `name`, less what calls within it have charged."""
        before, start = self._counted, perf_counter()
        results: Sequence[Value] = function(*inputs)
        self._wait(results)
        elapsed = perf_counter() - start
        self.seconds[name] += elapsed - (self._counted - before)
        self.calls[name] += 1
        self._counted = before + elapsed
        return results

    def timed(self, step: Step) -> Step:
        name = _label(step)
        return replace(step, run=lambda *inputs: self.time(name, step.run, *inputs))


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
