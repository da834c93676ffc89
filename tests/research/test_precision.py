"""`aa.find_precision` keeps only what needs float32, and writes a model that others run."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import onnx_aa as aa
from onnx_aa.cli import main
from tests.oracles import run_onnxruntime
from tests.research.planted import LAYERS, X
from tests.support import parse

NORM = parse("""
g (float[2, 4] x) => (float[2, 4] y) <int64[1] last = {-1}, float[4] w = {1, 2, 3, 4}> {
    [square] p = Mul(x, x)  [mean] m = ReduceMean(p, last)  [root] s = Sqrt(m)
    n = Div(x, s)  y = Mul(n, w)
}""")
LARGE = {"x": np.float32([[900, 1, 2, 3], [1, -800, 2, 3]])}


def saved(plan, folder):
    model = onnx.load(plan.save(folder / "mixed.onnx"))
    onnx.checker.check_model(model, full_check=True)
    return model


def test_nodes_that_overflow_are_kept_and_onnxruntime_runs_the_result(tmp_path):
    plan = aa.find_precision(NORM, LARGE, "float16", rtol=1e-2)
    assert (plan.keep, plan.is_minimal) == (["square", "mean", "root"], True)
    model, x = saved(plan, tmp_path), LARGE["x"]
    assert {w.data_type for w in model.graph.initializer} == {
        TensorProto.INT64,
        TensorProto.FLOAT16,
    }
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True)) * [1, 2, 3, 4]
    np.testing.assert_allclose(run_onnxruntime(model, LARGE)[0], expected, rtol=1e-2)


def test_bfloat16_has_the_range_but_not_the_digits(tmp_path):
    plan = aa.find_precision(NORM, LARGE, "bfloat16", rtol=2e-2)
    assert plan.keep == []
    assert TensorProto.BFLOAT16 in {w.data_type for w in saved(plan, tmp_path).graph.initializer}
    assert len(aa.find_precision(LAYERS, {"x": X}, "bfloat16", rtol=1e-6).keep) == 4


def test_subgraphs_and_scales_read_float32(tmp_path):
    model = parse("""
    g (float[1, 1, 3, 4] x, bool c) => (float[1, 1, 6, 8] y) {
        scales = Constant<value = float[4] {1, 1, 2, 2}>()  t = Tanh(x)  r = Resize(t, , scales)
        y = If(c) <then_branch = a () => (float[1, 1, 6, 8] u) { u = Neg(r) },
                   else_branch = b () => (float[1, 1, 6, 8] v) { v = Abs(r) }>
    }""")
    feeds = {"x": X[None, None], "c": np.array(True)}
    (y,) = run_onnxruntime(saved(aa.find_precision(model, feeds), tmp_path), feeds)
    np.testing.assert_allclose(y[0, 0, ::2, ::2], -np.tanh(X), rtol=2e-3)


@pytest.mark.parametrize(("ir_version", "opset"), [(3, 9), (10, 21)])
def test_constants_are_stored_once_and_a_mixed_model_can_be_mixed_again(
    tmp_path, ir_version, opset
):
    text = """g (float[3, 4] x, float[4] w = {1, 2, 3, 4}) => (float[3, 4] y, int64[2] s) {
        c = Constant<value = float {2}>()  a = Mul(x, c)  s = Shape(a)  y = Mul(a, w)
    }"""
    model = parse(text, opset)
    model.ir_version = ir_version
    once = saved(aa.find_precision(model, {"x": X}), tmp_path)
    is_fed = ir_version > 3  # Before that, every weight was an input.
    assert [info.name for info in once.graph.input] == ["x", "w"][: 1 + is_fed]
    operators = sorted(node.op_type for node in once.graph.node)
    assert operators == ["Cast"] * (2 + is_fed) + ["Mul", "Mul", "Shape"]
    once.graph.node.add(op_type="Neg", input=["x"], output=["z"])
    once.graph.output.append(onnx.helper.make_tensor_value_info("z", TensorProto.FLOAT, [3, 4]))
    y, _, z = run_onnxruntime(saved(aa.find_precision(once, {"x": X}), tmp_path), {"x": X})
    np.testing.assert_allclose([y, z], [2 * X * [1, 2, 3, 4], -X], rtol=3e-3)


def test_plan_says_when_the_trials_ran_out():
    plan = aa.find_precision(NORM, LARGE, max_trials=1)
    assert plan.error <= 1e-2
    assert "The trials ran out" in str(plan)


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"rtol": -1}, {"rtol": "1%"}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(aa.InvalidArgumentError, match="Give"):
        aa.find_precision(NORM, LARGE, **options)


def test_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(NORM, "m.onnx")
    np.savez("x.npz", **LARGE)
    assert main(["precision", "m.onnx", "x.npz", "--save", "half.onnx", "--html", "r.html"]) == 0
    assert capsys.readouterr().out.startswith("With 3 of 5 nodes in float32")
    onnx.checker.check_model("half.onnx", full_check=True)
