"""Finds the atan2 that torch's exporters spell out, and has its nodes give what torch gives.

ONNX has no such operator. As written, the nodes give NaN at (0, 0), and the wrong sign at (0, -1)
and (1, -0). tf2onnx writes a formula of signs that needs no help.
"""

from __future__ import annotations

from collections import defaultdict
from math import isclose, pi
from typing import Any

import onnx_ir as ir

from onnx_aa.kernels.math.unary import ATAN2_PARTS
from onnx_aa.load import nodes


def mark(graph: ir.Graph) -> None:
    """Every node still runs, with or without rewrites, but four get a kernel of their own."""
    readers: dict[Any, set[ir.Node]] = defaultdict(set)
    for where in graph.all_nodes():
        for node in _readers_of_parts(where):
            readers[node.inputs[0]].add(node)
            if node.op_type == "Atan":
                node.meta[nodes.OWN_KERNEL] = ATAN2_PARTS["Atan"]
    for value, own in readers.items():
        part = value.producer()
        if value.is_graph_output() or len(own) < len(value.uses()):
            # The other readers get what the specification says.
            result = ir.Value(name=f"{value.name} in atan2")
            copy = ir.Node("", part.op_type, part.inputs, outputs=[result], version=part.version)
            part.append(copy)
            part, copy.name = copy, result.name
            for node in own:
                node.replace_input_with(0, result)
        part.meta[nodes.OWN_KERNEL] = ATAN2_PARTS[part.op_type]


def _readers_of_parts(where: ir.Node) -> list[ir.Node]:
    """Matches Where(x < 0, Where(y > 0, angle + π, angle - π), angle), with angle = atan(y / x)."""
    if not _is(where, "Where", 3):
        return []
    atan, turn = _maker(where.inputs[2], "Atan", 1), _maker(where.inputs[1], "Where", 3)
    if atan is None or turn is None or (div := _maker(atan.inputs[0], "Div", 2)) is None:
        return []
    (y, x), angle = div.inputs, where.inputs[2]
    is_match = (
        _applies(where.inputs[0], "Less", x, 0)
        and _applies(turn.inputs[0], "Greater", y, 0)
        and _applies(turn.inputs[1], "Add", angle, pi)
        and _applies(turn.inputs[2], "Sub", angle, pi)
    )
    return [atan, where, turn] if is_match else []


def _is(node: ir.Node, op_type: str, inputs: int) -> bool:
    is_whole = node.op_type == op_type and len(node.inputs) == inputs and len(node.outputs) == 1
    return is_whole and node.domain == "" and "broadcast" not in node.attributes


def _maker(value: ir.Value | None, op_type: str, inputs: int) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and _is(node, op_type, inputs) else None


def _applies(value: ir.Value | None, op_type: str, operand: ir.Value | None, number: float) -> bool:
    """Whether a value is `op_type(operand, number)`, the number as near as a half can hold it."""
    node = _maker(value, op_type, 2)
    if node is None or node.inputs[0] is not operand:
        return False
    constant = node.inputs[1]
    while cast := _maker(constant, "Cast", 1) or _maker(constant, "CastLike", 2):
        constant = cast.inputs[0]
    tensor = None if constant is None else constant.const_value
    if tensor is None or tensor.size != 1 or tensor.dtype == ir.DataType.STRING:
        return False
    is_half = tensor.dtype.bitwidth == 16
    return isclose(float(tensor.numpy().item().real), number, rel_tol=1e-3 if is_half else 1e-7)
