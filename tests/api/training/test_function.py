"""`aa.to_function`: which weights it finds, how it is called, and how it is cut."""

import numpy as np
import onnx
import pytest

import onnx_aa as aa
from tests.api.training.models import DIGITS, IMAGES, LINEAR, SCATTERED, SCATTERED_WEIGHTS, B, W, X
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse


def test_weights_come_from_initializers_and_constant_nodes(library):
    fn, params = aa.to_function(LINEAR, library.backend)
    assert list(params) == ["w", "b"]
    assert type(params["w"]) is type(library.array(W))
    assert_matches(list(params.values()), [W, B])
    assert_matches(fn(params, library.array(X)), (X @ W + B,))
    assert_matches(fn({**params, "w": library.array(-W)}, library.array(X)), (B - X @ W,))


@pytest.mark.parametrize("taken", [True, False])
def test_weights_come_from_subgraphs_and_functions(library, taken):
    fn, params = aa.to_function(SCATTERED, library.backend)
    assert {key: aa.to_numpy(p).tolist() for key, p in params.items()} == SCATTERED_WEIGHTS
    doubled = {key: 2 * p for key, p in params.items()}
    branch = B * [2, 4] * [6, 8] if taken else np.array([10, 12])
    expected = ((branch + 2 * np.array([14, 16])) * [4, 6] + [18, 20]) * [4, 6] + [22, 24]
    assert_matches(fn(doubled, library.array(B), taken), (np.float32(expected),))


def test_shapes_scales_scalars_masks_and_statistics_are_no_parameters():
    model = parse("""g (float[1,1,2] x) => (float[1,1,N] y, int64[1] n)
        <float[3] scales = {1, 1, 2}, float half = {0.5}, int64[3] shape = {1, 1, -1},
         float[1] ratio = {0.7}, float[1] gain = {2}, float[1] bias = {1}, float[1] mean = {3},
         float[1] stored = {4}, float[4] mask = {0, 0, 0, -3e38}, float[2] unused = {1, 2}> {
        variance = Identity(stored)
        a = BatchNormalization(x, gain, bias, mean, variance)
        b = Resize(a, , scales)
        c = Reshape(b, shape)
        d = Mul(c, half)
        y = Add(d, mask)
        size = Shape<start = 2>(y)
        real = Cast<to = 1>(size)
        scaled = Mul(real, ratio)
        n = Cast<to = 7>(scaled)
    }""")
    fn, params = aa.to_function(model)
    assert list(params) == ["gain", "bias"]
    assert_matches(fn(params, B[None, None]), run_onnxruntime(model, {"x": B[None, None]}))


def test_a_weight_that_is_listed_as_an_input_or_an_output_is_a_parameter():
    model = parse("""g (float[2] w, float[2] x) => (float[2] y, float[2] w) <float[2] w = {5, 6}> {
        y = Add(x, w)
    }""")
    fn, params = aa.to_function(model)
    assert list(params) == ["w"]
    assert_matches(fn({"w": -B}, 3 * B), (2 * B, -B))


def test_changing_the_parameters_in_place_spares_the_model(library):
    model = onnx.load(DIGITS)
    _, params = aa.to_function(model, library.backend)
    params["classifier.bias"] += 1
    assert model == onnx.load(DIGITS)


def test_without_a_backend_a_call_follows_its_inputs(library):
    fn, params = aa.to_function(LINEAR)
    (y,) = fn(params, library.array(X))
    assert isinstance(params["w"], np.ndarray)
    assert type(y) is type(library.array(X))


def test_inputs_go_by_position_or_by_name():
    fn, _ = aa.to_function(parse("g (float[2] a, float[2] params) => (y) { y = Sub(a, params) }"))
    for results in (fn({}, B, W[0]), fn({}, B, params=W[0]), fn({}, params=W[0], a=B)):
        assert_matches(results, (B - W[0],))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fn, p: fn(X), "dict of parameters first"),
        (lambda fn, p: fn(p), 'input "x" is missing'),
        (lambda fn, p: fn(p, X, X), "got 2 inputs"),
        (lambda fn, p: fn(p, X, x=X), "both by position and by name"),
        (lambda fn, p: fn(p, X=X), 'no input "X". Did you mean "x"'),
        (lambda fn, p: fn({"w": W}, X), 'parameter "b" is missing'),
        (lambda fn, p: fn({**p, "W": W}, X), 'no parameter "W"'),
        (lambda fn, p: fn({**p, "w": B}, X), r'"w".*rank 1, not 2'),
        (lambda fn, p: aa.to_function(LINEAR, output="h"), 'Did you mean "outputs"'),
        (lambda fn, p: aa.to_function(LINEAR, outputs=["H"]), 'Did you mean "h"'),
        (lambda fn, p: aa.to_function(LINEAR, outputs=[]), "name each value"),
        (lambda fn, p: aa.to_function(LINEAR, inputs=["b"]), r"also depend on \['x'\]"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        call(*aa.to_function(LINEAR))


def test_the_options_are_those_of_a_session():
    kernels = {"Add": lambda ctx, a, b: a - b}
    options = {"weights": {"w": -W}, "float_dtype": "float64", "optimize": False, "native": False}
    fn, params = aa.to_function(LINEAR, providers=["numpy"], kernels=kernels, **options)
    assert_matches(params["w"], np.float64(-W))
    assert_matches(fn(params, X), (np.float64(-X @ W - B),))
    with pytest.raises(aa.LimitError):
        aa.to_function(LINEAR, limits=aa.Limits(max_nodes=1))


def test_the_parts_of_a_cut_have_their_own_parameters_and_make_up_the_whole():
    body, body_params = aa.to_function(DIGITS, outputs=["features"])
    head, head_params = aa.to_function(DIGITS, inputs=["features"])
    assert list(head_params) == ["classifier.weight", "classifier.bias"]
    assert [*body_params, *head_params] == list(aa.to_function(DIGITS)[1])
    results = head(head_params, *body(body_params, IMAGES))
    assert_matches(results, run_onnxruntime(DIGITS, {"images": IMAGES}))


def test_a_cut_needs_only_the_inputs_that_it_reads():
    fn, params = aa.to_function(SCATTERED, outputs="a")
    assert list(params) == ["w"]
    for results in (fn(params, B), fn(params, B, True)):
        assert_matches(results, (B * W[0],))


def test_a_weight_can_be_made_an_input():
    fn, params = aa.to_function(LINEAR, inputs=["w", "x"])
    assert list(params) == ["b"]
    assert_matches(fn(params, X, W), (W @ X + B,))


def test_a_function_keeps_its_own_opset():
    model = parse("""<ir_version: 10, opset_import: ["" : 21, "local" : 1]>
    g (float[1,2,2] x) => (y) { y = local.Old(x) }
    <domain: "local", opset_import: ["" : 11]> Old (x) => (y) { y = Softmax(x) }""")
    fn, params = aa.to_function(model)
    assert_matches(fn(params, np.zeros((1, 2, 2), np.float32)), (np.full((1, 2, 2), 0.25, "f"),))


CONSTANTS = {
    "exponent": "<float[1] c = {2}> { y = Pow(x, c) }",
    "exponents": "<float[1,2] c = {2, 3}> { y = Pow(x, c) }",
    "computed exponent": "<float[1] c = {2}> { e = Reciprocal(c) y = Pow(x, e) }",
    "exponent and factor": "<float[1] c = {2}> { a = Mul(x, c) y = Pow(a, c) }",
    "clip": "<float[1] c = {6}> { y = Clip(x, , c) }",
    "limits": "<float[2] c = {1, 2}> { y = Min(c, x) }",
    "threshold": "<float[1] c = {2}> { a = Less(x, c) y = Where(a, x, c) }",
    "epsilon": "<float[1,1] c = {1e-5}> { a = Add(x, c) b = Sqrt(a) y = Div(x, b) }",
    "epsilon of a logarithm": "<float[1] c = {1e-6}> { a = Add(c, x) y = Log(a) }",
    "chosen exponent": "<float[1] c = {2}> { a = Less(x, x) e = Where(a, x, c) y = Pow(x, e) }",
    "epsilon in a sum": "<float[1] c = {1e-7}> { a = Add(x, c) b = Add(a, x) y = Div(x, b) }",
    "epsilon of a stored variance": """<float[1] c = {1e-3}, float[2] v = {1, 2}> {
        a = Add(v, c) b = Sqrt(a) y = Div(x, b) }""",
    "epsilon of a power": "<float[1] c = {1e-6}, float e = {-1}> { a = Add(x, c) y = Pow(a, e) }",
    "state": """<float[1,1,1] c = {0}, float[1,1,2] w = {1, 2}, float[1,1,1] r = {1},
        int64[3] rows = {1, 2, 1}, int64[1] first = {0}> {
        h = Expand(c, rows) a = Unsqueeze(x, first) y = RNN<hidden_size = 1>(a, w, r, , , h) }""",
}
PARAMETERS = {
    "base": "<float[2] c = {2, 3}> { y = Pow(c, x) }",
    "bias of an exponent": "<float[2] c = {2, 3}> { a = Add(x, c) y = Pow(x, a) }",
    "clipped weight": "<float[2] c = {1, 1}, float z = {0}> { a = Max(c, z) y = Mul(x, a) }",
    "bias of zeros": "<float[2] c = {0, 0}> { a = Add(x, c) y = Sqrt(a) }",
    "bias of a divisor": "<float[2] c = {1, 1}> { a = Add(x, c) y = Div(x, a) }",
    "small bias": "<float[2] c = {0.01, 0.01}> { a = Add(x, c) y = Relu(a) }",
    "weight over a floor": "<float[2] c = {1, 2}, float[2] z = {0, 0}> { y = Max(c, z) }",
    "bias of a cube": "<float[2] c = {0.01, 0.01}, float e = {3}> { a = Add(x, c) y = Pow(a, e) }",
    "learned state": CONSTANTS["state"].replace("c = {0}", "c = {0.5}"),
}


@pytest.mark.parametrize("name", CONSTANTS | PARAMETERS)
def test_exponents_bounds_epsilons_and_zero_states_are_no_parameters(library, name):
    model, x = parse(f"g (float[2,2] x) => (y) {(CONSTANTS | PARAMETERS)[name]}"), np.abs(X) + 1
    fn, params = aa.to_function(model, library.backend)
    assert ("c" in params) == (name in PARAMETERS)
    assert_matches(fn(params, x), aa.Session(model).run(None, {"x": x}))
    if library.name == "torch":
        assert ("c" in dict(aa.to_torch(model).named_buffers())) == (name in CONSTANTS)
