"""Turns a draft into an onnx_ir graph, which can be lowered."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir
from onnx_ir.convenience import convert_attribute

from onnx_aa.kernels._kernel import FUSED
from onnx_aa.load import nodes
from onnx_aa.passes.rewrites.draft import Draft, Node, Value


def to_graph(draft: Draft) -> ir.Graph:
    return _Emitter().graph(draft.inputs, draft.nodes, draft.outputs)


def _spell_out(node: Node) -> ir.Graph:
    """A fused node's parts, with an input for each input that the node is given."""
    emitter, inputs = _Emitter(), []
    for value in filter(None, node.inputs):
        inputs.append(Value(value.name, value.type))
        emitter.aliases[value] = inputs[-1]
    return emitter.graph(inputs, node.parts, node.outputs)


class _Emitter:
    def __init__(self) -> None:
        self.aliases: dict[Value, Value] = {}
        self._values: dict[Value, ir.Value] = {}

    def graph(
        self, inputs: Sequence[Value], steps: Sequence[Node], outputs: Sequence[Value]
    ) -> ir.Graph:
        return ir.Graph(
            inputs=[self._value(value) for value in inputs],
            nodes=[self._node(node) for node in steps],
            outputs=[self._value(value) for value in outputs],
        )

    def _body(self, draft: Draft) -> ir.Graph:
        graph = self.graph(draft.inputs, draft.nodes, draft.outputs)
        graph.name = draft.source.name
        for output, declared in zip(graph.outputs, draft.source.outputs, strict=True):
            output.shape = declared.shape
        shapes = {value.name: value.shape for value in draft.source.inputs}
        for value in graph.inputs:
            value.shape = shapes.get(value.name) if value.shape is None else value.shape
        return graph

    def _value(self, value: Value) -> ir.Value:
        value = self.aliases.get(value, value)
        if value not in self._values:
            self._values[value] = ir.Value(name=value.name, const_value=value.tensor)
        return self._values[value]

    def _node(self, node: Node) -> ir.Node:
        source = node.source
        attributes = {} if node.parts else dict(source.attributes)
        for name, value in node.changed.items():
            if value is not None and value != ():
                attributes[name] = convert_attribute(name, value)
        for name, body in node.bodies.items():
            attributes[name] = ir.AttrGraph(name, self._body(body))
        emitted = ir.Node(
            FUSED if node.parts else source.domain,
            node.op.removeprefix(f"{FUSED}.") if node.parts else source.op_type,
            [None if value is None else self._value(value) for value in node.inputs],
            attributes.values(),
            outputs=[self._value(value) for value in node.outputs],
            version=1 if node.parts else source.version,
            name=nodes.node_name(source),
        )
        if node.parts:
            emitted.meta[FUSED] = nodes.Fusion(source, partial(_spell_out, node))
        elif nodes.OWN_KERNEL in source.meta:
            emitted.meta[nodes.OWN_KERNEL] = source.meta[nodes.OWN_KERNEL]
        if node.outputs and node.outputs[0].is_widened:
            emitted.meta[nodes.UNMIXED] = True
        return emitted
