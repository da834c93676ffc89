"""Nodes that change nothing, and nodes that can skip the one before them."""

from __future__ import annotations

from onnx_ir import DataType

from onnx_aa.core.value_types import FLOATS
from onnx_aa.passes.rewrites.draft import Node, Value

_EXACT = {*FLOATS, DataType.INT32, DataType.INT64}


def passed_through(node: Node) -> Value | None:
    """The input that equals the node's first output, bit for bit."""
    match node.op:
        case "Identity" | "MemcpyFromHost" | "MemcpyToHost":
            is_no_op = True
        case "Dropout":
            is_no_op = not _may_train(node)
        case "Cast" | "CastLike":  # Some float8 types saturate even when cast to themselves.
            type_ = node.outputs[0].type
            is_no_op = node.inputs[0].type == type_ and type_ in {*_EXACT, DataType.BOOL}
        case "Mul" if _is_one(node.inputs[0]):
            return node.input(1)
        case "Mul" | "Div":
            is_no_op = _is_one(node.inputs[1])
        case "Pow":
            is_no_op = node.inputs[0].type in FLOATS and _is_one(node.inputs[1])
        case "Transpose":
            return _before_inverse(node)
        case "Reshape":
            is_no_op = _keeps_shape(node)
        case _:
            return None
    return node.input(0) if is_no_op else None


def shorten(node: Node) -> None:
    """Make a Transpose of a Transpose read the first one's input."""
    if node.op == "Transpose" and (both := _composed(node)) is not None:
        data, perm = both
        if perm != tuple(sorted(perm)):
            node.inputs, node.changed = [data], {"perm": perm}


def _before_inverse(node: Node) -> Value | None:
    both = _composed(node)
    return both[0] if both is not None and both[1] == tuple(sorted(both[1])) else None


def _composed(node: Node) -> tuple[Value, tuple[int, ...]] | None:
    """For a pair of Transposes: what they read, and the permutation that they amount to."""
    before = node.inputs[0].made_by("Transpose")
    if before is None:
        return None
    first, second = before.attribute("perm"), node.attribute("perm")
    if not (first and second and sorted(first) == sorted(second) == list(range(len(first)))):
        return None
    return before.inputs[0], tuple(first[axis] for axis in second)


def _may_train(node: Node) -> bool:
    if (is_test := node.attribute("is_test")) is not None:
        return not is_test
    mode = node.input(2)
    if mode is None:
        return False
    return mode.tensor is None or mode.tensor.shape != () or bool(mode.tensor.numpy())


def _is_one(value: Value) -> bool:
    """A 1 with any axis could raise the other operand's rank."""
    tensor = value.tensor
    if tensor is None or value.type not in _EXACT or len(tensor.shape):
        return False
    return bool(tensor.numpy() == 1)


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
