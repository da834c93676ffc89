"""Rounding and chance are no divergence, and hide no fault."""

import numpy as np
import pytest

import onnx_aa as aa
from tests.oracles import one_node_model
from tests.research.planted import LAYERS, X, altered, faulty, operators
from tests.support import parse

NORMAL = np.random.default_rng(0).standard_normal((64, 64), np.float32)
HALF = NORMAL.astype(np.float16)


def divergence(op_type, inputs, function, **attributes):
    """Of one node, between our kernel and a function that stands for another engine's."""
    model, feeds = one_node_model(op_type, *inputs, opset=21, **attributes)
    engine = lambda model, feeds: [np.asarray(function(*feeds.values()))]  # noqa: E731
    return aa.compare(model, feeds, ["numpy", engine]).first_divergence


def one_by_one(x):
    return np.cumsum(x, dtype=np.float32)[-1]


@pytest.mark.parametrize(
    "x",
    [
        np.float32([1e8, -1e8, 1, 2]),
        NORMAL.ravel() - NORMAL.mean(),
        np.full(200_000, 0.1, np.float32),
    ],
    ids=["cancellation", "zero mean", "long"],
)
def test_sum_in_another_order_is_rounding(x):
    assert abs(one_by_one(x[::-1]) / x.sum() - 1) > 1e-3
    assert divergence("ReduceSum", [x], lambda x: one_by_one(x[::-1]), keepdims=0) is None


def test_one_percent_in_a_long_sum_is_a_fault():
    x = np.full(200_000, 0.1, np.float32)
    assert divergence("ReduceSum", [x], lambda x: x.sum() * 1.01, keepdims=0)


def test_cancellation_in_one_row_hides_no_fault_in_another():
    a, b = np.float32([[1e8, -1e8, 1], [1, 2, 3]]), np.ones((3, 1), np.float32)
    assert divergence("MatMul", [a, b], lambda a, b: np.float32([[0], [6]])) is None
    assert divergence("MatMul", [a, b], lambda a, b: np.float32([[0], [6.06]]))


def test_mask_hides_no_fault():
    mask = np.triu(np.full_like(NORMAL, np.finfo(np.float32).min))
    assert divergence("Add", [NORMAL, mask], lambda x, mask: x * 1.01 + mask)


def test_tail_of_gelu_is_rounding_in_every_library(library):
    model, feeds = one_node_model("Gelu", np.linspace(-6, -2, 500_000, dtype=np.float32), opset=21)
    assert aa.compare(model, feeds, ["onnxruntime", library.backend]).first_divergence is None


def test_tail_of_a_sigmoid_has_few_correct_digits():
    x = np.float32([-15, -14])
    assert divergence("Sigmoid", [x], lambda x: (np.tanh(x / 2) + 1) / 2) is None


@pytest.mark.parametrize("op_type", ["MatMul", "Mul", "Softmax", "LayerNormalization", "Tanh"])
def test_halves_agree_up_to_their_rounding_but_not_to_one_percent(op_type):
    inputs = {"Softmax": [HALF], "Tanh": [HALF], "LayerNormalization": [HALF, HALF[0]]}
    model, feeds = one_node_model(op_type, *inputs.get(op_type, [HALF, HALF.T]), opset=21)
    assert aa.compare(model, feeds, ["numpy", "onnxruntime", "reference"]).first_divergence is None
    assert aa.compare(model, feeds, ["numpy", faulty(model, op_type)]).divergences


def test_quantisation_may_flip_on_a_near_tie_and_nowhere_else():
    scale = np.array(0.37, np.float32)
    ties = (np.arange(200, dtype=np.float32) + 0.5) * scale

    def by_reciprocal(x, scale):
        return np.rint(x * (1 / scale)).astype(np.uint8)

    assert (by_reciprocal(ties, scale) != np.rint(ties / scale)).any()
    assert divergence("QuantizeLinear", [ties, scale], by_reciprocal) is None
    truncating = lambda x, scale: (x / scale).astype(np.uint8)  # noqa: E731
    assert divergence("QuantizeLinear", [ties + 0.05, scale], truncating)


def test_argmax_may_flip_after_rounding():
    model = parse("g (float[3] x) => (int64[1] y) { s = Exp(x) y = ArgMax(s) }")

    def exp(ctx, x):
        y = np.exp(x)
        y[1] = np.nextafter(y[1], np.inf)
        return y

    session = aa.Session(model, kernels={"Exp": exp})
    report = aa.compare(model, {"x": np.float32([0.3, 0.3, 0])}, ["numpy", session])
    (result,) = report.outputs[0].results.values()
    assert (result.verdict, result.error, report.first_divergence) == ("rounding", 1, None)


def test_sum_of_whole_numbers_is_exact():
    model = parse("g (float[3] x) => (int64[1] y) { s = ReduceSum(x) y = Cast<to = 7>(s) }")
    engine = altered(lambda model, feeds, ys: [ys[0] - 1] if len(operators(model)) == 2 else ys)
    assert aa.compare(model, {"x": np.float32([1, 2, 3])}, ["numpy", engine]).divergences


@pytest.mark.parametrize("edge", ["Pow(x, twos)", "Acos(x)"])
@pytest.mark.parametrize(("shift", "diverges"), [(1e-3, False), (1.0, True)])
def test_edge_of_a_domain_leaves_later_cancellation_its_room(edge, shift, diverges):
    model = parse(f"""g (float[64] x, float[64] twos) => (float[1] y) <float big = {{1024}}> {{
        at_edge = {edge}  mean = ReduceMean(at_edge)  up = Add(mean, big)  y = Sub(up, big) }}""")
    engine = altered(lambda model, feeds, ys: [ys[0] + shift] if len(operators(model)) == 4 else ys)
    feeds = {"x": np.float32([-1, 1, -0.5, 0.5] * 16), "twos": np.full(64, 2, np.float32)}
    assert bool(aa.compare(model, feeds, ["numpy", engine]).divergences) == diverges


def test_exact_tie_has_one_right_answer():
    assert divergence("Round", [np.float32([2.5])], lambda x: np.floor(x + 0.5))
    assert divergence("ArgMax", [np.float32([1, 1])], lambda x: np.int64([1]))


def test_large_integers_must_be_equal():
    assert divergence("Abs", [np.int64([2**60])], lambda x: x + 1)


def test_equal_nans_and_infinities_agree():
    assert divergence("Log", [np.float32([-1, 0, np.inf, 2])], np.log) is None


NOISY = parse("""
g (float[3, 4] x, float amount, bool training) => (float[3, 4] y) <float ratio = {0.5}> {
    noise = RandomNormalLike(x)
    scaled = Mul(noise, amount)
    sum = Add(x, scaled)
    kept = Dropout(sum, ratio, training)
    y = Tanh(kept)
}""")


@pytest.mark.parametrize(("amount", "training"), [(1, False), (0, True), (0, False)])
def test_random_operators_are_no_divergence_and_hide_none(library, amount, training):
    feeds = {"x": X, "amount": np.float32(amount), "training": np.array(training)}
    report = aa.compare(NOISY, feeds, [library.backend, "onnxruntime"])
    assert report.first_divergence is None
    assert report.nodes[0].results["onnxruntime"].verdict == "random"
    is_random = report.outputs[0].results["onnxruntime"].verdict == "random"
    assert is_random == bool(amount or training)
    assert aa.compare(NOISY, feeds, ["numpy", faulty(NOISY, "Tanh")]).first_divergence.node == "y"


def test_dropout_that_is_not_training_is_not_random():
    assert divergence("Dropout", [X], lambda x: x * 1.01)


def test_random_operator_must_give_the_right_shape():
    assert divergence("RandomNormalLike", [X], lambda x: x[0])


def test_noise_that_is_scaled_by_zero_hides_no_fault_of_an_optimiser():
    engine = altered(lambda model, feeds, ys: [ys[0] * 1.01] if len(operators(model)) == 5 else ys)
    feeds = {"x": X, "amount": np.float32(0), "training": np.array(False)}
    assert aa.compare(NOISY, feeds, ["numpy", engine]).first_divergence.kind == "whole model"


@pytest.mark.parametrize(
    ("dtype", "eps"), [("float64", 2**-23), ("float16", 2**-10), ("bfloat16", 2**-7)]
)
def test_another_float_type_loses_accuracy_without_diverging(library, dtype, eps):
    session = library.session(LAYERS, float_dtype=dtype)
    report = aa.compare(LAYERS, {"x": X}, ["numpy", session])
    assert report.first_divergence is None
    assert report.engines[1] == f"{library.name} ({dtype})"
    errors = [result.error for node in report.nodes for result in node.results.values()]
    assert eps / 50 < min(errors) <= max(errors) < 2 * eps


def test_float16_shows_the_node_that_loses_accuracy_and_the_one_that_overflows():
    model = parse("""g (float[3, 4] x, float big) => (float[3, 4] y) {
        up = Add(x, big)  [cancel] down = Sub(up, big)  [grow] y = Exp(down) }""")
    engines = ["numpy", aa.Session(model, float_dtype="float16")]
    report = aa.compare(model, {"x": X, "big": 1000.0}, engines)
    apart, _, _, table, *_ = str(report).split("\n\n")
    assert 'node "cancel" amplifies rounding' in apart
    assert table.splitlines()[1].startswith("cancel")
    first = aa.compare(model, {"x": X * 5, "big": 0.0}, engines).first_divergence
    assert (first.node, first.error) == ("grow", np.inf)


def test_no_rewrite_hides_an_overflow_of_float16_from_the_outputs():
    model = parse("g (float[2] x) => (float[2] y) { [square] s = Mul(x, x)  y = Div(s, x) }")
    engines = ["numpy", aa.Session(model, float_dtype="float16")]
    report = aa.compare(model, {"x": np.float32([300, 2])}, engines)
    assert (report.first_divergence.node, report.failures) == ("square", [])
    assert report.outputs[0].results["numpy (float16)"].error == np.inf


def test_another_float_type_hides_no_faulty_kernel():
    session = faulty(LAYERS, "Tanh", float_dtype="float16")
    assert aa.compare(LAYERS, {"x": X}, ["numpy", session]).first_divergence.node == "squash"
