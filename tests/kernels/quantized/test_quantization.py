"""Quantisation, and the products of quantised tensors."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_ir import DataType

import onnx_aa as aa
from tests.oracles import reference, runtime
from tests.support import assert_matches

MICROSOFT = {"domain": "com.microsoft", "opset": 1}
BYTES = st.sampled_from([np.uint8, np.int8])
RNGS = st.integers(0, 2**16).map(np.random.default_rng)


def codes(rng, dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max + 1, shape)).astype(dtype)


def scales(rng, *shape):
    return np.asarray(rng.uniform(0.01, 0.1, shape), np.float32)


def f32(values):
    return np.array(values, np.float32)


def u8(values):
    return np.array(values, np.uint8)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((), {}), ((5,), {"axis": -2}), ((2, 3, 4), {"axis": 1, "block_size": 2})],
)
@given(
    rng=RNGS,
    dtype=st.sampled_from([np.uint8, np.int16, np.uint16, ml_dtypes.int4, ml_dtypes.uint2]),
)
def test_each_granularity_matches_the_reference(backend, shape, attributes, rng, dtype):
    x = f32(rng.normal(0, 3, (2, 5, 4)))
    parameters = scales(rng, *shape), codes(rng, dtype, *shape)
    y = reference("QuantizeLinear", x, *parameters, opset=25, **attributes)
    assert_matches(backend.run("QuantizeLinear", x, *parameters, **attributes), y)
    expected = reference("DequantizeLinear", y, *parameters, opset=25, **attributes)
    assert_matches(backend.run("DequantizeLinear", y, *parameters, **attributes), expected, 0, 0)


def ties():
    """Quotients so near a tie that multiplying by the reciprocal rounds many of them wrongly."""
    scale = f32(0.0137)
    x = f32(np.arange(255) + 0.5) * scale
    assert (np.rint(x / scale) != np.rint(x * (1 / scale))).any()
    return x, scale, u8(1)


def test_quantizing_divides_and_rounds_before_adding_the_zero_point(backend):
    expected = runtime("QuantizeLinear", *ties(), opset=21)
    assert_matches(backend.run("QuantizeLinear", *ties()), expected)


@pytest.mark.only("jax")
def test_compiling_keeps_the_division(library):
    import jax

    x, scale, zero_point = map(library.array, ties())
    y = jax.jit(lambda x: aa.ops.QuantizeLinear(x, scale, zero_point))(x)
    assert_matches(y, runtime("QuantizeLinear", *ties(), opset=21))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
def test_quantizing_saturates_and_sends_nan_to_the_minimum(backend, dtype):
    x, limits = f32([np.inf, 3e9, -3e9, -np.inf, np.nan]), np.iinfo(dtype)
    y = backend.run("QuantizeLinear", x, f32(1), np.array(3, dtype))
    assert_matches(y, np.array([limits.max] * 2 + [limits.min] * 3, dtype))


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [({"opset": 21}, 3333), ({"opset": 23}, 3334), ({"precision": DataType.FLOAT}, 3333)],
)
def test_the_scale_decides_the_precision_from_opset_23(library, keywords, expected):
    # The quotient is 3333.33, and float16 has only even numbers there.
    x, scale = np.array([10_000], np.float16), np.array(3, np.float16)
    y = library.run("QuantizeLinear", x, scale, np.array(0, np.int16), **keywords)
    assert y.tolist() == [expected]


def test_float8_has_a_zero_point_and_power_of_two_scales(library):
    scale, zero_point = np.array(4, ml_dtypes.float8_e8m0fnu), np.array(1, ml_dtypes.float8_e4m3fn)
    y = library.run("QuantizeLinear", f32([8, 1e6]), scale, zero_point)
    assert_matches(y, np.array([3, 448], zero_point.dtype))
    x = library.run("DequantizeLinear", y, scale, zero_point, output_dtype=DataType.FLOAT)
    assert_matches(x, f32([8, 1788]))


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalar_and_empty_tensors_quantize(backend, shape):
    x = np.full(shape, -255, np.float32)
    y = backend.run("DynamicQuantizeLinear", x)
    assert_matches(y, (np.zeros(shape, np.uint8), f32(1), u8(255 if x.size else 0)))
    assert_matches(backend.run("DequantizeLinear", *y), x)


@given(rng=RNGS, mean=st.sampled_from([0, 9, -9]), spread=st.sampled_from([0, 1, 1.7]))
def test_dynamic_quantization_is_onnxruntimes_to_the_bit(backend, rng, mean, spread):
    x = f32(rng.normal(mean, spread, (40, 50)))
    expected = runtime("DynamicQuantizeLinear", x, opset=11, outputs=3)
    assert_matches(backend.run("DynamicQuantizeLinear", x), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 5), (5, 4), (), (1,)],
        [(2, 3, 5), (5, 4), (2, 3, 1), (4,)],
        [(3, 5), (2, 5, 4), (3, 1), (2, 1, 4)],
        [(5,), (5, 4), None, (4,)],
        [(3, 5), (5,), (), None],
        [(0, 5), (5, 4), None, None],
        [(3, 0), (0, 4), (), ()],
    ],
    ids=str,
)
@given(rng=RNGS, left=BYTES, right=BYTES)
def test_matmul_integer_matches_numpy(backend, shapes, rng, left, right):
    a, b, p, q = inputs = [
        None if shape is None else codes(rng, dtype, *shape)
        for dtype, shape in zip([left, right] * 2, shapes, strict=True)
    ]
    a, b = (x.astype(np.int32) - (0 if zero is None else zero) for x, zero in [(a, p), (b, q)])
    assert_matches(backend.run("MatMulInteger", *inputs), a @ b)


def test_a_vector_zero_point_of_a_is_one_for_each_row(backend):
    y = backend.run("MatMulInteger", u8([[5, 6], [7, 8]]), u8([[1, 0], [0, 1]]), u8([5, 7]))
    assert y.tolist() == [[0, 1], [0, 1]]


@pytest.mark.x32
@pytest.mark.parametrize("depth", [1_001, 40_001])
def test_long_sums_of_extreme_bytes_are_exact_or_wrap(backend, depth):
    a, b = np.full((2, depth), 255, np.uint8), np.full((depth, 2), -128, np.int8)
    expected = np.full((2, 2), -255 * 255 * depth).astype(np.int32)
    assert_matches(backend.run("MatMulInteger", a, b, None, np.array(127, np.int8)), expected)


@pytest.mark.only("torch")
def test_a_quantized_layer_runs_under_torchs_transforms(library):
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    rng = np.random.default_rng(0)
    weights = codes(rng, np.uint8, 5, 4), scales(rng, 4), codes(rng, np.uint8, 4)
    batch = f32(rng.normal(size=(2, 3, 5)))
    expected = [runtime("DynamicQuantizeMatMul", x, *weights, **MICROSOFT) for x in batch]
    batch, *weights = map(library.array, (batch, *weights))

    def layer(x):
        return aa.ops.microsoft.DynamicQuantizeMatMul(x, *weights)

    assert_matches(list(torch.vmap(layer)(batch)), expected)
    assert_matches(make_fx(layer)(batch[0])(batch[1]), expected[1])


@given(rng=RNGS, dtype=BYTES, columns=st.sampled_from([(), (4,)]))
def test_qlinear_matmul_matches_the_reference(backend, rng, dtype, columns):
    a = codes(rng, dtype, 2, 3, 5), scales(rng), codes(rng, dtype)
    b = codes(rng, np.int8, 5, 4), scales(rng, *columns), codes(rng, np.int8, *columns)
    inputs = *a, *b, 20 * scales(rng), codes(rng, dtype)
    inputs = tuple(map(np.asarray, inputs))
    expected = reference("QLinearMatMul", *inputs, opset=21)
    assert_matches(backend.run("QLinearMatMul", *inputs), expected)


def test_qlinear_matmul_takes_float8(library):
    a, zero = np.array([[1.5, 2]], ml_dtypes.float8_e4m3fn), np.zeros((), ml_dtypes.float8_e4m3fn)
    y = library.run("QLinearMatMul", a, f32(2), zero, u8([[3], [5]]), f32(1), u8(1), f32(4), zero)
    assert_matches(y, np.array([[5.5]], a.dtype))


@pytest.mark.parametrize(
    "attributes",
    [{"pads": [1, 0, 2, 1], "dilations": [2, 1]}, {"auto_pad": "SAME_LOWER", "strides": [2, 2]}],
)
@given(rng=RNGS)
def test_quantized_convolutions_match_onnxruntime(backend, attributes, rng):
    # Unsigned weights: without VNNI, onnxruntime's products with signed ones saturate.
    x, w = codes(rng, np.uint8, 2, 4, 5, 4), codes(rng, np.uint8, 6, 2, 2, 3)
    p, q, bias = codes(rng, np.uint8), codes(rng, np.uint8), rng.integers(-999, 999, 6, np.int32)
    for op_type, *inputs in [
        ("ConvInteger", x, w, p, q),
        ("QLinearConv", x, scales(rng), p, w, scales(rng, 6), q, f32(2), u8(127), bias),
    ]:
        expected = runtime(op_type, *inputs, opset=10, group=2, **attributes)
        assert_matches(backend.run(op_type, *inputs, group=2, **attributes), expected)


@given(rng=RNGS, columns=st.sampled_from([(), (4,)]))
def test_fused_products_match_onnxruntime(backend, rng, columns):
    a, x, b = codes(rng, np.uint8, 2, 3, 5), scales(rng, 2, 3, 5), codes(rng, np.uint8, 5, 4)
    scale, zero_point, bias = scales(rng, *columns), codes(rng, np.uint8, *columns), scales(rng, 4)
    for op_type, *inputs in [
        ("MatMulIntegerToFloat", a, b, scales(rng), scale, u8(9), zero_point, bias),
        ("MatMulIntegerToFloat", a, b, scale, scales(rng)),
        ("DynamicQuantizeMatMul", f32(x - 0.03), b, scale, zero_point, bias),
    ]:
        expected = runtime(op_type, *inputs, **MICROSOFT)
        assert_matches(backend.run(op_type, *inputs, **MICROSOFT), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("bits", "zero_points", "is_reordered"),
    [
        *[(bits, kind, False) for bits in (2, 4, 8) for kind in (None, "packed")],
        (4, "float", False),
        (4, "float", True),
    ],
)
def test_matmul_nbits_matches_onnxruntime(backend, bits, zero_points, is_reordered):
    rng, depth = np.random.default_rng(bits), 48 if is_reordered else 40
    zeros = {"packed": codes(rng, np.uint8, 5, -(-3 * bits // 8)), "float": 99 * scales(rng, 5, 3)}
    inputs = [
        f32(rng.normal(size=(2, 3, depth))),
        codes(rng, np.uint8, 5, 3, 2 * bits),
        scales(rng, 5, 3),
        zeros.get(zero_points),
        rng.permutation(np.arange(48, dtype=np.int32) // 16) if is_reordered else None,
        scales(rng, 5),
    ]
    keywords = {"K": depth, "N": 5, "bits": bits, "block_size": 16, **MICROSOFT}
    expected = runtime("MatMulNBits", *inputs, **keywords)
    assert_matches(backend.run("MatMulNBits", *inputs, **keywords), expected, atol=1e-4)


def test_g_idx_also_selects_packed_zero_points(library):
    # onnxruntime ignores packed zero points when it is given g_idx, so it is no oracle here.
    groups = np.arange(32, dtype=np.int32) % 2
    inputs = np.eye(32, dtype=np.float32), np.full((1, 2, 8), 0x99, np.uint8), f32([1, 10])
    y = library.run("MatMulNBits", *inputs, u8([0x52]), groups, **{**NBITS, "K": 32})
    assert_matches(y, f32([[9 - 2], [(9 - 5) * 10]] * 16))


def test_matmul_nbits_without_weights_gives_the_bias(library):
    inputs = np.ones((1, 16), np.float16), np.zeros((0, 1, 8), np.uint8), np.zeros(0, np.float16)
    bias = np.array([1, 2], np.float16)
    y = library.run("MatMulNBits", *inputs, None, None, bias, K=16, N=2, block_size=16, **MICROSOFT)
    assert_matches(y, bias[None])


X, A = np.ones((2, 3), np.float32), np.ones((2, 2), np.uint8)
NBITS = {"K": 3, "N": 1, "block_size": 16, **MICROSOFT}


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("QuantizeLinear", [X, f32([1, 2])], {}, r'"y_scale" has the shape \[2\].*\[3\]'),
        ("QuantizeLinear", [X, f32([1, 2, 3])], {"opset": 10}, '"y_scale" has the shape'),
        ("QuantizeLinear", [X, f32([1, 2])], {"axis": 2}, "axis 2 is out of range"),
        ("QuantizeLinear", [X, X], {"block_size": 2}, r"the shape \[2, 2\]"),
        ("QuantizeLinear", [X, X], {"block_size": -1}, '"block_size" is -1'),
        ("QuantizeLinear", [X, f32(1), u8(0)], {"output_dtype": 3}, "Make them agree"),
        ("QuantizeLinear", [X, f32(1)], {"precision": 3}, '"precision" is int8'),
        ("DequantizeLinear", [A, f32(1), u8([1, 2])], {}, '"x_zero_point" has the shape'),
        ("MatMulInteger", [A, A, u8([1, 2, 3])], {}, '"a_zero_point" has the shape'),
        ("MatMulInteger", [A, np.ones((3, 2), np.uint8)], {}, "cannot multiply"),
        ("MatMulInteger", [u8(1), A], {}, "at least one axis"),
        ("MatMulNBits", [X, A, f32([1])], NBITS, r"the shape \[1, 1, 8\]"),
        ("MatMulNBits", [X, A, f32([1])], {**NBITS, "bits": 3}, "2, 4 or 8"),
        ("MatMulNBits", [X, A, f32([1])], {**NBITS, "weight_prepacked": 1}, "prepacking"),
    ],
)
def test_refusals(library, op_type, inputs, attributes, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run(op_type, *inputs, **attributes)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("zero_point", [0, 77, 255])
@pytest.mark.parametrize(("low", "high"), [(-64, 64), (-65, 64), (-64, 65), (-128, 127)])
def test_a_layer_with_extreme_constant_weights_is_exact(library, rows, zero_point, low, high):
    rng = np.random.default_rng(0)
    a = rng.choice(np.uint8([0, 255, 255]), (rows, 513))
    w = rng.choice(np.int8([low, high]), (513, 24))
    w[:, :2] = low, high
    graph = onnx.parser.parse_graph(
        """g (uint8[n, 513] a, uint8 zero, float scale) => (y) {
            sums = MatMulInteger(a, w, zero)
            wide = Cast<to=1>(sums)
            y = Mul(wide, scale)
        }"""
    )
    session = aa.Session(graph, library.backend, weights={"w": w})
    feeds = {"a": a, "zero": np.array(zero_point, np.uint8), "scale": np.array(1, np.float32)}
    expected = ((a.astype(int) - zero_point) @ w).astype(np.float32)
    assert_matches(session(feeds)["y"], expected, rtol=0, atol=0)


def test_a_large_block_weight_is_unpacked_in_slices(library, monkeypatch):
    monkeypatch.setattr("onnx_aa.tuned.quantized.MOST_UNPACKED", 3 * 32)
    rng = np.random.default_rng(0)
    x, scales, bias = (rng.standard_normal(s, np.float32) for s in ((2, 32), (8, 1), (8,)))
    codes = rng.integers(256, size=(8, 1, 32), dtype=np.uint8)
    layout = {"K": 32, "N": 8, "bits": 8, "block_size": 32, "domain": "com.microsoft"}
    y = library.run("MatMulNBits", x, codes, scales, None, None, bias, **layout)
    assert_matches(y, x @ ((codes[:, 0] - np.float32(128)) * scales).T + bias, atol=1e-3)
