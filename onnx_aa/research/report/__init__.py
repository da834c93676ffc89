"""What a comparison found, as records, and their three formats: text, JSON and HTML."""

from __future__ import annotations

import html
import json
import math
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import onnx

from onnx_aa.core.output import plain, table_lines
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
        return write_case(folder, *self._case())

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


_ROWS = 10
"""How many nodes the text lists."""


@dataclass(frozen=True, repr=False)
class BaseReport(ABC):
    """Errors along a graph. `str` gives it as tables for a terminal."""

    model: str
    engines: Sequence[str]
    """The first is the baseline."""
    nodes: Sequence[NodeResult]
    """In the order in which they finished, so a subgraph's come before its own node."""
    outputs: Sequence[OutputResult]

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {plain(self._headline())}>"

    def __str__(self) -> str:
        return "\n\n".join("\n".join(map(plain, block)) for block in self._blocks() if block)

    def to_json(self) -> str:
        """JSON has no infinity, so an infinite error is the string "inf"."""
        return json.dumps(self._data(), indent=1, allow_nan=False)

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        summary = {"headline": self._headline(), "findings": self._findings(), "tone": self._tone()}
        # Without "<", nothing from the model can end the element that holds it.
        data = json.dumps(self._data() | summary, allow_nan=False).replace("<", "\\u003c")
        page = files("onnx_aa.research.report").joinpath("page.html").read_text(encoding="utf-8")
        return page.replace("{{report}}", data)

    def _repr_html_(self) -> str:
        """A frame keeps the page's styles and script apart from the notebook's."""
        return (
            f'<iframe sandbox="allow-scripts" title="{html.escape(self._headline())}" '
            f'style="width: 100%; height: 720px; border: 0" srcdoc="{html.escape(self.to_html())}">'
            "</iframe>"
        )

    @abstractmethod
    def _headline(self) -> str: ...

    @abstractmethod
    def _table(self) -> list[str]:
        """Return the lines of the table of nodes."""

    def _blocks(self) -> list[list[str]]:
        """Return the paragraphs and tables of the text."""
        return [[self._headline()], self._table(), *self._findings()]

    def _findings(self) -> list[list[str]]:
        return []

    def _tone(self) -> str:
        return "dim"

    def _data(self) -> dict[str, Any]:
        return dict(_plain_data(self))


@dataclass(frozen=True, repr=False)
class Report(BaseReport):
    """What `aa.compare` found."""

    divergences: Sequence[Divergence]
    """The first of each engine that has one."""
    failures: Sequence[Divergence]
    """The first thing that each engine could not run."""
    far_apart: Sequence[FarApart]
    """The outputs that differ by more than 1%, though rounding explains it."""

    @property
    def first_divergence(self) -> Divergence | None:
        """The first divergence or, without one, the first failure. None: no node is wrong."""
        return next(iter([*self.divergences, *self.failures]), None)

    def _blocks(self) -> list[list[str]]:
        return [
            *(found.sentences() for found in self.far_apart),
            [f"{self.model}: {len(self.nodes):,} nodes, compared with {self.engines[0]}"],
            self._verdict_table(),
            self._table(),
            self._output_table(),
            *(found.sentences() for found in [*self.divergences, *self.failures]),
            [] if self.first_divergence or self.far_apart else [self._headline()],
        ]

    def _data(self) -> dict[str, Any]:
        return {**super()._data(), "first_divergence": _plain_data(self.first_divergence)}

    def _findings(self) -> list[list[str]]:
        wrong = [found.sentences() for found in [*self.divergences, *self.failures]]
        return [*(found.sentences() for found in self.far_apart), *wrong]

    def _tone(self) -> str:
        return "bad" if self.divergences else "warn" if self.failures or self.far_apart else "good"

    def _headline(self) -> str:
        if self.divergences:
            first = self.divergences[0]
            return f'First divergence: {first.op_type} node "{first.node}".'
        if self.far_apart:
            return " ".join(max(self.far_apart, key=lambda found: found.error).sentences())
        if self.failures:
            return f"Incomplete: {', '.join(f.engine for f in self.failures)} could not run it all."
        return "No divergence: the engines agree up to rounding."

    def _results(self) -> Iterator[tuple[NodeResult, str, Result]]:
        return ((node, *item) for node in self.nodes for item in node.results.items())

    def _verdict_table(self) -> list[str]:
        counts = Counter((engine, result.verdict) for _, engine, result in self._results())
        rows = [[engine, *(counts[engine, v] for v in VERDICTS)] for engine in self.engines]
        return table_lines(["engine", *VERDICTS], [row for row in rows if any(row[1:])])

    def _table(self) -> list[str]:
        """The nodes that went wrong, in order, and then those that lose the most accuracy."""
        results = list(self._results())
        wrong = [item for item in results if item[2].verdict in ("diverged", "failed")]
        inexact = [item for item in results if item[2].verdict in ("rounding", "inherited")]
        inexact = sorted((i for i in inexact if i[2].error), key=lambda i: -(i[2].error or 0))
        rows = [
            [node.node, node.op_type, engine, r.verdict, _number(r.error), _number(r.drift)]
            for node, engine, r in [*wrong, *inexact][:_ROWS]
        ]
        lines = table_lines(["node", "operator", "engine", "verdict", "error", "drift"], rows)
        more = [f"and {len(wrong) - _ROWS:,} more that diverged or failed"] * (len(wrong) > _ROWS)
        return [*lines, *more] if rows else []

    def _output_table(self) -> list[str]:
        rows = []
        for output in self.outputs:
            for engine in self.engines:
                result = output.results.get(engine)
                verdict, error = (result.verdict, result.error) if result else ("baseline", None)
                distance = output.float64_errors.get(engine)
                rows.append([output.name, engine, verdict, _number(error), _number(distance)])
        header = ["output", "engine", "verdict", "error", "from float64"]
        return table_lines(header, rows) if rows else []


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}" if value else "0"


def _plain_data(value: Any) -> Any:
    if is_dataclass(value):
        names = [field.name for field in fields(value) if field.repr]
        return {name: _plain_data(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {key: _plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain_data, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
