"""Lowers a graph to a plan: a step for each node, on the host or the device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import onnx_ir as ir

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.context import Context
from onnx_aa.core.errors import Error
from onnx_aa.core.libraries import host
from onnx_aa.core.value_types import Symbolic, Type, Value
from onnx_aa.dispatch.binder import Bound, Call, host_for
from onnx_aa.dispatch.fallback import ExplainedError, Fallbacks, Rescue, cuts_gradients
from onnx_aa.dispatch.parameters import Role
from onnx_aa.load import nodes
from onnx_aa.load.nodes import node_name
from onnx_aa.passes.sizes import Sizes
from onnx_aa.passes.survey import Part, Subgraph, Survey
from onnx_aa.runtime import size_arithmetic
from onnx_aa.runtime.dynamic_slices import values_in, widths_of, with_widths
from onnx_aa.runtime.execution import bind_late
from onnx_aa.runtime.plan import NOTHING, Kind, Plan, Schedule, Step, step_by_step, with_frees
from onnx_aa.runtime.slots import Slots
from onnx_aa.runtime.widths import find_wide_outputs


@dataclass(frozen=True, kw_only=True)
class Lowering(Survey):
    """A survey that goes on to make plans."""

    schedule: Schedule = step_by_step
    fallbacks: Fallbacks = field(default_factory=Fallbacks)
    python_sizes: bool = False
    """Whether shape arithmetic may run on Python's numbers. Such values are no arrays."""
    steps: list[Step] = field(default_factory=list)
    """The step of every node, those of subgraphs included. They are not for running."""

    def lower(
        self, graph: ir.Graph, inputs: Mapping[ir.Value, Type], outputs: Sequence[ir.Value]
    ) -> Plan:
        """Lower the part of a graph between any of its values."""
        return self.plan(self.bind(graph, inputs, outputs))

    def plan(self, part: Part, conditions: Sequence[ir.Value] = ()) -> Plan:
        return _Builder(self, Sizes(self, part, conditions), part).build()

    def fallback_reasons(self) -> list[str]:
        return [f"{step.where}: {step.fallback}" for step in self.steps if step.fallback]


class _Builder:
    """Lowers one graph."""

    def __init__(self, lowering: Lowering, sizes: Sizes, part: Part) -> None:
        self._lowering, self._sizes, self._part = lowering, sizes, part
        self._backend = lowering.backend
        self._slots = Slots(lowering, sizes, part.opsets)

    def build(self) -> Plan:
        lowering, part, slots = self._lowering, self._part, self._slots
        inputs = tuple(slots.define(value, None) for value in part.inputs)
        if lowering.problems:  # Some nodes are left out, and the plan only says where the rest run.
            made = {value for node in part.nodes for value in node.outputs}
            for value in {*(v for node in part.nodes for v in nodes.reads(node)), *part.outputs}:
                if value not in made and lowering.constant(value) is None:
                    slots.define(value, None)
        for node in part.nodes:
            step = self._step(node, lowering.calls[node], lowering.bound.get(node))
            slots.steps.append(step)
            # A lowering may lie in a cycle, and must not keep the weights of a subgraph's plan.
            lowering.steps.append(replace(step, run=tuple, bodies={}) if step.bodies else step)
        # A result that is on the host stays there: whoever takes it moves it if need be.
        outputs = tuple(slots.of(value, Role.SHAPE, None) for value in part.outputs)
        backend, constants = self._backend, slots.constants
        steps = with_frees(slots.steps, set(range(slots.count)) - {NOTHING, *outputs, *constants})
        return Plan(
            backend,
            steps,
            slots.count,
            inputs,
            outputs,
            tuple(map(lowering.type_of, part.outputs)),
            constants,
            lowering.schedule,
            find_wide_outputs(steps, constants, outputs) if backend.narrowed else None,
        )

    def _step(self, node: ir.Node, call: Call, bound: Bound | None) -> Step:
        lowering, backend, slots = self._lowering, self._backend, self._slots
        where = nodes.describe(node, self._part.opsets)
        values = node.inputs[: len(call.input_types)]
        made_on: Backend | None
        roles: Sequence[Role]
        is_size = False
        if bound is None:
            kind, made_on, roles = Kind.DEVICE, None, (Role.SHAPE,) * len(values)
            run = bind_late(call, backend, where, lowering.limits, lowering.fallbacks)
        elif node in self._sizes.arithmetic:
            kind, (run, roles, made_on) = Kind.SHAPE, self._on_host(bound, values)
            is_size = lowering.python_sizes and size_arithmetic.has_rule(bound)
        else:
            kind, roles = Kind.FALLBACK if bound.fallback else Kind.DEVICE, bound.roles
            run, made_on = bound.run, None if call.bodies else bound.backend
            if cuts_gradients(bound):
                slots.leaving.update(dict.fromkeys(filter(None, values), str(bound.fallback)))

        if is_size and not call.operator.reads_shape_only:
            inputs = [slots.of_size(value, node) for value in values]
        else:
            inputs = [self._input(node, call, i, role) for i, role in enumerate(roles)]
        if bound is not None and is_size:
            run = size_arithmetic.by_rule(bound, run)
        if (
            bound
            and kind is Kind.DEVICE
            and (widths := widths_of(node, lowering, self._sizes.known))
        ):
            run = with_widths(Context(backend, lowering.limits), bound, widths)
            inputs += [slots.of(value, Role.CONDITION, node) for value in values_in(widths)]
            slots.bounds.update(node.inputs[1:3])
        if fusion := nodes.fusion_of(node):
            run = _or_spelt_out(run, fusion, call, replace(lowering, backend=made_on or backend))
        if backend.unmixed is not None and node.meta.get(nodes.UNMIXED):
            run = backend.unmixed(run)
        plans = {
            name: _Builder(lowering, self._sizes, body.part).build()
            for name, body in call.bodies.items()
            if body.part is not None
        }
        if call.bodies:
            bodies = [(body, plans.get(name)) for name, body in call.bodies.items()]
            run = with_closures(run, len(inputs), bodies)
            inputs += [
                slots.of(v, Role.ANYWHERE, node) for body, _ in bodies for v in body.captures
            ]

        outputs = [slots.define(v, made_on, is_size) for v in node.outputs[: call.num_outputs]]
        step = Step(kind, run, tuple(inputs), tuple(outputs), node, where, bound, plans)
        if kind is Kind.SHAPE and not call.operator.reads_shape_only:
            step.decides = not self._sizes.deciding.isdisjoint(node.outputs)
        if bound is not None:
            rescue = Rescue(bound, backend, where, lowering.limits, lowering.fallbacks)
            step.rescue = rescue
            if is_size:
                step.rescue = lambda error, xs: rescue(error, size_arithmetic.to_arrays(call, xs))
        return step

    def _on_host(
        self, bound: Bound, values: Sequence[ir.Value | None]
    ) -> tuple[Callable[..., Any], Sequence[Role], Backend | None]:
        """How shape arithmetic runs, where it takes its inputs, and where it leaves its results."""
        lowering, backend = self._lowering, self._backend
        if bound.call.operator.reads_shape_only or backend.is_host:
            return bound.run, bound.roles, bound.backend
        on_host = lowering.bindings.bind(bound.call, host_for(backend), lowering.limits)
        roles = [role if role is Role.UNUSED else Role.CONDITION for role in bound.roles]

        def run(*inputs: Value) -> Sequence[Value]:
            if Symbolic in map(type, inputs):
                return size_arithmetic.on_symbols(on_host, bound, backend, inputs)
            return on_host.run(*inputs)

        if all(map(self._slots.is_on_host, filter(None, values))):
            return run, roles, on_host.backend

        def on_host_if_possible(*inputs: Value) -> Sequence[Value]:
            if all(map(transfer.is_on_host, inputs)):
                return run(*inputs)
            return bound.run(*bound.place(backend, inputs, shape=True))

        return on_host_if_possible, roles, None

    def _input(self, node: ir.Node, call: Call, index: int, role: Role) -> int:
        slots, value = self._slots, node.inputs[index]
        if role is Role.HOST and value and slots.has_size(value) and slots.is_on_host(value):
            parameter = call.operator.input_parameter(index)
            if parameter is not None and parameter.takes_size:
                return slots.of_size(value, node)
        return slots.of(value, role, node)


def _or_spelt_out(
    run: Callable[..., Any], fusion: nodes.Fusion, call: Call, outer: Lowering
) -> Callable[..., Any]:
    """Run a fused kernel or, where it refuses its inputs, the nodes that it stands for."""
    backend, types = outer.backend, [type_ for type_ in call.input_types if type_ is not None]
    lowering = Lowering(
        backend,
        outer.opsets,
        outer.limits,
        outer.kernels,
        outer.constants,
        fallbacks=outer.fallbacks,
    )

    @cache
    def spelt_out() -> Plan:
        graph = fusion.spell_out()
        return lowering.lower(graph, dict(zip(graph.inputs, types, strict=True)), graph.outputs)

    def run_either(*inputs: Value) -> Any:
        try:
            return run(*inputs)
        except Exception as error:
            if not isinstance(error, Error) and not backend.is_unsupported(error):
                raise
        try:
            return spelt_out().run([x for x in inputs if x is not None])
        except Error as error:
            raise ExplainedError(error) from error.__cause__

    return run_either


@dataclass(frozen=True, slots=True)
class Closure:
    """A subgraph with the values that it captures in one run."""

    subgraph: Subgraph
    plan: Plan
    captured: Sequence[Value]

    @property
    def declared_inputs(self) -> Mapping[str, Type]:
        return self.subgraph.declared_inputs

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


@dataclass(frozen=True)
class Placement:
    node: str
    op_type: str
    backend: str
    """The library and device that compute it, such as "torch:cuda:0" or "numpy"."""
    reason: str
    is_fallback: bool
    """It runs in NumPy because the chosen backend cannot run it."""


def placements(lowering: Lowering) -> list[Placement]:
    """One for each node that the outputs need, those of subgraphs included."""
    backend, found = lowering.backend, []
    seen_running = lowering.fallbacks.found(backend)
    for step in lowering.steps:
        assert step.node is not None
        fallback = step.fallback or seen_running.get(step.where)
        if fallback:
            where, reason = host(), fallback
        elif step.kind is Kind.SHAPE and not backend.is_host:
            where, reason = host(), "shape arithmetic stays on the host"
        else:
            where, reason = backend, "the chosen backend runs it"
        name, op_type = node_name(step.node), step.node.op_type
        found.append(Placement(name, op_type, str(where), reason, bool(fallback)))
    return found
