"""Builds a case's model, and the two others that check it: its function body and its inference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_aa.core.transfer import type_of
from onnx_aa.core.value_types import Value, element_type
from onnx_aa.research.generation.draw import Draw

_USUAL_OPSET = 21
"""The default domain's, in a model of another domain's operator."""


def one_node_model(draw: Draw, name: str) -> tuple[onnx.ModelProto, dict[str, Value]]:
    """The model, without the types of its outputs, and its feeds."""
    operator, signature = draw.operator, draw.signature
    names = [""] * (max(draw.inputs, default=-1) + 1)
    feeds, inputs = {}, []
    for index, value in sorted(draw.inputs.items()):
        formal = signature.input(index)
        names[index] = f"{formal.name}_{index}" if formal.variadic else formal.name
        feeds[names[index]] = value
        type_ = draw.declared[index] if index in draw.declared else _type_proto(value)
        inputs.append(helper.make_value_info(names[index], type_))
    feeds.update(draw.captured)
    inputs += [helper.make_value_info(key, _type_proto(x)) for key, x in draw.captured.items()]

    results = [f"output_{index}" for index in range(draw.outputs)]
    node = helper.make_node(operator.op_type, names, results, name, domain=operator.domain)
    for key, value in sorted(draw.attributes.items()):
        declared = signature.attributes.get(key)
        node.attribute.append(_attribute(key, value, declared and declared.type))
    outputs = [helper.make_empty_tensor_value_info(result) for result in results]
    opsets = {"": _USUAL_OPSET, operator.domain: operator.opset}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    model = helper.make_model(
        helper.make_graph([node], name, inputs, outputs),
        opset_imports=imports,
        ir_version=_ir_version(imports),
        producer_name="onnx_aa",
    )
    return model, feeds


def declare_outputs(model: onnx.ModelProto, outputs: Sequence[Value]) -> None:
    """Tensors are declared as they came out. Only inference can tell an optional from them."""
    inferred = onnx.shape_inference.infer_shapes(model).graph.output
    for declared, guess, value in zip(model.graph.output, inferred, outputs, strict=True):
        is_container = guess.type.WhichOneof("value") not in (None, "tensor_type")
        declared.type.CopyFrom(guess.type if is_container else _type_proto(value))


def inferred_types(model: onnx.ModelProto, feeds: Mapping[str, Value]) -> list[onnx.TypeProto]:
    """What ONNX infers for the outputs when it knows the values of the inputs too."""
    known = onnx.ModelProto()
    known.CopyFrom(model)
    for output in known.graph.output:
        output.ClearField("type")
    for declared in known.graph.input:
        if declared.type.HasField("tensor_type"):
            constant = numpy_helper.from_array(feeds[declared.name], declared.name)
            known.graph.initializer.append(constant)
    inferred = onnx.shape_inference.infer_shapes(known, check_type=True, strict_mode=True)
    return [output.type for output in inferred.graph.output]


def function_body(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """The model with its node replaced by a call of the schema's function body, if there is one."""
    expanded = onnx.ModelProto()
    expanded.CopyFrom(model)
    (node,) = expanded.graph.node
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    if not onnx.defs.has(node.op_type, opsets[node.domain], node.domain):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain)
    given = {attribute.name for attribute in node.attribute}
    defaults = (a.default_value for name, a in schema.attributes.items() if name not in given)
    node.attribute.extend(default for default in defaults if default.type)

    if schema.has_function:
        body = schema.function_body
    elif schema.has_context_dependent_function:
        declared = {value.name: value.type for value in model.graph.input}
        types = [declared.get(name, onnx.TypeProto()).SerializeToString() for name in node.input]
        newest = max(schema.context_dependent_function_opset_versions)
        body = onnx.FunctionProto.FromString(
            schema.get_context_dependent_function_with_opset_version(
                newest, node.SerializeToString(), types
            )
        )
    else:
        return None
    if not body.node:
        return None
    # A body lists outputs that it computes only on request, and has any subgraph written in.
    del body.output[len(node.output) :]
    for subgraph in [a for a in node.attribute if a.type == a.GRAPH and not schema.has_function]:
        node.attribute.remove(subgraph)
    body.name, body.domain = node.op_type, "function.body"
    node.domain = body.domain
    opsets |= {entry.domain: entry.version for entry in body.opset_import} | {body.domain: 1}
    del expanded.opset_import[:]
    expanded.opset_import.extend(helper.make_opsetid(*entry) for entry in opsets.items())
    expanded.functions.append(body)
    expanded.ir_version = onnx.IR_VERSION
    return expanded


def _type_proto(value: Value) -> onnx.TypeProto:
    element = element_type(type_of(value))
    if isinstance(value, list):
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element, None))
    return helper.make_tensor_type_proto(element, np.shape(value))


def _attribute(name: str, value: Any, kind: Any) -> onnx.AttributeProto:
    if kind == onnx.AttributeProto.FLOAT:
        value = float(value)
    elif kind == onnx.AttributeProto.FLOATS:
        value = [float(item) for item in value]
    elif isinstance(value, np.ndarray):
        value = numpy_helper.from_array(value)
    return helper.make_attribute(name, value)


def _ir_version(imports: list[onnx.OperatorSetIdProto]) -> int:
    """The oldest that fits, so that old runtimes load old opsets."""
    # The table lacks opsets 2 to 4, and those of drafts.
    if imports[0].version > onnx.defs.onnx_opset_version():
        return onnx.IR_VERSION
    return helper.find_min_ir_version_for(imports, ignore_unknown=True)
