"""Parses ONNX's binary format so that each large weight is in memory once.

protobuf would hold a weight three times: in the file's bytes, in the message, and in what
`raw_data` returns. So we read large `raw_data` fields straight into arrays, and hand protobuf the
rest, with a token in the place of each.
"""

from __future__ import annotations

import io
from typing import Any, TypeAlias
from uuid import uuid4

import numpy as np
import onnx

from onnx_aa.core.value_types import HostArray

Payloads: TypeAlias = dict[bytes, HostArray]
"""The bytes of large tensors, by the token that stands in their `raw_data`."""

_LARGE = 4096
_ALIGNMENT = 64
"""JAX shares the memory of an array that is aligned to this, and copies any other."""
_MAX_NESTING = 100
"""protobuf's own limit."""
_MAX_FIELDS = {"GraphProto": 1_000_000, "FunctionProto": 1_000_000}
_FEW_FIELDS = 256
"""A message with more fields, such as a forest's list of thresholds, is left to protobuf."""
_RAW_DATA = onnx.TensorProto.DESCRIPTOR.fields_by_name["raw_data"]
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class CutOffError(ValueError):
    """A field runs past the end of the file, or of the message that holds it."""


def parse(file: io.BufferedIOBase) -> tuple[onnx.ModelProto, Payloads]:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    payloads: Payloads = {}
    message = b"".join(_without_payloads(file, size, onnx.ModelProto.DESCRIPTOR, payloads, 0))
    return onnx.ModelProto.FromString(message), payloads


def _without_payloads(
    file: io.BufferedIOBase, end: int, descriptor: Any, payloads: Payloads, depth: int
) -> list[bytes]:
    """The message from here to `end`, in pieces."""
    message: list[bytes] = []
    for _ in range(_MAX_FIELDS.get(descriptor.name, _FEW_FIELDS)):
        if file.tell() >= end:
            return message
        key = _read_varint(file)
        number, wire_type = divmod(key, 8)
        if number == 0 or wire_type not in (_VARINT, _LENGTH_DELIMITED, *_FIXED_SIZES):
            raise ValueError(f"no field can begin at byte {file.tell() - 1:,}")
        message.append(_varint(key))
        if wire_type == _VARINT:
            message.append(_varint(_read_varint(file)))
            continue
        size = _FIXED_SIZES.get(wire_type) or _read_varint(file)
        if file.tell() + size > end:
            raise CutOffError(f"it ends at byte {end:,}, inside a field of {size:,} bytes")
        field = descriptor.fields_by_number.get(number) if size >= _LARGE else None
        if field is _RAW_DATA:
            content = [uuid4().bytes]
            payloads[content[0]] = _read_aligned(file, size)
        elif field is not None and field.message_type is not None and depth < _MAX_NESTING:
            stop = file.tell() + size
            content = _without_payloads(file, stop, field.message_type, payloads, depth + 1)
        else:
            content = [file.read(size)]
        if wire_type == _LENGTH_DELIMITED:
            message.append(_varint(sum(map(len, content))))
        message += content
    return [*message, file.read(max(end - file.tell(), 0))]


def _read_aligned(file: io.BufferedIOBase, size: int) -> HostArray:
    spare = np.empty(size + _ALIGNMENT, dtype=np.uint8)
    start = -spare.ctypes.data % _ALIGNMENT
    array = spare[start : start + size]
    if file.readinto(array.data) != size:
        raise CutOffError("it became shorter while it was read")
    return array


def _read_varint(file: io.BufferedIOBase) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            raise CutOffError(f"it ends at byte {file.tell():,}, inside a field")
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError(f"the number before byte {file.tell():,} has no end")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
