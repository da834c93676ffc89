"""Gives a model's constants their tensors: the stored ones, the user's, and those of nodes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir import AttributeType, DataType

from onnx_aa.core import transfer
from onnx_aa.core.errors import Error, InvalidArgumentError, InvalidModelError
from onnx_aa.core.libraries import host, library_of
from onnx_aa.core.value_types import element_type
from onnx_aa.dispatch.operator import did_you_mean
from onnx_aa.load import structure
from onnx_aa.load.nodes import node_name
from onnx_aa.load.tensors import TensorReader, from_array

_CONSTANT_FORMS = {
    ("value_float", AttributeType.FLOAT): np.float32,
    ("value_floats", AttributeType.FLOATS): np.float32,
    ("value_int", AttributeType.INT): np.int64,
    ("value_ints", AttributeType.INTS): np.int64,
    ("value_string", AttributeType.STRING): object,
    ("value_strings", AttributeType.STRINGS): object,
}


class Replacement(NamedTuple):
    """A user's weight that is used only where the model has an initializer of its name."""

    array: Any


def read_tensors(model: ir.Model, reader: TensorReader) -> None:
    """Replace every tensor of the model, wherever it is, by a checked one of our own."""

    def read_attributes(owner: ir.Node | ir.Function) -> None:
        for name, attribute in list(owner.attributes.items()):
            kind, value = attribute.type, attribute.value
            if kind not in (AttributeType.TENSOR, AttributeType.TENSORS) or value is None:
                continue
            owner_name = node_name(owner) if isinstance(owner, ir.Node) else owner.name
            label = f'attribute "{name}" of "{owner_name}"'
            if kind == AttributeType.TENSOR:
                owner.attributes[name] = ir.AttrTensor(name, reader.read(value, label))
            else:
                owner.attributes[name] = ir.AttrTensors(
                    name, [reader.read(t, label) for t in value]
                )

    for function in model.functions.values():
        read_attributes(function)
    for root in structure.roots(model):
        for graph, _ in structure.graphs(root):
            for name, value in graph.initializers.items():
                if value.const_value is not None:
                    value.const_value = reader.read(value.const_value, f'weight "{name}"')
            for node in graph:
                read_attributes(node)


def add_weights(graph: ir.Graph, weights: Mapping[str, Any]) -> None:
    """Make the user's arrays initializers, in place of others, inputs or undefined values."""
    if not isinstance(weights, Mapping):
        raise InvalidArgumentError(
            f"`weights` is a {type(weights).__name__}. Give a dict of arrays by name."
        )
    if not weights:
        return
    free = [value for _, value in structure.early_reads(graph) if value.producer() is None]
    known = {str(v.name): v for v in [*free, *graph.inputs, *graph.initializers.values()]}
    for name, weight in weights.items():
        if isinstance(weight, Replacement):
            if name not in graph.initializers:
                continue
            weight = weight.array
        if name not in known:
            raise InvalidArgumentError(
                f'the weight "{name}" is no initializer or input of the model, and no node reads '
                f"it.{did_you_mean(str(name), list(known))} Check its spelling."
            )
        value = known[name]
        tensor = _given_tensor(name, weight, value.dtype)
        value.const_value, value.dtype, value.shape = tensor, tensor.dtype, tensor.shape  # type: ignore[assignment]
        graph.initializers[name] = value
    for value in free:  # Each subgraph has a value of its own for an undefined name.
        is_given = (name := str(value.name)) in weights and name in graph.initializers
        if is_given and value is not known[name]:
            value.replace_all_uses_with(known[name])


def _given_tensor(name: str, weight: Any, declared: DataType | None) -> ir.TensorProtocol:
    try:
        is_array = library_of(weight) is not None
        array = transfer.to_numpy(weight) if is_array else transfer.from_python(weight, declared)
        array = transfer.admit(host(), array, type_ := element_type(transfer.type_of(array)))
    except Error as error:
        error.locate(f'weight "{name}"')
        raise
    return from_array(np.asarray(array, dtype=type_.numpy()), name)


def mark_constants(root: ir.Graph) -> None:
    """Set the `const_value` of each Constant node's output."""
    for graph, _ in structure.graphs(root):
        for node in graph:
            if node.op_type == "Constant" and node.domain == "":
                node.outputs[0].const_value = _constant_of(node)


def _constant_of(node: ir.Node) -> ir.TensorProtocol:
    if len(node.attributes) == len(node.outputs) == 1 and not node.inputs:
        (attribute,), name = node.attributes.values(), node.outputs[0].name
        form = (attribute.name, attribute.type)
        if form in _CONSTANT_FORMS:
            return from_array(np.array(attribute.value, dtype=_CONSTANT_FORMS[form]), name)
        if form == ("value", AttributeType.TENSOR):
            tensor: ir.TensorProtocol = attribute.value
            tensor.name = tensor.name or name
            return tensor
    given = [f"{name} ({a.type.name.lower()})" for name, a in node.attributes.items()]
    raise InvalidModelError(
        f'Constant, node "{node_name(node)}": it has {len(node.inputs)} inputs, '
        f"{len(node.outputs)} outputs and the attributes [{', '.join(given)}]. Give it one output "
        "and one attribute, such as `value` (tensor) or `value_ints` (ints)."
    )
