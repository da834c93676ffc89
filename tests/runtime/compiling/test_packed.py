"""Compiled code on torch calls oneDNN and the 4-bit product, and compiles a repeated block once."""

from collections import Counter

import numpy as np
import onnx.parser
import pytest

import onnx_aa as aa
from tests.runtime.compiling.models import floats
from tests.support import assert_matches, parse, require_compiler

pytestmark = [
    pytest.mark.only("torch"),
    pytest.mark.filterwarnings("error::onnx_aa.FallbackWarning"),
]


@pytest.fixture
def graphs(library, monkeypatch):
    """For each graph that Inductor gets, how often it has each operation."""
    from onnx_aa_backends.torch import _private, byte_products

    require_compiler(library)
    if not (_private.has_native_call(library.backend.device) and byte_products._has_operators()):
        pytest.skip("it counts the calls of oneDNN that a recent torch makes on x86")
    found, real = [], _private.inductor_compile

    def compile_(graph, *rest):
        names = (str(node.target).split(".") for node in graph.graph.nodes)
        found.append(Counter(name[1] for name in names if len(name) > 1))
        return real(graph, *rest)

    monkeypatch.setattr(_private, "inductor_compile", compile_)
    return found


def codes(*shape, dtype=np.int8):
    limits = np.iinfo(dtype)
    return np.random.default_rng(0).integers(limits.min, limits.max + 1, shape).astype(dtype)


def check(library, text, weights, stream, options=None, native=False, **tolerances):
    """Against the interpreter, by default on the portable forms, which call none of this."""
    model, options = parse(text), options or {}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    compiled = aa.Session(model, library.backend, compile=True, **options)
    plain = aa.Session(model, library.backend, native=native, **options)
    for feeds in stream:
        assert_matches(compiled.run(None, feeds), aa.to_numpy(plain.run(None, feeds)), **tolerances)


@pytest.mark.parametrize("sizes", [(6,), pytest.param((6, 7, 9), marks=pytest.mark.full)])
@pytest.mark.parametrize("dtype", [np.uint8, pytest.param(np.int8, marks=pytest.mark.full)])
def test_layers_of_bytes_are_exact(library, graphs, dtype, sizes):
    text = """g (float[1, 16, H, W] x) => (second, third, rows)
    <float step = {0.05}, float fine = {0.0001}> {
        q = QuantizeLinear(x, step, zero)
        first = QLinearConv<pads = [1, 1, 1, 1]>(q, step, zero, w, fine, w_zero, step, zero, b)
        second = QLinearConv<strides = [2, 2]>(first, step, zero, w, fine, w_zero, step, zero)
        d, scale, moving = DynamicQuantizeLinear(x)
        sums = ConvInteger<pads = [1, 0, 2, 1]>(d, w, moving)
        wide = Cast<to = 1>(sums)
        third = Mul(wide, scale)
        last = Transpose<perm = [0, 2, 3, 1]>(d)
        rows = MatMulInteger(last, m, moving, m_zero)
    }"""
    weights = {"zero": dtype(7), "w": codes(16, 16, 3, 3), "w_zero": np.int8(0)}
    weights |= {"b": 99 * codes(16).astype(np.int32), "m": codes(16, 8), "m_zero": codes(8)}
    stream = [{"x": floats(1, 16, size, size + 2)} for size in sizes]
    check(library, text, weights, stream, rtol=0, atol=0)
    assert len(graphs) == min(len(sizes), 2)
    for graph in graphs:
        assert graph["qconv_pointwise"] + graph["qlinear_pointwise"] == 4


def test_one_row_is_multiplied_by_inductors_own_loop_from_a_depth_of_64(library, graphs):
    text = """g (float[1, 1, 64] x, float[1, 63] short, float[0, 64] none) => (y, z, u, v) {
        product = MatMul(x, w)
        shifted = Add(product, b)
        active = Gelu(shifted)
        back = MatMul(active, down)
        y = Add(back, x)
        row = Flatten(y)
        z = Gemm<transB = 1>(row, down, b)
        u = MatMul(short, narrow)
        v = MatMul(none, w)
    }"""
    weights = {"w": floats(64, 70) / 8, "b": floats(70), "down": floats(70, 64, seed=1) / 8}
    feeds = {"x": floats(1, 1, 64), "short": floats(1, 63), "none": floats(0, 64)}
    spoilt = feeds | {"x": np.where(np.arange(64) == 63, np.nan, feeds["x"])}
    check(library, text, weights | {"narrow": floats(63, 5)}, [feeds, spoilt], atol=1e-5)
    (graph,) = graphs
    assert graph["sum"] >= 3
    assert graph["mm"] + graph["addmm"] + graph["_linear_pointwise"] == 1


@pytest.mark.full
def test_sums_of_bytes_that_float32_would_round_stay_exact(library, graphs):
    weights = {"m": np.full((1001, 4), 127, np.int8)}
    stream = [{"x": np.full((2, 1001), value, np.uint8)} for value in (1, 255)]
    check(library, "g (uint8[2, 1001] x) => (y) { y = MatMulInteger(x, m) }", weights, stream)
    assert graphs[0]["qconv_pointwise"] + graphs[0]["qlinear_pointwise"] == 1


def test_a_decoders_layer_is_compiled_once_and_its_weights_keep_their_4_bits(
    library, graphs, monkeypatch
):
    monkeypatch.setattr("onnx_aa_backends.torch.blocks.LEAST_REPEATED", 64)
    layer = """
        q{i} = com.microsoft.MatMulNBits<K = 256, N = 512, block_size = 32, accuracy_level = 4>(
            x{i}, w{i}, s{i})
        a{i}, k{i}, v{i} = com.microsoft.GroupQueryAttention<
            num_heads = 4, kv_num_heads = 2, do_rotary = 1
        >(q{i}, , , past, past, ends, total, cos, sin)
        x{j} = Add(x{i}, a{i})
    """
    count, weights = 7, {"cos": np.cos(floats(16, 32)), "sin": np.sin(floats(16, 32))}
    for i in range(count):
        weights |= {f"w{i}": np.roll(codes(512, 8, 16, dtype=np.uint8), i)}
        weights |= {f"s{i}": floats(512, 8, seed=i) / 100}
    text = f"""g (float[B, 1, 256] x0, float[B, 2, P, 64] past, int32[B] ends, int32 total)
        => (x{count}, k3, v5) {{ {"".join(layer.format(i=i, j=i + 1) for i in range(count))} }}"""
    feeds = {"x0": floats(2, 1, 256), "past": floats(2, 2, 5, 64), "total": np.int32(6)}
    # The second item of the last batch is padded, which the code has assumed away.
    stream = [feeds | {"ends": np.int32(ends)} for ends in ([5, 5], [5, 2])]
    check(library, text, weights, stream, native=True, atol=0.05)  # Both round to bfloat16.
    assert 1 < sum(graph["_weight_int4pack_mm_for_cpu"] for graph in graphs) <= 3


@pytest.mark.full
@pytest.mark.parametrize(
    ("attributes", "shape", "weight_shape"),
    [
        ("<pads = [1, 1, 1, 1]>", "N, 1, H, W", (32, 1, 3, 3)),
        ("<pads = [1, 1, 1, 1]>", "N, 32, 1, 1", (32, 32, 3, 3)),
        ("<pads = [1, 1, 1, 1], group = 32>", "N, 32, H, W", (32, 1, 3, 3)),
        ("<group = 32>", "N, 32, H, W", (32, 1, 1, 1)),
        ("", "N, 32, H, W", (48, 32, 1, 1)),
        ("<strides = [2, 2]>", "N, 32, H, W", (48, 32, 1, 1)),
        ("<group = 2>", "N, 32, W", (32, 16, 1)),
        ("<pads = [2, 2], group = 32>", "N, 32, W", (32, 1, 5)),
        ("<strides = [1, 2]>", "N, 32, H, W", (64, 32, 3, 2)),
    ],
)
def test_convolutions_of_changing_sizes_keep_their_layouts(
    library, attributes, shape, weight_shape
):
    require_compiler(library)
    text = f"g (float[{shape}] x) => (y) {{ c = Conv{attributes}(x, w)  y = Sin(c) }}"
    sizes = [{"N": n, "H": h, "W": w} for n, h, w in ((2, 20, 24), (3, 22, 30), (4, 90, 3))]
    shapes = [[each.get(n) or int(n) for n in shape.split(", ")] for each in sizes]
    stream = [{"x": floats(*each)} for each in shapes]
    check(library, text, {"w": floats(*weight_shape) / 10}, stream, atol=1e-4)


def test_attention_and_layers_fuse_in_bfloat16(library, graphs):
    from onnx_aa_backends.torch import _private

    text = """g (float[2, 32, 128] x, float[2, 1, 32] mask) => (y) <float root = {11.3}> {
        h = MatMul(x, w)
        q = Gelu(h)
        k = Transpose<perm = [0, 2, 1]>(x)
        products = MatMul(q, k)
        scores = Div(products, root)
        masked = Add(scores, mask)
        weights = Softmax(masked)
        y = MatMul(weights, x)
    }"""
    stream = [
        {"x": floats(2, 32, 128), "mask": np.where(floats(2, 1, 32) > 0, 0, np.float32(-1e4))}
    ]
    options = {"float_dtype": "bfloat16"}
    check(library, text, {"w": floats(128, 128) / 10}, stream, options, rtol=0.03, atol=0.05)
    (graph,) = graphs
    assert graph["_scaled_dot_product_flash_attention_for_cpu"] == 1
    assert graph["_linear_pointwise"] == _private.has_bfloat16()


@pytest.mark.full
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_blocks_that_may_not_round_are_unpacked_by_the_code(library, graphs, bits):
    layer = f"com.microsoft.MatMulNBits<K = 250, N = 512, block_size = 32, bits = {bits}>"
    text = f"""g (float[1, 250] row, float[3, 250] rows) => (y, z) {{
        y = {layer}(row, w, s, zero)
        z = {layer}(rows, w, s, , , b)
    }}"""
    weights = {"w": codes(512, 8, 4 * bits, dtype=np.uint8), "s": floats(512, 8) / 2**bits}
    weights |= {"zero": codes(512, bits, dtype=np.uint8), "b": floats(512)}
    check(library, text, weights, [{"row": floats(1, 250), "rows": floats(3, 250)}], atol=1e-4)
    assert graphs[0]["mm"] == 8 // bits
