"""`aa.compare` on real models. JAX has x64 off, as its users do."""

import onnx
import pytest

import onnx_aa as aa
from benchmarks.models import MODELS
from tests.oracles import run_onnxruntime
from tests.research.planted import faulty, read_case
from tests.support import Runner, assert_matches

pytestmark = pytest.mark.models
IN_CI = ("minilm", "silero", "forest")
FLOAT_MODELS = [
    pytest.param(name, marks=[] if name in IN_CI else pytest.mark.full)
    for name in MODELS
    if name != "minilm_int8"
]


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_unaltered_model_has_no_divergence(name):
    engines = ["numpy", "torch", "jax", "onnxruntime"]
    with Runner("jax", x64=False):
        report = aa.compare(MODELS[name].path(), MODELS[name].feeds(), engines)
    assert report.first_divergence is None, str(report)
    assert all(list(node.results) == engines[1:] for node in report.nodes)
    assert all(r.verdict != "random" for output in report.outputs for r in output.results.values())


@pytest.mark.parametrize(("name", "op_type"), [("minilm", "Softmax"), ("resnet50", "Conv")])
def test_fault_of_one_percent_is_named(name, op_type):
    path = MODELS[name].path()
    report = aa.compare(path, MODELS[name].feeds(), ["onnxruntime", faulty(path, op_type)])
    nodes = [node.name for node in onnx.load(path).graph.node if node.op_type == op_type]
    assert (report.first_divergence.node, report.first_divergence.nearer) == (
        nodes[0],
        "onnxruntime",
    )
    wrong = [n.node for n in report.nodes if n.results[report.engines[1]].verdict == "diverged"]
    assert wrong == nodes


def test_fault_of_one_percent_is_named_inside_the_if_of_silero(tmp_path):
    path = MODELS["silero"].path()
    engines = ["numpy", faulty(path, "LSTM"), run_onnxruntime]
    report = aa.compare(path, MODELS["silero"].feeds(), engines)
    (first,) = report.divergences
    assert not report.failures
    assert first.op_type == "LSTM"
    assert first.subgraph.startswith("If_0/then_branch/")
    model, feeds, outputs = read_case(first.save(tmp_path))
    assert [node.name for node in model.graph.node] == [first.node]
    assert_matches(run_onnxruntime(model, feeds), outputs, atol=1e-5)
