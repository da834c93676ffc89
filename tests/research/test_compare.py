"""`aa.compare` finds faults, on every kind of engine."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime.backend
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import onnx_aa as aa
from onnx_aa import onnx_backend
from tests.oracles import one_node_model, run_onnxruntime
from tests.research.planted import LAYERS, X, altered, faulty, operators, read_case
from tests.support import assert_matches, parse

FEEDS = {"x": X}
NESTED = parse("""
g (int64 n, float[3, 4] x) => (float[3, 4] y) <int64 late = {2}> {
    [repeat] y = Loop(n, , x) <
      body = b (int64 i, bool go, float[3, 4] s) => (bool on, float[3, 4] t) {
        on = Identity(go)
        is_late = Greater(i, late)
        [choice] t = If(is_late) <
            then_branch = yes () => (float[3, 4] u) { [squash] u = Tanh(s) },
            else_branch = no () => (float[3, 4] u) { [shift] u = Add(s, x) }>
    }>
}""")


def verdicts(report):
    return {node.node: [r.verdict for r in node.results.values()] for node in report.nodes}


def test_every_kind_of_engine_agrees_on_a_sound_model(library):
    def by_name(model, feeds):
        return aa.Session(model)(feeds)

    engines = [library.backend, "numpy", "onnxruntime", "reference", library.session(LAYERS)]
    engines += [onnx_backend, onnxruntime.backend, run_onnxruntime, by_name]
    report = aa.compare(LAYERS, {"x": library.array(X)}, engines)
    assert report.first_divergence is None
    assert len(set(report.engines)) == 9
    assert [len(found) for found in verdicts(report).values()] == [8] * 4


def test_wrong_node_is_told_from_those_that_inherit_its_drift(library):
    report = aa.compare(LAYERS, FEEDS, ["numpy", faulty(LAYERS, "Tanh", library.backend)])
    first = report.first_divergence
    assert (first.node, first.op_type, first.kind) == ("squash", "Tanh", "node")
    assert first.error == pytest.approx(0.01, rel=1e-3)
    assert list(verdicts(report).values()) == [["same"], ["diverged"], ["inherited"], ["inherited"]]
    (after,) = report.nodes[2].results.values()
    assert after.error == 0
    assert after.drift > 1e-3


@pytest.mark.parametrize("step", [1, -1])
def test_float64_says_which_side_is_nearer_whichever_is_the_baseline(step):
    engines = dict([("right", "onnxruntime"), ("wrong", faulty(LAYERS, "Tanh"))][::step])
    report = aa.compare(LAYERS, FEEDS, engines)
    assert report.first_divergence.nearer == "right"
    errors = report.outputs[0].float64_errors
    assert errors["right"] < 1e-6 < 1e-4 < errors["wrong"]


def test_fault_is_found_inside_subgraphs(library):
    feeds = {"n": np.array(5), "x": X}
    engines = ["onnxruntime", faulty(NESTED, "Tanh", library.backend), run_onnxruntime]
    report = aa.compare(NESTED, feeds, engines)
    (first,) = report.divergences
    assert (first.node, first.trip) == ("squash", (3,))
    assert first.subgraph == "repeat/body/choice/then_branch/"
    assert not report.failures
    assert [verdicts(report)[name][0] for name in ("choice", "repeat")] == ["inherited"] * 2


def test_fault_in_control_flow_itself_is_found():
    engine = altered(lambda model, feeds, ys: [ys[0] * 1.01] if "If" in operators(model) else ys)
    report = aa.compare(NESTED, {"n": np.array(2), "x": X}, ["numpy", engine])
    assert report.first_divergence.node == "choice"


def test_reference_softmax_before_opset_13_is_found_and_saved(tmp_path):
    text = "g (float[3, 2, 2] x) => (float[3, 2, 2] y) { a = Relu(x) [soft] y = Softmax(a) }"
    engines = ["reference", "numpy", "onnxruntime"]
    feeds = {"x": X.reshape(3, 2, 2)}
    assert aa.compare(parse(text, opset=13), feeds, engines).first_divergence is None

    first = aa.compare(parse(text, opset=11), feeds, engines).first_divergence
    assert (first.node, first.op_type, first.nearer) == ("soft", "Softmax", "numpy")
    model, inputs, outputs = read_case(first.save(tmp_path / "bug"))
    assert operators(model) == ["Softmax"]
    assert_matches(run_onnxruntime(model, inputs), outputs)
    assert not np.allclose(ReferenceEvaluator(model).run(None, inputs), outputs)


def test_saved_node_holds_its_weights_and_runs_alone(tmp_path):
    first = aa.compare(LAYERS, FEEDS, [faulty(LAYERS, "Add"), "numpy"]).first_divergence
    model, inputs, outputs = read_case(first.save(tmp_path))
    assert (list(inputs), [w.name for w in model.graph.initializer]) == (["b"], ["w"])
    assert_matches(run_onnxruntime(model, inputs), outputs)


@pytest.mark.parametrize(
    "change",
    [
        lambda y: np.where(X[1, 1] == X, y * 1.01, y),
        lambda y: np.where(X[1, 1] == X, np.nan, y),
        lambda y: y.astype(np.float64),
        lambda y: y[None],
        lambda y: None,
    ],
    ids=["one element", "NaN", "dtype", "shape", "nothing"],
)
def test_any_wrong_result_is_a_divergence(change):
    engine = altered(lambda m, feeds, ys: [change(ys[0])] if operators(m) == ["Tanh"] else ys)
    first = aa.compare(LAYERS, FEEDS, ["numpy", engine]).first_divergence
    assert (first.node, first.kind) == ("squash", "node")


def test_engine_that_cannot_run_a_node_is_reported_and_compared_on_the_rest():
    def refuse(model, feeds, outputs):
        if "Mul" in operators(model):
            raise NotImplementedError("no Mul here")
        return outputs

    report = aa.compare(LAYERS, FEEDS, [altered(refuse), "numpy", "onnxruntime"])
    first = report.first_divergence
    assert (first.kind, first.node, first.engine) == ("failure", "scale", "engine")
    assert "NotImplementedError: no Mul here" in str(first)
    assert not report.divergences

    report = aa.compare(LAYERS, FEEDS, [altered(refuse), faulty(LAYERS, "Add")])
    assert (report.first_divergence.node, report.failures[0].node) == ("shift", "scale")


def test_engine_that_fails_only_on_the_whole_model_is_reported():
    engine = altered(lambda model, feeds, ys: ys if len(operators(model)) == 1 else [])
    assert aa.compare(LAYERS, FEEDS, ["numpy", engine]).failures[0].kind == "whole-model failure"


def test_fault_of_a_graph_optimiser_is_found_at_the_fused_node(tmp_path):
    def fusing(model, feeds):
        if {"Tanh", "Add"} <= set(operators(model)):
            return faulty(model, "Add").run(None, feeds)
        return aa.Session(model).run(None, feeds)

    report = aa.compare(LAYERS, FEEDS, ["numpy", fusing])
    first = report.first_divergence
    assert (first.kind, first.node, first.nearer) == ("whole model", "shift", "numpy")
    assert list(verdicts(report).values()) == [["same"]] * 4
    model, inputs, outputs = read_case(first.save(tmp_path))
    assert operators(model) == ["Tanh", "Add"]
    assert not np.allclose(fusing(model, inputs), outputs)


def test_session_with_other_weights_diverges_where_they_are_first_read():
    session = aa.Session(LAYERS, weights={"w": np.ones(4, np.float32)})
    assert aa.compare(LAYERS, FEEDS, ["numpy", session]).first_divergence.node == "scale"


def test_engine_that_changes_its_arguments_harms_no_other():
    def destroy(model, feeds, outputs):
        for feed in feeds.values():
            feed[...] = 0
        return outputs

    x = X.copy()
    assert aa.compare(LAYERS, {"x": x}, [altered(destroy), "numpy"]).first_divergence is None
    assert_matches(x, X)


def test_operator_that_only_the_sessions_have_is_compared():
    model = parse("g (float[3, 4] x) => (float[3, 4] y) { t = com.microsoft.Twice(x) y = Neg(t) }")
    kernels = [lambda ctx, x: x + x, lambda ctx, x: x * 2, lambda ctx, x: x * x]
    report = aa.compare(model, FEEDS, [aa.Session(model, kernels={"Twice": k}) for k in kernels])
    assert verdicts(report)["t"] == ["same", "diverged"]


def test_model_with_external_data_runs_on_every_engine(tmp_path):
    model = parse("g (float[3, 4] x) => (float[3, 40] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(np.ones((4, 40), np.float32), "w"))
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    engines = ["numpy", "onnxruntime", "reference", run_onnxruntime]
    assert aa.compare(path, FEEDS, engines).first_divergence is None


def test_sequences_maps_and_strings_are_compared():
    model = parse("""
    g (float[3, 4] x, string[2] s) => (seq(map(int64, float)) m, seq(float[?, ?]) p, string[2] t) {
        m = ai.onnx.ml.ZipMap<classlabels_int64s = [1, 2, 3, 4]>(x)
        p = SplitToSequence(x)
        t = StringConcat(s, s)
    }""")
    for info in model.graph.output[:2]:
        info.ClearField("type")
    feeds = {"x": X, "s": np.array(["a", "é"])}
    assert aa.compare(model, feeds, ["numpy", "onnxruntime"]).first_divergence is None
    backwards = altered(lambda model, feeds, ys: [y[::-1] for y in ys])
    report = aa.compare(model, feeds, ["numpy", backwards])
    assert list(verdicts(report).values()) == [["diverged"]] * 3


@pytest.mark.x32
@pytest.mark.only("jax")
def test_jax_without_x64_agrees_on_indices_and_sentinels(library):
    model = parse("""
    g (float[3, 4] x) => (int64[1, 4] y) <int64 last = {9223372036854775807}, int64[1] zero = {0}> {
        end = Unsqueeze(last, zero)  all = Slice(x, zero, end)  y = ArgMax(all)
    }""")
    assert aa.compare(model, FEEDS, ["numpy", "jax"]).first_divergence is None


@pytest.mark.parametrize(
    ("engines", "message"),
    [
        (["numpy"], "at least two"),
        ("numpy", "at least two"),
        (None, "at least two"),
        (["numpy", "tensorrt"], "no engine named 'tensorrt'.*onnxruntime, reference"),
        (["numpy", 3], "3 is no engine"),
    ],
)
def test_bad_engines_are_refused(engines, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        aa.compare(LAYERS, FEEDS, engines)


def test_missing_onnxruntime_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(aa.DeviceInitError, match="Install the package onnxruntime"):
        aa.compare(LAYERS, FEEDS, ["numpy", "onnxruntime"])


def test_outside_engines_are_imported_only_when_they_are_used():
    program = "import sys, onnx_aa; print({'onnxruntime', 'onnx.reference'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_assert_conforms_passes_a_sound_engine_and_names_the_node_of_a_faulty_one(library):
    aa.testing.assert_conforms(library.backend, LAYERS, FEEDS)
    with pytest.raises(AssertionError, match='Tanh node "squash"'):
        aa.testing.assert_conforms(faulty(LAYERS, "Tanh", library.backend), LAYERS, FEEDS)


def test_assert_conforms_fails_an_engine_that_raises():
    with pytest.raises(AssertionError, match=r'cannot run Neg node "y0"\. ZeroDivisionError'):
        aa.testing.assert_conforms(lambda model, feeds: 1 / 0, *one_node_model("Neg", X, opset=21))


@pytest.mark.parametrize("other", ["Sigmoid(x)", "LeakyRelu<alpha = 0.5>(x)"])
def test_session_of_another_graph_is_refused(other):
    text = "g (float[3, 4] x) => (float[3, 4] y) {{ t = {} y = Neg(t) }}"
    with pytest.raises(aa.InvalidArgumentError, match=r'another graph.*node "t".*aa\.diff'):
        aa.compare(
            parse(text.format("LeakyRelu(x)")),
            FEEDS,
            ["numpy", aa.Session(parse(text.format(other)))],
        )


def test_outputs_far_apart_come_first_with_the_node_that_amplifies_rounding():
    model = parse("""
    g (float[4] x) => (float[4] y) <float s = {1}, float tenth = {0.1}, int8 z = {0}> {
        a = Mul(x, tenth)  [steps] q = QuantizeLinear(a, s, z)  y = DequantizeLinear(q, s, z)
    }""")
    above = aa.Session(model, kernels={"Mul": lambda ctx, a, b: np.nextafter(a * b, np.inf)})
    report = aa.compare(model, {"x": np.float32([5, 5, 5, 10])}, ["numpy", above])
    assert report.first_divergence is None
    assert report.far_apart[0].amplifier.node == "steps"
    assert str(report).startswith('The outputs are far apart: "y" by 173.2%')
    assert "agree" not in str(report) + repr(report)


def test_node_that_fails_leaves_what_ran_before_it(tmp_path):
    model = parse("""
    g (float[3, 4] x, int64[1] i) => (float[1, 4] y) { t = Tanh(x)  [pick] y = Gather(t, i) }""")
    feeds = {"x": X, "i": np.array([7])}
    report = aa.compare(model, feeds, ["numpy", faulty(model, "Tanh")])
    assert verdicts(report) == {"t": ["diverged"]}
    assert 'onnx_aa cannot run Gather node "pick"' in str(report)
    data = report.failures[0].save(tmp_path) / "test_data_set_0"
    assert sorted(file.name for file in data.iterdir()) == ["input_0.pb", "input_1.pb"]

    with pytest.raises(aa.Error, match='node "pick"') as caught:
        aa.trace(model, feeds)
    assert list(caught.value.trace) == ["x", "i", "t"]
    assert_matches(caught.value.trace["t"], np.tanh(X))


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_session_runs_whole_with_its_own_weights(dtype):
    model = parse("g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }")
    other = aa.Session(model, weights={"w": np.float32([1, 4])}, float_dtype=dtype)
    report = aa.compare(model, {"x": np.ones(2, np.float32)}, ["numpy", other])
    assert report.first_divergence.kind == "whole model"


def test_a_failure_of_the_whole_model_is_saved_as_its_fewest_nodes(tmp_path):
    def engine(model, feeds):
        if {"Abs", "Exp"} <= {node.op_type for node in model.graph.node}:
            raise RuntimeError("no fusion")
        return aa.Session(model).run(None, feeds)

    model = parse("g (float[2] x) => (float[2] y) { a = Neg(x)  b = Abs(a)  y = Exp(b) }")
    found = aa.compare(model, {"x": np.ones(2, np.float32)}, ["numpy", engine]).first_divergence
    assert found.kind == "whole-model failure"
    saved = onnx.load(found.save(tmp_path) / "model.onnx")
    assert [node.op_type for node in saved.graph.node] == ["Abs", "Exp"]
