"""Writes a model with its inputs and outputs in the layout of ONNX's own test data."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_aa.core.errors import Error, InvalidArgumentError
from onnx_aa.core.output import replacing
from onnx_aa.core.transfer import to_numpy
from onnx_aa.core.value_types import Value
from onnx_aa.load import parse

_PRODUCER = "onnx_aa case"


def write_case(
    folder: str | os.PathLike[str],
    model: onnx.ModelProto,
    feeds: Mapping[str, Value],
    outputs: Sequence[Value] = (),
) -> Path:
    """Write model.onnx and test_data_set_0/{input,output}_N.pb, numbered in the graph's order.

    Without `outputs`, as where nothing could compute them, the case has no files for them.
    """
    graph = model.graph
    fed = [declared for declared in graph.input if declared.name in feeds]
    files = {f"input_{i}.pb": _proto(feeds[v.name], v) for i, v in enumerate(fed)}
    for index, (declared, value) in enumerate(zip(graph.output, outputs, strict=bool(outputs))):
        files[f"output_{index}.pb"] = _proto(value, declared)

    data, target = Path(folder, "test_data_set_0"), Path(folder, "model.onnx")
    if os.path.lexists(target) and not _is_case(target):
        raise InvalidArgumentError(
            f'"{target}" is a model that was not saved as a case, and would be lost. Choose '
            "another folder."
        )
    marked = deepcopy(model)
    marked.producer_name = _PRODUCER
    try:
        data.mkdir(parents=True, exist_ok=True)
        # Test runners count the files, so those of an earlier case must not stay.
        for earlier in [*data.glob("input_*.pb"), *data.glob("output_*.pb")]:
            earlier.unlink()
        with replacing(target) as scratch:
            scratch.write_bytes(marked.SerializeToString())
        for name, proto in files.items():
            (data / name).write_bytes(proto.SerializeToString())
    except OSError as error:
        raise InvalidArgumentError(
            f'cannot write to "{folder}": {error.strerror or error}. Choose a folder that is '
            "writable and has room."
        ) from error
    return Path(folder)


def _is_case(path: Path) -> bool:
    with suppress(Error):
        return bool(parse(path)[0].producer_name == _PRODUCER)
    return False


def _proto(value: Value, declared: onnx.ValueInfoProto) -> Any:
    proto = _unnamed_proto(to_numpy(value), declared.type)
    proto.name = declared.name
    return proto


def _unnamed_proto(value: Value, type_: onnx.TypeProto) -> Any:
    if value is None or type_.HasField("optional_type"):
        return numpy_helper.from_optional(value)
    if isinstance(value, list | tuple):
        item = type_.sequence_type.elem_type
        is_map = item.HasField("map_type") or any(isinstance(x, Mapping) for x in value)
        items = onnx.SequenceProto.MAP if is_map else onnx.SequenceProto.TENSOR
        return helper.make_sequence("", items, [_unnamed_proto(x, item) for x in value])
    if isinstance(value, Mapping):
        return _map(value, type_.map_type)
    return numpy_helper.from_array(np.asarray(value))


def _map(value: Mapping[Any, Any], type_: onnx.TypeProto.Map) -> onnx.MapProto:
    has_text_keys = any(isinstance(key, str) for key in value)
    key_type = type_.key_type or (
        onnx.TensorProto.STRING if has_text_keys else onnx.TensorProto.INT64
    )
    element = type_.value_type.tensor_type.elem_type
    dtype = helper.tensor_dtype_to_np_dtype(element) if element else None
    items = [numpy_helper.from_array(np.asarray(item, dtype)) for item in value.values()]
    keys = [key.encode() if isinstance(key, str) else key for key in value]
    return helper.make_map(
        "", key_type, keys, helper.make_sequence("", onnx.SequenceProto.TENSOR, items)
    )
