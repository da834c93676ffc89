"""What ONNX can infer of the outputs' shapes, where a model leaves them out."""

from __future__ import annotations

from dataclasses import replace

import onnx
import onnx_ir as ir

from onnx_aa.load.copying import copy_model
from onnx_aa.runtime.feeds import ValueInfo

_MOST_BYTES_OF_SIZES = 1024


def inferred_outputs(model: ir.Model) -> list[ValueInfo]:
    declared = list(map(ValueInfo.of, model.graph.outputs))
    if all(info.shape is not None and None not in info.shape for info in declared):
        return declared
    model = copy_model(model)
    graph = model.graph
    for name, value in list(graph.initializers.items()):
        if (tensor := value.const_value) and tensor.nbytes > _MOST_BYTES_OF_SIZES:
            del graph.initializers[name]
            value.const_value, value.dtype = None, tensor.dtype
            value.shape = ir.Shape(tensor.shape.numpy())
            if not value.is_graph_input():
                graph.inputs.append(value)
    try:
        proto = onnx.shape_inference.infer_shapes(ir.to_proto(model), data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return declared
    return list(map(_completed, declared, proto.graph.output))


def _completed(declared: ValueInfo, inferred: onnx.ValueInfoProto) -> ValueInfo:
    if not inferred.type.tensor_type.HasField("shape"):
        return declared
    found = ValueInfo.of(ir.serde.deserialize_value_info_proto(inferred, None))
    # ONNX invents a name for each size that it does not know.
    given = declared.shape or ()
    shape = [
        None if str(n).startswith("unk__") and n not in given else n for n in found.shape or ()
    ]
    return replace(declared, type=declared.type or found.type, shape=shape)
