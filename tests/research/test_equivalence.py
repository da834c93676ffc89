"""`aa.equivalent` tells a difference of meaning from one of rounding."""

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_aa as aa
from benchmarks.models import MODELS
from onnx_aa.cli import main
from tests.support import assert_matches, parse


def model(body, constants="", inputs="float[N, 8] x", outputs="y"):
    return parse(f"g ({inputs}) => ({outputs}) {f'<{constants}>' * bool(constants)} {{ {body} }}")


def norm(epsilon):
    return model(
        "m = ReduceMean(x, a) d = Sub(x, m) s = Mul(d, d) v = ReduceMean(s, a) w = Add(v, e) "
        "r = Sqrt(w) y = Div(d, r)",
        f"int64[1] a = {{-1}}, float e = {{{epsilon}}}",
    )


FUSED_NORM = model("y = LayerNormalization(x, s)", "float[8] s = {1, 1, 1, 1, 1, 1, 1, 1}")
RELU, THREE = model("y = Relu(x)"), "float[N, 8] x, float[N, 8] u, float[N, 8] v"
SAME = {
    "regrouped sums": [
        model("t = Add(x, u) y = Add(t, v)", inputs=THREE),
        model("t = Add(u, v) y = Add(x, t)", inputs=THREE),
    ],
    "a fused LayerNorm": [norm(1e-5), FUSED_NORM],
    "a rounded reciprocal before a step": [
        model("t = Div(x, c) y = Floor(t)", "float c = {41}"),
        model("t = Mul(x, c) y = Floor(t)", f"float c = {{{1 / 41}}}"),
    ],
    "folded factors before cancellation": [
        model("t = Mul(x, a) u = Mul(t, b) y = ReduceSum(u)", "float a = {0.3}, float b = {0.7}"),
        model("t = ReduceSum(x) y = Mul(t, c)", "float c = {0.21}"),
    ],
    "a formula that overflows": [
        model("e = Exp(x) s = ReduceSum(e, a) y = Div(e, s)", "int64[1] a = {-1}"),
        model("y = Softmax(x)"),
    ],
    "a formula that underflows": [model("s = Softmax(x) y = Log(s)"), model("y = LogSoftmax(x)")],
    "a formula that cancels": [
        model("s = Sigmoid(x) y = Sub(c, s)", "float c = {1}"),
        model("n = Neg(x) y = Sigmoid(n)"),
    ],
    "other names": [RELU, model("z = Relu(w)", inputs="float[B, 8] w", outputs="z")],
    "a half type": [
        model("y = Mul(x, c)", "float c = {0.1}"),
        model("y = Mul(x, c)", "float16 c = {11878}", "float16[N, 8] x"),
    ],
    "random nodes": [model("r = RandomNormalLike(x) y = Add(x, r)")] * 2,
    "no inputs": [model("y = Neg(c)", "float c = {2}", inputs="")] * 2,
}
INTEGERS = "int64[N] x"
DIFFERENT = {
    "a far bound": [RELU, model("y = Clip(x, a, b)", "float a = {0}, float b = {70000}")],
    "Abs": [RELU, model("y = Abs(x)")],
    "an epsilon": [norm(1e-6), FUSED_NORM],
    "a tiny epsilon": [norm(1e-12), norm(1e-10)],
    "a threshold's tie": [
        model(f"y = {op}(x, c)", "float c = {0.1234}") for op in ("Greater", "GreaterOrEqual")
    ],
    "a tie after a product": [
        model("t = Mul(x, h) y = Round(t)", "float h = {0.5}"),
        model("t = Mul(x, h) u = Add(t, h) y = Floor(u)", "float h = {0.5}"),
    ],
    "the last of equal maxima": [
        model(f"y = ArgMax<axis=1, select_last_index={last}>(x)") for last in (0, 1)
    ],
    "the two GELUs": [model("y = Gelu(x)"), model('y = Gelu<approximate="tanh">(x)')],
    "a constant's fifth digit": [
        model("y = Mul(x, c)", f"float c = {{{c}}}") for c in (1.2345, 1.2346)
    ],
    "a long input": [
        model("y = Identity(x)"),
        model("y = Slice(x, a, b)", "int64[1] a = {0}, int64[1] b = {100}"),
    ],
    "a size of one": [model("y = Identity(x)"), model("y = Squeeze(x)")],
    "a size that was fixed": [RELU, model("y = Relu(x)", inputs="float[2, 8] x")],
    "negative integers": [
        model(f"y = Mod<fmod={flag}>(x, c)", "int64 c = {3}", INTEGERS) for flag in (0, 1)
    ],
    "an output's type": [model(f"y = Cast<to={to}>(x)", inputs=INTEGERS) for to in (6, 7)],
    "a lost output": [model("y = Relu(x) z = Neg(x)", outputs="y, z"), RELU],
    "merged random nodes": [
        model("r = RandomNormalLike(x) s = RandomNormalLike(x) y = Sub(r, s)"),
        model("r = RandomNormalLike(x) y = Sub(r, r)"),
    ],
    "NaN": [model("y = Identity(x)"), model("r = Sqrt(x) y = Mul(r, r)")],
}


@pytest.mark.parametrize("name", SAME)
def test_rounding_is_no_difference(name):
    verdict = aa.equivalent(*SAME[name])
    assert verdict, verdict
    assert verdict.counterexample is None
    assert "no proof" in str(verdict)


@pytest.mark.parametrize("name", DIFFERENT)
def test_a_difference_of_meaning_has_a_counterexample(name):
    a, b = DIFFERENT[name]
    verdict = aa.equivalent(a, b)
    assert not verdict
    ours = aa.Session(a).run(None, verdict.counterexample)
    if name == "a size that was fixed":
        with pytest.raises(aa.InvalidArgumentError):
            aa.Session(b).run(None, verdict.counterexample)
    else:
        theirs = aa.Session(b).run(None, verdict.counterexample)
        with pytest.raises(AssertionError):
            assert_matches(theirs, ours, rtol=0, atol=0)


def test_the_counterexample_is_small_and_the_first_values_that_part_are_named():
    a, b = (model(f"t = Neg(x) u = {op}(t) y = Exp(u)") for op in ("Relu", "Abs"))
    verdict = aa.equivalent(a, b)
    assert verdict.counterexample["x"].shape == (1, 8)
    assert verdict.counterexample["x"].dtype == np.float32
    assert verdict.first_difference.startswith('"u" (Relu)')
    assert verdict.difference.startswith('"y" (Exp)')


def test_a_sample_keeps_ids_and_masks_valid_and_a_dropped_mask_is_found():
    inputs, table = "int64[B, L] ids, int64[B, L] seen", "float[6] t = {1, 2, 3, 4, 5, 6}"
    masked = model("e = Gather(t, ids) m = Cast<to=1>(seen) y = Mul(e, m)", table, inputs)
    sample = {"ids": np.array([[2, 5, 3]]), "seen": np.ones((1, 3), np.int64)}
    found = aa.equivalent(masked, model("y = Gather(t, ids)", table, inputs), sample).counterexample
    assert set(found["ids"].flat) <= {2, 3, 4, 5}
    assert set(found["seen"].flat) == {0, 1}
    assert found["seen"][:, 0].all()
    squared = "e = Gather(t, ids) s = Mul(seen, seen) m = Cast<to=1>(s) y = Mul(e, m)"
    assert aa.equivalent(masked, model(squared, table, inputs), sample)


def test_a_sample_of_zeros_does_not_stop_floats_from_varying():
    assert not aa.equivalent(*DIFFERENT["Abs"], {"x": np.zeros((1, 8), np.float32)})


def test_a_model_that_refuses_every_input_is_an_error():
    broken = model("y = Reshape(x, s)", "int64[1] s = {13}")
    with pytest.raises(aa.InvalidArgumentError, match="refused every input"):
        aa.equivalent(broken, broken)


def test_diff_does_not_call_outputs_equal():
    report = aa.diff(*DIFFERENT["a far bound"], {"x": np.ones((1, 8), np.float32)})
    assert "does not tell the outputs apart" in str(report)


def test_the_command_exits_1_and_saves_a_counterexample(tmp_path, capsys):
    a, b, saved = (str(tmp_path / name) for name in ("a.onnx", "b.onnx", "found.npz"))
    for path, proto in zip((a, b), DIFFERENT["Abs"], strict=True):
        onnx.save(proto, path)
    assert main(["equivalent", a, a, "--save", saved]) == 0
    assert "no proof" in capsys.readouterr().out
    assert main(["equivalent", a, b, "--save", saved]) == 1
    assert (np.load(saved)["x"] < 0).any()
    assert main(["equivalent", a, b, saved]) == 1


@pytest.mark.models
def test_minilm_is_equivalent_to_its_optimised_form_but_not_with_another_epsilon(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    minilm = MODELS["minilm"]
    onnxruntime.InferenceSession(minilm.path(), options)
    optimised = onnx.load(options.optimized_model_filepath)
    assert aa.equivalent(minilm.path(), optimised, minilm.feeds())
    epsilons = (a for node in optimised.graph.node for a in node.attribute if a.name == "epsilon")
    next(epsilons).f = 1e-5
    assert not aa.equivalent(minilm.path(), optimised, minilm.feeds())


def test_made_up_sizes_ask_for_no_huge_tensor():
    text = "z = ConstantOfShape(x) y = Size(z)"
    assert aa.equivalent(*[model(text, "float far = {3000}", "int64[3] x")] * 2)


@pytest.mark.parametrize(
    "type_", ["complex64", "bfloat16", "float8e4m3fn", "int4", "string", "bool"]
)
def test_inputs_of_any_type_are_made_up(type_):
    kept, turned = (
        model(f"y = {op}(x)", inputs=f"{type_}[2, 2] x") for op in ("Identity", "Transpose")
    )
    assert not aa.equivalent(kept, turned)
