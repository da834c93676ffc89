"""Checks a model's tensors, and holds each once: as an array, or as a view of a data file's copy.

No tensor that is made here refers to a proto, so the proto's memory is freed after loading.
"""

from __future__ import annotations

from math import prod
from uuid import uuid4

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core.errors import Error, InvalidModelError
from onnx_aa.core.limits import Limits, check_tensor_size
from onnx_aa.core.sparse import densify
from onnx_aa.core.value_types import NUMPY_DTYPES, UNKNOWN, HostArray, read_only, tensor_to_numpy
from onnx_aa.load.external import ExternalData
from onnx_aa.load.wire import Payloads

_IS_OURS = "onnx_aa.is_ours"
"""Marks a tensor whose array never changes, so that loading it again need not copy it."""


class TensorReader:
    def __init__(self, payloads: Payloads, external: ExternalData, limits: Limits) -> None:
        self._payloads = payloads
        self._external = external
        self._limits = limits
        self._dense: dict[bytes, HostArray] = {}

    def read(self, tensor: ir.TensorProtocol, label: str) -> ir.TensorProtocol:
        """A new tensor with the same content. Messages call it `label`."""
        try:
            return self._read(tensor)
        except Error as error:
            error.locate(label)
            raise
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
        try:
            self._check_shape(shape, type_)
            dense = densify(values, indices, shape)
        except Error as error:
            error.locate(label)
            raise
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
