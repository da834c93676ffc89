"""A loaded model as a proto, and as plain data for pickles, of which old ones must load."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper

from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import Error, InvalidArgumentError
from onnx_aa.core.libraries import get_backend
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import MapOf, SequenceOf, Type, declared_type, tensor_to_numpy
from onnx_aa.load import read
from onnx_aa.load.copying import copy_model

_LARGE = 2**14
"""Constants of more bytes than this go beside the ONNX bytes, which cannot pass 2 GB."""
_OF_THIS_MACHINE = ("backend", "device", "providers")


def to_plain(model: ir.Model, options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` are those of `Session`. Those that choose a backend are left out."""
    model = copy_model(model)
    graph, constants = model.graph, {}
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is None or tensor.dtype == ir.DataType.STRING or tensor.nbytes <= _LARGE:
            continue
        if not value.is_graph_input() or value.shape == tensor.shape:  # Else feeds may differ.
            constants[name] = tensor_to_numpy(tensor)
            del graph.initializers[name]
            value.const_value = None
    proto = to_proto(model)
    options = {n: v for n, v in options.items() if n not in _OF_THIS_MACHINE}
    options["limits"] = asdict(options.get("limits") or Limits())
    return {"onnx": proto.SerializeToString(), "constants": constants, "options": options}


def from_plain(plain: Mapping[str, Any]) -> tuple[ir.Model, dict[str, Any]]:
    limits = Limits(**plain["options"]["limits"])
    proto = onnx.load_from_string(plain["onnx"])
    for name in plain["constants"]:  # Only an initializer takes a weight that no node reads.
        proto.graph.initializer.add(name=name, data_type=onnx.TensorProto.FLOAT, dims=[0])
    model = read(proto, limits, plain["constants"])
    return model, {**plain["options"], "limits": limits}


def backend_name(backend: Backend) -> str:
    """What finds the same backend and device in another process."""
    with suppress(Error):
        if get_backend(str(backend)) is backend:
            return str(backend)
    raise InvalidArgumentError(
        f"the backend {backend} cannot be pickled, because its name does not find it. Choose it "
        'by name, as in backend="torch:cuda", or leave `backend` out.'
    )


def type_proto(type_: Type, shape: Sequence[int | None] | None = None) -> onnx.TypeProto:
    if isinstance(type_, SequenceOf):
        return helper.make_sequence_type_proto(type_proto(type_.element))
    if isinstance(type_, MapOf):
        return helper.make_map_type_proto(type_.key, type_proto(type_.value, ()))
    return helper.make_tensor_type_proto(type_, shape)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Return a loaded model as a proto with its weights in it. Map types are put back."""
    proto = ir.to_proto(model)
    values = [*model.graph.inputs, *model.graph.outputs]
    for value, info in zip(values, [*proto.graph.input, *proto.graph.output], strict=True):
        if "type" in value.meta:
            info.type.CopyFrom(type_proto(declared_type(value)))
    return proto
