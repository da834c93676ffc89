"""Quantised weights stay small, and their layers give what the nodes would."""

import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnx_aa as aa
from benchmarks.models import relative_error
from tests.oracles import run_onnxruntime
from tests.passes.rewrites.graphs import build, check, normal, operators
from tests.support import assert_matches

pytestmark = [pytest.mark.x32, pytest.mark.full_on_jax]

INPUT = "q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)"
NBITS = "y = com.microsoft.MatMulNBits<K={}, N={}, block_size=32, accuracy_level={}>(x, w, s)"


def integers(*shape, dtype=np.int8, low=-128, high=128):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def scales(*shape):
    return (1 + abs(normal(*shape))) / 2048


def quantized(shape, axis, zero=None):
    steps = {"step": 0.02, "zero": np.uint8(120) if zero is None else zero}
    return {**steps, "w": integers(*shape), "s": scales(shape[axis]), "b": normal(shape[axis])}


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(120), np.int8(-3)], ids=str)
@pytest.mark.parametrize(
    ("layer", "x", "w", "axis", "fused"),
    [
        ("y = Conv<pads=[1,0,1,2]>(d, v, b)", (2, 8, 6, 7), (5, 8, 3, 3), 0, "*QuantizedConv"),
        ("y = Conv<group=4, strides=[2]>(d, v)", (1, 8, 9), (4, 2, 3), 0, "*QuantizedConv"),
        ("m = MatMul(d, v) y = Add(m, b)", (2, 3, 40), (40, 6), 1, "*QuantizedLinear"),
        ("y = Gemm<transB=1>(d, v, b)", (3, 40), (6, 40), 0, "*QuantizedLinear"),
    ],
)
def test_layer_between_dequantised_bytes_multiplies_integers(
    library, layer, x, w, axis, fused, zero
):
    nodes = f"{INPUT} v = DequantizeLinear<axis={axis}>(w, s) {layer}"
    ran = check(library, nodes, {"x": normal(*x)}, quantized(w, axis, zero))
    assert ran == ["QuantizeLinear", fused]


@pytest.mark.parametrize(
    ("layer", "x", "axis"),
    [
        ("y = MatMul(d, v)", (3, 6), 0),
        ("y = MatMul(d, v)", (6,), 1),
        ("y = Gemm<alpha=2.0>(d, v, b)", (3, 6), 1),
        ("y = Gemm<transA=1>(d, v, b)", (6, 6), 1),
        ("y = Gemm(d, v, x)", (3, 6), 1),
        ("y = Gemm(d, v)", (2, 3, 6), 1),
        ("m = MatMul(d, v) y = Add(m, d)", (3, 6), 1),
    ],
)
def test_near_misses_give_what_their_nodes_do(library, layer, x, axis):
    nodes = f"{INPUT} v = DequantizeLinear<axis={axis}>(w, s) {layer}"
    check(library, nodes, {"x": normal(*x)}, quantized((6, 6), axis))


@pytest.mark.parametrize("scale", [(), (4,)])
def test_dynamically_quantised_convolution_scales_as_mul_does(library, scale):
    nodes = """q, step, zero = DynamicQuantizeLinear(x) c = ConvInteger(q, w, zero)
        f = Cast<to=1>(c) y = Mul(f, s)"""
    weights = {"w": integers(4, 3, 2, 2), "s": scales(*scale)}
    assert check(library, nodes, {"x": normal(1, 3, 5, 5)}, weights)[-1] == "*QuantizedConv"


@pytest.mark.parametrize("depth", [300, 5000])
def test_sums_of_the_largest_bytes_are_exact(library, depth):
    """They saturate in 16 bits, and the deeper ones pass what float32 holds."""
    x, w = integers(3, depth, dtype=np.uint8, low=254, high=256), integers(depth, 20, low=126)
    (y,) = library.run_model(build("y = MatMulInteger(x, w)", {"x": x}, {"w": w}), {"x": x})
    assert_matches(y, x.astype(np.int32) @ w)


@pytest.mark.parametrize(
    ("dtype", "attributes", "shape"),
    [
        (ml_dtypes.int4, "axis=0, block_size=32", (9, 256)),
        (ml_dtypes.uint4, "axis=0, block_size=64", (5, 256)),
        (np.int8, "axis=1", (256,)),
        (np.uint8, "axis=1", ()),
    ],
)
def test_dequantised_weight_of_a_float_product_stays_small(library, dtype, attributes, shape):
    info = ml_dtypes.iinfo(dtype)
    w, z = (integers(*s, dtype=dtype, low=info.min, high=info.max + 1) for s in [(270, 256), shape])
    nodes = f"v = DequantizeLinear<{attributes}>(w, s, z) y = MatMul(x, v)"
    weights = {"w": w, "s": scales(*shape), "z": z}
    assert check(library, nodes, {"x": normal(2, 270)}, weights) == ["*BlockLinear"]


def four_bits(depth, width, rows, level=0, dtype=np.float32):
    w = integers(width, depth // 32, 16, dtype=np.uint8)
    weights = {"w": w, "s": scales(width * depth // 32).astype(dtype)}
    feeds = {"x": normal(rows, depth, dtype=dtype)}
    return build(NBITS.format(depth, width, level), feeds, weights), feeds


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(("level", "bound"), [(0, 1e-6), (1, 1e-6), (2, 1e-6), (4, 5e-3)])
def test_input_is_rounded_only_where_the_accuracy_level_allows(library, level, bound, rows):
    model, feeds = four_bits(128, 4112, rows, level)
    (expected,) = run_onnxruntime(four_bits(128, 4112, rows)[0], feeds)
    assert operators(library.session(model), feeds) == ["MatMulNBits"]
    assert relative_error(aa.to_numpy(library.run_model(model, feeds)[0]), expected) < bound


@pytest.mark.only("numpy")
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_four_bit_weight_never_takes_the_memory_of_floats(library, dtype):
    model, feeds = four_bits(2048, 2048, 1, dtype=dtype)
    session = library.session(model)
    tracemalloc.start()
    try:
        session(feeds)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2048 * 2048 * 4 * 0.6


@pytest.mark.only("numpy", "torch")
def test_external_weight_is_read_again_after_its_pages_are_given_back(library, tmp_path):
    model, feeds = four_bits(2048, 2048, 200, level=4)
    expected = library.run_model(model, feeds)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    session = library.session(tmp_path / "model.onnx")
    session({"x": feeds["x"][:1]})
    assert_matches(session.run(None, feeds), aa.to_numpy(expected))


@pytest.mark.only("torch")
def test_gradients_and_vmap_pass_a_packed_weight(library):
    import torch

    model, feeds = four_bits(128, 512, 3, level=4)
    session, x = library.session(model), library.array(feeds["x"])
    session({"x": x})
    exact = aa.Session(model)
    batched = torch.vmap(lambda x: session({"x": x})["y"])(x)
    assert_matches(batched, exact(feeds)["y"], atol=1e-5)
    session({"x": x.requires_grad_()})["y"].sum().backward()
    sums = exact({"x": np.eye(128, dtype=np.float32)})["y"].sum(1)
    assert_matches(x.grad, np.tile(sums, (3, 1)), atol=1e-5)


def test_bnb4_weights_are_looked_up_once(library):
    nodes = "y = com.microsoft.MatMulBnb4<K=32, N=6, block_size=16, quant_type=1>(x, w, s)"
    weights = {"w": integers(96, dtype=np.uint8), "s": scales(12)}
    assert check(library, nodes, {"x": normal(3, 32)}, weights) == ["*Linear"]


@pytest.mark.parametrize("outputs", ["y", "y, h, c", '"", y'])
def test_lstm_weights_are_dequantised_once(library, outputs):
    nodes = f"""{outputs} = com.microsoft.DynamicQuantizeLSTM<hidden_size=2, direction="reverse">
        (x, w, r, b, "", "", "", "", s, z, s, z)"""
    weights = {"w": integers(1, 5, 8), "r": integers(1, 2, 8), "b": normal(1, 16)}
    weights |= {"s": scales(1, 8), "z": integers(1, 8)}
    wanted = tuple(name for name in outputs.split(", ") if name.isalpha())
    assert check(library, nodes, {"x": normal(4, 3, 5)}, weights, wanted) == ["*LSTM"]
