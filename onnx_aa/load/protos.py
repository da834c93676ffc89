"""Turns a proto into an onnx_ir model, first respelling what onnx_ir refuses or would misread."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextvars import ContextVar

import onnx
import onnx_ir as ir
from onnx import AttributeProto

from onnx_aa.core.errors import InvalidModelError
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import MapOf, SequenceOf, Type
from onnx_aa.dispatch.registry import canonical_domain
from onnx_aa.load.structure import too_deep
from onnx_aa.load.tensors import TensorReader

Scope = onnx.GraphProto | onnx.FunctionProto

# onnx_ir logs each undefined value. We refuse it with a message of our own, or `weights=` gives it.
_is_loading = ContextVar("is_loading", default=False)
logging.getLogger(ir.serde.__name__).addFilter(lambda record: not _is_loading.get())


def deserialize(proto: onnx.ModelProto, reader: TensorReader, limits: Limits) -> ir.Model:
    """This changes the proto."""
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

    token = _is_loading.set(True)
    try:
        model = ir.serde.deserialize_model(proto)
    finally:
        _is_loading.reset(token)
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
    """Of two imports of one domain, ONNX takes the higher."""
    ascending = sorted(proto.opset_import, key=lambda opset: opset.version)
    highest = {canonical_domain(opset.domain): opset.version for opset in ascending}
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
