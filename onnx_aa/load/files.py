"""Turns a file, or its bytes, into a proto, and says what it is if it holds no model."""

from __future__ import annotations

import io
import re
from pathlib import Path

import onnx
import onnx.parser
from google.protobuf import json_format, text_format  # type: ignore[import-untyped]
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from onnx_aa.core.errors import InvalidModelError, LimitError
from onnx_aa.load import wire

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
    rb"(?s).{4}ORTM": "it is in onnxruntime's own .ort format. Give the .onnx it was made from",
}


def parse_file(path: Path) -> tuple[onnx.ModelProto, wire.Payloads]:
    """The extension chooses the format, as in `onnx.load`."""
    format_ = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    try:
        if not path.is_file():
            problem = "it is no regular file" if path.exists() else "there is no such file"
            problem = "it is a folder" if path.is_dir() else problem
            raise InvalidModelError(f"{problem}. Give the path of an .onnx file.")
        with path.open("rb") as file:
            if format_ in (None, "protobuf"):
                return _parse_binary(file)
            return _parse_text(file.read(), str(format_)), {}
    except OSError as error:
        raise InvalidModelError(f"the file cannot be read: {error.strerror}.") from error


def parse_bytes(data: bytes) -> tuple[onnx.ModelProto, wire.Payloads]:
    return _parse_binary(io.BytesIO(data))


def _refuse_other_files(head: bytes) -> None:
    for pattern, problem in _NO_MODELS.items():
        if re.match(pattern, head):
            raise InvalidModelError(f"this is no ONNX model: {problem}.")


def _parse_binary(file: io.BufferedIOBase) -> tuple[onnx.ModelProto, wire.Payloads]:
    head = file.read(_HEAD)
    _refuse_other_files(head)
    try:
        return wire.parse(file)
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
        elif isinstance(error, wire.CutOffError):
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
