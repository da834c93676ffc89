"""Finds the floats that are sizes and not data: Resize's scales, or `Floor(height * 0.7)`.

They are neither retyped nor trained.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_aa.dispatcher import registry
from onnx_aa.dispatcher.parameters import Role
from onnx_aa.graph.feeds import declared_type
from onnx_aa.graph.host_values import links
from onnx_aa.graph.lower import Lowering
from onnx_aa.graph.nodes import subgraphs
from onnx_aa.libraries import host
from onnx_aa.limits import Limits
from onnx_aa.value_types import FLOATS, UNKNOWN, Type, element_type

_SMALL = 64


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """The nodes at any depth, each after those whose results it reads."""
    for node in graph:
        for body in subgraphs(node).values():
            yield from all_nodes(body)
        yield node


def survey_types(model: ir.Model, kernels: registry.Kernels, limits: Limits) -> Lowering:
    """Lower every node, to learn each value's type. Errors wait until a run needs their node."""
    graph = model.graph
    survey = Lowering(host(), model.opset_imports, limits, kernels, problems=[])
    inputs = {value: declared_type(value) for value in graph.inputs if not value.is_initializer()}
    survey.lower(graph, inputs, [value for node in graph for value in node.outputs if value.name])
    return survey


class FloatSizes:
    """`survey` has lowered the graph, and so knows its types."""

    def __init__(self, graph: ir.Graph, survey: Lowering) -> None:
        self._survey = survey
        self._nodes = list(all_nodes(graph))
        self._links = [
            (source, target)
            for node in self._nodes
            for body in subgraphs(node).values()
            for source, target in links(node, body)
            if source is not None
        ]
        self.values: set[ir.Value] = set()
        """What a size is computed from."""
        self.nodes: set[ir.Node] = set()
        """The nodes that compute sizes."""
        self._find_sizes(self._find_data(graph))

    def type_of(self, value: ir.Value) -> Type:
        tensor = self._survey.constant(value)
        return self._survey.types.get(value, UNKNOWN) if tensor is None else tensor.dtype

    def is_float(self, value: ir.Value) -> bool:
        return element_type(self.type_of(value)) in FLOATS

    def role(self, node: ir.Node, index: int) -> Role:
        operator = self._survey.operator_of(node)
        return Role.DEVICE if operator is None else operator.role(index)

    def _makes_integers(self, node: ir.Node) -> bool:
        is_cast = node.op_type in ("Cast", "CastLike")
        return is_cast and element_type(self.type_of(node.outputs[0])).is_integer()

    def _feeds_of_sizes(self, graph: ir.Graph) -> set[ir.Value]:
        """The short float inputs that end in sizes and in nothing else."""
        ending: set[ir.Value] = set()

        def ends_in_sizes(value: ir.Value) -> bool:
            return not value.is_graph_output() and all(
                self.role(node, index) is Role.HOST
                or self._makes_integers(node)
                or ending.issuperset(node.outputs)
                for node, index in value.uses()
            )

        for node in reversed(self._nodes):
            ending.update(v for v in node.outputs if self.is_float(v) and ends_in_sizes(v))
        return {v for v in graph.inputs if v.uses() and _is_short(v.shape) and ends_in_sizes(v)}

    def _find_data(self, graph: ir.Graph) -> set[ir.Value]:
        """The floats that come from a feed or a weight. An integer on the way ends the line."""
        data = set(filter(self.is_float, graph.inputs)) - self._feeds_of_sizes(graph)
        linked = {target for _, target in self._links}
        for node in self._nodes:
            for value in filter(None, node.inputs):
                tensor = self._survey.constant(value)
                if tensor is not None and not _is_short(tensor.shape):
                    data.update(filter(self.is_float, [value]))
            for body in subgraphs(node).values():
                data.update(filter(self.is_float, {*body.inputs, *node.outputs} - linked))
        before = None
        while before != len(data):  # What a Loop carries goes round.
            before = len(data)
            data.update([target for source, target in self._links if source in data])
            for node in self._nodes:
                if not subgraphs(node) and not data.isdisjoint(node.inputs):
                    data.update(filter(self.is_float, node.outputs))
        return data

    def _find_sizes(self, data: set[ir.Value]) -> None:
        values, before = self.values, None
        while before != len(values):
            before = len(values)
            values.update([source for source, target in self._links if target in values])
            for node in reversed(self._nodes):
                bodies = subgraphs(node)
                is_wanted = self._makes_integers(node) or not values.isdisjoint(node.outputs)
                if is_wanted and not bodies and data.isdisjoint(node.inputs):
                    self.nodes.add(node)
                for index, value in enumerate(node.inputs):
                    role = self.role(node, index)
                    is_read = node in self.nodes and role is not Role.SHAPE
                    if value and value not in data and (is_read or role in _STEERING):
                        values.add(value)
                if node.op_type == "Loop":
                    values.update(v for body in bodies.values() for v in body.outputs[:1])


_STEERING = (Role.HOST, Role.CONDITION)


def _is_short(shape: ir.ShapeProtocol | ir.Shape | None) -> bool:
    if shape is None or len(shape) > 1:
        return False
    return all(isinstance(size, int) and 0 <= size <= _SMALL for size in shape)
