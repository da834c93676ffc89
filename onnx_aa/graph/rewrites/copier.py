"""Copies what a lowering needed of a graph into a draft, leaving out all work that it can."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from onnx_aa.dispatcher import registry
from onnx_aa.dispatcher.binder import Call
from onnx_aa.dispatcher.operator import qualified_name
from onnx_aa.graph import nodes
from onnx_aa.graph.lower import Lowering
from onnx_aa.graph.rewrites import no_ops
from onnx_aa.graph.rewrites.draft import Draft, Node, Value
from onnx_aa.graph.rewrites.folding import Folder, is_pure, work_of
from onnx_aa.value_types import UNKNOWN


class Copier:
    """Goes through the nodes once, in order, so each sees its inputs already simplified."""

    def __init__(self, lowering: Lowering, folder: Folder) -> None:
        self._lowering = lowering
        self._folder = folder
        self._calls = {
            step.node: step.bound.call if step.bound else None for step in lowering.steps
        }
        self._values: dict[ir.Value, Value] = {}
        self._constants: dict[int, Value] = {}

    def copy(
        self,
        graph: ir.Graph,
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        is_body: bool = False,
    ) -> Draft:
        draft, results = Draft(graph), set(outputs)
        for source in inputs:
            self._values[source] = Value(source.name, self._lowering.types.get(source, UNKNOWN))
            draft.inputs.append(self._values[source])
        done: dict[Hashable, Node] = {}
        for node in graph:
            # A user's kernel may have a subgraph that it never asked to be lowered.
            if node in self._calls or (is_body and node.op_type != "Constant"):
                self._add(self._node(node, draft, results), done)
        for source in outputs:
            value = self._value(source)
            if value.tensor is not None:  # An onnx_ir value can be an output of one graph only.
                value = Value(source.name, value.type, value.tensor)
            draft.outputs.append(value)
        return draft

    def _value(self, source: ir.Value) -> Value:
        if source not in self._values:
            tensor = source.const_value
            self._values[source] = (
                Value(source.name, UNKNOWN)
                if tensor is None
                else self._constant(source.name, tensor)
            )
        return self._values[source]

    def _constant(self, name: str | None, tensor: ir.TensorProtocol) -> Value:
        tensor = self._folder.shared(tensor)
        if id(tensor) not in self._constants:
            self._constants[id(tensor)] = Value(name, tensor.dtype, tensor)
        return self._constants[id(tensor)]

    def _node(self, source: ir.Node, draft: Draft, results: set[ir.Value]) -> Node:
        call = self._known_call(source)
        inputs = [None if value is None else self._value(value) for value in source.inputs]
        bodies = {name: self._body(graph) for name, graph in nodes.subgraphs(source).items()}
        node = Node(source, call, _matchable_name(call), inputs, [], draft, bodies)
        for output in source.outputs:
            type_ = self._lowering.types.get(output, UNKNOWN)
            node.outputs.append(Value(output.name, type_, None, node, 0, output in results))
            self._values.setdefault(output, node.outputs[-1])  # One that is fed stays so.
        return node

    def _body(self, graph: ir.Graph) -> Draft:
        # Old models list their weights as inputs. Those that lowering gave no type are constants.
        inputs = [value for value in graph.inputs if self._lowering.constant(value) is None]
        return self.copy(graph, inputs, list(graph.outputs), is_body=True)

    def _known_call(self, source: ir.Node) -> Call | None:
        call, kernels = self._calls.get(source), self._lowering.kernels
        if call is None or call.bodies:
            return None
        if not (call.operator.is_built_in or nodes.OWN_KERNEL in source.meta):
            return None
        return None if registry.is_replaced(source.domain, source.op_type, kernels) else call

    def _add(self, node: Node, done: dict[Hashable, Node]) -> None:
        no_ops.shorten(node)
        stand_ins = self._stand_ins(node, done)
        if stand_ins is None or any(
            output.is_result and stand_in.tensor is None
            for output, stand_in in zip(node.outputs, stand_ins, strict=False)
        ):
            node.graph.nodes.append(node)
            return
        for source, output, value in zip(
            node.source.outputs, node.outputs, stand_ins, strict=False
        ):
            if self._values[source] is output:
                self._values[source] = value
        if len(stand_ins) < len(node.outputs):  # It stays only if its other outputs are used.
            node.graph.nodes.append(node)

    def _stand_ins(self, node: Node, done: dict[Hashable, Node]) -> Sequence[Value] | None:
        """Values that there are already, or constants, which equal the node's first outputs."""
        if (unchanged := no_ops.passed_through(node)) is not None:
            return [unchanged]
        if not is_pure(node):
            return None
        if (tensors := self._folder.fold(node)) is not None:
            return [self._constant(tensor.name, tensor) for tensor in tensors]
        earlier = done.setdefault((work_of(node), *node.inputs), node)
        return None if earlier is node else earlier.outputs


def _matchable_name(call: Call | None) -> str:
    # Before opset 7, broadcasting had rules of its own.
    if call is None or "broadcast" in call.operator.signature.attributes:
        return ""
    return qualified_name(call.operator.domain, call.operator.op_type)
