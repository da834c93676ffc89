"""What it takes for one node to work in another float type: its opset and its attributes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core.errors import Error
from onnx_aa.core.value_types import HALVES, UNKNOWN, SequenceOf, Type, from_ir_type, to_ir_type
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.binder import Call, infer_output_types
from onnx_aa.dispatch.operator import Operator
from onnx_aa.dispatch.signature import Formal, from_ir_attribute
from onnx_aa.load import nodes
from onnx_aa.passes.floats.formats import Fit, convert_floats
from onnx_aa.passes.floats.uses import ROUNDS_NOTHING

TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def allows(formal: Formal, type_: DataType) -> bool:
    return formal.allowed is None or not formal.allowed.isdisjoint([type_, SequenceOf(type_)])


def version_for(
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
        return sum(not allows(formal, target) for formal in formals)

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


def type_in_bodies(node: ir.Node, operator: Operator, target: DataType) -> DataType:
    """The type of the float tensors that a node hands to its subgraphs, and takes from them."""
    if node.op_type == "FlexAttention":  # They work on scores.
        default = DataType.FLOAT if target in HALVES else target
        return DataType(node.attributes.get_int("softmax_precision", default))
    return target if allows(operator.signature.outputs[0], target) else DataType.FLOAT


def retype_attributes(node: ir.Node, operator: Operator, target: DataType, fit: Fit) -> None:
    """Have a node whose attributes choose a float type for its result choose this one."""
    if node.op_type == "Cast":
        node.meta[ROUNDS_NOTHING] = node.attributes.get_int("to") != DataType.FLOAT16
    for name in TYPE_ATTRIBUTES:
        if operator.schema is not None and name in operator.signature.attributes:
            node.attributes[name] = ir.AttrInt64(name, int(target))
    if node.op_type == "ConstantOfShape":
        given = node.attributes.get("value")
        fill = given.as_tensor() if given else ir.Tensor(np.zeros(1, np.float32))
        node.attributes["value"] = ir.AttrTensor("value", converted(fill, target, fit))
    if node.op_type == "Optional" and "type" in node.attributes:
        is_sequence = isinstance(from_ir_type(node.attributes["type"].value.type), SequenceOf)
        content = to_ir_type(SequenceOf(target) if is_sequence else target)
        node.attributes["type"] = ir.AttrTypeProto("type", ir.TypeAndShape(content, None))


def output_types(node: ir.Node, operator: Operator, types: list[Type | None]) -> Sequence[Type]:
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


def converted(tensor: ir.TensorProtocol, type_: DataType, fit: Fit) -> ir.TensorProtocol:
    """The tensor in another type. It is read only when a run needs it."""

    def convert() -> ir.TensorProtocol:
        return ir.Tensor(convert_floats(tensor.numpy(), type_, fit), type_)

    shape = ir.Shape(tensor.shape.numpy())
    return ir.LazyTensor(convert, type_, shape, cache=True, name=tensor.name)
