"""Given onnxruntime's own activations, each quantised layer of minilm_int8 gives its result."""

import onnx
import onnx.utils
import pytest

from benchmarks.models import MODELS
from tests.oracles import run_onnxruntime
from tests.support import assert_matches


@pytest.mark.models
@pytest.mark.x32
@pytest.mark.only("numpy", "torch", "jax")
def test_quantized_layers_match_exactly(backend):
    model = onnx.load(MODELS["minilm_int8"].path())
    nodes = model.graph.node
    reader = {name: node for node in nodes for name in node.input}
    sources = [node.input[0] for node in nodes if node.op_type == "DynamicQuantizeLinear"]
    ends = []
    for node in (node for node in nodes if node.op_type == "MatMulInteger"):
        for op_type in ("Cast", "Mul", "Add"):
            node = reader[node.output[0]]
            assert node.op_type == op_type
        ends += node.output
    assert len(ends) == 36

    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, sources + ends))
    values = run_onnxruntime(model, MODELS["minilm_int8"].feeds(), sources + ends)
    layers = onnx.utils.Extractor(model).extract_model(sources, ends)
    feeds = dict(zip(sources, values, strict=False))
    assert_matches(backend.run_model(layers, feeds), values[len(sources) :], rtol=0, atol=0)
