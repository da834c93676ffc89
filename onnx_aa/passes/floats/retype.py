"""The rewrite that gives a model's floats another type.

Every float value takes the new type under its old name, except sizes, what only a schema's fixed
type reads, and what may lie outside the new type's range. A node that cannot work in the new type
gets Casts on both sides.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import (
    FLOATS,
    HALVES,
    UNKNOWN,
    MapOf,
    SequenceOf,
    Type,
    element_type,
    to_ir_type,
)
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.operator import Operator
from onnx_aa.dispatch.parameters import Role
from onnx_aa.kernels._kernel import ML
from onnx_aa.load import nodes, structure
from onnx_aa.load.nodes import all_nodes
from onnx_aa.passes.floats.formats import Fit
from onnx_aa.passes.floats.ranges import FITS, FloatRanges
from onnx_aa.passes.floats.retype_operators import (
    TYPE_ATTRIBUTES,
    allows,
    converted,
    output_types,
    retype_attributes,
    type_in_bodies,
    version_for,
)
from onnx_aa.passes.floats.uses import READ_BITS, ROUNDS_NOTHING
from onnx_aa.passes.sizes import FloatSizes
from onnx_aa.passes.survey import Survey, survey_types

_ONLY_FLOAT = frozenset[Type]([DataType.FLOAT])


class _Need(NamedTuple):
    """The type in which a node reads a float."""

    type: DataType
    is_fixed: bool = False
    """It is the old type because the value must not be rounded."""


def retype(model: ir.Model, target: DataType, kernels: registry.Kernels, limits: Limits) -> None:
    """Change a loaded model in place."""
    _Retyper(model, target, survey_types(model, kernels, limits)).run()


class _Retyper:
    def __init__(self, model: ir.Model, target: DataType, survey: Survey) -> None:
        self._model, self._target, self._survey = model, target, survey
        self._sizes = FloatSizes(model.graph, survey)
        self._wide = FloatRanges(model.graph, self._sizes, target)
        self._in_containers: DataType = DataType.FLOAT if target == DataType.BFLOAT16 else target
        if any(map(self._is_container, self._wide.values)):
            self._in_containers = self._wide.type
        self._needs: dict[tuple[ir.Node, int], _Need] = {}
        self._types: dict[ir.Value, DataType] = {}
        """The new element type of each float."""
        self._in_bodies: dict[ir.Node, DataType] = {}
        self._forms: dict[tuple[ir.Value, DataType], ir.Value] = {}
        """A value in another type than its own."""

    def run(self) -> None:
        graphs = [graph for graph, _ in structure.graphs(self._model.graph)]
        every = list(all_nodes(self._model.graph))
        constants = [n.outputs[0] for n in every if n.outputs and n.outputs[0].const_value]
        computing = [n for n in every if not (n.outputs and n.outputs[0].const_value)]
        operators = {node: self._plan_node(node) for node in computing}
        weights = (value for graph in graphs for value in graph.initializers.values())
        for value in dict.fromkeys([*self._model.graph.inputs, *weights, *constants]):
            if self._is_float(value):
                self._retype_source(value)
        for node in computing:
            for body in nodes.subgraphs(node).values():
                for value in filter(self._is_float, body.inputs):
                    if not value.is_initializer():
                        self._set_type(value, self._carried_type(node, value))
        for node in computing:
            self._retype_node(node, operators[node])
        for value in self._model.graph.outputs:
            if self._sizes.type_of(value) == UNKNOWN and value.dtype in FLOATS:
                value.dtype = self._target  # A user's kernel is taken to follow its inputs.

    def _old(self, value: ir.Value) -> DataType:
        return element_type(self._sizes.type_of(value))

    def _is_float(self, value: ir.Value) -> bool:
        type_ = self._sizes.type_of(value)
        is_map = isinstance(getattr(type_, "element", type_), MapOf)
        return self._old(value) in FLOATS and not is_map

    def _is_container(self, value: ir.Value) -> bool:
        maker = value.producer()
        is_optional = isinstance(value.type, ir.OptionalType) or (
            maker is not None and maker.op_type == "Optional"
        )
        return is_optional or isinstance(self._sizes.type_of(value), SequenceOf)

    def _usual(self, *values: ir.Value | None) -> DataType:
        """The new type. Sequences and optionals all have one, which is never bfloat16."""
        has_container = any(value is not None and self._is_container(value) for value in values)
        return self._in_containers if has_container else self._target

    def _set_type(self, value: ir.Value, type_: DataType) -> None:
        self._types[value] = type_
        value.type = value.type or to_ir_type(self._sizes.type_of(value))
        value.dtype = type_

    def _plan_node(self, node: ir.Node) -> Operator | None:
        """Decide what a node reads, and give it its new opset and attributes."""
        operator = self._survey.operator_of(node)
        floats = {i: v for i, v in enumerate(node.inputs) if v and self._is_float(v)}
        if operator is None:
            return None
        hands_on = node.op_type in ("If", "Loop")
        wanted = self._target if hands_on else self._usual(*node.inputs, *node.outputs)
        is_wide = node in self._wide.nodes
        wanted = self._wide.type if is_wide else wanted
        has_container = any(self._is_container(v) for v in [*floats.values(), *node.outputs])
        if node.op_type in READ_BITS or (node in self._sizes.nodes and not has_container):
            self._needs.update({(node, i): _Need(self._old(v), True) for i, v in floats.items()})
            return operator
        results = [index for index, value in enumerate(node.outputs) if self._is_float(value)]
        operator = version_for(node, operator, [*floats], results, wanted, self._survey.kernels)
        signature = operator.signature
        if nodes.subgraphs(node):
            self._in_bodies[node] = type_in_bodies(
                node, operator, wanted if is_wide else self._target
            )
        for index, value in floats.items() if signature.inputs else ():
            formal = signature.input(index)
            alike = [i for i in floats if signature.input(i).variable == formal.variable]
            if self._is_container(value):
                need = _Need(self._usual(value))
            elif node.op_type == "Loop":
                carried = node.attributes["body"].as_graph().inputs[index]
                need = _Need(self._carried_type(node, carried), carried in self._sizes.values)
            elif all(operator.role(i) is Role.HOST for i in alike):
                need = _Need(self._old(value), True)
            elif node.domain == ML and signature.output(0).allowed == _ONLY_FLOAT:
                # It gives float32 whatever it reads, and trees have thresholds fitted to that.
                need = _Need(self._old(value), self._target in HALVES)
            elif allows(formal, wanted):
                need = _Need(wanted, is_wide and FITS not in value.meta)
            else:
                stand_in = self._in_bodies.get(node) or self._old(value)
                need = _Need(stand_in, not allows(formal, DataType.FLOAT16))
            self._needs[node, index] = need
        # After a user's kernel, no type is known but the one that an attribute names.
        named = {a.value for name, a in node.attributes.items() if name in TYPE_ATTRIBUTES}
        makes_floats = any(map(self._is_float, node.outputs)) or not FLOATS.isdisjoint(named)
        if makes_floats and allows(signature.output(0), wanted):
            retype_attributes(node, operator, wanted, self._fit(node.outputs[0]))
        return operator

    def _fit(self, value: ir.Value) -> Fit:
        return self._wide.fits.get(value, Fit.ROUNDED)

    def _carried_type(self, node: ir.Node, value: ir.Value) -> DataType:
        """The type in which a value enters or leaves a node's subgraph."""
        if self._is_container(value):
            return self._usual(value)
        if node.op_type in ("If", "Loop") and value in self._sizes.values:
            return self._old(value)
        return self._in_bodies.get(node, self._target)

    def _retype_source(self, value: ir.Value) -> None:
        """An input or a constant."""
        old, tensor = self._old(value), value.const_value
        needs = [self._needs.get((node, index)) for node, index in value.uses()]
        fixed = [need for need in needs if need is not None and need.is_fixed]
        is_result = value.is_graph_output() and value not in self._sizes.values
        keeps = not is_result and (value.is_graph_output() or needs) and len(fixed) == len(needs)
        new = old if keeps or value in self._wide.values else self._usual(value)
        self._set_type(value, new)
        if value.is_graph_input():
            value.meta["takes_any_float"] = True
        if tensor is None or new == old:
            return
        maker, graph = value.producer(), value.graph
        assert graph is not None
        if fixed and not value.is_graph_input():
            name = _form_name(value, old)
            self._forms[value, old] = unrounded = ir.Value(name=name, const_value=tensor)
            graph.initializers[name] = unrounded
        value.const_value = converted(tensor, new, self._fit(value))
        if maker is not None:
            maker.attributes.clear()
            maker.attributes["value"] = ir.AttrTensor("value", value.const_value)

    def _retype_node(self, node: ir.Node, operator: Operator | None) -> None:
        types: list[Type | None] = []
        for index, value in enumerate(node.inputs):
            type_ = None if value is None else self._sizes.type_of(value)
            if value is not None and (need := self._needs.get((node, index))):
                node.replace_input_with(index, self._in_type(value, need.type))
                type_ = SequenceOf(need.type) if isinstance(type_, SequenceOf) else need.type
            types.append(type_)
        if operator is None:
            return
        if node in self._in_bodies:
            made = self._retype_results(node)
        else:
            made = output_types(node, operator, types)
        for index, value in enumerate(node.outputs):
            if self._is_float(value):
                type_ = element_type(made[min(index, len(made) - 1)]) or self._old(value)
                keeps = value in self._sizes.values or value in self._wide.values
                keeps = keeps and value not in self._model.graph.outputs
                if keeps or self._is_container(value) or type_ == self._target:
                    self._set_type(value, type_)
                else:
                    self._cast_output(node, value, type_)

    def _retype_results(self, node: ir.Node) -> Sequence[Type]:
        """Give the results of a node's subgraphs the types that it hands on, and return those."""
        types: list[Type] = [self._in_bodies[node]] * len(node.outputs)
        skip = int(node.op_type == "Loop")  # Its body returns a condition first.
        for body in nodes.subgraphs(node).values():
            handed_to = body.inputs[2:] if skip else node.outputs
            for index, value in enumerate(body.outputs[skip:]):
                type_ = self._in_bodies[node]
                if index < len(handed_to):
                    type_ = self._carried_type(node, handed_to[index])
                body.outputs[skip + index] = self._in_type(value, type_)
                types[index : index + 1] = [type_]
        return [self._target] if node.op_type == "FlexAttention" else types

    def _in_type(self, value: ir.Value, type_: DataType) -> ir.Value:
        if self._types.get(value, type_) == type_ or self._is_container(value):
            return value
        if (value, type_) not in self._forms:
            cast = _cast(value, ir.Value(name=_form_name(value, type_)), type_)
            maker, graph = value.producer(), value.graph
            assert isinstance(graph, ir.Graph)
            if maker is not None:
                graph.insert_after(maker, cast)
            elif len(graph):
                graph.insert_before(graph[0], cast)
            else:
                graph.append(cast)
            self._forms[value, type_] = cast.outputs[0]
        return self._forms[value, type_]

    def _cast_output(self, node: ir.Node, value: ir.Value, made: DataType) -> None:
        """The value's name goes to a Cast of it, since users ask for values by name."""
        name, graph = value.name, node.graph
        assert graph is not None
        self._set_type(value, made)
        cast = self._in_type(value, self._target)
        value.name, cast.name, cast.shape = _form_name(value, made), name, value.shape
        if graph is self._model.graph and value.is_graph_output():
            for index, output in enumerate(graph.outputs):
                if output is value:
                    graph.outputs[index] = cast


def _form_name(value: ir.Value, type_: DataType) -> str:
    return f"{value.name} as {type_.name.lower()}"


def _cast(source: ir.Value, result: ir.Value, type_: DataType) -> ir.Node:
    result.dtype = type_
    attributes = [ir.AttrInt64("to", int(type_))]
    # Cast knows bfloat16 from opset 13 on, whatever the model imports.
    cast = ir.Node("", "Cast", [source], attributes, outputs=[result], version=13, name=result.name)
    cast.meta[ROUNDS_NOTHING] = True
    return cast
