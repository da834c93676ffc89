"""Walks through a model once, and has every engine run each node on the way.

An engine runs a node on the inputs that all engines get, which shows whether the node is wrong,
and on its own earlier results, which shows how far it has drifted. Only live values are held.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.api.session import Session
from onnx_aa.core.value_types import NUMPY_DTYPES, Value
from onnx_aa.load import nodes
from onnx_aa.research.comparison.distance import form, is_identical, largest_error
from onnx_aa.research.comparison.engines import Answer, Engine
from onnx_aa.research.comparison.excerpt import Excerpt, outer_values
from onnx_aa.research.comparison.judge import PRECISIONS, Judge, divergence, failure
from onnx_aa.research.report import VERDICTS, Amplifier, Divergence, NodeResult, Result, Verdict
from onnx_aa.research.watch import Watcher
from onnx_aa.runtime.plan import Kind, Step

_EVERY_VISIT = 32
"""A node in a loop is replayed on this many visits, and then on the 64th, the 128th, and so on."""


@dataclass(eq=False)
class _EngineRun:
    """One engine's own run."""

    engine: Engine
    own: dict[ir.Value, Value] = field(default_factory=dict)
    """Its live values, where they differ from the shared ones."""
    tainted: set[ir.Value] = field(default_factory=set)
    """The values that come from a node at which it diverged."""
    divergences: int = 0
    drifts: dict[ir.Value, float] = field(default_factory=dict)
    gain: float = 1
    """The greatest factor by which a node has raised its drift."""


class _Attempt(NamedTuple):
    run: _EngineRun
    replayed: Answer
    """On the shared inputs."""
    drifted: Sequence[Value]
    """On the engine's own."""


class Replayer(Watcher):
    """The shared inputs are those of the run that it watches."""

    def __init__(
        self,
        session: Session,
        engines: Sequence[Engine],
        options: Mapping[str, Any],
        progress: Callable[[str], None],
    ) -> None:
        super().__init__(session, self._count_and_run)
        self._runs = [_EngineRun(engine) for engine in engines]
        self.options, self.progress = options, progress
        self._visits: Counter[ir.Node] = Counter()
        self._divergences_before: dict[ir.Node, dict[_EngineRun, int]] = {}
        self._done = 0
        self.results: dict[ir.Node, NodeResult] = {}
        self.divergences: dict[str, Divergence] = {}
        """Each engine's first."""
        self.failures: dict[str, Divergence] = {}
        self.amplifiers: dict[str, Amplifier] = {}
        """For each engine, the node that raises its drift by the greatest factor."""

    def excerpt(self, part: Sequence[ir.Node], outputs: Mapping[ir.Value, Value]) -> Excerpt:
        """Return some nodes with what they read in the watched run."""
        inputs = {value: self.shared(value) for value in outer_values(part, list(outputs))}
        return Excerpt(self.program.model, self.lowering, part, inputs, outputs)

    def record_failure(self, excerpt: Excerpt, engine: str, error: Exception) -> Result:
        found = failure("failure", excerpt, engine, error)
        self.failures.setdefault(engine, self._located(found))
        return Result("failed", detail=found.detail)

    def _count_and_run(self, step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
        if step.node is not None and nodes.subgraphs(step.node):
            self._divergences_before[step.node] = {r: r.divergences for r in self._runs}
        return step.run(*inputs)

    def released(self, value: ir.Value) -> None:
        for run in self._runs:
            run.own.pop(value, None)

    def computed(self, step: Step, node: ir.Node, outputs: Sequence[ir.Value]) -> None:
        self.progress(f"node {self._done + 1:,} of {self.total:,}")
        self._done += not self.path
        self._visits[node] += 1
        for value in outputs:
            self.released(value)
        if (visit := self._visits[node]) <= _EVERY_VISIT or visit.bit_count() == 1:
            made = {value: self.shared(value) for value in outputs}
            self._replay(self.excerpt([node], made), step.kind is Kind.SHAPE)

    def _replay(self, excerpt: Excerpt, is_shape_arithmetic: bool) -> None:
        node, part = excerpt.nodes[0], excerpt.generic
        feeds, is_one_node = part.feeds(excerpt.inputs), not excerpt.has_subgraphs
        judge = Judge(part.serialized, feeds, self.options, is_one_node=is_one_node)
        baseline: _Attempt | None = None
        for run in self._runs:
            try:
                attempt = self._attempt(run, excerpt, is_shape_arithmetic)
            except Exception as error:
                self._note(node, run, self.record_failure(excerpt, run.engine.name, error))
                continue
            if baseline is None:
                baseline = attempt
                self._carry(attempt, excerpt)
                continue
            result = self._compare(excerpt, judge, attempt, baseline)
            self._note(node, run, result)
            if result.verdict == "random":  # All go on with the same draw.
                for value in excerpt.outputs:
                    baseline.run.own.pop(value, None)
            else:
                self._carry(attempt, excerpt)

    def _attempt(self, run: _EngineRun, excerpt: Excerpt, is_shape_arithmetic: bool) -> _Attempt:
        replay = run.engine.prepare(excerpt, is_shape_arithmetic)
        drifted = replayed = replay(excerpt.inputs)
        if own := {value: run.own[value] for value in excerpt.inputs if value in run.own}:
            with suppress(Exception):  # Its drift may have taken an index out of range.
                drifted = replay({**excerpt.inputs, **own})
        return _Attempt(run, replayed, drifted.outputs)

    def _carry(self, attempt: _Attempt, excerpt: Excerpt) -> None:
        """Keep an engine's own results, unless later nodes could not take them."""
        any_float = attempt.run.engine.float_dtype is not None
        for (value, shared), own in zip(excerpt.outputs.items(), attempt.drifted, strict=True):
            if form(own, any_float) == form(shared, any_float) and not is_identical(own, shared):
                attempt.run.own[value] = own

    def _compare(self, excerpt: Excerpt, judge: Judge, one: _Attempt, other: _Attempt) -> Result:
        node, run, name = excerpt.nodes[0], one.run, one.run.engine.name
        before = self._divergences_before.get(node)
        is_wrong_inside = before is not None and before[run] < run.divergences
        earlier = self.results[node].results.get(name) if node in self.results else None
        is_known = is_wrong_inside or (earlier is not None and earlier.verdict == "diverged")
        verdicts = judge.verdicts(one.replayed, other.replayed, investigate=not is_known)
        verdict: Verdict = max(verdicts, key=VERDICTS.index, default="same")
        if verdict == "random":
            return Result(verdict)
        error = drift = largest_error(one.replayed.outputs, other.replayed.outputs)
        if any(attempt.drifted is not attempt.replayed.outputs for attempt in (one, other)):
            drift = largest_error(one.drifted, other.drifted)
        self._follow_drift(run, excerpt, drift)

        if verdict == "diverged" and not is_wrong_inside:
            index = verdicts.index(verdict)
            found = divergence("node", excerpt, one.replayed, other.replayed, index, judge.truth)
            self.divergences.setdefault(name, self._located(found))
            run.divergences += 1
            run.tainted.update(excerpt.outputs)
            return Result(verdict, error, drift, found.detail, nearer=found.nearer)
        if drift and (is_wrong_inside or not run.tainted.isdisjoint(excerpt.inputs)):
            run.tainted.update(excerpt.outputs)
            return Result("inherited", error, drift)
        return Result("inherited" if verdict == "diverged" else verdict, error, drift)

    def _follow_drift(self, run: _EngineRun, excerpt: Excerpt, drift: float) -> None:
        node = excerpt.nodes[0]
        before = max((run.drifts.get(value, 0.0) for value in excerpt.inputs), default=0.0)
        run.drifts.update(dict.fromkeys(excerpt.outputs, drift))
        step = PRECISIONS[NUMPY_DTYPES[run.engine.float_dtype or DataType.FLOAT]].eps
        gain = drift / max(before, step)
        # A Loop or an If only hands on what the nodes in it have done.
        if gain > run.gain and not excerpt.has_subgraphs:
            run.gain = gain
            found = Amplifier(nodes.node_name(node), node.op_type, before, drift)
            self.amplifiers[run.engine.name] = found

    def _located(self, found: Divergence) -> Divergence:
        return replace(found, subgraph=self.path, trip=self.trips)

    def _note(self, node: ir.Node, run: _EngineRun, result: Result) -> None:
        """Keep the worst of a node's visits."""
        if node not in self.results:
            self.results[node] = NodeResult(nodes.node_name(node), node.op_type, self.path, {})
        results, name = self.results[node].results, run.engine.name
        results[name] = max(results.get(name, result), result, key=Result.severity)
