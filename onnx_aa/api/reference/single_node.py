"""Runs one node on NumPy arrays as an eager call. Constant folders do little else, and a session
would cost far more than the node.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_aa.api.eager.call import EagerCall, Options
from onnx_aa.core.limits import Limits
from onnx_aa.core.memory import LruCache
from onnx_aa.core.value_types import Value
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.fallback import Fallbacks
from onnx_aa.dispatch.signature import from_ir_attribute

_OPTIONS = Options(True, Fallbacks("warn"), Limits())
_CALLS = LruCache[EagerCall](4096)
_MOST_BYTES = 1024
"""A call with longer attributes is not kept."""
_NOT_PLAIN = {onnx.AttributeProto.GRAPH, onnx.AttributeProto.SPARSE_TENSOR}


def run_single_node(
    node: onnx.NodeProto,
    scope: Any,
    opsets: Mapping[str, int],
    feeds: Mapping[str, Value],
    names: Sequence[str],
) -> list[Value] | None:
    """The named outputs. None leaves the node to a session."""
    outputs, domain = list(node.output), node.domain
    if (
        "" in outputs
        or not set(names) <= set(outputs)
        or domain == "ai.onnx"
        or domain not in opsets
    ):
        return None
    arrays = {**feeds}
    for weight in getattr(scope, "initializer", ()):
        if weight.name not in feeds and not weight.external_data:
            arrays[weight.name] = onnx.numpy_helper.to_array(weight)
    inputs = [arrays.get(name, "missing") if name else None for name in node.input]
    if not set(map(type, inputs)) <= {np.ndarray, type(None)}:
        return None
    operator = registry.resolve(node.op_type, domain, opsets[domain])
    spelt = [attribute.SerializeToString() for attribute in node.attribute]
    key = operator, len(outputs), *spelt, *["" if x is None else x.dtype for x in inputs]
    if (call := _CALLS.find(key)) is None:
        if any(a.ref_attr_name or a.type in _NOT_PLAIN for a in node.attribute):
            return None
        attributes = map(ir.serde.deserialize_attribute, node.attribute)
        keywords = {attribute.name: from_ir_attribute(attribute) for attribute in attributes}
        if not keywords.keys().isdisjoint(formal.name for formal in operator.signature.inputs):
            return None  # An eager call would take it for that input.
        call = EagerCall(operator, inputs, keywords, len(outputs), _OPTIONS)
        if sum(map(len, spelt)) <= _MOST_BYTES and not operator.kernel.random:
            _CALLS.put(key, call)
    results = call.run(inputs, {})
    by_name = dict(zip(outputs, results if len(outputs) > 1 else [results], strict=True))
    return [by_name[name] for name in names]
