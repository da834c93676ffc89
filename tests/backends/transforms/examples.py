"""Calls of the operators, and of the paths through them, that the node cases leave out."""

import numpy as np

from onnx_aa.kernels._kernel import MICROSOFT, ML

MORE_EXAMPLES = {}
_random = np.random.default_rng(0)


def f(*shape):
    return _random.normal(size=shape).astype(np.float32)


def u8(*shape):
    return _random.integers(0, 256, shape, dtype=np.uint8)


def example(domain, op_type, /, *inputs, **keywords):
    count = sum(known[:2] == (domain, op_type) for known in MORE_EXAMPLES.values())
    MORE_EXAMPLES[f"{domain or 'ai.onnx'}.{op_type}#{count}"] = (domain, op_type, inputs, keywords)


i32, i64 = np.int32, np.int64
X, PAIR = f(2, 3, 8), [f(2, 3), f(2, 3)]
IDS = i32([[0, 2, 1], [3, 0, 0]])

example("", "SimplifiedLayerNormalization", X, f(8))
example("", "Dropout", X, np.asarray(0.3, "f"), np.asarray(True), seed=1)
example("", "RoiAlign", f(1, 2, 5, 5), np.float32([[0.3, 0.6, 3, 4]]), i64([0]), sampling_ratio=2)
example("", "MaxRoiPool", f(1, 2, 5, 5), np.float32([[0, 1, 1, 3, 4]]), pooled_shape=[2, 2])
example("", "Loop", 3, True, X, body=lambda trip, going, x: (going, x * x * 0.5, x))
example("", "SequenceMap", PAIR, f(2, 3), body=lambda x, y: x * y)
example("", "Cast", X, to="DOUBLE")
example("", "CastLike", X, f(1))
example("", "EyeLike", f(2, 3))
example("", "Multinomial", f(2, 4), sample_size=3, seed=1.0)
example("", "RandomNormalLike", X, seed=1.0)
example("", "RandomUniformLike", X, seed=1.0)
example("", "IsInf", X)
example("", "IsNaN", X)
example("", "LayerNormalization", X, f(8), f(8))
example("", "MemcpyFromHost", X)
example("", "MemcpyToHost", X)
example("", "Mish", X)
example("", "Trilu", X, i64([1])[0, ...])
example("", "SequenceInsert", PAIR, f(2, 3), 1)
example("", "Where", X > 0, X, f(8))
example(
    "", "Scan", f(2, 8), X, num_scan_inputs=1, scan_input_axes=[1], body=lambda s, x: (s * x, s)
)
# Enough steps for torch's fused layers, and then sequences of unequal length.
for op_type, gates, more in (
    ("RNN", 1, {}),
    ("GRU", 3, {"linear_before_reset": 1}),
    ("LSTM", 4, {}),
):
    layer = (f(5, 2, 3), f(2, gates * 2, 3), f(2, gates * 2, 2), f(2, gates * 4))
    for lengths in (None, i32([5, 2])):
        example("", op_type, *layer, lengths, f(2, 2, 2), direction="bidirectional", **more)
example("", "Conv", f(1, 2, 5, 5), f(2, 1, 3, 3), f(2), group=2, pads=[1, 0, 0, 1])
example("", "ConvTranspose", f(1, 2, 3), f(2, 3, 4), f(3), strides=[2])

example(ML, "OneHotEncoder", np.float32([1.5, 2.5]), cats_int64s=[1, 2])
example(
    ML,
    "LabelEncoder",
    np.float64([0.5, 2]),
    keys_tensor=np.float64([1]),
    values_tensor=np.float64([2]),
    default_tensor=np.float64([3]),
)
example(ML, "Normalizer", f(2, 4), norm="L2")
example(
    ML,
    "LinearClassifier",
    f(2, 2),
    coefficients=[1, 2, 3, 1],
    intercepts=[0, 1],
    classlabels_ints=[7, 8],
    post_transform="SOFTMAX",
)
example(
    ML,
    "SVMRegressor",
    f(2, 2),
    kernel_type="RBF",
    kernel_params=[0.5, 0, 0],
    n_supports=2,
    support_vectors=[0, 1, 1, 0],
    coefficients=[1, -2],
    rho=[1],
)

example(MICROSOFT, "Gelu", X)
example(MICROSOFT, "QuickGelu", X)
example(MICROSOFT, "BiasGelu", X, f(8))
example(MICROSOFT, "FastGelu", X, f(8))
example(MICROSOFT, "FusedMatMul", X, f(4, 8), transB=1, alpha=0.5)
example(MICROSOFT, "FusedConv", X, f(2, 3, 3), f(2), f(2, 2, 6), activation="Tanh")
example(MICROSOFT, "SkipLayerNormalization", X, f(3, 8), f(8), f(8), f(8), epsilon=0.1)
example(MICROSOFT, "SkipLayerNormalization", X, f(2, 3, 8), f(8), f(8), f(8), outputs=4)
example(MICROSOFT, "SkipSimplifiedLayerNormalization", X, f(2, 3, 8), f(8), f(8))
example(MICROSOFT, "EmbedLayerNormalization", IDS, IDS % 2, f(4, 8), f(3, 8), f(2, 8), f(8), f(8))
example(MICROSOFT, "RotaryEmbedding", X, i64(IDS), f(4, 2), f(4, 2))
example(
    MICROSOFT, "Attention", X, f(8, 24) / 3, f(24), i32([3, 2]), None, f(2, 2, 3, 3), num_heads=2
)
example(
    MICROSOFT,
    "MultiHeadAttention",
    X,
    f(2, 3, 8),
    f(2, 3, 8),
    f(24),
    i32(IDS < 3),
    f(2, 2, 3, 3),
    num_heads=2,
)
example(
    MICROSOFT,
    "GroupQueryAttention",
    f(1, 1, 32),
    f(1, 1, 16),
    f(1, 1, 16),
    f(1, 1, 2, 16),
    f(1, 1, 2, 16),
    i32([2]),
    i32([3]),
    f(4, 8),
    f(4, 8),
    num_heads=2,
    kv_num_heads=1,
    do_rotary=1,
    outputs=3,
)
example(
    MICROSOFT,
    "MatMulNBits",
    f(2, 16),
    u8(3, 1, 8),
    f(3),
    None,
    None,
    f(3),
    K=16,
    N=3,
    bits=4,
    block_size=16,
)
example(
    MICROSOFT, "MatMulIntegerToFloat", u8(2, 4), u8(4, 3), f(1) / 99, f(3) / 99, u8(1), u8(3), f(3)
)
example(MICROSOFT, "DynamicQuantizeMatMul", X, u8(8, 3), f(3) / 99, u8(3), f(3))

example("", "Affine", X, alpha=0.5, beta=2.0)
example("", "Scale", X, scale=0.5)
example("", "ScaledTanh", X, alpha=2.0, beta=0.5)
example("", "ParametricSoftplus", X, alpha=2.0, beta=0.5)
example("", "ImageScaler", f(1, 2, 2, 2), scale=0.5, bias=[1.0, 2.0])
example("", "Crop", f(1, 2, 3, 4), border=[1, 0, 1, 1])
example("", "DynamicSlice", X, i64([1]), i64([3]), i64([2]))
example(MICROSOFT, "FusedGemm", f(2, 3), f(3, 4), f(4), activation="Tanh")
example(MICROSOFT, "Trilu", X, np.asarray(1))
example(MICROSOFT, "GridSample", f(1, 2, 3, 3), f(1, 2, 2, 2) / 2)
example(MICROSOFT, "CDist", f(3, 4), f(2, 4), metric="euclidean")
example(MICROSOFT, "Inverse", f(2, 3, 3) + 4 * np.eye(3, dtype="f"))
example(MICROSOFT, "MurmurHash3", IDS, positive=0)
example(MICROSOFT, "CausalConvWithState", X, f(3, 1, 2), f(3), f(2, 3, 1), activation="silu")
example(MICROSOFT, "GatedAdd", X, f(2, 3, 8), f(2, 3, 1))
example(MICROSOFT, "GatedRMSNorm", X, f(4), f(2, 3, 8))
example(MICROSOFT, "LinearAttentionGate", X, f(8), f(8), f(2, 3, 8), outputs=2)
example(
    MICROSOFT,
    "LinearAttention",
    *(f(1, 2, 2), f(1, 2, 2), f(1, 2, 4), f(1, 2, 2, 2), -abs(f(1, 2, 2)), f(1, 2, 2)),
    q_num_heads=1,
    kv_num_heads=2,
)
POSITIONS = i64([IDS, IDS % 2, IDS // 2])
example(MICROSOFT, "MRotaryEmbedding", X, POSITIONS, f(4, 4), f(4, 4), mrope_section=[2, 1, 1])
ROUTES = np.float32([[0, 1, 2], [2, 0, 1], [1, 2, 0]] * 2)
EXPERTS = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1}
example(MICROSOFT, "MoE", X, ROUTES, f(3, 4, 8) / 3, f(3, 4), f(3, 8, 2), f(3, 8), **EXPERTS)
example(
    MICROSOFT,
    "QMoE",
    *(X, ROUTES, u8(3, 4, 4), f(3, 4) / 16, f(3, 4), u8(3, 8, 1), f(3, 8) / 4),
    **EXPERTS,
)

STEP = np.asarray(0.25, "f"), np.asarray(3, "u1")
BYTES, IMAGE = u8(2, 3, 8), u8(1, 2, 4, 2)
example(MICROSOFT, "QuantizeLinear", X, *STEP)
example(MICROSOFT, "DequantizeLinear", BYTES, *STEP)
example(MICROSOFT, "QLinearAdd", BYTES // 2, *STEP, u8(8) // 2, *STEP, *STEP)
example(MICROSOFT, "QLinearMul", BYTES // 9, *STEP, u8(8) // 9, *STEP, *STEP)
example(MICROSOFT, "QLinearWhere", X > 0, BYTES, *STEP, u8(8), *STEP, *STEP)
example(MICROSOFT, "QLinearConcat", *STEP, BYTES, *STEP, u8(2, 1, 8), *STEP, axis=1)
for name in ("Sigmoid", "LeakyRelu", "Softmax", "GlobalAveragePool"):
    example(MICROSOFT, f"QLinear{name}", BYTES // 32, *STEP, *STEP)
example(MICROSOFT, "QLinearAveragePool", IMAGE, *STEP, *STEP, kernel_shape=[2, 2])
example(MICROSOFT, "NhwcMaxPool", IMAGE, kernel_shape=[2, 2])
example(
    MICROSOFT, "QLinearConv", IMAGE // 9, *STEP, u8(3, 2, 1, 2) // 9, *STEP, *STEP, channels_last=1
)
example(MICROSOFT, "QGemm", u8(2, 4), *STEP, u8(4, 3), *STEP, i32([1, 2, 3]))
example(MICROSOFT, "QAttention", BYTES // 64, u8(8, 12) // 64, f(12), STEP[0], STEP[0], num_heads=2)
example(
    MICROSOFT,
    "QEmbedLayerNormalization",
    *(IDS, IDS % 2, u8(4, 8), u8(3, 8), u8(2, 8), u8(8), u8(8), None),
    *[STEP[0]] * 5,
    *[STEP[1]] * 5,
)
example(
    MICROSOFT,
    "DynamicQuantizeLSTM",
    *(X, u8(1, 8, 8) // 64, u8(1, 2, 8) // 64, f(1, 16), None, None, None, None),
    *[x[None] for x in STEP] * 2,
)
example(MICROSOFT, "MatMulBnb4", X, u8(12), f(2), K=8, N=3, block_size=16, quant_type=1)
example(MICROSOFT, "GatherBlockQuantized", u8(4, 8), IDS, f(4, 1), block_size=16)

IMAGE = f(1, 3, 3, 4)
example(MICROSOFT, "BiasAdd", X, f(8), f(2, 3, 8))
example(MICROSOFT, "BiasSplitGelu", X, f(8))
example(MICROSOFT, "NhwcConv", IMAGE, f(2, 2, 2, 4), f(2))
example(MICROSOFT, "GroupNorm", IMAGE, f(4), f(4), groups=2, activation=1)
example(MICROSOFT, "SkipGroupNorm", IMAGE, f(4), f(4), f(1, 4), f(4), groups=2, activation=0)
example(MICROSOFT, "TransposeMatMul", X, f(4, 8), transB=1)
example(MICROSOFT, "ConvTransposeWithDynamicPads", X, f(3, 2, 3), i64([1, 0]), f(2))
example(
    MICROSOFT, "CropAndResize", IMAGE, np.float32([[0.1, 0.2, 0.8, 0.9]]), i32([0]), i32([2, 2])
)
example(
    MICROSOFT,
    "GatedDeltaNet",
    *(f(3, 1, 2), f(3, 1, 2), f(3, 2, 2), i32([0, 1, 3]), f(3, 2), f(3, 2), f(2, 2, 2, 2)),
    *(f(2), f(2)),
    gate_activation="softplus",
    qk_l2_norm=1,
)
example(
    MICROSOFT,
    "DecoderMaskedMultiHeadAttention",
    *(*f(3, 2, 1, 4), None, None, *f(2, 2, 1, 3, 4), i32([2]), i32([2]), IDS[None] % 2),
    num_heads=1,
    past_present_share_buffer=1,
)
example(
    MICROSOFT,
    "SparseAttention",
    *(*f(3, 1, 3, 4), *f(2, 1, 1, 4, 4), i32([[0, 1, 2]]), i32([[0, 1]]), i32([3]), i32([3])),
    num_heads=1,
    kv_num_heads=1,
    sparse_block_size=2,
)
