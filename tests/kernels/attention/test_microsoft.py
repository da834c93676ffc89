"""onnxruntime's attention operators, against onnxruntime."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

import onnx_aa as aa
from tests.kernels.floats import assert_microsoft_agrees, int32, normal
from tests.oracles import one_node_model, run_onnxruntime, runtime
from tests.support import assert_matches

MICROSOFT = {"domain": "com.microsoft", "opset": 1}
Q, K, V = (normal(2, 3, 8, seed=seed) for seed in range(3))
PAST = normal(2, 2, 2, 2, 4)
MASKS = {
    "none": None,
    "lengths": int32(5, 2),
    "no keys": int32(0, 5),
    "ends and starts": int32(5, 4, 1, 3),
    "keys": int32([0, 0, 0, 1, 1], [1, 1, 1, 0, 0]),
    "pairs": (normal(2, 3, 5) > 0).astype(np.int32),
}


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_each_mask(backend, mask, unidirectional):
    inputs = (Q, normal(8, 24) / 3, normal(24), MASKS[mask], PAST)
    options = {"num_heads": 2, "unidirectional": unidirectional, "mask_filter_value": -3.0}
    assert_microsoft_agrees(backend, "Attention", *inputs, outputs=2, **options)


def test_attention_with_a_bias_and_narrower_values(backend):
    inputs = (Q, normal(8, 20) / 3, normal(20), int32(3, 1), None, normal(1, 2, 3, 3))
    options = {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 4], "scale": 0.25}
    assert_microsoft_agrees(backend, "Attention", *inputs, **options)


def test_attention_reads_the_corner_of_a_longest_mask(backend):
    # onnxruntime takes this form on GPUs only, so it gets the corner itself.
    mask, inputs = (normal(2, 1, 7, 7) > -1).astype(np.int32), (Q, normal(8, 24) / 3, normal(24))
    options = {"num_heads": 2, "outputs": 2, **MICROSOFT}
    expected = runtime("Attention", *inputs, mask[:, 0, 2:5, :5].copy(), PAST, **options)
    assert_matches(backend.run("Attention", *inputs, mask, PAST, **options), expected, atol=1e-5)


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", ["none", "lengths", "keys", "pairs"])
def test_multi_head_attention_with_a_past(backend, mask, unidirectional):
    inputs = (Q, K, V, normal(24), MASKS[mask], normal(2, 1, 3, 5), *PAST)
    options = {"num_heads": 2, "unidirectional": unidirectional, "mask_filter_value": -3.0}
    assert_microsoft_agrees(backend, "MultiHeadAttention", *inputs, outputs=3, **options)


def test_multi_head_attention_gives_its_scores(backend):
    inputs = (Q, K, V, None, MASKS["keys"], normal(2, 1, 3, 5), *PAST)
    model, feeds = one_node_model(
        "MultiHeadAttention", *inputs, num_heads=2, outputs=4, **MICROSOFT
    )
    model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT  # It cannot be inferred.
    assert_matches(backend.run_model(model, feeds), run_onnxruntime(model, feeds), atol=1e-5)


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.full_on_jax
def test_multi_head_cross_attention(backend, queries, is_cached):
    k, v = normal(2, 2, 2, 5, 4) if is_cached else normal(2, 2, 5, 8)
    inputs = (Q[:, :queries].copy(), k, v, normal(24))
    assert_microsoft_agrees(backend, "MultiHeadAttention", *inputs, num_heads=2, unidirectional=1)


def test_packed_inputs_mean_the_same_as_separate_ones(backend):
    # onnxruntime takes them on GPUs only.
    packed = np.stack([x.reshape(2, 3, 2, 4) for x in (Q, K, V)], axis=3)
    options = {"num_heads": 2, **MICROSOFT}
    expected = runtime("MultiHeadAttention", Q, K, V, normal(24), **options)
    for inputs in [(packed, None), (Q, packed[:, :, :, 1:])]:
        y = backend.run("MultiHeadAttention", *inputs, None, normal(24), **options)
        assert_matches(y, expected)


@pytest.mark.parametrize(
    ("shape", "ids", "pairs", "options"),
    [
        ((2, 3, 8), [2], 2, {}),
        ((2, 3, 8), [[0, 4, 1], [2, 2, 3]], 1, {"num_heads": 2, "rotary_embedding_dim": 2}),
        ((2, 2, 3, 4), [[0, 4, 1], [2, 2, 3]], 2, {"interleaved": 1}),
        ((1, 6, 8), [[0, 1, 2, 0, 1, 2]], 2, {"is_packed_batching": 1}),
    ],
)
@pytest.mark.full_on_jax
def test_rotary_embedding(backend, shape, ids, pairs, options):
    inputs = (normal(*shape), np.array(ids), *normal(2, 5, pairs))
    assert_microsoft_agrees(backend, "RotaryEmbedding", *inputs, **options)


GROUPED_INPUTS = [
    "query",
    "key",
    "value",
    "past_key",
    "past_value",
    "seqlens_k",
    "total_sequence_length",
    "cos_cache",
    "sin_cache",
    "position_ids",
    "attention_bias",
    "head_sink",
    "k_scale",
    "v_scale",
    "q_norm_weight",
    "k_norm_weight",
    "query_seqlens",
]
ROTARY = {"do_rotary": 1, "cos_cache": normal(8, 8), "sin_cache": normal(8, 8, seed=1)}
STEPS = {
    "prompt": {"queries": 3, "stored": 0, "totals": [3, 3]},
    "token": {"queries": 1, "stored": 4, "totals": [5, 3]},
    "token in a buffer": {"queries": 1, "stored": 7, "totals": [5, 3]},
    "second prompt": {"queries": 3, "stored": 2, "totals": [5]},
}


def grouped(queries, stored, totals, **options):
    """The inputs and keywords of GroupQueryAttention with 4 and 2 heads of 16."""
    batch = len(totals)
    past = normal(2, batch, 2, stored, 16) if stored else (None, None)
    given = [normal(batch, queries, 64), *normal(2, batch, queries, 32), *past]
    given += [int32(*totals) - 1, np.array(max(totals), np.int32)]
    arguments = dict(zip(GROUPED_INPUTS, given, strict=False)) | options
    inputs = [arguments.pop(name, None) for name in GROUPED_INPUTS]
    return inputs, {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **MICROSOFT, **arguments}


def assert_grouped_agrees(backend, lengths=None, **arguments):
    """Compares what is specified: the first `lengths` rows of output, and each cache's rows."""
    inputs, keywords = grouped(**arguments)
    actual = backend.run("GroupQueryAttention", *inputs, **keywords)
    expected = runtime("GroupQueryAttention", *inputs, **keywords)
    assert [x.shape for x in actual] == [x.shape for x in expected]
    for item, total in enumerate(arguments["totals"]):
        ends = (lengths and lengths[item], total, total, None)
        for one, other, end in zip(actual, expected, ends, strict=False):
            assert_matches(one[item, ..., :end, :], other[item, ..., :end, :], atol=1e-5)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"local_window_size": 2, "softcap": 1.5, "scale": 0.5, "smooth_softmax": 1},
        {**ROTARY, "rotary_interleaved": 1, "head_sink": normal(4)},
        {**ROTARY, "causal": 0},
    ],
    ids=["plain", "window", "sink", "bidirectional"],
)
@pytest.mark.full_on_jax
def test_group_query_attention(backend, step, options):
    assert_grouped_agrees(backend, **STEPS[step], **options)


@pytest.mark.parametrize("qk_output", [1, 2])
@pytest.mark.full_on_jax
def test_group_query_attention_gives_its_scores(backend, qk_output):
    options = {"attention_bias": normal(1, 4, 3, 5), "softcap": 1.5, "local_window_size": 3}
    step = STEPS["second prompt"]
    assert_grouped_agrees(backend, **step, **options, qk_output=qk_output, outputs=4)


@pytest.mark.parametrize(
    ("step", "ids"), [("token", [[7], [0]]), ("prompt", [[2, 5, 1], [0, 4, 4]])]
)
@pytest.mark.full_on_jax
def test_group_query_attention_with_packed_inputs_and_positions(backend, step, ids):
    packed = {"query": normal(2, len(ids[0]), 128), "key": None, "value": None}
    assert_grouped_agrees(backend, **STEPS[step], **packed, **ROTARY, position_ids=np.array(ids))


@pytest.mark.full_on_jax
def test_group_query_attention_with_padding(backend):
    assert_grouped_agrees(backend, [3, 2], queries=3, stored=0, totals=[3, 2], **ROTARY)
    chunk = {"queries": 3, "stored": 7, "totals": [5, 3], "query_seqlens": int32(2, 1)}
    assert_grouped_agrees(backend, [2, 1], **chunk, **ROTARY)


@pytest.mark.full_on_jax
def test_group_query_attention_without_new_keys_reads_the_cache(backend):
    nothing = normal(2, 0, 32)
    step = {"queries": 1, "stored": 5, "totals": [5, 3], "key": nothing, "value": nothing}
    assert_grouped_agrees(backend, **step, **ROTARY)


@pytest.mark.full_on_jax
def test_the_unused_part_of_a_cache_may_hold_anything(backend):
    past = normal(2, 2, 7, 16)
    past[0, :, 4:] = past[1, :, 2:] = np.nan
    assert_grouped_agrees(backend, **STEPS["token in a buffer"], past_key=past, past_value=past)


@pytest.mark.full_on_jax
def test_group_query_attention_normalizes_heads_before_rotating_them(backend):
    # onnxruntime does this on GPUs only, so it gets heads that are normalised already.
    def normalized(x, weight, epsilon):
        heads = x.reshape(2, 3, -1, 16)
        return runtime("RMSNormalization", heads, weight, epsilon=epsilon, opset=23).reshape(
            x.shape
        )

    q_weight, k_weight = normal(2, 16)
    norms = {"q_norm_weight": q_weight, "k_norm_weight": k_weight, "k_norm_epsilon": 0.5}
    inputs, keywords = grouped(**STEPS["prompt"], **ROTARY, **norms)
    actual = backend.run("GroupQueryAttention", *inputs, **keywords)
    q, k = normalized(inputs[0], q_weight, 1e-6), normalized(inputs[1], k_weight, 0.5)
    inputs, keywords = grouped(**STEPS["prompt"], **ROTARY, query=q, key=k)
    assert_matches(actual, runtime("GroupQueryAttention", *inputs, **keywords), atol=1e-5)


@pytest.mark.x32
def test_group_query_attention_without_64_bits(library):
    assert_grouped_agrees(library, **STEPS["token"], **ROTARY)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sliding_window_cache": 1}, "Give a positive window, and a cache of a fixed length"),
        ({"k_quant_type": "PER_TENSOR"}, "give int8 or float8e4m3fn with 8 bits"),
        (
            dict.fromkeys(["past_key", "past_value"], np.zeros((2, 2, 4, 16), np.int8)),
            "quantised cache",
        ),
        ({"totals": [9, 3]}, "total_sequence_length is 9"),
        ({"seqlens_k": int32(5, 2)}, "index 5 is out of range"),
        ({"do_rotary": 1}, 'needs "cos_cache"'),
        ({"q_norm_weight": normal(16)}, "both or neither"),
        ({"causal": 0, "local_window_size": 2}, "local_window_size is 2"),
    ],
)
@pytest.mark.full_on_jax
def test_group_query_attention_refusals(library, options, message):
    inputs, keywords = grouped(**STEPS["token"] | options)
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run("GroupQueryAttention", *inputs, **keywords)


def test_an_option_that_is_not_implemented_is_refused_by_name(library):
    with pytest.raises(aa.InvalidArgumentError, match='"do_rotary" is not supported'):
        library.run("Attention", Q, normal(8, 24), num_heads=2, do_rotary=1, **MICROSOFT)


CODES = {8: (np.int8, 16), 4: (np.uint8, 8)}


def quantized(bits, mode, stored, totals, **options):
    """`grouped`'s options for a cache of random codes."""
    dtype, size = CODES[bits]
    shape = (2, len(totals), 2, stored, size)
    past = np.random.default_rng(0).integers(256, size=shape).astype(dtype)
    scales = (1 + np.abs(normal(2, 32 if mode == "PER_CHANNEL" else 1))) / 2 ** (bits - 1)
    return {
        "stored": stored,
        "totals": totals,
        "past_key": past[0],
        "past_value": past[1],
        "k_scale": scales[0],
        "v_scale": scales[1],
        "kv_cache_bit_width": bits,
        "k_quant_type": mode,
        "v_quant_type": mode,
        **options,
    }


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("bits", "mode"), [(8, "PER_TENSOR"), (8, "PER_CHANNEL"), (4, "PER_CHANNEL")]
)
@pytest.mark.full_on_jax
def test_group_query_attention_with_a_quantized_cache(backend, step, bits, mode):
    assert_grouped_agrees(backend, **quantized(bits, mode, **STEPS[step], **ROTARY))


@pytest.mark.full_on_jax
def test_quantized_cache_slides(backend):
    sliding = {"sliding_window_cache": 1, "local_window_size": 3}
    inputs, keywords = grouped(**quantized(8, "PER_TENSOR", 3, [6, 4], queries=1, **sliding))
    expected = runtime("GroupQueryAttention", *inputs, **keywords)
    assert_matches(backend.run("GroupQueryAttention", *inputs, **keywords), expected, atol=1e-5)


@pytest.mark.full_on_jax
def test_float8_cache_holds_rounded_rows(library):
    # onnxruntime has it only for CUDA, so it gets floats that are rounded already.
    def rounded(x):
        return np.clip(x * 256, -448, 448).astype(ml_dtypes.float8_e4m3fn)

    past, new, step = rounded(normal(2, 2, 4, 16)), normal(2, 1, 32), STEPS["token"]
    given = {"past_key": past, "past_value": past, "key": new, "value": new}
    scales = dict.fromkeys(["k_scale", "v_scale"], np.float32([1 / 256]))
    inputs, keywords = grouped(**quantized(8, "PER_TENSOR", **step, **given, **scales))
    y, keys, _ = library.run("GroupQueryAttention", *inputs, **keywords)
    given |= {"key": rounded(new), "value": rounded(new)}
    inputs, keywords = grouped(**step, **{n: x.astype("f") / 256 for n, x in given.items()})
    expected = runtime("GroupQueryAttention", *inputs, **keywords)
    assert_matches(y, expected[0], atol=1e-5)
    assert_matches(keys[0], rounded(expected[1][0]))


def sparse_layouts(blocks):
    dense = np.tril((normal(2, blocks, blocks) > 0) | np.eye(blocks, dtype=bool))
    rows = np.pad(dense.sum(2).cumsum(1), [(0, 0), (1, 0)]).astype(np.int32)
    columns = np.full((2, rows.max()), -1, np.int32)
    for own, layout in zip(columns, dense, strict=True):
        own[: layout.sum()] = layout.nonzero()[1]
    return rows, columns


def sparse_on_onnxruntime(*inputs, **options):
    """It insists on writing into the past."""
    model, feeds = one_node_model("SparseAttention", *inputs, **options)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    values = {n: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for n, x in feeds.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize(("queries", "totals"), [(70, [70, 70]), (1, [70, 37])])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.full_on_jax
def test_sparse_attention(backend, queries, totals, is_packed):
    """onnxruntime gets each item alone: beside a longer one, it misreads the item's weights."""
    qkv = normal(2, queries, 64), *normal(2, 2, queries, 32)
    qkv = (np.concatenate(qkv, axis=2), None, None) if is_packed else qkv
    options = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16, "do_rotary": 1}
    options |= {"outputs": 3, **MICROSOFT}

    def inputs(items):
        tokens = [x if x is None else x[items] for x in (*qkv, *normal(2, 2, 2, 96, 16))]
        lengths = np.array(max(totals[items]), np.int32), int32(*totals[items])
        return *tokens, *sparse_layouts(6), *lengths, *normal(2, 96, 8)

    actual = backend.run("SparseAttention", *inputs(slice(2)), **options)
    for item, total in enumerate(totals):
        expected = sparse_on_onnxruntime(*inputs(slice(item, item + 1)), **options)
        for one, other in zip(actual, expected, strict=True):
            assert_matches(one[item, ..., :total, :], other[0, ..., :total, :], atol=1e-5)


TOKEN = tuple(normal(3, 4, 1, 8))
BUFFERS = tuple(normal(2, 4, 2, 6, 4))
BEAMS = (normal(2, 2, 6) > 0).astype(np.int32)


@pytest.mark.parametrize("filled", [0, 3, 5])
@pytest.mark.full_on_jax
def test_multi_head_attention_with_a_buffer_and_beams(backend, filled):
    inputs = (*TOKEN, normal(24), None, None, *BUFFERS, int32(filled), BEAMS)
    assert_microsoft_agrees(backend, "MultiHeadAttention", *inputs, num_heads=2, outputs=3)


@pytest.mark.full_on_jax
def test_a_prompt_in_a_buffer_means_the_same_as_after_a_past(backend):
    options = {"num_heads": 2, "unidirectional": 1, "outputs": 3, **MICROSOFT}
    y, keys, _ = runtime("MultiHeadAttention", Q, K, V, None, None, None, *PAST, **options)
    room = [(0, 0), (0, 0), (0, 0), (0, 5), (0, 0)]
    inputs = (Q, K, V, None, None, None, *np.pad(PAST, room, constant_values=np.nan), int32(2))
    actual = backend.run("MultiHeadAttention", *inputs, **options)
    assert_matches([actual[0], actual[1][:, :, :5]], [y, keys], atol=1e-5)


@pytest.mark.full_on_jax
def test_attention_with_a_buffer_means_the_same_as_with_a_past(backend):
    inputs, options = (Q, normal(8, 24) / 3, normal(24), None), {"num_heads": 2, "outputs": 2}
    y, present = runtime("Attention", *inputs, PAST, **options, **MICROSOFT)
    room = [(0, 0), (0, 0), (0, 0), (0, 2), (0, 0)]
    buffer = (np.pad(PAST, np.multiply(room, 2.5).astype(int)), None, int32(2))
    options |= {"past_present_share_buffer": 1, **MICROSOFT}
    actual = backend.run("Attention", *inputs, *buffer, **options)
    assert_matches(actual, (y, np.pad(present, room)), atol=1e-5)


@pytest.mark.parametrize("has_beams", [False, True])
@pytest.mark.full_on_jax
def test_decoder_masked_self_attention(backend, has_beams):
    beams = (int32(2), BEAMS) if has_beams else (None, None)
    mask = (normal(4, 4) > -0.5).astype(np.int32)
    rest = (mask, normal(1, 2, 1, 4), *BUFFERS, int32(3), *beams, normal(24))
    options = {"num_heads": 2, "past_present_share_buffer": 1, "outputs": 3, **MICROSOFT}
    expected = runtime("DecoderMaskedMultiHeadAttention", *TOKEN, *rest, **options)
    for inputs in (TOKEN, (np.concatenate(TOKEN, axis=2), None, None)):
        actual = backend.run("DecoderMaskedMultiHeadAttention", *inputs, *rest, **options)
        assert_matches(actual, expected, atol=1e-5)


@pytest.mark.full_on_jax
def test_decoder_masked_cross_attention_gives_its_scores(backend):
    inputs = (TOKEN[0], *BUFFERS, *[None] * 7, normal(24))
    options = {"num_heads": 2, "output_qk": 1, **MICROSOFT}
    model, feeds = one_node_model("DecoderMaskedMultiHeadAttention", *inputs, outputs=4, **options)
    model.graph.node[0].output[1:3] = ["", ""]
    del model.graph.output[1:3]
    model.graph.output[1].type.tensor_type.elem_type = TensorProto.FLOAT
    assert_matches(backend.run_model(model, feeds), run_onnxruntime(model, feeds), atol=1e-5)


@pytest.mark.parametrize(
    ("filled", "beams", "message"),
    [
        (6, BEAMS, "past_sequence_length is 6"),
        (-1, BEAMS, "past_sequence_length is -1"),
        (3, BEAMS + 1, '"cache_indirection" holds'),
        (3, BEAMS[:1], r"Give it the shape \[2, 2, 6\]"),
    ],
)
@pytest.mark.full_on_jax
def test_buffer_refusals(library, filled, beams, message):
    inputs = (*TOKEN, None, None, None, *BUFFERS, int32(filled), beams)
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run("MultiHeadAttention", *inputs, num_heads=2, **MICROSOFT)
