"""Runs a model node for node, subgraphs included, with a hook at each node and value."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_aa.api.session import Session, backend_of_feeds, check_feed_names
from onnx_aa.core.backend import Backend
from onnx_aa.core.libraries import host
from onnx_aa.core.sequences import plain
from onnx_aa.core.transfer import admit, publish, to_numpy
from onnx_aa.core.value_types import NUMPY_DTYPES, SequenceOf, Type, Value, element_type, read_only
from onnx_aa.load import nodes
from onnx_aa.passes.survey import Constants
from onnx_aa.runtime.execution import Names, execute
from onnx_aa.runtime.feeds import check_feed
from onnx_aa.runtime.lower import Lowering
from onnx_aa.runtime.plan import Kind, Plan, Stage, Step, run_steps, step_by_step
from onnx_aa.runtime.program import Program

Feeds: TypeAlias = Mapping[str, Value]
Compute: TypeAlias = Callable[[Step, Sequence[Value]], Sequence[Value]]
"""Gives the results of a step from its inputs."""

_CONTROL_FLOW = ("cond", "loop", "scan")
"""A library's own versions of these trace their bodies, in which no value can then be seen."""
_TRANSFERS = (Kind.UPLOAD, Kind.DOWNLOAD)


def program_of(session: Session) -> Program:
    return session._program


def host_feeds(graph: ir.Graph, feeds: Feeds | None) -> dict[str, Value]:
    """Return checked copies of the feeds, as NumPy arrays of the model's types."""
    check_feed_names(graph, feeds := {} if feeds is None else feeds)
    copies = {}
    for value in graph.inputs:
        if (name := str(value.name)) in feeds:
            # Lists and narrowed integers pass on the backend that they come from.
            type_, feed = check_feed(backend_of_feeds([feeds[name]]), value, feeds[name])
            copies[name] = deepcopy(publish(host(), admit(host(), to_numpy(feed), type_), type_))
    return copies


class _WithDeadNodes(Lowering):
    def needed_nodes(self, graph: ir.Graph, outputs: Sequence[ir.Value]) -> list[ir.Node]:
        named = [value for node in graph for value in node.outputs if value.name]
        return super().needed_nodes(graph, named)


@dataclass(frozen=True)
class _Scope:
    graph: ir.Graph
    owner: ir.Node | None = None
    path: str = ""


class Watcher:
    """One run of a session's model as it is written. Subclasses fill in the hooks.

    `compute` runs each node, on `backend` or else on NumPy.
    """

    def __init__(
        self,
        session: Session,
        compute: Compute = lambda step, inputs: step.run(*inputs),
        backend: Backend | None = None,
        dead_nodes: bool = False,
    ) -> None:
        self.session, self._compute = session, compute
        self._given = backend = backend or host()
        self.program = program = program_of(session)
        native = backend.overrides if program.options.native else {}
        kept = {name: function for name, function in native.items() if name not in _CONTROL_FLOW}
        self.backend = replace(backend.wide, overrides=kept)
        self.lowering = (_WithDeadNodes if dead_nodes else Lowering)(
            self.backend,
            program.model.opset_imports,
            program.limits,
            program.kernels,
            Constants(),
            schedule=self._schedule,
        )
        self.path = ""
        """The way to the running subgraph, as in "loop/body/if/then_branch/"."""
        self.trips: tuple[int, ...] = ()
        """The trip of each enclosing Loop or Scan, outermost first."""
        self.total = 0
        """The number of nodes that the main graph runs."""
        self.running: ir.Node | None = None
        """The innermost node that is running or, after an error, that raised it."""
        self._live: dict[ir.Value, Value] = {}
        self._scopes: dict[int, _Scope] = {}
        self._trips_made: dict[ir.Node, int] = {}

    def entered(self, graph: ir.Graph, inputs: Sequence[ir.Value]) -> None:
        """A graph is about to run on these inputs."""

    def computed(self, step: Step, node: ir.Node, outputs: Sequence[ir.Value]) -> None:
        """A node has run. `read` still gives its inputs."""

    def released(self, value: ir.Value) -> None:
        """No later node reads the value."""

    def read(self, value: ir.Value) -> Value:
        if (tensor := self.lowering.constant(value)) is not None:
            return self.lowering.constants.on_host(tensor)
        return plain(self._live[value])

    def shared(self, value: ir.Value) -> Value:
        """A value of a run on the host in its public form, which no one can change."""
        content, type_ = self.read(value), self.lowering.type_of(value)
        dtype = NUMPY_DTYPES.get(element_type(type_))
        if isinstance(content, np.ndarray | np.generic):
            return read_only(np.asarray(content, dtype))
        if isinstance(type_, SequenceOf) and content and not isinstance(content[0], dict):
            return [read_only(np.asarray(item, dtype)) for item in content]
        return content

    def run(self, feeds: Mapping[str, Value]) -> list[Value]:
        graph = self.program.model.graph
        check_feed_names(graph, feeds)
        types: dict[ir.Value, Type] = {}
        inputs = []
        for declared in graph.inputs:
            if (name := str(declared.name)) in feeds:
                types[declared], feed = check_feed(self._given, declared, feeds[name])
                inputs.append(feed)
        plan = self.lowering.lower(graph, types, self.program.outputs)
        self._find_scopes(plan, _Scope(graph))
        self.total = sum(step.kind not in _TRANSFERS for step in plan.steps)
        names = Names([str(v.name) for v in types], [str(v.name) for v in self.program.outputs])
        return execute(self.backend, lambda backend: plan, inputs, list(types.values()), names)

    def _find_scopes(self, plan: Plan, scope: _Scope) -> None:
        self._scopes[id(plan)] = scope
        for step in plan.steps:
            if step.node is not None and step.bound is not None:
                for name, graph in nodes.subgraphs(step.node).items():
                    path = f"{scope.path}{nodes.node_name(step.node)}/{name}/"
                    self._find_scopes(step.bodies[name], _Scope(graph, step.node, path))

    def _schedule(self, plan: Plan) -> Sequence[Stage]:
        if (scope := self._scopes.get(id(plan))) is None:  # It is an operator's function body.
            return step_by_step(plan)
        inputs = [value for value in scope.graph.inputs if value in self.lowering.types]
        stages = self._stages(plan, scope.graph)

        def run_graph(slots: list[Value]) -> None:
            outer = self.path, self.trips
            self.path = scope.path
            if scope.owner is not None and scope.owner.op_type != "If":
                self.trips += (self._trips_made[scope.owner],)
                self._trips_made[scope.owner] += 1
            self._live.update(zip(inputs, (slots[slot] for slot in plan.inputs), strict=False))
            self.entered(scope.graph, inputs)
            for stage in stages:
                stage(slots)
            self.path, self.trips = outer

        return [run_graph]

    def _stages(self, plan: Plan, graph: ir.Graph) -> list[Stage]:
        stages: list[Stage] = []
        pending = {value for node in graph for value in node.outputs}.difference(graph.outputs)
        for step in reversed(plan.steps):
            if step.kind in _TRANSFERS or step.node is None:
                stages.append(partial(run_steps, [step], plan.backend))
                continue
            last_used = pending.intersection([*nodes.reads(step.node), *step.node.outputs])
            pending -= last_used
            hooked = replace(step, run=lambda *xs, step=step: self._compute(step, xs), frees=())
            stages.append(partial(self._run_node, step, hooked, last_used))
        return stages[::-1]

    def _run_node(
        self, step: Step, hooked: Step, last_used: set[ir.Value], slots: list[Value]
    ) -> None:
        node = step.node
        assert node is not None
        self._trips_made[node] = 0
        outer, self.running = self.running, node
        run_steps([hooked], self.backend, slots)
        self.running = outer
        made = {
            v: slots[slot] for v, slot in zip(node.outputs, step.outputs, strict=False) if v.name
        }
        self._live.update(made)
        self.computed(step, node, list(made))
        for slot in step.frees:
            slots[slot] = None
        for value in last_used:
            self._live.pop(value, None)
            self.released(value)


QUIET_SECONDS = 2.0
"""A run that is over sooner shows nothing."""


@contextmanager
def searching(task: str, shows_progress: bool) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows progress on stderr. NumPy's warnings are off meanwhile.

    A terminal gets one line that is rewritten, and a log a new line every few seconds.
    """
    due, width = monotonic() + QUIET_SECONDS, 0

    def show(state: str) -> None:
        nonlocal due, width
        if shows_progress and monotonic() >= due:
            line, is_terminal = f"{task}: {state}", sys.stderr.isatty()
            print(line.ljust(width), end="\r" if is_terminal else "\n", file=sys.stderr, flush=True)
            due, width = (monotonic() + 0.1, len(line)) if is_terminal else (monotonic() + 5, 0)

    try:
        with np.errstate(all="ignore"):
            yield show
    finally:
        if width:
            print(" " * width, end="\r", file=sys.stderr, flush=True)
