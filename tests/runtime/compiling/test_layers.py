"""Layers large enough for the libraries' fast paths, with what a compiler may fuse into them."""

import numpy as np
import onnx.parser
import pytest

import onnx_aa as aa
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse, require_compiler

pytestmark = [pytest.mark.only("torch", "jax"), pytest.mark.x32]

LAYERS = {
    "image": ("Conv <pads = [1, 1, 1, 1]>", (1, 16, 20, 20), (16, 16, 3, 3)),
    "signal": ("Conv <pads = [2, 2], dilations = [2]>", (2, 16, 400), (16, 16, 3)),
    "strided signal": ("Conv <strides = [2], group = 2>", (1, 32, 900), (32, 16, 3)),
    "transposed": ("ConvTranspose", (1, 16, 20, 20), (16, 16, 3, 3)),
    "matrix": ("MatMul", (64, 128), (128, 128)),
    "batch": ("MatMul", (2, 16, 128), (128, 128)),
}
FOLLOWERS = [
    "Relu({})",
    "Clip({}, low, high)",
    "Clip({}, low)",
    "LeakyRelu({})",
    "Sigmoid({})",
    "Tanh({})",
    "HardSwish({})",
    "HardSigmoid({})",
    "Gelu({})",
    'Gelu <approximate = "tanh"> ({})',
    "Swish({})",
    "Mul({}, high)",
    "Sub(high, {})",
    "Max({}, low)",
]


@pytest.mark.parametrize(
    "layer",
    [pytest.param(n, marks=[] if n in ("signal", "batch") else pytest.mark.full) for n in LAYERS],
)
def test_what_follows_a_layer_keeps_its_values_and_nan(library, layer):
    require_compiler(library)
    op_type, shape, weight_shape = LAYERS[layer]
    nodes = [
        f"c{i} = {op_type} (x, w{i}) y{i} = {follower.format(f'c{i}')}"
        for i, follower in enumerate(FOLLOWERS)
    ]
    outputs = ", ".join(f"y{i}" for i in range(len(nodes)))
    constants = "<float low = {0}, float high = {2}>"
    graph = onnx.parser.parse_graph(f"g (x) => ({outputs}) {constants} {{ {' '.join(nodes)} }}")

    rng = np.random.default_rng(0)
    weights = {f"w{i}": rng.normal(0, 0.15, weight_shape).astype("f") for i in range(len(nodes))}
    x = rng.standard_normal(shape, np.float32)
    x.flat[100] = np.nan
    expected = aa.Session(graph, weights=weights, optimize=False, native=False).run(None, {"x": x})
    assert all(np.isnan(y).any() and not np.isnan(y).all() for y in expected)
    found = library.run_model(graph, {"x": x}, weights=weights, compile=True)
    assert_matches(found, expected, atol=2e-5)


@pytest.mark.parametrize("optimize", [True, pytest.param(False, marks=pytest.mark.full)])
def test_each_convolution_keeps_its_own_scale_and_shift(library, optimize):
    require_compiler(library)
    text = """g (float[1, 4, 5, 5] x) => (a, b, c, d, e, f) <float two = {2}, float ten = {10}> {
        p = Conv(x, w0)
        a = Div(p, two)
        q = Conv(x, w1)
        b = Sub(q, ten)
        r = ConvTranspose(x, w2)
        c = Mul(r, by_channel)
        s = ConvTranspose(x, w3)
        d = BatchNormalization(s, scale, shift, shift, scale)
        t = ConvTranspose(x, w4)
        same = Concat <axis = 0> (t)
        e = Mul(same, ten)
        u = ConvTranspose(x, w5)
        f = Add(u, two)
    }"""
    rng, model = np.random.default_rng(0), parse(text)
    weights = {f"w{i}": rng.standard_normal((4, 4, 3, 3)) for i in range(6)}
    weights |= {
        "scale": np.arange(1, 5),
        "shift": np.arange(4),
        "by_channel": rng.random((4, 1, 1)),
    }
    for name, weight in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype("f"), name))
    feeds = {"x": rng.standard_normal((1, 4, 5, 5), np.float32)}
    found = library.run_model(model, feeds, compile=True, optimize=optimize)
    assert_matches(found, run_onnxruntime(model, feeds), atol=5e-5)
