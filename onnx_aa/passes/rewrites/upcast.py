"""Has nodes that work on float16 do so in float32, and keeps that between them.

A value is rounded only for a reader that needs its declared type: the outputs of a graph or
subgraph, a user's kernel, and whatever reads bits, quantises or draws numbers. A Cast from another
type to float16 still rounds.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import Any

import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core.errors import Error
from onnx_aa.core.value_types import INTEGERS, element_type
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.binder import Call, infer_output_types
from onnx_aa.dispatch.parameters import Role
from onnx_aa.passes.float_uses import MOVES, READ_BITS
from onnx_aa.passes.retype import ROUNDS_NOTHING, Retyper, cast_node
from onnx_aa.passes.rewrites.folding import Folder, call_of, is_pure
from onnx_aa.passes.rewrites.graph import Node, Operation, Value

HALF, SINGLE = DataType.FLOAT16, DataType.FLOAT
_QUANTIZING = ("Quantize", "Dequantize", "QLinear")
_CASTS = ("Cast", "CastLike")
_EXACT_TARGETS = {HALF, SINGLE, DataType.DOUBLE, DataType.BOOL, *INTEGERS}


class Upcaster(Retyper):
    def __init__(self, root: ir.Graph, folder: Folder, chosen: Container[ir.Node] | None) -> None:
        """`chosen` has the user's nodes that are to be upcast. None stands for all."""
        super().__init__(root)
        self._folder, self._chosen = folder, chosen

    def visit(self, node: Node) -> None:
        """Have a node read and make float32 if it may, and else the declared types."""
        if (call := node.operation.call) is not None and call.operator.reads_shape_only:
            return
        halves = [i for i, value in enumerate(node.inputs) if value and value.declared_type == HALF]
        if halves or node.op in _CASTS:
            is_upcast = self._gains(node) and _upcast(node)
            self.read_as(node, dict.fromkeys(halves, SINGLE if is_upcast else HALF))

    def convert(self, value: Any, type_: DataType, reader: ir.Node | None) -> ir.Value:
        """A constant is folded, while there is room."""
        source = cast_node(None, type_, self.name_for(value, type_))
        call = Call(registry.resolve("Cast", "", 13, {}), [value.dtype], {"to": int(type_)}, 1)
        result = Value(source.name, type_)
        result.is_upcast = type_ == SINGLE
        self.insert(cast := Node(Operation(source, call, "Cast"), [value], [result]), reader)
        (result,) = self._folder.fold(cast) or [result]
        return result

    def _gains(self, node: Node) -> bool:
        source, op = node.operation.source, node.op
        if (self._chosen is not None and source not in self._chosen) or not is_pure(node):
            return False
        if op in READ_BITS or not op or any(word in op for word in _QUANTIZING):
            return False
        if any(value and value.dtype is None for value in [*node.inputs, *node.outputs]):
            return False
        if op in _CASTS:
            target = node.outputs[0].dtype
            if target == HALF and node.inputs[0].declared_type != HALF:
                return bool(source.meta.get(ROUNDS_NOTHING))
            if target not in _EXACT_TARGETS:
                return False
        # Moving a half loses nothing, so a table of embeddings stays small.
        return op not in MOVES or any(value and value.is_upcast for value in node.inputs)


def _upcast(node: Node) -> bool:
    """Retype a node's call and outputs, unless its operator cannot take float32 there."""
    call = call_of(node)
    roles = (call.operator.role(i) for i, type_ in enumerate(call.input_types) if type_ == HALF)
    if Role.HOST in roles:
        return False
    changed = {"to": int(SINGLE)} if node.op == "Cast" and node.outputs[0].dtype == HALF else {}
    types = [SINGLE if type_ == HALF else type_ for type_ in call.input_types]
    call = replace(call, input_types=types, attributes={**call.attributes, **changed})
    try:
        attributes = call.operator.check_attributes(call.attributes)
        made = infer_output_types(call, attributes, call.num_outputs or 0)
    except Error:
        return False
    for value, type_ in zip(node.outputs, made, strict=False):
        value.is_upcast = (value.dtype, type_) == (HALF, SINGLE)
        value.dtype = element_type(type_)
    node.become(replace(node.operation, call=call, changed=changed))
    return True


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
