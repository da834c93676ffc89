"""minilm_int8 in two parts, each fed onnxruntime's activations, so that no flip spreads."""

from functools import cache

import onnx
import onnx.utils
import pytest

from benchmarks.models import MODELS, relative_error
from tests.oracles import run_onnxruntime
from tests.support import assert_matches

pytestmark = [pytest.mark.models, pytest.mark.x32, pytest.mark.only("numpy", "torch", "jax")]
MODEL = MODELS["minilm_int8"]


@cache
def cut_model():
    """The model, what its quantised layers take and give, and onnxruntime's value of each."""
    model = onnx.load(MODEL.path())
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
    names = [value.name for value in model.graph.output]
    values = dict(zip(names, run_onnxruntime(model, MODEL.feeds()), strict=True))
    return model, sources, ends, values | MODEL.feeds()


def run_part(backend, inputs, outputs):
    """Our results and onnxruntime's."""
    model, _, _, values = cut_model()
    part = onnx.utils.Extractor(model).extract_model(inputs, outputs)
    results = backend.run_model(part, {name: values[name] for name in inputs})
    return results, [values[name] for name in outputs]


def test_quantized_layers_match_exactly(backend):
    _, sources, ends, _ = cut_model()
    assert_matches(*run_part(backend, sources, ends), rtol=0, atol=0)


def test_all_other_nodes_meet_the_bound_of_the_float_model(backend):
    model, sources, ends, _ = cut_model()
    parts = run_part(backend, [*MODEL.feeds(), *ends], [*sources, model.graph.output[0].name])
    assert max(map(relative_error, *parts)) <= MODELS["minilm"].bound
