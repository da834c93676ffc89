"""ONNX's own test runner, driving the product through `onnx_aa.onnx_backend`."""

from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx.backend.test
import pytest
from onnx.backend.test.loader import load_model_tests

import onnx_aa as aa
from onnx_aa import onnx_backend
from tests.node_cases import node_cases
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse

SIMPLE = sorted(case.name for case in load_model_tests(kind="simple"))
LIGHT = sorted(case.name for case in load_model_tests(kind="real"))
SAMPLED_LIGHT = ("test_squeezenet", "test_shufflenet")
X = np.float32([-1, 2])


@cache
def suite():
    def load(kind):  # The runner would take seconds to generate the node cases again.
        return list(node_cases().values()) if kind == "node" else load_model_tests(kind=kind)

    with patch("onnx.backend.test.runner.load_model_tests", load):
        return onnx.backend.test.BackendTest(onnx_backend, __name__).tests


def drive(name, backend):
    test = getattr(suite(), f"{name}_cpu")
    test(None, backend=backend.backend, native=backend.native, fallback="allow")


@pytest.mark.parametrize("name", [*SIMPLE, "test_add", "test_sequence_insert_at_back"])
def test_simple_model(library, name):
    if "gradient" in name and library.backend.gradient is None:
        pytest.skip("Gradient needs a backend that differentiates")
    drive(name, library)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in SAMPLED_LIGHT else pytest.mark.full) for name in LIGHT],
)
def test_light_model(library, name, tmp_path, monkeypatch):
    if name == "test_squeezenet" and rounds_equal_rows_differently(library):
        pytest.skip("expects 1,000 logits near 1e10 to agree to the bit, which this BLAS denies")
    monkeypatch.setenv("ONNX_MODELS", str(tmp_path))
    drive(name, library)


def rounds_equal_rows_differently(library):
    """OpenBLAS on AVX2 does: the order of a sum depends on the row's place in its tile."""
    columns = np.random.default_rng(0).random((512, 169), np.float32)
    rows = np.full((1000, 512), 0.02, np.float32)
    product = aa.to_numpy(library.array(rows) @ library.array(columns))
    return (product != product[0]).any()


def test_light_squeezenet_has_the_logits_of_onnxruntime(library):
    model = onnx.load(Path(onnx.backend.test.__file__).parent / "data/light/light_squeezenet.onnx")
    model.graph.output[0].name = model.graph.node.pop().input[0]
    feeds = {"data_0": np.random.default_rng(0).random((1, 3, 224, 224), np.float32)}
    assert_matches(library.run_model(model, feeds), run_onnxruntime(model, feeds))


def test_inputs_and_results_go_by_position_or_name():
    prepared = onnx_backend.prepare(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"))
    for inputs in (X, [X], {"x": X}):
        results = prepared.run(inputs)
        assert_matches([results[0], results["y"], results.y], [-X] * 3)
    with pytest.raises(aa.InvalidArgumentError, match="got 2 inputs"):
        prepared.run([X, X])


def test_run_node():
    square = onnx.helper.make_node("Mul", ["x", "x"], ["y"])
    assert_matches(onnx_backend.run_node(square, [X, X]), (X * X,))
    unsqueeze = onnx.helper.make_node("Unsqueeze", ["x"], ["y"], axes=[0])
    assert_matches(onnx_backend.run_node(unsqueeze, [X], opset_version=11), (X[None],))


def test_supported_devices():
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CUDA:99")
