"""Expected values from outside: one operator on onnxruntime or `onnx.reference`."""

import numpy as np
import onnx.reference
import onnxruntime
from onnx import helper, numpy_helper


def one_node_model(op_type, *inputs, opset, domain="", outputs=1, **attributes):
    """A model and its feeds. An input is a NumPy array, or None where it is omitted."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    feeds = {name: x for name, x in zip(names, inputs, strict=True) if name}
    results = [f"y{i}" for i in range(outputs)]
    attributes = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in attributes.items()
    }
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
    )
    imports = [helper.make_opsetid(*item) for item in {"": 21, domain: opset}.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def run_onnxruntime(model, feeds, output_names=None, optimize=False):
    """A model (or its path) on onnxruntime: node for node, unless `optimize` is set."""
    options = onnxruntime.SessionOptions()
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(output_names, feeds)


def runtime(op_type, *inputs, **keywords):
    """Called like `backend.run`, with `opset=` required."""
    return _unwrap(run_onnxruntime(*one_node_model(op_type, *inputs, **keywords)))


def reference(op_type, *inputs, **keywords):
    model, feeds = one_node_model(op_type, *inputs, **keywords)
    return _unwrap(onnx.reference.ReferenceEvaluator(model).run(None, feeds))


def _unwrap(results):
    return results[0] if len(results) == 1 else tuple(results)
