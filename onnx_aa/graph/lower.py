"""Lowers a graph to a plan: binds each node, and decides where each value lives.

A value has up to three slots: where it was made, on the device and on the host. A transfer step
fills one of the last two just before the first node that needs it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa import transfer
from onnx_aa.backend import Backend
from onnx_aa.dispatcher import function_body, registry
from onnx_aa.dispatcher.attributes import from_ir_attribute
from onnx_aa.dispatcher.binder import Bound, Call, host_for
from onnx_aa.dispatcher.failures import ExplainedError, explain
from onnx_aa.dispatcher.fallback import Fallbacks, Rescue, check_gradients, cuts_gradients
from onnx_aa.dispatcher.operator import Operator
from onnx_aa.dispatcher.parameters import Role
from onnx_aa.errors import Error, InvalidModelError, TracedValueError
from onnx_aa.graph import nodes
from onnx_aa.graph.bindings import Bindings
from onnx_aa.graph.border import cross
from onnx_aa.graph.constants import Constants
from onnx_aa.graph.host_values import wanted_on_host
from onnx_aa.graph.invocation import Invocation, restore_narrowed
from onnx_aa.graph.plan import NOTHING, Kind, Plan, Schedule, Step, step_by_step, with_frees
from onnx_aa.graph.widths import outgrowing_outputs
from onnx_aa.limits import Limits
from onnx_aa.value_types import UNKNOWN, Type, Value, element_type

_SMALL = 64
"""A float constant with more elements than this is a weight, and no part of shape arithmetic."""


@dataclass(frozen=True)
class Lowering:
    """What a graph and its subgraphs share while they are lowered."""

    backend: Backend
    opsets: Mapping[str, int]
    limits: Limits
    kernels: registry.Kernels = field(default_factory=dict)
    constants: Constants = field(default_factory=Constants)
    types: dict[ir.Value, Type] = field(default_factory=dict)
    """The type of each value that is fed or computed. The others are constants."""
    wanted: set[ir.Value] = field(default_factory=set)
    """The values that are wanted on the host."""
    steps: list[Step] = field(default_factory=list)
    """The step of every node, those of subgraphs included."""
    problems: list[Error] | None = None
    """If given, errors are collected here and lowering goes on past them."""
    schedule: Schedule = step_by_step
    fallbacks: Fallbacks = field(default_factory=Fallbacks)
    bindings: Bindings = field(default_factory=Bindings)

    def lower(
        self, graph: ir.Graph, inputs: Mapping[ir.Value, Type], outputs: Sequence[ir.Value]
    ) -> Plan:
        """Lower the part of a graph between any of its values."""
        self.types.update(inputs)
        needed = self.needed_nodes(graph, outputs)
        self.wanted.update(wanted_on_host(needed, self.operator_of))
        return _Builder(self, list(inputs)).build(needed, outputs)

    def fallback_reasons(self) -> list[str]:
        return [f"{step.where}: {step.fallback}" for step in self.steps if step.fallback]

    def operator_of(self, node: ir.Node) -> Operator | None:
        try:
            return nodes.operator_of(node, self.opsets, self.kernels)
        except Error:
            return None  # It is reported when the node is bound.

    def constant(self, value: ir.Value) -> ir.TensorProtocol | None:
        return None if value in self.types else value.const_value

    def type_of(self, value: ir.Value) -> Type:
        if value in self.types:
            return self.types[value]
        if value.const_value is None:
            raise InvalidModelError(
                f'it reads "{value.name}", which is not fed, is no weight, and is the output of '
                "no earlier node. Feed it, or give it in `weights=`."
            )
        return value.const_value.dtype

    def needed_nodes(self, graph: ir.Graph, outputs: Sequence[ir.Value]) -> list[ir.Node]:
        live = set(outputs)
        needed = []
        for node in reversed(graph):
            if any(
                v in live and v not in self.types and v.const_value is None for v in node.outputs
            ):
                needed.append(node)
                live.update(nodes.reads(node))
        return needed[::-1]


class Subgraph:
    """A graph attribute. Its node's type rule lowers it, and its captures follow its inputs."""

    plan: Plan

    def __init__(self, lowering: Lowering, graph: ir.Graph) -> None:
        self._lowering = lowering
        self._graph = graph
        self.captures = [v for v in nodes.captures(graph) if lowering.constant(v) is None]
        self.input_shapes = list(map(_declared_shape, graph.inputs))
        self.output_shapes = list(map(_declared_shape, graph.outputs))

    def infer(self, input_types: Sequence[Type]) -> Sequence[Type]:
        graph, lowering = self._graph, self._lowering
        inputs = list(graph.inputs)
        if len(inputs) != len(input_types):  # Old models list their weights as inputs.
            inputs = [value for value in inputs if not value.is_initializer()]
        if len(inputs) != len(input_types):
            raise InvalidModelError(
                f'its subgraph "{graph.name}" has {len(inputs)} inputs, but is given '
                f"{len(input_types)}. Make the two agree."
            )
        for value in self.captures:
            lowering.type_of(value)
        lowering.types.update(zip(inputs, (t or UNKNOWN for t in input_types), strict=True))
        needed = lowering.needed_nodes(graph, graph.outputs)
        builder = _Builder(lowering, [*inputs, *self.captures])
        self.plan = builder.build(needed, list(graph.outputs))
        return self.plan.output_types

    @property
    def fallback_reasons(self) -> list[str]:
        return self._lowering.fallback_reasons()

    @property
    def outgrowing(self) -> frozenset[int] | None:
        return self.plan.outgrowing

    def __call__(self, *inputs: Value) -> Sequence[Value]:
        return self.plan.run(inputs)


def _declared_shape(value: ir.Value) -> tuple[int | None, ...] | None:
    dims = value.shape
    return None if dims is None else tuple(d if isinstance(d, int) else None for d in dims)


@dataclass(frozen=True, slots=True)
class Closure:
    """A subgraph with the values that it captures in one run."""

    subgraph: Subgraph
    captured: Sequence[Value]

    @property
    def input_shapes(self) -> Sequence[tuple[int | None, ...] | None]:
        return self.subgraph.input_shapes

    @property
    def output_shapes(self) -> Sequence[tuple[int | None, ...] | None]:
        return self.subgraph.output_shapes

    def __call__(self, *inputs: Value) -> Sequence[Value]:
        return self.subgraph.plan.run((*inputs, *self.captured))


def lower_eager_body(
    graph: ir.Graph,
    opsets: Mapping[str, int],
    backend: Backend,
    limits: Limits,
    fallbacks: Fallbacks,
) -> Subgraph:
    newest = {domain: registry.newest_opset(domain) for domain in registry.KNOWN_OPSETS}
    lowering = Lowering(backend, {**newest, **opsets}, limits, fallbacks=fallbacks)
    return _standalone(lowering, graph)


def _standalone(lowering: Lowering, graph: ir.Graph) -> Subgraph:
    # No Loop node says that the first output of an eager body is its condition.
    conditions = [value for value in graph.outputs[:1] if value.dtype == ir.DataType.BOOL]
    lowering.wanted.update(wanted_on_host(graph, lowering.operator_of, conditions))
    return Subgraph(lowering, graph)


@dataclass(slots=True)
class _Slots:
    made: int | None = None
    device: int | None = None
    host: int | None = None
    is_shape: bool = False
    """It may be on the host as a part of shape arithmetic."""


class _Builder:
    """Lowers one graph."""

    def __init__(self, lowering: Lowering, inputs: Sequence[ir.Value]) -> None:
        self._lowering = lowering
        self._backend = lowering.backend
        self._steps: list[Step] = []
        self._constants: dict[int, Callable[[], Value]] = {}
        self._slots: dict[ir.Value, _Slots] = {}
        self._leaving: dict[ir.Value, str] = {}
        """The values from which a fallback computes floats, with its reason."""
        self._size = NOTHING + 1
        self._inputs = tuple(self._define(value, None, self._is_integer(value)) for value in inputs)

    def build(self, needed: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> Plan:
        lowering = self._lowering
        for node in needed:
            try:
                self._add_node(node)
            except Error as error:
                if lowering.problems is None:
                    raise
                lowering.problems.append(error)
                self._define_outputs(node, [UNKNOWN] * len(node.outputs), None, False)
        try:
            types = tuple(map(lowering.type_of, outputs))
        except Error as error:
            error.locate("an output of the graph")
            raise
        # A result that is on the host stays there: whoever takes it moves it if need be.
        slots = tuple(self._slot(value, Role.SHAPE, None) for value in outputs)
        backend, size, constants = self._backend, self._size, self._constants
        steps = with_frees(self._steps, set(range(size)) - {NOTHING, *slots, *constants})
        plan = Plan(backend, steps, size, self._inputs, slots, types, constants, lowering.schedule)
        if not backend.narrowed:
            return plan
        return replace(plan, outgrowing=outgrowing_outputs(steps, constants, slots))

    def _add_node(self, node: ir.Node) -> None:
        lowering, backend = self._lowering, self._backend
        operator = nodes.operator_of(node, lowering.opsets, lowering.kernels)
        where = nodes.describe(node, lowering.opsets)
        try:
            call = self._call(node, operator)
            is_late = not call.bodies and any(
                type_ is not None and element_type(type_) == UNKNOWN for type_ in call.input_types
            )
            bound = None if is_late else lowering.bindings.bind(call, backend, lowering.limits)
        except Exception as error:
            raise explain(error, where, backend, None, ()) from error.__cause__

        values = node.inputs[: len(call.input_types)]
        made_on: Backend | None
        if bound is None:
            kind, run, made_on = Kind.DEVICE, _bind_late(call, where, lowering), None
            roles = (Role.SHAPE,) * len(values)
        elif self._is_shape_arithmetic(node, bound):
            kind, roles = Kind.SHAPE, bound.roles
            run, made_on = bound.run, bound.backend
            if not operator.reads_shape_only and not backend.is_host:
                on_host = lowering.bindings.bind(call, host_for(backend), lowering.limits)
                roles = tuple(role if role is Role.UNUSED else Role.CONDITION for role in roles)
                run, made_on = on_host.run, on_host.backend
                if not all(self._is_on_host(value) for value in values if value is not None):
                    run, made_on = _host_if_possible(on_host, bound, backend), None
        else:
            kind, roles = Kind.FALLBACK if bound.fallback else Kind.DEVICE, bound.roles
            run, made_on = bound.run, None if call.bodies else bound.backend
            if cuts_gradients(bound):
                self._leaving.update(
                    {value: str(bound.fallback) for value in values if value is not None}
                )

        inputs = [self._slot(value, role, node) for value, role in zip(values, roles, strict=True)]
        if fusion := nodes.fusion_of(node):
            run = _or_spelt_out(run, fusion, call, replace(lowering, backend=made_on or backend))
        if backend.unmixed is not None and node.meta.get(nodes.UNMIXED):
            run = backend.unmixed(run)
        if call.bodies:
            run = _with_closures(run, len(inputs), list(call.bodies.values()))
            captured = (value for body in call.bodies.values() for value in body.captures)
            inputs += [self._slot(value, Role.ANYWHERE, node) for value in captured]
        count = call.num_outputs or 0
        types = [UNKNOWN if bound is None else bound.output_type(i) for i in range(count)]
        outputs = self._define_outputs(
            node, types, made_on, kind is Kind.SHAPE or bool(call.bodies)
        )
        step = Step(kind, run, tuple(inputs), outputs, node, where, bound)
        if bound is not None:
            step.rescue = Rescue(bound, backend, where, lowering.limits, lowering.fallbacks)
        self._steps.append(step)
        lowering.steps.append(step)

    def _call(self, node: ir.Node, operator: Operator) -> Call:
        lowering = self._lowering
        types = [None if value is None else lowering.type_of(value) for value in node.inputs]
        while types and types[-1] is None:
            types.pop()
        constants = {
            index: lowering.constants.on_host(tensor)
            for index, value in enumerate(node.inputs)
            if value is not None
            and (tensor := lowering.constant(value)) is not None
            and operator.role(index) is Role.HOST
            and not operator.signature.input(index).variadic
        }
        bodies = {name: Subgraph(lowering, graph) for name, graph in nodes.subgraphs(node).items()}
        attributes: dict[str, Any] = {
            name: from_ir_attribute(attribute)
            for name, attribute in node.attributes.items()
            if name not in bodies and attribute.value is not None
        }
        is_variadic = operator.signature.outputs[-1].variadic
        count = len(node.outputs) if is_variadic else nodes.wanted_outputs(node)
        if operator.from_function_body:
            graph = function_body.expand(operator, types, attributes, count)
            bodies = {"body": _standalone(replace(lowering, opsets=graph.opset_imports), graph)}
        omitted = frozenset(index for index, value in enumerate(node.outputs) if not value.name)
        return Call(operator, types, attributes, count, constants, bodies, omitted)

    def _is_shape_arithmetic(self, node: ir.Node, bound: Bound) -> bool:
        if bound.call.operator.reads_shape_only:
            return True
        if bound.call.bodies or self._lowering.wanted.isdisjoint(node.outputs):
            return False
        return all(self._slots_of(value).is_shape for value in node.inputs if value is not None)

    def _is_integer(self, value: ir.Value) -> bool:
        element = element_type(self._lowering.type_of(value))
        return element == DataType.BOOL or element.is_integer()

    def _is_on_host(self, value: ir.Value) -> bool:
        slots = self._slots_of(value)
        return slots.made is None or slots.made == slots.host

    def _new_slot(self) -> int:
        self._size += 1
        return self._size - 1

    def _define(self, value: ir.Value, made_on: Backend | None, is_shape: bool) -> int:
        """Give a value its slot. `made_on` is None where only running will tell."""
        slot = self._new_slot()
        slots = self._slots[value] = _Slots(slot, is_shape=is_shape)
        if self._backend.is_host or made_on is self._backend:
            slots.device = slot
        if self._backend.is_host or (made_on is not None and made_on.is_host):
            slots.host = slot
        return slot

    def _define_outputs(
        self, node: ir.Node, types: Sequence[Type], made_on: Backend | None, is_shape: bool
    ) -> tuple[int, ...]:
        slots = []
        for value, type_ in zip(node.outputs, types, strict=False):
            if value in self._slots:  # It is fed, and its node runs only for its other outputs.
                slots.append(self._new_slot())
            else:
                self._lowering.types[value] = type_
                slots.append(self._define(value, made_on, is_shape))
        return tuple(slots)

    def _slots_of(self, value: ir.Value) -> _Slots:
        if value not in self._slots:
            tensor = self._lowering.constant(value)
            assert tensor is not None, "`type_of` has refused anything else"
            is_weight = tensor.dtype.is_floating_point() and tensor.size > _SMALL
            self._slots[value] = _Slots(is_shape=not is_weight)
        return self._slots[value]

    def _slot(self, value: ir.Value | None, role: Role, node: ir.Node | None) -> int:
        """The slot in which a value is where its role needs it."""
        if value is None or role is Role.UNUSED:
            return NOTHING
        slots = self._slots_of(value)
        is_wanted = value in self._lowering.wanted
        if role is Role.ANYWHERE:
            role = Role.CONDITION if is_wanted else Role.DEVICE
        if role in (Role.CONDITION, Role.SHAPE):
            if slots.made is not None:
                return slots.made
            role = Role.HOST if is_wanted else Role.DEVICE
        if role is Role.HOST:
            slots.host = slots.host or self._move(value, slots, Kind.DOWNLOAD, node)
            return slots.host
        slots.device = slots.device or self._move(value, slots, Kind.UPLOAD, node)
        return slots.device

    def _move(self, value: ir.Value, slots: _Slots, kind: Kind, node: ir.Node | None) -> int:
        lowering, backend = self._lowering, self._backend
        slot = self._new_slot()
        # What a feed holds is the user's data, which must never saturate.
        shape = value in lowering.wanted and not value.is_graph_input()
        if (tensor := lowering.constant(value)) is not None:
            upload = partial(lowering.constants.on_device, tensor, backend, shape)
            read = partial(lowering.constants.on_host, tensor)
            self._constants[slot] = upload if kind is Kind.UPLOAD else read
            return slot
        assert node is not None and slots.made is not None
        type_, leaving = lowering.types[value], self._leaving
        where = f'{nodes.describe(node, lowering.opsets)}, input "{value.name}"'

        def upload_value(x: Value) -> Sequence[Value]:
            return (transfer.to_device(backend, x, type_, shape=shape),)

        def download_value(x: Value) -> Sequence[Value]:
            if value in leaving:
                check_gradients(backend, [x], leaving[value])
            try:
                return (transfer.to_host(backend, x, type_),)
            except TracedValueError:
                raise _cannot_read(value, node) from None

        run = upload_value if kind is Kind.UPLOAD else download_value
        self._steps.append(Step(kind, run, (slots.made,), (slot,), node, where))
        return slot


def _cannot_read(value: ir.Value, node: ir.Node) -> Error:
    sources: dict[ir.Value, None] = {}
    pending = [value]
    while pending:
        if (current := pending.pop()) not in sources:
            sources[current] = None
            producer = current.producer()
            if producer is not None and producer.op_type not in ("Shape", "Size"):
                pending += nodes.reads(producer)
    names = ", ".join(f'"{source.name}"' for source in sources if source.is_graph_input())
    return TracedValueError(
        f"cannot read this input. It decides an output's shape or layout, but depends on "
        f"{names or 'a tensor'}, which has no value while tracing. Give that as a NumPy array or "
        "an initializer, or run without tracing."
    )


def _host_if_possible(on_host: Bound, bound: Bound, backend: Backend) -> Callable[..., Any]:
    def run(*inputs: Value) -> Sequence[Value]:
        if all(map(transfer.is_on_host, inputs)):
            return on_host.run(*inputs)
        return bound.run(*bound.place(backend, inputs, shape=True))

    return run


def _or_spelt_out(
    run: Callable[..., Any], fusion: nodes.Fusion, call: Call, outer: Lowering
) -> Callable[..., Any]:
    """Run a fused kernel or, where it refuses its inputs, the nodes that it stands for."""
    backend, types = outer.backend, [type_ for type_ in call.input_types if type_ is not None]
    lowering = Lowering(backend, outer.opsets, outer.limits, outer.kernels, outer.constants)
    lowering = replace(lowering, fallbacks=outer.fallbacks)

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


def _with_closures(
    run: Callable[..., Any], count: int, bodies: Sequence[Subgraph]
) -> Callable[..., Any]:
    def run_with_closures(*inputs: Value) -> Any:
        closures, start = [], count
        for body in bodies:
            closures.append(Closure(body, inputs[start : start + len(body.captures)]))
            start += len(body.captures)
        return run(*inputs[:count], *closures)

    return run_with_closures


def _bind_late(call: Call, where: str, lowering: Lowering) -> Callable[..., Any]:
    """Bind on first sight of the types. Values of unknown type travel in their public form."""
    backend, limits, fallbacks = lowering.backend, lowering.limits, lowering.fallbacks

    @cache
    def bind_to(types: tuple[Type | None, ...], on: Backend) -> Invocation:
        invocation = Invocation(replace(call, input_types=types), on, where, limits, fallbacks)
        if reason := invocation.bound.fallback:
            fallbacks.permit(reason)
            fallbacks.note(on, where, reason)
        return invocation

    def run(*inputs: Value) -> Sequence[Value]:
        found = [
            transfer.type_of(x) if type_ is not None and element_type(type_) == UNKNOWN else type_
            for x, type_ in zip(inputs, call.input_types, strict=True)
        ]
        types = tuple(restore_narrowed(call.operator, found, backend))
        return cross(backend, partial(bind_to, types), inputs, types)

    return run
