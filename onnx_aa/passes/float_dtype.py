"""Chooses the type of each node for `float_dtype=`.

Every float value takes the new type under its old name, except sizes, what only a schema's fixed
type reads, and what may lie outside the new type's range. A node that cannot compute in the new
type gets Casts on both sides.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core.errors import Error
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import (
    FLOATS,
    HALVES,
    UNKNOWN,
    MapOf,
    SequenceOf,
    Type,
    element_type,
    from_ir_type,
    to_ir_type,
)
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.binder import Call, infer_output_types
from onnx_aa.dispatch.operator import Operator
from onnx_aa.dispatch.parameters import Role
from onnx_aa.dispatch.signature import Formal, from_ir_attribute
from onnx_aa.kernels._kernel import ML
from onnx_aa.load import nodes
from onnx_aa.load.nodes import all_nodes
from onnx_aa.passes.float_ranges import FITS, Fit, FloatRanges, convert_floats
from onnx_aa.passes.float_uses import READ_BITS
from onnx_aa.passes.retype import ROUNDS_NOTHING, Retyper
from onnx_aa.passes.sizes import FloatSizes
from onnx_aa.passes.survey import Survey, survey_types

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


_ONLY_FLOAT = frozenset[Type]([DataType.FLOAT])


class _Need(NamedTuple):
    """The type in which a node reads a float."""

    type: DataType
    is_fixed: bool = False
    """It is the old type because the value must not be rounded."""


def set_float_dtype(
    model: ir.Model, target: DataType, kernels: registry.Kernels, limits: Limits
) -> None:
    """Give the floats of a loaded model another type, in place."""
    _FloatDtype(model, target, survey_types(model, kernels, limits)).run()


class _FloatDtype(Retyper):
    def __init__(self, model: ir.Model, target: DataType, survey: Survey) -> None:
        super().__init__(model.graph)
        self._target, self._survey = target, survey
        self._sizes = FloatSizes(model.graph, survey)
        self._ranges = FloatRanges(model.graph, self._sizes, target)
        self._in_containers: DataType = DataType.FLOAT if target == DataType.BFLOAT16 else target
        if any(map(self._is_container, self._ranges.values)):
            self._in_containers = self._ranges.type
        self._needs: dict[tuple[ir.Node, int], _Need] = {}
        self._retyped: set[ir.Value] = set()
        self._in_bodies: dict[ir.Node, DataType] = {}

    def run(self) -> None:
        graphs = [graph for graph, _ in nodes.graphs(self.root)]
        every = list(all_nodes(self.root))
        constants = [n.outputs[0] for n in every if n.outputs and n.outputs[0].const_value]
        computing = [n for n in every if not (n.outputs and n.outputs[0].const_value)]
        operators = {node: self._plan_node(node) for node in computing}
        weights = (value for graph in graphs for value in graph.initializers.values())
        for value in dict.fromkeys([*self.root.inputs, *weights, *constants]):
            if self._is_float(value):
                self._retype_source(value)
        for node in computing:
            for body in nodes.subgraphs(node).values():
                for value in filter(self._is_float, body.inputs):
                    if not value.is_initializer():
                        self._set_type(value, self._carried_type(node, value))
        for node in computing:
            self._retype_node(node, operators[node])
        for value in self.root.outputs:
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
        self._retyped.add(value)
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
        is_out_of_range = node in self._ranges.nodes
        wanted = self._ranges.type if is_out_of_range else wanted
        has_container = any(self._is_container(v) for v in [*floats.values(), *node.outputs])
        if node.op_type in READ_BITS or (node in self._sizes.nodes and not has_container):
            self._needs.update({(node, i): _Need(self._old(v), True) for i, v in floats.items()})
            return operator
        results = [index for index, value in enumerate(node.outputs) if self._is_float(value)]
        operator = _version_for(node, operator, [*floats], results, wanted, self._survey.kernels)
        signature = operator.signature
        if nodes.subgraphs(node):
            inside = wanted if is_out_of_range else self._target
            self._in_bodies[node] = _type_in_bodies(node, operator, inside)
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
            elif _allows(formal, wanted):
                need = _Need(wanted, is_out_of_range and FITS not in value.meta)
            else:
                stand_in = self._in_bodies.get(node) or self._old(value)
                need = _Need(stand_in, not _allows(formal, DataType.FLOAT16))
            self._needs[node, index] = need
        # After a user's kernel, no type is known but the one that an attribute names.
        named = {a.value for name, a in node.attributes.items() if name in _TYPE_ATTRIBUTES}
        makes_floats = any(map(self._is_float, node.outputs)) or not FLOATS.isdisjoint(named)
        if makes_floats and _allows(signature.output(0), wanted):
            _retype_attributes(node, operator, wanted, self._fit(node.outputs[0]))
        return operator

    def _fit(self, value: ir.Value) -> Fit:
        return self._ranges.fits.get(value, Fit.ROUNDED)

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
        new = old if keeps or value in self._ranges.values else self._usual(value)
        self._set_type(value, new)
        if value.is_graph_input():
            value.meta["takes_any_float"] = True
        if tensor is None or new == old:
            return
        maker, graph = value.producer(), value.graph
        assert graph is not None
        if fixed and not value.is_graph_input():
            name = self.name_for(value, old)
            self.converted[value, old] = unrounded = ir.Value(name=name, const_value=tensor)
            graph.initializers[name] = unrounded
        value.const_value = _converted(tensor, new, self._fit(value))
        if maker is not None:
            maker.attributes.clear()
            maker.attributes["value"] = ir.AttrTensor("value", value.const_value)

    def _retype_node(self, node: ir.Node, operator: Operator | None) -> None:
        types: list[Type | None] = []
        for index, value in enumerate(node.inputs):
            type_ = None if value is None else self._sizes.type_of(value)
            if value is not None and (need := self._needs.get((node, index))):
                self.read_as(node, {index: need.type})
                type_ = SequenceOf(need.type) if isinstance(type_, SequenceOf) else need.type
            types.append(type_)
        if operator is None:
            return
        if node in self._in_bodies:
            made = self._retype_results(node)
        else:
            made = _output_types(node, operator, types)
        for index, value in enumerate(node.outputs):
            if self._is_float(value):
                type_ = element_type(made[min(index, len(made) - 1)]) or self._old(value)
                keeps = value in self._sizes.values or value in self._ranges.values
                keeps = keeps and value not in self.root.outputs
                self._set_type(value, type_)
                if not (keeps or self._is_container(value) or type_ == self._target):
                    self.expose_as(value, self._target)  # Users ask for values by name.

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
                body.outputs[skip + index] = self.as_type(value, type_)
                types[index : index + 1] = [type_]
        return [self._target] if node.op_type == "FlexAttention" else types

    def as_type(self, value: ir.Value, type_: DataType, reader: ir.Node | None = None) -> ir.Value:
        """Only float tensors are cast."""
        is_tensor = value in self._retyped and not self._is_container(value)
        return super().as_type(value, type_, reader) if is_tensor else value


def _allows(formal: Formal, type_: DataType) -> bool:
    return formal.allowed is None or not formal.allowed.isdisjoint([type_, SequenceOf(type_)])


def _version_for(
    node: ir.Node,
    operator: Operator,
    inputs: Sequence[int],
    outputs: Sequence[int],
    target: DataType,
    kernels: registry.Kernels,
) -> Operator:
    """Move a node to the opset in which most of these inputs and outputs may have the type.

    Most operators gained bfloat16 in a version that changed nothing else.
    """

    def refusals(version: Operator) -> int:
        signature = version.signature
        formals = [*map(signature.input, inputs), *map(signature.output, outputs)]
        return sum(not _allows(formal, target) for formal in formals)

    if operator.schema is None or (inputs and not operator.signature.inputs):
        return operator
    best = operator
    for opset in range(operator.opset + 1, registry.newest_opset(node.domain) + 1):
        if not refusals(best):
            break
        try:
            later = registry.resolve(node.op_type, node.domain, opset, kernels)
        except Error:
            break
        if _means_the_same(operator, later) and refusals(later) < refusals(best):
            best, node.version = later, opset
    return best


def _means_the_same(first: Operator, second: Operator) -> bool:
    one, other = first.signature, second.signature
    return (
        first.kernel.function is second.kernel.function
        and [f.name for f in one.inputs] == [f.name for f in other.inputs]
        and len(one.outputs) == len(other.outputs)
        and one.attributes.items() <= other.attributes.items()
    )


def _type_in_bodies(node: ir.Node, operator: Operator, target: DataType) -> DataType:
    """The type of the float tensors that a node hands to its subgraphs, and takes from them."""
    if node.op_type == "FlexAttention":  # They work on scores.
        default = DataType.FLOAT if target in HALVES else target
        return DataType(node.attributes.get_int("softmax_precision", default))
    return target if _allows(operator.signature.outputs[0], target) else DataType.FLOAT


def _retype_attributes(node: ir.Node, operator: Operator, target: DataType, fit: Fit) -> None:
    """Have a node whose attributes choose a float type for its result choose this one."""
    if node.op_type == "Cast":
        node.meta[ROUNDS_NOTHING] = node.attributes.get_int("to") != DataType.FLOAT16
    for name in _TYPE_ATTRIBUTES:
        if operator.schema is not None and name in operator.signature.attributes:
            node.attributes[name] = ir.AttrInt64(name, int(target))
    if node.op_type == "ConstantOfShape":
        given = node.attributes.get("value")
        fill = given.as_tensor() if given else ir.Tensor(np.zeros(1, np.float32))
        node.attributes["value"] = ir.AttrTensor("value", _converted(fill, target, fit))
    if node.op_type == "Optional" and "type" in node.attributes:
        is_sequence = isinstance(from_ir_type(node.attributes["type"].value.type), SequenceOf)
        content = to_ir_type(SequenceOf(target) if is_sequence else target)
        node.attributes["type"] = ir.AttrTypeProto("type", ir.TypeAndShape(content, None))


def _output_types(node: ir.Node, operator: Operator, types: list[Type | None]) -> Sequence[Type]:
    """What a node without subgraphs makes of inputs of these types."""
    while types and types[-1] is None:
        types.pop()
    try:
        attributes = {name: from_ir_attribute(a) for name, a in node.attributes.items()}
        call = Call(replace(operator, from_function_body=False), types, attributes)
        checked = operator.check_attributes(attributes)
        return infer_output_types(call, checked, nodes.wanted_outputs(node))
    except Error:
        return [UNKNOWN]  # It is reported when the node is bound.


def _converted(tensor: ir.TensorProtocol, type_: DataType, fit: Fit) -> ir.TensorProtocol:
    """The tensor in another type. It is read only when a run needs it."""

    def convert() -> ir.TensorProtocol:
        return ir.Tensor(convert_floats(tensor.numpy(), type_, fit), type_)

    shape = ir.Shape(tensor.shape.numpy())
    return ir.LazyTensor(convert, type_, shape, cache=True, name=tensor.name)
