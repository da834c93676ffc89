"""Gives a model's constants their tensors: the stored ones, the user's, and those of nodes.

Each is checked, and held once: as an array, or as a view of a data file's copy. None refers to a
proto, so the proto's memory is freed after loading.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any, NamedTuple, TypeAlias
from uuid import uuid4

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import AttributeType, DataType

from onnx_aa.core import transfer
from onnx_aa.core.errors import InvalidArgumentError, InvalidModelError, located
from onnx_aa.core.libraries import host, library_of
from onnx_aa.core.limits import Limits, check_tensor_size
from onnx_aa.core.sparse import densify
from onnx_aa.core.value_types import (
    NUMPY_DTYPES,
    UNKNOWN,
    HostArray,
    element_type,
    read_only,
    tensor_to_numpy,
)
from onnx_aa.dispatch.operator import did_you_mean
from onnx_aa.load import nodes
from onnx_aa.load.external import ExternalData
from onnx_aa.load.nodes import node_name

Payloads: TypeAlias = dict[bytes, HostArray]
"""The bytes of large tensors, by the token that stands in their `raw_data`."""

_IS_OURS = "onnx_aa.is_ours"
"""Marks a tensor whose array never changes, so that loading it again need not copy it."""
_CONSTANT_FORMS = {
    ("value_float", AttributeType.FLOAT): np.float32,
    ("value_floats", AttributeType.FLOATS): np.float32,
    ("value_int", AttributeType.INT): np.int64,
    ("value_ints", AttributeType.INTS): np.int64,
    ("value_string", AttributeType.STRING): object,
    ("value_strings", AttributeType.STRINGS): object,
}


class TensorReader:
    def __init__(self, payloads: Payloads, external: ExternalData, limits: Limits) -> None:
        self._payloads = payloads
        self._external = external
        self._limits = limits
        self._dense: dict[bytes, HostArray] = {}

    def read(self, tensor: ir.TensorProtocol, label: str) -> ir.TensorProtocol:
        """A new tensor with the same content. Messages call it `label`."""
        try:
            with located(label):
                return self._read(tensor)
        except (ValueError, TypeError, AssertionError) as error:  # onnx_ir asserts about types.
            raise InvalidModelError(
                f"{label}: its data does not match its type and shape: {error}. Export it again."
            ) from error

    def make_dense(self, sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        """A proto that stands for the dense form of a sparse tensor when `read` meets it."""
        label = f'sparse weight "{sparse.values.name}"'
        values, indices = (
            tensor_to_numpy(self.read(ir.serde.deserialize_tensor(part), label))
            for part in (sparse.values, sparse.indices)
        )
        type_, shape = DataType(sparse.values.data_type), tuple(sparse.dims)
        with located(label):
            self._check_shape(shape, type_)
            dense = densify(values, indices, shape)
        if type_ == DataType.STRING:
            return onnx.numpy_helper.from_array(dense, sparse.values.name)
        token = uuid4().bytes
        self._dense[token] = dense
        name = sparse.values.name
        return onnx.TensorProto(name=name, data_type=type_.value, dims=shape, raw_data=token)

    def _check_shape(self, shape: tuple[int, ...], type_: DataType) -> None:
        if type_ == UNKNOWN or min(shape, default=0) < 0:
            raise InvalidModelError(
                f"no tensor has the type {type_.name.lower()} and the shape {list(shape)}. Export "
                "the model again."
            )
        check_tensor_size(self._limits, shape, type_)

    def _read(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        type_, shape = tensor.dtype, tuple(tensor.shape.numpy())
        self._check_shape(shape, type_)
        if isinstance(tensor, ir.ExternalTensor):
            own = self._read_external(tensor)
        elif isinstance(tensor, ir.serde.TensorProtoTensor):
            own = ir.Tensor(read_only(self._read_proto(tensor)), type_, name=tensor.name)
        elif _IS_OURS in tensor.meta:
            own = from_array(tensor_to_numpy(tensor), tensor.name)
        else:  # A copy, because the user's array may change.
            own = from_array(read_only(np.array(tensor_to_numpy(tensor), order="C")), tensor.name)
        own.meta[_IS_OURS] = True
        own.doc_string = tensor.doc_string or None
        if tensor.metadata_props:
            own.metadata_props.update(tensor.metadata_props)
        return own

    def _read_proto(self, tensor: ir.serde.TensorProtoTensor) -> HostArray:
        proto, type_, shape = tensor.raw, tensor.dtype, tensor.shape.numpy()
        if not proto.HasField("raw_data"):
            field = onnx.helper.tensor_dtype_to_field(type_)
            if prod(shape) and not getattr(proto, field):  # onnx_ir would take it for zeros.
                _check_size(0, type_, shape)
            return tensor.numpy()
        raw = proto.raw_data
        if raw in self._dense:
            return self._dense[raw]
        data = self._payloads[raw] if raw in self._payloads else np.frombuffer(raw, np.uint8)
        _check_size(data.size, type_, shape)
        return _decode(data, type_, shape)

    def _read_external(self, tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        type_, shape, name = tensor.dtype, tensor.shape.numpy(), tensor.name
        size = _stored_size(type_, shape)
        _check_size(tensor.length or size, type_, shape)
        data = self._external.bytes_of(tensor, size)

        def decode() -> ir.Tensor[HostArray]:
            return ir.Tensor(_decode(data, type_, shape), type_, name=name)

        # What must be unpacked or aligned is copied, so that waits until a run needs it.
        is_view = type_.bitwidth >= 8 and data.ctypes.data % NUMPY_DTYPES[type_].alignment == 0
        return decode() if is_view else ir.LazyTensor(decode, type_, ir.Shape(shape), name=name)


def from_array(array: HostArray, name: str | None) -> ir.TensorProtocol:
    if array.dtype.kind not in "USTO":
        return ir.Tensor(array, name=name)
    texts = [text if isinstance(text, bytes) else text.encode() for text in array.ravel().tolist()]
    return ir.StringTensor(texts, shape=ir.Shape(array.shape), name=name)


def _stored_size(type_: DataType, shape: tuple[int, ...]) -> int:
    return (prod(shape) * type_.bitwidth + 7) // 8


def _check_size(size: int, type_: DataType, shape: tuple[int, ...]) -> None:
    expected = _stored_size(type_, shape)
    if size != expected:
        raise InvalidModelError(
            f"it has too {'few' if size < expected else 'many'} bytes: {size:,}, where "
            f"{type_.name.lower()}{list(shape)} takes {expected:,}. Export the model again."
        )


def _decode(data: HostArray, type_: DataType, shape: tuple[int, ...]) -> HostArray:
    if type_.bitwidth < 8:
        packed = onnx.TensorProto(data_type=type_.value, dims=shape, raw_data=data.tobytes())
        return ir.serde.TensorProtoTensor(packed).numpy()
    dtype = NUMPY_DTYPES[type_]
    stored = data.view(dtype if np.little_endian else dtype.newbyteorder("<"))
    return np.require(stored, dtype, "A").reshape(shape)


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
            read = partial(reader.read, label=label)
            own = read(value) if kind == AttributeType.TENSOR else list(map(read, value))
            owner.attributes[name] = ir.Attr(name, kind, own)

    for function in model.functions.values():
        read_attributes(function)
    for root in nodes.roots(model):
        for graph, _ in nodes.graphs(root):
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
    free = [value for _, value in nodes.early_reads(graph) if value.producer() is None]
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
    with located(f'weight "{name}"'):
        is_array = library_of(weight) is not None
        array = transfer.to_numpy(weight) if is_array else transfer.from_python(weight, declared)
        array = transfer.admit(host(), array, type_ := element_type(transfer.type_of(array)))
    return from_array(np.asarray(array, dtype=type_.numpy()), name)


def mark_constants(root: ir.Graph) -> None:
    """Set the `const_value` of each Constant node's output."""
    for graph, _ in nodes.graphs(root):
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
