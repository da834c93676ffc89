"""onnxruntime's attention operators, against onnxruntime."""

import numpy as np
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
        ({"k_quant_type": "PER_TENSOR"}, '"k_quant_type" is not supported'),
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


@pytest.mark.parametrize("option", ["do_rotary", "past_present_share_buffer"])
def test_options_that_are_not_implemented_are_refused_by_name(library, option):
    with pytest.raises(aa.InvalidArgumentError, match=f'"{option}" is not supported'):
        library.run("Attention", Q, normal(8, 24), num_heads=2, **{option: 1}, **MICROSOFT)
