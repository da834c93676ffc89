"""Subgraphs as their kernels see them: functions of their inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from onnx_aa.core.value_types import Value
from onnx_aa.passes.survey import Subgraph
from onnx_aa.runtime.plan import Plan


@dataclass(frozen=True, slots=True)
class Closure:
    """A subgraph with the values that it captures in one run."""

    subgraph: Subgraph
    plan: Plan
    captured: Sequence[Value]

    @property
    def input_shapes(self) -> Sequence[tuple[int | None, ...] | None]:
        return self.subgraph.input_shapes

    @property
    def output_shapes(self) -> Sequence[tuple[int | None, ...] | None]:
        return self.subgraph.output_shapes

    def __call__(self, *inputs: Value) -> Sequence[Value]:
        return self.plan.run((*inputs, *self.captured))


def with_closures(
    run: Callable[..., Any], count: int, bodies: Sequence[tuple[Subgraph, Any]]
) -> Callable[..., Any]:
    """Takes a node's `count` inputs, and then what each subgraph captures."""

    def run_with_closures(*inputs: Value) -> Any:
        closures, start = [], count
        for subgraph, plan in bodies:
            stop = start + len(subgraph.captures)
            closures.append(Closure(subgraph, plan, inputs[start:stop]))
            start = stop
        return run(*inputs[:count], *closures)

    return run_with_closures
