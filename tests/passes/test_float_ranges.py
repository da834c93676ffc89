"""Values that a narrower float type cannot hold give the right result, or are refused."""

import pickle

import numpy as np
import pytest

import onnx_aa as aa
from tests.oracles import run_onnxruntime
from tests.passes.rewrites.graphs import build
from tests.support import assert_matches, parse

X = {"x": np.float32([0.25, 2])}
CONSTANTS = {
    "big": 1e5,
    "huge": 1e10,
    "tiny": 1e-10,
    "low": -1e9,
    "one": 1.0,
    "first": np.int64(0),
    "mixed": np.float32([1, 1e-10]),
    "levels": np.float32([-1e9, -2e9]),
    "whole": np.int64(100_000),
    "yes": np.True_,
    "two": np.int64(2),
}
OUT_OF_RANGE = {
    "divisor": "a = Mul(x, big) y = Div(a, big)",
    "small scale": "a = Mul(x, tiny) y = Mul(a, huge)",
    "one small element": "a = Mul(x, mixed) y = Div(a, mixed)",
    "offset": "a = Add(x, big) y = Sub(a, big)",
    "low offset": "a = Add(x, low) y = Div(a, low)",
    "temperature": "a = Div(x, big) b = Mul(a, low) y = Softmax(b)",
    "two levels": "a = Add(x, levels) y = Softmax(a)",
    "under a logarithm": "z = Sub(x, x) a = Add(z, tiny) y = Log(a)",
    "lower bound": "a = Clip(x, big) y = Div(a, big)",
    "fill": """s = Shape(x) f = ConstantOfShape<value = float[1] {1e5}>(s)
        a = Div(x, f) y = Mul(a, f)""",
    "attribute": "n = Neg(x) a = LeakyRelu<alpha = 1e5>(n) b = Neg(a) y = Log(b)",
    "integer": "c = Cast<to = 1>(whole) a = Mul(x, c) y = Log(a)",
    "sequence": "a = Mul(x, big) s = SequenceConstruct(a, x) b = SequenceAt(s, first) y = Log(b)",
    "branch": """a = If(yes) <then_branch = t () => (float[2] r) { r = Mul(x, big) },
        else_branch = e () => (float[2] q) { q = Neg(x) }> y = Log(a)""",
    "loop": """a, rows = Loop(two, yes, x) <body = b (int64 i, bool go, float[2] v)
        => (bool more, float[2] next, float[2] row) {
        more = Identity(go) next = Mul(v, big) row = Identity(v) }> r = Div(a, rows) y = Log(r)""",
}
WEIGHTS = {"w": np.float32([2e5, 3e8]), "v": np.float32([2, 1e-2])}


def check(results, model, feeds):
    expected = [y.astype(np.float16) for y in run_onnxruntime(model, feeds)]
    assert_matches(results, expected, rtol=2e-3, atol=0)


@pytest.mark.only("numpy", "torch", "jax")
@pytest.mark.full_on_jax
@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_a_constant_that_does_not_fit_keeps_its_value(library, name, optimize):
    model = build(OUT_OF_RANGE[name], X, CONSTANTS)
    check(library.run_model(model, X, float_dtype="float16", optimize=optimize), model, X)


def test_a_double_that_float32_cannot_hold_keeps_its_value():
    feeds = {"x": np.float64([2])}
    model = build("a = Mul(x, c) y = Div(a, c)", feeds, {"c": np.array(1e300)})
    assert_matches(aa.Session(model, float_dtype="float32")(feeds)["y"], np.float32([2]))


@pytest.mark.parametrize(
    ("nodes", "inner"),
    [
        (
            "k = Cast<to = 1>(seen) h = Sub(one, k) m = Mul(h, low) a = Add(x, m) y = Softmax(a)",
            "a",
        ),
        ("a = Where(seen, x, low) y = Softmax(a)", "a"),
        ("a = Add(x, tiny) r = Sqrt(a) y = Div(x, r)", "a"),
        ("a = Mul(x, big) b = Log(a) y = Neg(b)", "b"),
    ],
)
def test_masks_epsilons_and_what_is_back_in_range_take_the_type(nodes, inner):
    feeds = X | {"seen": np.array([True, False])}
    model = build(nodes, feeds, CONSTANTS)
    y, value = aa.Session(model, float_dtype="float16", optimize=False).run(["y", inner], feeds)
    check([y], model, feeds)
    assert value.dtype == np.float16 and np.isfinite(value).all()


@pytest.mark.parametrize("optimize", [True, False])
def test_the_sums_of_a_dynamically_quantised_layer_do_not_overflow(optimize):
    feeds = {"x": np.ones((1, 64), np.float32)}
    nodes = """q, step, zero = DynamicQuantizeLinear(x) sums = MatMulInteger(q, w, zero)
        real = Cast<to = 1>(sums) both = Mul(step, scale) y = Mul(real, both)"""
    model = build(nodes, feeds, {"w": np.full((64, 2), 100, np.uint8), "scale": 1e-4})
    session = aa.Session(model, float_dtype="float16", optimize=optimize)
    check(session.run(None, feeds), model, feeds)


@pytest.mark.only("numpy", "torch", "jax")
@pytest.mark.parametrize("numbers", [[1, 1e5], [1e-10, 1e-12]])
def test_a_feed_that_does_not_fit_keeps_its_value(library, numbers):
    feeds = {"x": np.float32(numbers), "z": np.float32(numbers)}
    model = build("a = Div(x, z) b = Mul(a, x) y = Log(b)", feeds)
    session = library.session(model, float_dtype="float16", optimize=False)
    for feed in (numbers, library.array(feeds["x"])):
        check(session.run(None, {"x": feed, "z": feed}), model, feeds)


def test_a_feed_that_the_models_own_type_cannot_hold_either_is_refused():
    session = aa.Session(build("y = Log(x)", {"x": np.float16([1])}), float_dtype="float16")
    with pytest.raises(aa.InvalidArgumentError, match=r'feed "x".*too large for float16'):
        session({"x": np.float32([1e5])})


@pytest.mark.only("numpy", "torch", "jax")
def test_a_fed_mask_and_data_with_tiny_elements_are_taken(library):
    feeds = {"x": np.float32([[1, 1e-12], [0, 0]]), "mask": np.float32([[0, -1e9], [-1e9, -1e9]])}
    model = build("s = Mul(x, x) a = Add(s, mask) y = Softmax(a)", feeds)
    check(library.run_model(model, feeds, float_dtype="float16"), model, feeds)


def scaled():
    return build("a = Mul(x, w) b = Div(a, big) y = Mul(b, v)", X, {"big": 1e5} | WEIGHTS)


@pytest.mark.only("numpy", "torch", "jax")
def test_a_parameter_that_does_not_fit_keeps_its_type(library):
    fn, params = aa.to_function(scaled(), library.backend, float_dtype="float16")
    assert_matches([params["w"], params["v"]], [WEIGHTS["w"], WEIGHTS["v"].astype(np.float16)])
    check(list(fn(params, X["x"])), scaled(), X)


def test_trained_weights_with_elements_near_zero_take_the_type():
    weight, feeds = np.float32([1e-9] + [1] * 99), {"x": np.ones(100, np.float32)}
    weights = {"gain": weight, "bias": weight * 1e-9, "w": np.diag(weight)}
    nodes = "a = Mul(x, gain) b = Add(a, bias) s = Mul(w, x) y = MatMul(b, s)"
    model = build(nodes, feeds, weights)
    params = aa.to_function(model, float_dtype="float16")[1]
    assert [weight.dtype for weight in params.values()] == [np.float16] * 3


@pytest.mark.only("torch")
def test_half_spares_the_weights_that_do_not_fit_by_then():
    import torch

    module, x = aa.to_torch(scaled()), torch.from_numpy(X["x"])
    module(x)[0].sum().backward()
    module = pickle.loads(pickle.dumps(module.half()))
    assert (module.w.dtype, module.v.dtype) == (torch.float32, torch.float16)
    check(list(module(x.half())), scaled(), X)
    torch.nn.init.constant_(module.w, 1e4)
    assert module.half().w.dtype == torch.float16
    assert_matches(module(x.half()), [np.float16([0.05, 0.002])], rtol=2e-3)


HALF_LAYER = """g (float16[2] x) => (float16[2] y) <float16[2] w = {0, 0}, float16[2] b = {0, 0}> {
    a = Mul(x, w) y = Add(a, b) }"""


@pytest.mark.parametrize(
    ("weight", "problem"),
    [(np.float32([1, 1e5]), "large"), ([1, -1e9], "large"), (np.float32([1, 1e-10]), "small")],
)
def test_save_refuses_a_weight_that_the_models_type_cannot_hold(tmp_path, weight, problem):
    with pytest.raises(aa.InvalidArgumentError, match=f'weight "w".*too {problem} for float16'):
        aa.save(parse(HALF_LAYER), {"w": weight}, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_save_rounds_the_largest_value_and_a_tiny_bias(tmp_path):
    weights = {"w": np.float32([65504, 1]), "b": np.float32([1e-10, 0])}
    aa.save(parse(HALF_LAYER), weights, tmp_path / "m.onnx")
    saved = aa.to_function(tmp_path / "m.onnx")[1]
    assert_matches([saved["w"], saved["b"]], [np.float16([65504, 1]), np.float16([0, 0])])
