"""Has nodes that work on float16 do so in float32, and keeps that between them.

A value is rounded only for a reader that needs its declared type: the outputs of a graph or
subgraph, a user's kernel, and whatever reads bits, quantises or draws numbers. A Cast from another
type to float16 still rounds.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace

import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core.errors import Error
from onnx_aa.core.value_types import INTEGERS
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.binder import Call, infer_output_types
from onnx_aa.dispatch.parameters import Role
from onnx_aa.passes.floats.uses import MOVES, READ_BITS, ROUNDS_NOTHING
from onnx_aa.passes.rewrites.draft import Draft, Node, Value
from onnx_aa.passes.rewrites.folding import is_pure

HALF, SINGLE = DataType.FLOAT16, DataType.FLOAT
_QUANTIZING = ("Quantize", "Dequantize", "QLinear")
_CASTS = ("Cast", "CastLike")
_EXACT_TARGETS = {HALF, SINGLE, DataType.DOUBLE, DataType.BOOL, *INTEGERS}


class Widener:
    """Changes each node as it is copied. `add` takes a new Cast, and returns what it makes."""

    def __init__(self, chosen: Container[ir.Node] | None, add: Callable[[Node], Value]) -> None:
        self._chosen = chosen
        """The nodes to widen. None stands for all."""
        self._add = add
        self._other_forms: dict[Value, Value] = {}
        self.homes: dict[Value, Draft] = {}
        """The graph of each input."""

    def adapt(self, node: Node) -> None:
        """Have a node read and make float32 if it may, and else the declared types."""
        if node.call is not None and node.call.operator.reads_shape_only:
            return
        halves = [value for value in node.inputs if value and value.declared_type == HALF]
        is_wide = bool(halves or node.op in _CASTS) and self._widen(node, halves)
        form = self._wide if is_wide else self.declared
        node.inputs = [form(v, node.graph) if v in halves else v for v in node.inputs]

    def declared(self, value: Value, reader: Draft) -> Value:
        return self._other_form(value, reader) if value.is_widened else value

    def _wide(self, value: Value, reader: Draft) -> Value:
        return value if value.is_widened else self._other_form(value, reader)

    def _widen(self, node: Node, halves: list[Value]) -> bool:
        """Retype a node's call and outputs, unless it must stay as it is."""
        if node.call is None or not self._gains(node, halves):
            return False
        call, changed = node.call, dict(node.changed)
        if any(
            type_ == HALF and call.operator.role(index) is Role.HOST
            for index, type_ in enumerate(call.input_types)
        ):
            return False
        if node.op == "Cast" and node.outputs[0].type == HALF:
            changed["to"] = int(SINGLE)
        types = [SINGLE if type_ == HALF else type_ for type_ in call.input_types]
        call = replace(call, input_types=types, attributes={**call.attributes, **changed})
        try:
            attributes = call.operator.check_attributes(call.attributes)
            made = infer_output_types(call, attributes, call.num_outputs or 0)
        except Error:
            return False
        for value, type_ in zip(node.outputs, made, strict=False):
            value.is_widened = (value.type, type_) == (HALF, SINGLE)
            value.type = type_
        node.call, node.changed = call, changed
        return True

    def _gains(self, node: Node, halves: list[Value]) -> bool:
        if (self._chosen is not None and node.source not in self._chosen) or not is_pure(node):
            return False
        if node.op in READ_BITS or not node.op or any(word in node.op for word in _QUANTIZING):
            return False
        if not all(isinstance(v.type, DataType) for v in [*node.inputs, *node.outputs] if v):
            return False
        if node.op in _CASTS:
            target = node.outputs[0].type
            if target == HALF and node.inputs[0].declared_type != HALF:
                return bool(node.source.meta.get(ROUNDS_NOTHING))
            if target not in _EXACT_TARGETS:
                return False
        # Moving a half loses nothing, so a table of embeddings stays small.
        return node.op not in MOVES or any(value.is_widened for value in halves)

    def _other_form(self, value: Value, reader: Draft) -> Value:
        """The Cast joins the graph that has the value, so no loop repeats it."""
        if value not in self._other_forms:
            to = HALF if value.is_widened else SINGLE
            home = value.producer.graph if value.producer else self.homes.get(value, reader.root)
            self._other_forms[value] = self._add(_cast(value, to, home))
        return self._other_forms[value]


def _cast(value: Value, to: DataType, graph: Draft) -> Node:
    name = f"{value.name} as {to.name.lower()}"
    source = ir.Node("", "Cast", [], [ir.AttrInt64("to", int(to))], version=13, name=name)
    call = Call(registry.resolve("Cast", "", 13, {}), [value.type], {"to": int(to)}, 1)
    node = Node(source, call, "Cast", [value], [], graph)
    node.outputs.append(Value(name, to, producer=node, is_widened=to == SINGLE))
    return node


_FROM_SQUARES = ("ReduceMean", "ReduceSum", "Add", "Mul", "Div", "Max", "Clip", "Cast", *MOVES)
_MAX_DEPTH = 5


def roots_of_squares(graph: ir.Graph) -> set[ir.Node]:
    """The nodes from a float's square to the root of its sum or mean, as in any normalisation."""

    def path_to(value: ir.Value | None, depth: int) -> list[ir.Node]:
        node = None if value is None or not depth else value.producer()
        if node is None:
            return []
        is_product = node.op_type == "Mul" and len(set(node.inputs)) == 1
        if is_product or node.op_type in ("Pow", "ReduceSumSquare"):
            return [node]
        operands = node.inputs[:2] if node.op_type in _FROM_SQUARES else ()
        path = next(filter(None, (path_to(operand, depth - 1) for operand in operands)), [])
        return path and [*path, node]

    roots = (node for node in graph.all_nodes() if node.op_type in ("Sqrt", "Pow"))
    paths = ([*path_to(root.inputs[0], _MAX_DEPTH), root] for root in roots if root.inputs)
    return {node for path in paths if len(path) > 1 for node in path}
