"""Gradients pass quantisation as if nothing were rounded, and values stay as they are."""

from importlib import import_module

import numpy as np
import onnx
import pytest

import onnx_aa as aa
from benchmarks.models import MODELS, VARIANTS
from tests.api.training.models import DIGITS, IMAGES
from tests.support import assert_matches

pytestmark = [pytest.mark.only("torch", "jax"), pytest.mark.x32]

X = np.float32([[0.26, -1.1], [0.9, 1.4]])
W = np.float32([[1, -2], [3, 4]])
STORED = """<float s = {0.1}, uint8 z = {128}, int8[2,2] w = {2, -4, 6, 8}, float ws = {0.5},
    int8 wz = {0}, float ys = {0.2}, int64[4] image = {1, 2, 2, 1}, int64[1] flat = {-1},
    int8[2,2,1,1] filters = {2, -4, 6, 8}>"""
Q, DQ = "q = QuantizeLinear(x, s, z)", "y = DequantizeLinear(r, ys, z)"
BY_ROWS = np.ones_like(X) @ W.T
CASES = {
    "pair": (f"{Q} y = DequantizeLinear(q, s, z)", np.ones_like(X)),
    "moved and rescaled": (f"{Q} t = Transpose(q) r = Reshape(t, flat) {DQ}", np.full_like(X, 2)),
    "saturated": (
        "q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)",
        np.float32([[1, 0], [1, 1]]),
    ),
    "float8": (
        "q = QuantizeLinear<output_dtype = 17>(x, s) y = DequantizeLinear(q, s)",
        np.ones_like(X),
    ),
    "pooled": (
        f"{Q} i = Reshape(q, image) r = MaxPool<kernel_shape = [2, 1]>(i) {DQ}",
        np.float32([[2, 0], [0, 2]]),
    ),
    "MatMulInteger": (
        f"{Q} p = MatMulInteger(q, w, z) f = Cast<to = 1>(p) k = Mul(s, ws) y = Mul(f, k)",
        BY_ROWS,
    ),
    "QLinearMatMul": (f"{Q} r = QLinearMatMul(q, s, z, w, ws, wz, ys, z) {DQ}", BY_ROWS),
    "QLinearConv": (
        f"{Q} i = Reshape(q, image) r = QLinearConv(i, s, z, filters, ws, wz, ys, z) {DQ}",
        W.T @ np.ones_like(X),
    ),
    "QGemm": (f"{Q} y = com.microsoft.QGemm<transB = 1>(q, s, z, w, ws, wz)", np.ones_like(X) @ W),
    "QLinearConcat": (
        f"{Q} r = com.microsoft.QLinearConcat<axis = 0>(ys, z, q, s, z, q, s, z) {DQ}",
        np.full_like(X, 2),
    ),
    "DynamicQuantizeMatMul": ("y = com.microsoft.DynamicQuantizeMatMul(x, w, ws)", BY_ROWS),
}


def grad(library, function):
    """Its first result is differentiated, and its second handed on."""
    if library.name == "jax":
        jax = import_module("jax")
        return jax.grad(jax.jit(function), has_aux=True)
    return import_module("torch.func").grad(function, has_aux=True)


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_that_of_the_float_operators(library, case):
    body, expected = CASES[case]
    session = library.session(f"g (float[2,2] x) => (y) {STORED} {{ {body} }}")

    def total(x):
        y = session(x=x)["y"]
        return y.sum(), y

    gradient, y = grad(library, total)(library.array(X))
    assert_matches(gradient, expected, atol=1e-5)
    assert_matches(y, aa.to_numpy(session(x=X)["y"]), rtol=0, atol=0)


def cosines(library, path, reference, feeds, **cut):
    """For each weight that two models share: between its gradients in the two."""
    found = []
    for model in (path, reference):
        fn, params = aa.to_function(model, library.backend, **cut)

        def loss(params, fn=fn):
            y = fn(params, **feeds)[0]
            direction = np.random.default_rng(0).standard_normal(y.shape, np.float32)
            return (y * library.array(direction)).sum(), y

        found.append(aa.to_numpy(grad(library, loss)(params)[0]))
    pairs = [(x, found[1][name]) for name, x in found[0].items() if name in found[1]]
    return [np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs]


@pytest.mark.full_on_jax
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_files_of_onnxruntimes_quantiser_have_the_float_models_gradient(library, form, tmp_path):
    from onnxruntime import quantization

    # A first weight that stays a float, so that its gradient has to pass all the others.
    model = onnx.load(DIGITS)
    for node in model.graph.node:
        node.input[:] = ["shifted" if name == "images" else name for name in node.input]
    model.graph.node.insert(0, onnx.helper.make_node("Add", ["images", "shift"], ["shifted"], "a"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(IMAGES[0] / 50, "shift"))
    onnx.save(model, source := tmp_path / "float.onnx")

    class Reader:
        get_next = iter([{"images": IMAGES}, None]).__next__

    path, options = tmp_path / "quantized.onnx", {"nodes_to_exclude": ["a"]}
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, **options)
    else:
        options["quant_format"] = quantization.QuantFormat[form]
        quantization.quantize_static(source, path, Reader(), **options)
    assert min(cosines(library, path, source, {"images": IMAGES})) > 0.8


@pytest.mark.models
@pytest.mark.full_on_jax
@pytest.mark.parametrize("name", ["minilm_int8", "minilm_int4"])
def test_quantised_minilm_has_about_the_float_models_gradients(library, name):
    model = (MODELS | VARIANTS)[name]
    found = cosines(library, model.path(), MODELS["minilm"].path(), model.feeds())
    assert np.median(found) > 0.8
