"""Reads a model, in any of its forms, into an onnx_ir model of our own to work on."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_aa import transfer
from onnx_aa.dispatcher import registry
from onnx_aa.errors import Error, InvalidArgumentError, InvalidModelError
from onnx_aa.libraries import library_of
from onnx_aa.limits import Limits
from onnx_aa.value_types import MapOf, SequenceOf, Type

ModelSource: TypeAlias = (
    str | os.PathLike[str] | bytes | onnx.ModelProto | onnx.GraphProto | ir.Model
)


def load(
    source: ModelSource, weights: Mapping[str, Any], kernels: registry.Kernels, limits: Limits
) -> ir.Model:
    """The model in order, with its functions inlined and every constant's `const_value` set."""
    try:
        model = _read(source)
        _add_weights(model.graph, weights)
        _name_domains(model)
        if model.functions:
            InlinePass(lambda f: not registry.is_replaced(f.domain, f.name, kernels))(model)
        model.graph.sort()
    except Error:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        raise InvalidModelError(f"the model cannot be read: {cause}") from error
    for node in model.graph.all_nodes():
        if (node.domain, node.op_type) == ("", "Constant"):
            node.outputs[0].const_value = ir.convenience.get_const_tensor(node.outputs[0])
    return model


def _read(source: ModelSource) -> ir.Model:
    if isinstance(source, ir.Model):
        return source.clone()
    if isinstance(source, onnx.GraphProto):
        opsets = {domain: registry.newest_opset(domain) for domain in registry.KNOWN_OPSETS}
        model = ir.Model(ir.serde.deserialize_graph(source), ir_version=onnx.IR_VERSION)
        model.opset_imports.update(opsets)
        return model
    if isinstance(source, onnx.ModelProto):
        return _deserialize(source)
    if isinstance(source, bytes):
        return _deserialize(onnx.load_model_from_string(source))
    if isinstance(source, str | os.PathLike):
        model = _deserialize(onnx.load(source, load_external_data=False))
        ir.external_data.set_base_dir(model.graph, Path(source).absolute().parent)
        return model
    raise InvalidArgumentError(
        f"a {type(source).__name__} is no model. Give a path, bytes, a ModelProto, a GraphProto "
        "or an onnx_ir model."
    )


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    """onnx_ir refuses map types, so they go round it, into the `meta` of their values."""

    def described(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
        return [*model.graph.input, *model.graph.output, *model.graph.value_info]

    maps = {info.name: type_ for info in described(proto) if (type_ := _map_type(info.type))}
    if maps:
        proto = copy.deepcopy(proto)
        for info in described(proto):
            if info.name in maps:
                info.ClearField("type")
    model = ir.serde.deserialize_model(proto)
    for value in [*model.graph.inputs, *model.graph.outputs]:
        if value.name in maps:
            value.meta["type"] = maps[value.name]
    return model


def _map_type(proto: onnx.TypeProto) -> Type | None:
    if proto.HasField("sequence_type"):
        element = _map_type(proto.sequence_type.elem_type)
        return element and SequenceOf(element)
    if not proto.HasField("map_type"):
        return None
    value = proto.map_type.value_type.tensor_type.elem_type
    return MapOf(ir.DataType(proto.map_type.key_type), ir.DataType(value))


def _add_weights(graph: ir.Graph, weights: Mapping[str, Any]) -> None:
    if not weights:
        return
    used = (value for node in graph.all_nodes() for value in node.inputs if value is not None)
    free = {v.name: v for v in [*used, *graph.outputs] if v.producer() is None and v.graph is None}
    known = free | {value.name: value for value in [*graph.inputs, *graph.initializers.values()]}
    for name, weight in weights.items():
        if name not in known:
            raise InvalidArgumentError(
                f'the weight "{name}" is no initializer or input of the model, and no node reads '
                "it. Check its spelling."
            )
        array = transfer.to_numpy(weight) if library_of(weight) else transfer.from_python(weight)
        tensor = ir.tensor(np.array(array), name=name)
        value = known[name]
        value.const_value, value.dtype, value.shape = tensor, tensor.dtype, ir.Shape(array.shape)
        graph.initializers[name] = value


def _name_domains(model: ir.Model) -> None:
    for imports in (model.opset_imports, *(f.opset_imports for f in model.functions.values())):
        if "ai.onnx" in imports:
            imports.setdefault("", imports.pop("ai.onnx"))
