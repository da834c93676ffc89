"""The operators that only onnxruntime defines, on generated cases and against onnxruntime."""

import tracemalloc
from functools import cache

import numpy as np
import onnx
import pytest
from onnxruntime.capi import _pybind_state as state
from scipy.spatial.distance import cdist

import onnx_aa as aa
from onnx_aa.dispatch import registry
from onnx_aa.research.operator_check import inputs_of
from scripts.differential.outside import on_onnxruntime, saturates
from tests.kernels.floats import normal
from tests.oracles import one_node_model, run_onnxruntime, runtime
from tests.support import assert_matches

MICROSOFT = {"domain": "com.microsoft", "opset": 1}
EARLY = [
    *("Affine", "Crop", "DynamicSlice", "ImageScaler", "LayerNormalization", "Scale", "ScaledTanh"),
    *("MeanVarianceNormalization", "ParametricSoftplus", "ThresholdedRelu"),
]
CONTRIBUTED = """
    CDist CausalConvWithState DequantizeLinear DynamicQuantizeLSTM FusedGemm GatedAdd GatedRMSNorm
    GatherBlockQuantized GridSample Inverse LinearAttention LinearAttentionGate MRotaryEmbedding
    MatMulBnb4 MoE MurmurHash3 NhwcMaxPool QAttention QEmbedLayerNormalization QGemm QLinearAdd
    QLinearAveragePool QLinearConcat QLinearConv QLinearGlobalAveragePool QLinearLeakyRelu
    QLinearMul QLinearSigmoid QLinearSoftmax QLinearWhere QMoE QuantizeLinear RotaryEmbedding
    Tokenizer Trilu ConvTransposeWithDynamicPads CropAndResize DecoderMaskedMultiHeadAttention
    BeamSearch GatedDeltaNet GreedySearch Range TransposeMatMul
"""
OPSETS = dict.fromkeys(EARLY, 8) | {f"com.microsoft.{name}": 1 for name in CONTRIBUTED.split()}


def onnxruntime_errs(case):
    """It ignores MatMulBnb4's transB, and dilations when it pads to keep a size."""
    given = {a.name: a for a in case.model.graph.node[0].attribute}
    is_reversed = "absmax" in inputs_of(case) and "transB" in given and not given["transB"].i
    return is_reversed or saturates(inputs_of(case)) or {"auto_pad", "dilations"} <= given.keys()


@cache
def answered(op, count):
    """So many cases of types that onnxruntime has a kernel for, each with its answer."""
    found = []
    for case in aa.testing.cases(op, OPSETS[op], seed=1, count=20 * count, hard=False):
        dtypes = {x.dtype.name for x in [*inputs_of(case).values(), *case.outputs]}
        if onnxruntime_errs(case) or "bfloat16" in dtypes:
            continue
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        try:
            found.append((case, on_onnxruntime(model, dict(case.feeds))))
        except (state.NotImplemented, state.InvalidGraph, NotImplementedError):
            continue
        if len(found) == count:
            return found
    raise AssertionError(f"onnxruntime answered only {len(found)} cases")


@pytest.mark.parametrize("op", OPSETS)
@pytest.mark.full_on_jax
def test_generated_cases_match_onnxruntime(backend, op, request):
    count = (20 if request.config.getoption("full") else 5) // (5 if backend.name == "jax" else 1)
    for case, expected in answered(op, count):
        results = backend.run_model(case.model, case.feeds)
        assert_matches(results, expected, case.rtol, case.atol)


def test_all_that_onnxruntime_adds_to_the_default_domain_has_a_kernel():
    on_cpu = {k.op_name for k in state.get_all_opkernel_def() if k.provider.startswith("CPU")}
    added = {
        (schema.name, schema.since_version)
        for schema in state.get_all_operator_schema()
        if not schema.domain and not onnx.defs.has(schema.name, schema.since_version)
    }
    wanted = {key for key in added if key[0] in on_cpu or key[0].startswith("Memcpy")}
    assert {name for name, _ in wanted} >= set(EARLY)
    for name, opset in wanted:
        assert registry.resolve(name, "", opset).is_built_in


def test_users_kernel_for_a_later_opset_leaves_an_early_operator_alone():
    x = np.float32([0.5, 2])
    with aa.register_kernel("ThresholdedRelu", lambda ctx, x, alpha: -x, since=10):
        assert_matches(aa.dispatch("ThresholdedRelu", x, opset=9), np.float32([0, 2]))
        assert_matches(aa.dispatch("ThresholdedRelu", x, opset=10), -x)


def test_processor_specific_nodes_name_the_remedy():
    with pytest.raises(aa.NoKernelError, match="ORT_ENABLE_EXTENDED"):
        aa.dispatch("ReorderInput", normal(1, 8, 2, 2), domain="com.microsoft.nchwc")


def test_omitted_zero_points_are_zero(backend):
    a, b, half = np.int8([-100, 3, 100]), np.int8([-100, 2, 100]), np.asarray(0.5, "f")
    y = backend.run("QLinearAdd", a, half, None, b, half, None, half, **MICROSOFT)
    assert_matches(y, np.int8([-128, 5, 127]))


def test_bnb4_multiplies_by_the_weight_itself_without_transb(backend):
    inputs = np.arange(3, 250, 31, dtype=np.uint8), np.float32([2])
    options = {"K": 5, "N": 3, "block_size": 16, "quant_type": 1, **MICROSOFT}
    transposed = runtime("MatMulBnb4", np.eye(5, dtype="f"), *inputs, **options)
    y = backend.run("MatMulBnb4", np.eye(3, dtype="f"), *inputs, transB=0, **options)
    assert_matches(y, transposed.T)


def test_quantised_table_is_unpacked_only_where_it_is_read():
    table, scales = np.full((2**15, 32), 0x9A, np.uint8), np.ones((2**15, 2), np.float32)
    tracemalloc.start()
    try:
        y = aa.dispatch("GatherBlockQuantized", table, [7], scales, block_size=32, **MICROSOFT)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_matches(y, np.tile(np.float32([2, 1]), (1, 32)))
    assert peak < table.nbytes / 2


@pytest.mark.parametrize("index", [3, -4])
def test_lookup_in_a_quantised_table_refuses_an_index_out_of_range(backend, index):
    table, scales = np.zeros((3, 16), np.uint8), np.ones((3, 1), np.float32)
    with pytest.raises(aa.InvalidArgumentError, match=f"index {index} is out of range"):
        backend.run(
            "GatherBlockQuantized", table, np.int64([index]), scales, block_size=32, **MICROSOFT
        )


@pytest.mark.x32
def test_distances_keep_their_digits_far_from_the_origin(backend):
    a = 1000 + normal(5, 3) / 8
    expected = cdist(a.astype(float), a[:4].astype(float)).astype(np.float32)
    y = backend.run("CDist", a, a[:4], metric="euclidean", **MICROSOFT)
    assert_matches(y, expected, atol=1e-4)


def test_distances_of_more_rows_than_one_pass_takes():
    a, b = normal(70, 256).astype(float), normal(256, 256, seed=1).astype(float)
    assert_matches(aa.dispatch("CDist", a, b, **MICROSOFT), cdist(a, b, "sqeuclidean"))


def test_singular_matrix_spoils_only_its_own_inverse(backend):
    y = backend.run("Inverse", np.float32([[[1, 1], [1, 1]], [[2, 0], [0, 4]]]), **MICROSOFT)
    assert_matches(y, np.float32([np.full((2, 2), np.nan), [[0.5, 0], [0, 0.25]]]))


@pytest.mark.x32
@pytest.mark.parametrize(
    "keys",
    [np.int64([0, -1, 77]), np.array(["", "abc", "abcd", "a longer text, 日本"], dtype=object)],
    ids=["int64", "string"],
)
def test_hash_needs_no_64_bit_types(backend, keys):
    model, feeds = one_node_model("MurmurHash3", keys, seed=3, positive=0, **MICROSOFT)
    assert_matches(backend.run_model(model, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Crop", [normal(1, 1, 2, 2)], {"border": [2, 0, 1, 0]}, "do not fit into an image"),
        ("ImageScaler", [normal(1, 3, 2, 2)], {"bias": [1.0]}, r"Give it the shape \[3\]"),
        ("FusedGemm", [normal(2, 2)] * 2, {"activation": "Mish"}, "Choose from: Elu"),
        ("QLinearConcat", [np.float32(1), *np.uint8([0, 1])], {"axis": 0}, "Give triples"),
        ("CDist", [normal(2, 2), normal(2, 3)], {}, r"Give it the shape \[rows, 2\]"),
        (
            "Tokenizer",
            [np.array(["a"], dtype=object)],
            {"mark": 0, "mincharnum": 1, "pad_value": "", "tokenexp": "(?=a)"},
            "RE2's syntax",
        ),
    ],
)
def test_bad_arguments_are_explained(op_type, inputs, attributes, message):
    domain = "" if op_type in EARLY else "com.microsoft"
    with pytest.raises(aa.InvalidArgumentError, match=message):
        aa.dispatch(op_type, *inputs, domain=domain, **attributes)


def test_causal_conv_takes_every_attribute_at_its_default(backend):
    defaults = dict.fromkeys(["state_length", "state_update_capacity", "input_channels"], 0)
    defaults |= {"input_channel_offset": 0, "state_channels_last": -1, "outputs": 2, **MICROSOFT}
    inputs = normal(1, 2, 5), normal(2, 1, 3)
    expected = runtime("CausalConvWithState", *inputs, **defaults)
    assert_matches(backend.run("CausalConvWithState", *inputs, **defaults), expected)


def test_crops_of_any_size_end_exactly_at_the_last_pixel(library):
    inputs = normal(1, 2, 7, 11), np.float32([[0.1, 0.3, 1, 1], [1, 1, 0, 0]]), np.int32([0, 0])
    for size in np.int32([[4, 7], [13, 14]]):
        expected = runtime("CropAndResize", *inputs, size, **MICROSOFT)
        assert_matches(
            library.run("CropAndResize", *inputs, size, **MICROSOFT), expected, atol=1e-5
        )


def test_every_attribute_of_onnxruntimes_schemas_is_known():
    """Its optimised files and .ort files spell out every default."""
    names = registry.operator_names("com.microsoft")
    for schema in state.get_all_operator_schema():
        if schema.domain == "com.microsoft" and schema.name in names:
            operator = registry.resolve(schema.name, schema.domain, 1)
            assert all(map(operator.attribute_parameter, schema.attributes)), schema.name
