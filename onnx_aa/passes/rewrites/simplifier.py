"""Copies what a survey has bound of a graph into a draft, leaving out all work that it can."""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence

import onnx_ir as ir

from onnx_aa.core.value_types import UNKNOWN
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.binder import Call
from onnx_aa.dispatch.operator import qualified_name
from onnx_aa.load import nodes
from onnx_aa.passes.rewrites import no_ops
from onnx_aa.passes.rewrites.draft import Draft, Node, Value
from onnx_aa.passes.rewrites.folding import Folder, is_pure, work_of
from onnx_aa.passes.rewrites.quantized import is_layer_weight
from onnx_aa.passes.rewrites.widening import Widener
from onnx_aa.passes.survey import Survey


class Simplifier:
    """Goes through the nodes once, in order, so each sees its inputs already simplified."""

    def __init__(self, survey: Survey, folder: Folder, widened: Container[ir.Node] | None) -> None:
        """`widened` has the nodes that work on float32 in place of float16. None stands for all."""
        self._survey = survey
        self._folder = folder
        self._calls = {
            node: call if node in survey.bound else None for node, call in survey.calls.items()
        }
        self._values: dict[ir.Value, Value] = {}
        self._constants: dict[tuple[int, bool], Value] = {}
        self._widener = Widener(widened, self._add_cast)

    def copy(
        self,
        graph: ir.Graph,
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        parent: Draft | None = None,
    ) -> Draft:
        draft, results = Draft(graph, parent=parent), set(outputs)
        for source in inputs:
            self._values[source] = Value(source.name, self._survey.types.get(source, UNKNOWN))
            draft.inputs.append(self._values[source])
        self._widener.homes.update(dict.fromkeys(draft.inputs, draft))
        done: dict[Hashable, Node] = {}
        for node in graph:
            # A user's kernel may have a subgraph that it never asked to be lowered.
            if node in self._calls or (parent is not None and node.op_type != "Constant"):
                self._add(self._node(node, draft, results), done)
        for source in outputs:
            value = self._widener.declared(self._value(source), draft)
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
                else self._constant(Value(source.name, tensor.dtype), tensor)
            )
        return self._values[source]

    def _constant(self, like: Value, tensor: ir.TensorProtocol) -> Value:
        tensor = self._folder.shared(tensor)
        if (key := (id(tensor), like.is_widened)) not in self._constants:
            self._constants[key] = Value(like.name, like.type, tensor, is_widened=like.is_widened)
        return self._constants[key]

    def _node(self, source: ir.Node, draft: Draft, results: set[ir.Value]) -> Node:
        call = self._known_call(source)
        inputs = [None if value is None else self._value(value) for value in source.inputs]
        bodies = {name: self._body(g, draft) for name, g in nodes.subgraphs(source).items()}
        node = Node(source, call, _matchable_name(call), inputs, [], draft, bodies)
        for output in source.outputs:
            type_ = self._survey.types.get(output, UNKNOWN)
            node.outputs.append(Value(output.name, type_, None, node, 0, output in results))
            self._values.setdefault(output, node.outputs[-1])  # One that is fed stays so.
        self._widener.adapt(node)
        return node

    def _body(self, graph: ir.Graph, parent: Draft) -> Draft:
        # Old models list their weights as inputs. Those that the survey gave no type are constants.
        inputs = [value for value in graph.inputs if self._survey.constant(value) is None]
        return self.copy(graph, inputs, list(graph.outputs), parent)

    def _known_call(self, source: ir.Node) -> Call | None:
        call, kernels = self._calls.get(source), self._survey.kernels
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

    def _add_cast(self, node: Node) -> Value:
        if (tensors := self._folder.fold(node)) is not None:
            return self._constant(node.outputs[0], tensors[0])
        node.graph.nodes.append(node)
        return node.outputs[0]

    def _stand_ins(self, node: Node, done: dict[Hashable, Node]) -> Sequence[Value] | None:
        """Values that there are already, or constants, which equal the node's first outputs."""
        unchanged = no_ops.passed_through(node)
        # A Cast to float32 changes what the model declares, even if its input is that already.
        if unchanged is not None and unchanged.is_widened == node.outputs[0].is_widened:
            return [unchanged]
        if not is_pure(node):
            return None
        if not is_layer_weight(node) and (tensors := self._folder.fold(node)) is not None:
            return list(map(self._constant, node.outputs, tensors))
        earlier = done.setdefault((work_of(node), node.outputs[0].is_widened, *node.inputs), node)
        return None if earlier is node else earlier.outputs


def _matchable_name(call: Call | None) -> str:
    # Before opset 7, broadcasting had rules of its own.
    if call is None or "broadcast" in call.operator.signature.attributes:
        return ""
    return qualified_name(call.operator.domain, call.operator.op_type)
