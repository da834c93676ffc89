"""Gives each tensor that a model stores one name, the same when it is read and when it is saved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import AttributeType

from onnx_aa.dispatch.registry import canonical_domain

T = TypeVar("T")
Site: TypeAlias = tuple[str, str, T]
"""A scope, a name within it, and what is stored there. The main graph's scope is empty."""
Holder: TypeAlias = onnx.TensorProto | onnx.AttributeProto | tuple[onnx.GraphProto, str]
"""An initializer, an attribute, or a graph with the name of a sparse initializer."""


def tensors_by_key(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    """For a model that still has its functions. Lists of floats in Constants become tensors."""
    graph = model.graph
    sites = list(_sites(graph, "", model))
    for function in model.functions.values():
        scope = _function_scope(function)
        sites += _sites(function.graph, scope, model)
        defaults = (a for a in function.attributes.values() if a.type == AttributeType.TENSOR)
        sites += [(scope, a.name, a.value) for a in defaults if a.value is not None]
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    return _by_key(sites, {value.name for value in values})


def holders_by_key(model: onnx.ModelProto) -> dict[str, Holder]:
    """The same keys, in a proto."""
    graph = model.graph
    functions = {_identifier(f.domain, f.name, f.overload) for f in model.functions}
    sites = list(_proto_sites(graph, "", functions))
    for function in model.functions:
        scope = _function_scope(function)
        sites += _proto_sites(function, scope, functions)
        sites += [(scope, a.name, a) for a in function.attribute_proto if _holds_tensor(a)]
    names = {*(info.name for info in graph.input), *(n for node in graph.node for n in node.output)}
    return _by_key(sites, names)


def _by_key(sites: Sequence[Site[T]], main_names: Collection[str | None]) -> dict[str, T]:
    """A name gets its scope in front only if another scope has it too."""
    counts = Counter(name for _, name, _ in sites)

    def key(scope: str, name: str) -> str:
        return scope + name if counts[name] > 1 or name in main_names else name

    return {key(scope, name): stored for scope, name, stored in sites}


def _function_scope(function: Any) -> str:
    parts = (function.domain, function.name, function.overload)
    return "".join(f"{part}/" for part in parts if part)


def _identifier(domain: str, name: str, overload: str) -> ir.OperatorIdentifier:
    return canonical_domain(domain), name, overload


def _sites(graph: ir.Graph, scope: str, model: ir.Model) -> Iterator[Site[ir.TensorProtocol]]:
    yield from ((scope, n, v.const_value) for n, v in graph.initializers.items() if v.const_value)
    for node in graph:
        output = next((value.name for value in node.outputs if value.name), "")
        is_constant = node.op_identifier() == ("", "Constant", "")
        for name, attribute in list(node.attributes.items()):
            if attribute.value is None:
                continue
            if is_constant and attribute.type == AttributeType.FLOATS:
                del node.attributes[name]
                tensor = ir.Tensor(np.array(attribute.value, np.float32))
                node.attributes["value"] = attribute = ir.AttrTensor("value", tensor)
            if attribute.type == AttributeType.GRAPH:
                yield from _sites(attribute.value, f"{scope}{output}/{name}/", model)
            elif attribute.type == AttributeType.TENSOR and is_constant:
                yield scope, output, attribute.value
            elif attribute.type == AttributeType.TENSOR and node.op_identifier() in model.functions:
                yield scope, f"{output}/{name}", attribute.value


def _proto_sites(
    graph: onnx.GraphProto | onnx.FunctionProto,
    scope: str,
    functions: Collection[ir.OperatorIdentifier],
) -> Iterator[Site[Holder]]:
    if isinstance(graph, onnx.GraphProto):
        yield from ((scope, tensor.name, tensor) for tensor in graph.initializer)
        sparse = (tensor.values.name for tensor in graph.sparse_initializer)
        yield from ((scope, name, (graph, name)) for name in sparse)
    for node in graph.node:
        output = next(filter(None, node.output), "")
        identifier = _identifier(node.domain, node.op_type, node.overload)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _proto_sites(
                    attribute.g, f"{scope}{output}/{attribute.name}/", functions
                )
            elif identifier == ("", "Constant", "") and (
                _holds_tensor(attribute) or attribute.floats
            ):
                yield scope, output, attribute
            elif identifier in functions and _holds_tensor(attribute):
                yield scope, f"{output}/{attribute.name}", attribute


def _holds_tensor(attribute: onnx.AttributeProto) -> bool:
    return any(map(attribute.HasField, ("t", "sparse_tensor")))
