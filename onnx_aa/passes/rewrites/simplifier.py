"""Copies the needed nodes of a graph, without no-ops, repeated nodes and what can be folded."""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core.value_types import FLOATS, UNKNOWN
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.binder import Call
from onnx_aa.dispatch.operator import qualified_name
from onnx_aa.load import nodes
from onnx_aa.passes.rewrites.folding import Folder, is_pure, work_of
from onnx_aa.passes.rewrites.graph import Node, Operation, Value, remove_dead_nodes
from onnx_aa.passes.rewrites.quantized import is_layer_weight
from onnx_aa.passes.rewrites.upcast import Upcaster
from onnx_aa.passes.survey import Survey

_EXACT = {*FLOATS, DataType.INT32, DataType.INT64}


class Simplifier:
    """Goes through the nodes once, in order, so each sees its inputs already simplified."""

    def __init__(self, survey: Survey, folder: Folder, upcast: Container[ir.Node] | None) -> None:
        """`upcast` has the nodes that work on float32 in place of float16. None stands for all."""
        self._survey, self._folder = survey, folder
        self._values: dict[ir.Value, Value] = {}
        self._constants: dict[tuple[int, bool], Value] = {}
        self._root = ir.Graph([], [], nodes=[])
        self._upcaster = Upcaster(self._root, folder, upcast)

    def run(
        self, source: ir.Graph, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
    ) -> ir.Graph:
        """A new graph between these values of `source`."""
        self._fill(self._root, source, inputs, outputs)
        remove_dead_nodes(self._root)
        return self._root

    def _fill(
        self,
        graph: ir.Graph,
        source: ir.Graph,
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
    ) -> None:
        for given in inputs:
            self._values[given] = value = Value(given.name, self._survey.types.get(given))
            value.shape = given.shape
            graph.inputs.append(value)
        results, done = set(outputs), dict[Hashable, Node]()
        for node in source:
            # A user's kernel may have a subgraph that it never asked to be lowered.
            if node in self._survey.calls or (
                graph is not self._root and node.op_type != "Constant"
            ):
                graph.append(copy := self._node(node, results))
                self._upcaster.visit(copy)
                self._simplify(copy, done)
        for wanted in outputs:
            result: Any = self._value(wanted)
            result = self._upcaster.as_type(result, result.declared_type)
            if result.const_value is not None:  # A value can be an output of one graph only.
                result = Value(wanted.name, result.dtype, result.const_value)
            result.shape = result.shape if wanted.shape is None else wanted.shape
            graph.outputs.append(result)

    def _value(self, source: ir.Value) -> Value:
        if source not in self._values:
            tensor = source.const_value
            value = Value(source.name, None if tensor is None else tensor.dtype, tensor)
            self._values[source] = self._shared(value)
        return self._values[source]

    def _shared(self, value: Value) -> Value:
        """The first value seen that is an equal constant, or else this one."""
        if value.const_value is None:
            return value
        value.const_value = self._folder.shared(value.const_value)
        return self._constants.setdefault((id(value.const_value), value.is_upcast), value)

    def _node(self, source: ir.Node, results: set[ir.Value]) -> Node:
        call = self._known_call(source)
        inputs = [None if value is None else self._value(value) for value in source.inputs]
        bodies = {name: self._body(graph) for name, graph in nodes.subgraphs(source).items()}
        outputs = [Value(v.name, self._survey.types.get(v, UNKNOWN)) for v in source.outputs]
        for output, value in zip(source.outputs, outputs, strict=True):
            value.is_result = output in results
            self._values.setdefault(output, value)  # One that is fed stays so.
        return Node(Operation(source, call, _matchable_name(call), bodies), inputs, outputs)

    def _body(self, source: ir.Graph) -> ir.Graph:
        # Old models list their weights as inputs. Those that the survey gave no type are constants.
        inputs = [value for value in source.inputs if self._survey.constant(value) is None]
        body = ir.Graph([], [], nodes=[], name=source.name)
        self._fill(body, source, inputs, source.outputs)
        return body

    def _known_call(self, source: ir.Node) -> Call | None:
        bound, kernels = self._survey.bound.get(source), self._survey.kernels
        if bound is None or (call := self._survey.calls[source]).bodies:
            return None
        if not (call.operator.is_built_in or nodes.OWN_KERNEL in source.meta):
            return None
        return None if registry.is_replaced(source.domain, source.op_type, kernels) else call

    def _simplify(self, node: Node, done: dict[Hashable, Node]) -> None:
        """Have later nodes read other values in place of a node's outputs, where there are any."""
        pairs = list(zip(node.outputs, self._equivalents(node, done), strict=False))
        if all(not output.is_result or value.const_value is not None for output, value in pairs):
            for source, (output, value) in zip(node.operation.source.outputs, pairs, strict=False):
                if self._values[source] is output:
                    self._values[source] = value

    def _equivalents(self, node: Node, done: dict[Hashable, Node]) -> Sequence[Value]:
        """Values that there are already, or constants, which equal the node's first outputs."""
        unchanged = _merge_transposes(node) if node.op == "Transpose" else _passed_through(node)
        # A Cast to float32 changes what the model declares, even if its input is that already.
        if unchanged is not None and unchanged.is_upcast == node.outputs[0].is_upcast:
            return [unchanged]
        if not is_pure(node):
            return ()
        if not is_layer_weight(node) and (folded := self._folder.fold(node)) is not None:
            return list(map(self._shared, folded))
        key = (work_of(node), node.outputs[0].is_upcast, *node.inputs)
        return done.setdefault(key, node).outputs


def _matchable_name(call: Call | None) -> str:
    # Before opset 7, broadcasting had rules of its own.
    if call is None or "broadcast" in call.operator.signature.attributes:
        return ""
    return qualified_name(call.operator.domain, call.operator.op_type)


def _passed_through(node: Node) -> Value | None:
    """The input that equals the node's first output, bit for bit."""
    match node.op:
        case "Identity" | "MemcpyFromHost" | "MemcpyToHost":
            is_no_op = True
        case "Dropout":
            is_no_op = not _may_train(node)
        case "Cast" | "CastLike":  # Some float8 types saturate even when cast to themselves.
            type_ = node.outputs[0].dtype
            is_no_op = node.inputs[0].dtype == type_ and type_ in {*_EXACT, DataType.BOOL}
        case "Mul" if _is_one(node.inputs[0]):
            return node.input(1)
        case "Mul" | "Div":
            is_no_op = _is_one(node.inputs[1])
        case "Pow":
            is_no_op = node.inputs[0].dtype in FLOATS and _is_one(node.inputs[1])
        case "Reshape":
            is_no_op = _keeps_shape(node)
        case _:
            return None
    return node.input(0) if is_no_op else None


def _merge_transposes(node: Node) -> Value | None:
    """Have a Transpose of a Transpose do both at once. If they cancel, return what they read."""
    before = node.inputs[0].made_by("Transpose")
    first, second = before and before.attribute("perm"), node.attribute("perm")
    if not (first and second and sorted(first) == sorted(second) == list(range(len(first)))):
        return None
    data: Value = before.inputs[0]
    if (perm := tuple(first[axis] for axis in second)) == tuple(sorted(perm)):
        return data
    node.read([data])
    node.change(perm=perm)
    return None


def _may_train(node: Node) -> bool:
    if (is_test := node.attribute("is_test")) is not None:
        return not is_test
    if (mode := node.input(2)) is None:
        return False
    tensor = mode.const_value
    return tensor is None or tensor.shape != () or bool(tensor.numpy())


def _is_one(value: Value) -> bool:
    """Whether it is the scalar 1. One with any axis could raise the other operand's rank."""
    return value.constant_shape == () and value.dtype in _EXACT and value.scalar == 1


def _keeps_shape(node: Node) -> bool:
    """Whether a Reshape asks for its input's own shape, or for the one that it was just given."""
    data, shape = node.inputs[0], node.input(1)
    if shape is None:
        return False
    if (measure := shape.made_by("Shape")) is not None:
        is_whole = not measure.attribute("start") and measure.attribute("end") is None
        return is_whole and measure.inputs[0] is data
    before = data.made_by("Reshape")
    if before is None or before.input(1) is not shape:
        return False
    return bool(before.attribute("allowzero") == node.attribute("allowzero"))
