"""Models in onnxruntime's .ort format, as onnxruntime writes them."""

import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import onnx_aa as aa
from tests.kernels.floats import normal
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse

LAYER = """g (float[N,2] x) => (float[N,2] y) <float[2,2] w = {1, 2, 3, -4}> {
  p = MatMul(x, w)
  y = Relu(p)
}"""
MIXED = """g (float[N,2] x, seq(float[2]) rows, string[2] words)
    => (float[N,2] y, int64[2] ids, seq(map(string, float)) named, string[3] more)
    <string[1] last = {"é"}, int64 zero = {0}> {
  row = SequenceAt(rows, zero)
  total = ReduceSum <keepdims = 0> (x)
  limit = Constant <value = float {0}> ()
  is_positive = Greater(total, limit)
  y = If(is_positive) <
    then_branch = a () => (float[N,2] sum) { sum = Add(x, row) },
    else_branch = b () => (float[N,2] leaky) { leaky = LeakyRelu <alpha = 0.0> (x) }>
  ids = ai.onnx.ml.LabelEncoder <keys_strings = ["a", "b"], values_int64s = [0, -5]> (words)
  scaled = ai.onnx.ml.Scaler <offset = [0.5], scale = [2.0]> (y)
  named = ai.onnx.ml.ZipMap <classlabels_strings = ["p", "q"]> (scaled)
  more = Concat <axis = 0> (words, last)
}"""


def converted(model, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := folder / "model.ort")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return path


def test_a_file_and_its_bytes_run_as_their_source(library, tmp_path):
    path = converted(parse(LAYER), tmp_path)
    for source in (path, path.read_bytes()):
        assert_matches(
            library.run_model(source, {"x": np.float32([[1, 1]])}), [np.float32([[4, 0]])]
        )


@pytest.mark.parametrize("sign", [1, -1])
def test_subgraphs_strings_sequences_and_maps(tmp_path, sign):
    model = parse(MIXED)
    feeds = {"x": np.float32([[3, -1]]) * sign, "rows": [normal(2)]}
    feeds["words"] = np.array(["b", "a"], dtype=object)
    actual = aa.Session(converted(model, tmp_path)).run(None, feeds)
    assert_matches(actual, run_onnxruntime(model, feeds))


def test_sparse_weights(tmp_path):
    model = parse("g (float[2,2] x) => (float[2,2] y) { y = Add(x, w) }")
    values, indices = np.float32([5, 7]), numpy_helper.from_array(np.int64([1, 2]))
    sparse = helper.make_sparse_tensor(numpy_helper.from_array(values, "w"), indices, [2, 2])
    model.graph.sparse_initializer.append(sparse)
    y = aa.Session(converted(model, tmp_path)).run(None, {"x": np.ones((2, 2), "f")})
    assert_matches(y, [np.float32([[1, 6], [8, 1]])])


def test_a_session_describes_it_as_onnxruntime_does(tmp_path):
    model = parse(LAYER)
    helper.set_model_props(model, {"author": "é"})
    path, copy = str(converted(model, tmp_path)), tmp_path / "copy.onnx"
    options = aa.SessionOptions(optimized_model_filepath=str(copy))
    for session in (aa.InferenceSession(path, options), onnxruntime.InferenceSession(path)):
        ends = [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]
        assert ends == [(name, "tensor(float)", ["N", 2]) for name in "xy"]
        assert session.get_modelmeta().custom_metadata_map == {"author": "é"}
    (y,) = run_onnxruntime(onnx.load(copy), {"x": np.float32([[1, 1]])})
    assert_matches(y, np.float32([[4, 0]]))


def test_a_file_that_is_cut_off_says_so(tmp_path):
    data = converted(parse(LAYER), tmp_path).read_bytes()
    for size in range(8, len(data) - 40, 37):
        with pytest.raises(aa.InvalidModelError, match="cut off or damaged"):
            aa.Session(data[:size])


def test_a_damaged_file_raises_only_our_errors(tmp_path):
    data, random = converted(parse(MIXED), tmp_path).read_bytes(), np.random.default_rng(0)
    refused = 0
    for _ in range(100):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[random.integers(8, len(data), 2)] = random.integers(256, size=2)
        try:
            aa.Session(damaged.tobytes())
        except aa.Error:
            refused += 1
    assert refused > 30


def test_without_flatbuffers_it_names_the_extra(tmp_path, monkeypatch):
    path = converted(parse(LAYER), tmp_path)
    monkeypatch.setitem(sys.modules, "flatbuffers.table", None)
    with pytest.raises(aa.InvalidModelError, match=r"onnx-aa\[ort\]"):
        aa.Session(path)
