"""The entries of a comparison's report."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias, get_args

import onnx

from onnx_aa.core.value_types import Value
from onnx_aa.research.test_data import write_case

Verdict: TypeAlias = Literal["same", "rounding", "random", "inherited", "failed", "diverged"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
"""From the best to the worst."""
DivergenceKind: TypeAlias = Literal["node", "whole model", "failure", "whole-model failure"]
Case: TypeAlias = tuple[onnx.ModelProto, Mapping[str, Value], Sequence[Value]]


@dataclass(frozen=True)
class Result:
    """How one engine compares with the baseline. Errors are relative, in the L2 norm."""

    verdict: Verdict | Literal["differs", "kept"]
    """The last two are for two models, and for a node that stays in float32."""
    error: float | None = None
    """On identical inputs."""
    drift: float | None = None
    """With each engine on its own earlier results."""
    detail: str = ""
    nearer: str | None = None
    """Where they diverge: the engine that is nearer to a float64 run."""

    def severity(self) -> tuple[int, float]:
        return VERDICTS.index(self.verdict), self.error or 0.0


@dataclass(frozen=True)
class NodeResult:
    node: str
    op_type: str
    subgraph: str
    """The way to its graph, as in "loop/body/". Empty for the main graph."""
    results: dict[str, Result]
    """By engine. The baseline has one only if it failed; the next engine then takes its place."""


@dataclass(frozen=True)
class OutputResult:
    """An output of the runs of the whole model."""

    name: str
    results: dict[str, Result]
    float64_errors: dict[str, float]
    """How far each engine is from a float64 run."""


@dataclass(frozen=True)
class Amplifier:
    """A node that turns a small drift in its inputs into a larger one."""

    node: str
    op_type: str
    before: float
    after: float


@dataclass(frozen=True)
class FarApart:
    """An output that rounding alone has taken far from the baseline's."""

    output: str
    engine: str
    error: float
    amplifier: Amplifier | None

    def sentences(self) -> list[str]:
        apart = f'The outputs are far apart: "{self.output}" by {self.error:.1%} on {self.engine}.'
        if (node := self.amplifier) is None:
            return [apart, "No node alone amplifies rounding, so look at its graph optimiser."]
        return [
            apart,
            f'{node.op_type} node "{node.node}" amplifies rounding the most, from '
            f"{node.before:.1e} to {node.after:.1e}.",
        ]


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """The first place at which an engine differs from the baseline, or raises."""

    kind: DivergenceKind
    node: str
    op_type: str
    subgraph: str = ""
    trip: tuple[int, ...] = ()
    engine: str
    baseline: str | None = None
    error: float | None = None
    detail: str
    float64_errors: dict[str, float] = field(default_factory=dict)
    nearer: str | None = None
    _case: Callable[[], Case] = field(repr=False, compare=False)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a model, its inputs and the nearer side's outputs in ONNX's test-data layout.

        The model is the one node or, if that alone does not show the fault, the fewest that do.
        """
        return save_case(folder, *self._case())

    def __str__(self) -> str:
        return " ".join(self.sentences())

    def sentences(self) -> list[str]:
        node = f'{self.op_type} node "{self.node}"'
        node += f' in "{self.subgraph}"' if self.subgraph else ""
        node += f", trip {'.'.join(map(str, self.trip))}" if self.trip else ""
        if self.kind == "failure":
            return [f"{self.engine} cannot run {node}.", self.detail]
        if self.kind == "whole-model failure":
            return [f"{self.engine} runs each node, but not the whole model.", self.detail]
        sentences = [
            f"{self.engine} diverges from {self.baseline} at {node}, by {self.error:.1e}.",
            f"{self.detail}.",
        ]
        if self.kind == "whole model":
            sentences.append(
                "It agrees on each node alone, so look at its graph optimiser or its weights."
            )
        if self.nearer is not None:
            errors = ", ".join(f"{name} {error:.1e}" for name, error in self.float64_errors.items())
            sentences.append(f"Nearer to a float64 run is {self.nearer} ({errors}).")
        return sentences


def save_case(
    folder: str | os.PathLike[str],
    model: onnx.ModelProto,
    feeds: Mapping[str, Value],
    outputs: Sequence[Value] = (),
) -> Path:
    """Write a case, which has no files of outputs if nothing could compute them."""
    path = write_case(folder, model, feeds, outputs or [None] * len(model.graph.output))
    for empty in [] if outputs else list(path.glob("test_data_set_0/output_*.pb")):
        empty.unlink()
    return path
