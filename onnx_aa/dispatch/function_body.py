"""Expands an operator that has no kernel into the graph that its schema defines it by."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_aa.core.errors import NoKernelError
from onnx_aa.core.value_types import Type, to_ir_type
from onnx_aa.dispatch.operator import Operator


def expand(
    operator: Operator,
    input_types: Sequence[Type | None],
    attributes: Mapping[str, Any],
    num_outputs: int,
) -> ir.Graph:
    """A graph with one input for each of `input_types`, and its own opset imports."""
    schema: Any = operator.schema
    inputs = [ir.Value(name=f"input_{i}", type=to_ir_type(t)) for i, t in enumerate(input_types)]
    given = [None if t is None else value for t, value in zip(input_types, inputs, strict=True)]
    values = {
        name: ir.tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in operator.check_attributes(attributes).items()
    }
    node = ir.node(operator.op_type, given, values, domain=operator.domain, num_outputs=num_outputs)
    graph = ir.Graph(inputs, node.outputs, nodes=[node], name=operator.op_type)

    if schema.has_function:
        body = schema.function_body
    else:
        types = [ir.to_proto(v.type) if v.type else onnx.TypeProto() for v in inputs]
        body = onnx.FunctionProto.FromString(
            schema.get_context_dependent_function(
                ir.to_proto(node).SerializeToString(), [t.SerializeToString() for t in types]
            )
        )
    if not body.node:
        raise NoKernelError(
            "it has no kernel, and its schema gives no function body for these inputs. Supply a "
            "kernel with `aa.register_kernel`.",
            operator.op_type,
            operator.domain,
        )
    # The inliner wants the call in a domain of its own.
    body.name, body.domain = operator.op_type, "expansion"
    node.domain = body.domain
    function = ir.serde.deserialize_function(body)
    graph.opset_imports.update({operator.domain: operator.opset, **function.opset_imports})
    InlinePass()(ir.Model(graph, ir_version=onnx.IR_VERSION, functions=[function]))
    return graph
