"""Reads onnxruntime's .ort format: a flatbuffer whose tables mirror ONNX's messages.

The schema is onnxruntime/core/flatbuffers/schema/ort.fbs.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any
from uuid import uuid4

import numpy as np
import onnx

from onnx_aa.core.errors import InvalidModelError
from onnx_aa.load.external import aligned_zeros
from onnx_aa.load.weights import Payloads

_FIELDS = {
    "ModelProto": "ir_version opset_import producer_name producer_version domain model_version "
    "doc_string graph - metadata_props",
    "OperatorSetIdProto": "domain version",
    "StringStringEntryProto": "key value",
    "GraphProto": "initializer value_info node - - - - sparse_initializer",
    "NodeProto": "name doc_string domain - - op_type - - input output attribute",
    "AttributeProto": "name doc_string type f i s t g floats ints strings tensors graphs",
    "TensorProto": "name doc_string dims data_type raw_data string_data",
    "SparseTensorProto": "values indices dims",
    "ValueInfoProto": "name doc_string type",
    "Tensor": "elem_type shape",
    "TensorShapeProto": "dim",
    "Sequence": "elem_type",
    "Map": "key_type value_type",
}
"""For each of ONNX's messages: the field that each slot of its table fills, where one does."""
_INPUTS, _OUTPUTS = 5, 6
_UNION = ("tensor_type", "sequence_type", "map_type")
_NUMBERS = {1: "<i", 2: "<q", 6: "<f", 8: "<i"}
"""By protobuf's `cpp_type`: int32, int64, float and enum."""


def parse_ort(data: bytes) -> tuple[onnx.ModelProto, Payloads]:
    try:
        from flatbuffers.table import Table
    except ImportError as error:
        raise InvalidModelError(
            "it is in onnxruntime's .ort format, which needs flatbuffers. Run "
            "`pip install 'onnx-aa[ort]'`."
        ) from error
    reader, model = _Reader(data, Table), onnx.ModelProto()
    try:
        for start in reader.slot(reader.follow(0), 1):
            reader.fill(model, reader.follow(start))
    except (struct.error, TypeError, ValueError, RecursionError) as error:
        raise InvalidModelError(
            f"the .ort model is cut off or damaged: {error}. Download or convert it again."
        ) from error
    return model, reader.payloads


class _Reader:
    """flatbuffers finds a table's slots, but checks no vector's length. Positions are in bytes."""

    def __init__(self, data: bytes, table_class: Any) -> None:
        self._data, self._table_class = memoryview(data), table_class
        self._budget = 20 * len(data)  # Names are shared, so some are read several times.
        self.payloads: Payloads = {}

    def fill(self, message: Any, table: int) -> None:
        """Copy a table into the message that it mirrors."""
        message.SetInParent()
        kind = message.DESCRIPTOR.name
        if kind == "TypeProto":
            tags = [self._number(start, "<B") for start in self.slot(table, 1)]
            for start in self.slot(table, 2) if tags in ([1], [2], [3]) else ():
                self.fill(getattr(message, _UNION[tags[0] - 1]), self.follow(start))
        elif kind == "Dimension":
            for value in map(self.follow, self.slot(table, 0)):
                if [self._number(start, "<B") for start in self.slot(value, 0)] == [1]:
                    message.dim_value = sum(self._number(x, "<q") for x in self.slot(value, 1))
                for start in self.slot(value, 2):
                    message.dim_param = bytes(self._bytes(start))
        else:
            for index, name in enumerate(_FIELDS[kind].split()):
                for start in self.slot(table, index) if name != "-" else ():
                    self._fill_field(message, name, start)
        if kind == "GraphProto":  # Its inputs and outputs are names of its values.
            values = {info.name: info for info in message.value_info}
            for index, ends in ((_INPUTS, message.input), (_OUTPUTS, message.output)):
                items = (item for start in self.slot(table, index) for item in self._items(start))
                for name in (str(self._bytes(item), "utf-8") for item in items):
                    ends.append(values.get(name) or onnx.ValueInfoProto(name=name))

    def _fill_field(self, message: Any, name: str, start: int) -> None:
        field, held = message.DESCRIPTOR.fields_by_name[name], getattr(message, name)
        number, is_repeated = _NUMBERS.get(field.cpp_type), hasattr(held, "extend")
        if name == "raw_data":
            content = np.frombuffer(self._bytes(start), np.uint8)
            message.raw_data = token = uuid4().bytes
            self.payloads[token] = aligned_zeros(content.size)
            self.payloads[token][:] = content
            return
        for item in self._items(start, struct.calcsize(number or "<I")) if is_repeated else [start]:
            if field.message_type:
                self.fill(held.add() if is_repeated else held, self.follow(item))
                continue
            value = self._number(item, number) if number else bytes(self._bytes(item))
            held.append(value) if is_repeated else setattr(message, name, value)

    def slot(self, table: int, index: int) -> Iterator[int]:
        """Where a table's slot is, unless it is absent."""
        if offset := self._table_class(self._data, table).Offset(4 + 2 * index):
            yield table + offset

    def follow(self, start: int) -> int:
        return start + int(self._number(start, "<I"))

    def _number(self, start: int, format_: str) -> Any:
        return struct.unpack_from(format_, self._data, start)[0]

    def _items(self, start: int, size: int = 4) -> range:
        """Where the items are of the vector to which `start` points."""
        first = self.follow(start) + 4
        length = size * self._number(first - 4, "<I")
        self._budget -= length
        if first + length > len(self._data):
            raise ValueError(f"it ends inside a field of {length:,} bytes")
        if self._budget < 0:
            raise ValueError("its parts refer to each other over and over")
        return range(first, first + length, size)

    def _bytes(self, start: int) -> memoryview:
        span = self._items(start, 1)
        return self._data[span.start : span.stop]
