"""Parses a file, or its bytes, into a proto, and turns that into an onnx_ir model.

protobuf would hold a weight three times: in the file's bytes, in the message, and in what
`raw_data` returns. So we read large `raw_data` fields straight into arrays, and hand protobuf the
rest, with a token in the place of each.
"""

from __future__ import annotations

import io
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from threading import get_ident
from typing import Any
from uuid import uuid4

import onnx
import onnx.parser
import onnx_ir as ir
from google.protobuf import json_format, text_format  # type: ignore[import-untyped]
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import AttributeProto

from onnx_aa.core.errors import InvalidModelError, LimitError
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import MapOf, SequenceOf, Type
from onnx_aa.dispatch.registry import canonical_domain
from onnx_aa.load.external import aligned_zeros
from onnx_aa.load.nodes import canonical_opsets, too_deep
from onnx_aa.load.ort_format import parse_ort
from onnx_aa.load.weights import Payloads, TensorReader

Scope = onnx.GraphProto | onnx.FunctionProto

_LARGE = 4096
_MAX_NESTING = 100
"""protobuf's own limit."""
_MAX_FIELDS = {"GraphProto": 1_000_000, "FunctionProto": 1_000_000}
_FEW_FIELDS = 256
"""A message with more fields, such as a forest's list of thresholds, is left to protobuf."""
_RAW_DATA = onnx.TensorProto.DESCRIPTOR.fields_by_name["raw_data"]
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_HEAD = 256
_BOM = rb"(\xef\xbb\xbf)?"
_NO_MODELS = {
    _BOM + rb"\s*\Z": "it is empty. Download or export the model again",
    _BOM + rb"version https://git-lfs": (
        "it is a Git LFS pointer, not the data itself. Fetch that with `git lfs pull`"
    ),
    _BOM + rb"\s*<(?i:!doctype|html|\?xml)": (
        "it is a web page. Download the model from the link to the raw file"
    ),
    rb"PK\x03\x04": (
        "it is a zip archive, as PyTorch and Keras checkpoints are. Unpack it, or export it to ONNX"
    ),
    rb"\x1f\x8b": "it is compressed with gzip. Unpack it",
    rb"\x80[\x02-\x05]": "it is a pickle, which is never loaded. Export the model to ONNX",
}


def parse_file(path: Path) -> tuple[onnx.ModelProto, Payloads]:
    """The extension chooses the format, as in `onnx.load`."""
    format_ = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    try:
        if not path.is_file():
            problem = "it is no regular file" if path.exists() else "there is no such file"
            problem = "it is a folder" if path.is_dir() else problem
            raise InvalidModelError(f"{problem}. Give the path of an .onnx file.")
        with path.open("rb") as file:
            if format_ in (None, "protobuf"):
                return parse_binary(file)
            return _parse_text(file.read(), str(format_)), {}
    except OSError as error:
        raise InvalidModelError(f"the file cannot be read: {error.strerror}.") from error


def _refuse_other_files(head: bytes) -> None:
    for pattern, problem in _NO_MODELS.items():
        if re.match(pattern, head):
            raise InvalidModelError(f"this is no ONNX model: {problem}.")


def parse_binary(file: io.BufferedIOBase) -> tuple[onnx.ModelProto, Payloads]:
    head = file.read(_HEAD)
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    if head[4:8] == b"ORTM":
        return parse_ort(file.read())
    _refuse_other_files(head)
    payloads: Payloads = {}
    try:
        pieces = _without_payloads(file, size, onnx.ModelProto.DESCRIPTOR, payloads, 0)
        return onnx.ModelProto.FromString(b"".join(pieces)), payloads
    except (ValueError, DecodeError) as error:
        if re.search("depth|recursion", str(error), re.IGNORECASE):
            raise LimitError(
                "its subgraphs nest more deeply than protobuf can read, which is about 30 levels. "
                "Move the inner ones into functions."
            ) from error
        if re.fullmatch(rb"[^\x00-\x08]+", head):
            problem = (
                "it is text, not binary ONNX. A model in a text format needs a path that ends in "
                ".onnxtxt, .textproto or .json"
            )
        elif isinstance(error, _CutOffError):
            problem = f"it is cut off or damaged: {error}. Download or export it again"
        else:
            problem = f"it is damaged, or no ONNX model: {error}. Download or export it again"
        raise InvalidModelError(f"the model cannot be read: {problem}.") from error


def _parse_text(data: bytes, format_: str) -> onnx.ModelProto:
    _refuse_other_files(data)
    try:
        text = data.decode("utf-8-sig")
        if "\0" in text:
            raise UnicodeError("it has zero bytes, as UTF-16 and binary files do")
    except UnicodeError as error:
        raise InvalidModelError(
            f"its extension stands for ONNX's {format_} format, but it is not UTF-8 text: {error}. "
            "Save it as UTF-8 or, if it is a binary model, name it .onnx."
        ) from error
    try:
        if format_ == "onnxtxt":  # onnx's serializer would warn that the format is experimental.
            return onnx.parser.parse_model(text)
        return onnx.serialization.registry.get(format_).deserialize_proto(text, onnx.ModelProto())
    except (onnx.parser.ParseError, text_format.ParseError, json_format.ParseError) as error:
        detail = error.args[0].decode(errors="replace") if type(error.args[0]) is bytes else error
        raise InvalidModelError(
            f"it is no model in ONNX's {format_} format, which its extension stands for: "
            f"{' '.join(str(detail).split()).rstrip('.'):.500}. Correct the text or the extension."
        ) from error


class _CutOffError(ValueError):
    """A field runs past the end of the file, or of the message that holds it."""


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
            raise _CutOffError(f"it ends at byte {end:,}, inside a field of {size:,} bytes")
        field = descriptor.fields_by_number.get(number) if size >= _LARGE else None
        if field is _RAW_DATA:
            content = [uuid4().bytes]
            payloads[content[0]] = payload = aligned_zeros(size)
            if file.readinto(payload.data) != size:
                raise _CutOffError("it became shorter while it was read")
        elif field is not None and field.message_type is not None and depth < _MAX_NESTING:
            stop = file.tell() + size
            content = _without_payloads(file, stop, field.message_type, payloads, depth + 1)
        else:
            content = [file.read(size)]
        if wire_type == _LENGTH_DELIMITED:
            message.append(_varint(sum(map(len, content))))
        message += content
    return [*message, file.read(max(end - file.tell(), 0))]


def _read_varint(file: io.BufferedIOBase) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            raise _CutOffError(f"it ends at byte {file.tell():,}, inside a field")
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


def deserialize(proto: onnx.ModelProto, reader: TensorReader, limits: Limits) -> ir.Model:
    """The onnx_ir model of a proto, which is first changed where onnx_ir would misread it."""
    _check_is_whole(proto)
    _merge_opsets(proto)
    for function in proto.functions:
        function.domain = canonical_domain(function.domain)
        _merge_opsets(function)
    _keep_input_types(proto.graph)
    maps = {info.name: _map_type(info.type) for info in [*proto.graph.input, *proto.graph.output]}
    for scope, depth in _scopes(proto, limits):
        _drop_map_types(scope)
        _make_dense(scope, reader)
        if depth and isinstance(scope, onnx.GraphProto):
            _copy_captured_outputs(scope)

    # onnx_ir logs each undefined value. We refuse it in our own words, or `weights=` gives it.
    logger, loading_thread = logging.getLogger(ir.serde.__name__), get_ident()
    logger.addFilter(silence := lambda record: get_ident() != loading_thread)
    try:
        model = ir.serde.deserialize_model(proto)
    finally:
        logger.removeFilter(silence)
    for value in [*model.graph.inputs, *model.graph.outputs]:
        if type_ := maps.get(value.name):
            value.meta["type"] = type_
    return model


def _check_is_whole(proto: onnx.ModelProto) -> None:
    """A file that is cut off between two fields still parses."""
    if not proto.HasField("graph"):
        raise InvalidModelError(
            "it holds no graph, so it is empty, cut off or no ONNX model. Download or export it "
            "again."
        )
    if not proto.opset_import and proto.ir_version in (1, 2):  # These versions had no opsets.
        proto.opset_import.add(domain="", version=1)
    if not proto.opset_import and proto.graph.node:
        raise InvalidModelError(
            "it imports no opset, so it is cut off, or was built without `opset_import`. Download "
            "or export it again."
        )


def _merge_opsets(proto: onnx.ModelProto | onnx.FunctionProto) -> None:
    highest = canonical_opsets((opset.domain, opset.version) for opset in proto.opset_import)
    for opset in proto.opset_import:
        opset.domain = canonical_domain(opset.domain)
        opset.version = highest[opset.domain]


def _keep_input_types(graph: onnx.GraphProto) -> None:
    """onnx_ir gives an input that is also an output the type that the output declares."""
    inputs = {info.name: info for info in graph.input if info.HasField("type")}
    for output in graph.output:
        if output.name in inputs:
            output.type.CopyFrom(inputs[output.name].type)


def _scopes(proto: onnx.ModelProto, limits: Limits) -> Iterator[tuple[Scope, int]]:
    pending: list[tuple[Scope, int]] = [(scope, 0) for scope in (proto.graph, *proto.functions)]
    while pending:
        scope, depth = pending.pop()
        if depth > limits.max_depth:
            raise too_deep(limits)
        yield scope, depth
        for node in scope.node:
            for attribute in node.attribute:
                if attribute.type == AttributeProto.GRAPH and attribute.HasField("g"):
                    pending.append((attribute.g, depth + 1))
                elif attribute.type == AttributeProto.GRAPHS:
                    pending += [(graph, depth + 1) for graph in attribute.graphs]


def _drop_map_types(scope: Scope) -> None:
    ends = [*scope.input, *scope.output] if isinstance(scope, onnx.GraphProto) else []
    for info in [*ends, *scope.value_info]:
        if _map_type(info.type):
            info.ClearField("type")


def _map_type(proto: onnx.TypeProto) -> Type | None:
    if proto.HasField("sequence_type"):
        element = _map_type(proto.sequence_type.elem_type)
        return element and SequenceOf(element)
    if not proto.HasField("map_type"):
        return None
    value = proto.map_type.value_type.tensor_type.elem_type
    return MapOf(ir.DataType(proto.map_type.key_type), ir.DataType(value))


def _make_dense(scope: Scope, reader: TensorReader) -> None:
    if isinstance(scope, onnx.GraphProto):
        scope.initializer.extend(map(reader.make_dense, scope.sparse_initializer))
    for node in scope.node:
        for attribute in node.attribute:
            if attribute.type != AttributeProto.SPARSE_TENSOR:
                continue
            attribute.type = AttributeProto.TENSOR
            if not attribute.ref_attr_name:
                attribute.t.CopyFrom(reader.make_dense(attribute.sparse_tensor))
            if node.op_type == "Constant" and attribute.name == "sparse_value":
                attribute.name = "value"


def _copy_captured_outputs(graph: onnx.GraphProto) -> None:
    """In onnx_ir, a subgraph cannot return a value of an enclosing graph as it is."""
    own = {value.name for value in [*graph.input, *graph.initializer]}
    own.update(name for node in graph.node for name in node.output)
    for index, output in enumerate(graph.output):
        if output.name not in own:
            name = f"{output.name}/{graph.name}/output {index}"
            graph.node.add(op_type="Identity", input=[output.name], output=[name])
            output.name = name
