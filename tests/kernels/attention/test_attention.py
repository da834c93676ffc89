"""ONNX's attention operators and rotary embeddings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx_aa as aa
from tests.kernels.floats import assert_agrees, normal
from tests.oracles import reference
from tests.support import assert_matches

Q, K, V = normal(2, 4, 3, 2), normal(2, 2, 5, 2), normal(2, 2, 5, 2, seed=1)
SEEN = normal(3, 5) > -0.5
reaches = st.sampled_from([-1, 0, 2, 2**40])


def assert_matches_reference(backend, op_type, *inputs, **keywords):
    expected = reference(op_type, *inputs, **keywords)
    assert_matches(backend.run(op_type, *inputs, **keywords), expected, atol=1e-5)


@given(
    mask=st.sampled_from([None, SEEN, normal(4, 3, 5), SEEN[:, :4]]),
    cache=st.sampled_from(["none", "past", "external"]),
    is_causal=st.sampled_from([0, 1]),
    softcap=st.sampled_from([0.0, 1.5]),
    left_window_size=reaches,
    right_window_size=reaches,
)
def test_attention_combines_its_options(backend, mask, cache, **options):
    inputs = {
        "none": (K, V, mask),
        "past": (K[:, :, 2:], V[:, :, 2:], mask, K[:, :, :2], V[:, :, :2]),
        "external": (K, V, mask, None, None, np.array([2, 4])),
    }[cache]
    assert_matches_reference(backend, "Attention", Q, *inputs, opset=25, **options)


@pytest.mark.parametrize("is_boolean", [True, False])
def test_a_query_that_sees_no_key_gives_zeros(backend, is_boolean):
    seen = SEEN & np.array([[True], [False], [True]])
    mask = seen if is_boolean else np.where(seen, 0, -np.inf).astype(np.float32)
    assert_matches_reference(backend, "Attention", Q, K, V, mask, opset=24)
    assert not backend.run("Attention", Q, K, V, mask)[:, :, 1].any()


@pytest.mark.only("torch")
def test_the_guards_for_torch_2_4_give_the_same_result(library, monkeypatch):
    monkeypatch.setattr("onnx_aa_backends.torch.attention._IS_RECENT", False)
    seen = SEEN & np.array([[True], [False], [True]])
    for mask in (seen, np.where(seen, 0.5, -np.inf).astype(np.float32)):
        assert_matches_reference(library, "Attention", Q, K, V, mask, opset=24)


@pytest.mark.only("jax")
@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("mask", [None, SEEN, normal(4, 3, 5), normal(2, 1, 3, 5)])
def test_attention_head_by_head(library, monkeypatch, mask, is_causal):
    monkeypatch.setattr("onnx_aa_backends.jax.matmul._MOST_SCORES_AT_ONCE", 0)
    assert_matches_reference(library, "Attention", Q, K, V, mask, is_causal=is_causal, opset=24)


@pytest.mark.parametrize("is_causal", [0, 1])
def test_many_keys_without_a_mask(backend, is_causal):
    k, v = normal(2, 2, 2, 16, 2)
    assert_matches_reference(backend, "Attention", Q, k, v, is_causal=is_causal, opset=24)


def test_nan_in_a_query_reaches_its_row_alone(backend):
    q = Q.copy()
    q[0, 0, 1, 0] = np.nan
    for mask in (None, SEEN):
        assert_matches_reference(backend, "Attention", q, K, V, mask, opset=24)


def test_a_mask_of_one_key_broadcasts_at_opset_23_and_is_padded_since(backend):
    mask = np.ones((3, 1), dtype=bool)
    y = backend.run("Attention", Q, K, V, mask, opset=23)
    assert_matches(y, reference("Attention", Q, K, V, opset=23))
    y = backend.run("Attention", Q, K, V, mask, opset=24)
    assert_matches(y, np.broadcast_to(V[:, [0, 0, 1, 1], :1], Q.shape))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_empty_attention_gives_zeros(backend, batch, queries, keys):
    q, k = Q[:batch, :, :queries], K[:batch, :, :keys]
    assert_matches(backend.run("Attention", q, k, k, is_causal=1), np.zeros_like(q))


def test_masks_and_values_may_have_types_of_their_own(backend):
    mask = SEEN.astype(np.int32) * 3
    y, _, present = backend.run("Attention", Q, K, V.astype(np.float64), mask, outputs=3)
    assert_matches(y, reference("Attention", Q, K, V, mask.astype(np.float32), opset=24))
    assert_matches(present, V.astype(np.float64))


def test_a_negative_scale_is_a_factor_like_any_other(backend):
    y = backend.run("Attention", Q, K, V, scale=-0.5, is_causal=1)
    assert_matches(y, reference("Attention", -Q, K, V, scale=0.5, is_causal=1, opset=24))


@pytest.mark.x32
def test_an_external_cache_without_64_bits(library):
    options = {"opset": 25, "is_causal": 1, "left_window_size": 2**40}
    inputs = (Q, K, V, None, None, None, np.array([2, 4]))
    assert_matches_reference(library, "Attention", *inputs, **options)


def test_flex_attention_takes_python_callables(library):
    y = library.run(
        "FlexAttention",
        *(Q, K, V),
        domain="ai.onnx.preview",
        score_mod=lambda scores: scores * 2,
        prob_mod=lambda weights: -weights,
        scale=0.25,
    )
    assert_matches(y, -reference("Attention", Q, K, V, scale=0.5, opset=24))


@given(st.sampled_from([0, 1]), st.sampled_from([0, 2, 4]), st.booleans())
@pytest.mark.full_on_jax
def test_rotary_embedding(backend, interleaved, width, is_merged):
    x = normal(2, 3, 12) if is_merged else normal(2, 2, 3, 6)
    cos, sin = (normal(5, (width or 6) // 2, seed=seed) for seed in (0, 1))
    options = {"interleaved": interleaved, "rotary_embedding_dim": width, "num_heads": 2}
    ids = np.array([[0, 4, 1], [2, 2, 3]])
    assert_agrees(backend, "RotaryEmbedding", x, cos, sin, ids, opset=23, **options)


@given(
    rule=st.sampled_from(["linear", "gated", "delta", "gated_delta"]),
    heads=st.sampled_from([(2, 2, 0), (4, 2, 0), (2, 2, 4)]),
    length=st.sampled_from([3, 1, 0]),
    is_fine=st.booleans(),
)
@pytest.mark.full_on_jax
def test_linear_attention(backend, rule, heads, length, is_fine):
    options = dict(zip(["q_num_heads", "kv_num_heads", "v_num_heads"], heads, strict=True))
    states = heads[2] or heads[1]
    q, k, v = (normal(2, length, size) for size in (heads[0] * 3, heads[1] * 3, states * 2))
    decay = -np.abs(normal(2, length, states * (3 if is_fine else 1))) if "gated" in rule else None
    beta = normal(2, length, states if is_fine else 1) / 4 if "delta" in rule else None
    inputs = (q, k, v, normal(2, states, 3, 2), decay, beta)
    options |= {"update_rule": rule, "outputs": 3, "opset": 29}
    assert_matches_reference(backend, "LinearAttention", *inputs, **options)


MERGED, ANGLES = normal(2, 3, 4), normal(3, 1)
ONE_HEAD = {"q_num_heads": 1, "kv_num_heads": 1}


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "message"),
    [
        ("Attention", (MERGED,) * 3, {}, "number of its heads is not given"),
        ("Attention", (Q[:, :3], K, V), {}, "3 query heads cannot share 2"),
        ("Attention", (Q, K[:1], V[:1]), {}, '"key" has the shape'),
        ("Attention", (Q, K, V, normal(3, 6)), {}, "does not broadcast"),
        ("Attention", (Q, K, V, None, K), {}, "both or neither"),
        ("Attention", (Q, K, V, None, K, V, np.array([1, 1])), {}, "nonpad_kv_seqlen"),
        ("Attention", (Q, K, V), {"left_window_size": -2}, "window sizes are -2"),
        ("Attention", (Q, K, V), {"qk_matmul_output_mode": 4}, "mode is 4"),
        ("RotaryEmbedding", (Q, ANGLES, ANGLES, np.array([[0, 1, 3]])), {}, "index 3"),
        ("RotaryEmbedding", (Q, ANGLES, ANGLES), {"rotary_embedding_dim": 1}, "in pairs"),
        ("LinearAttention", (MERGED,) * 3, ONE_HEAD, 'needs "decay"'),
        ("LinearAttention", (MERGED,) * 3, {**ONE_HEAD, "update_rule": "x"}, "Choose one of"),
    ],
)
def test_refusals(library, op_type, inputs, options, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run(op_type, *inputs, **options)


def test_flex_attention_with_a_subgraph_takes_halves(library):
    model = """
        <ir_version: 10, opset_import: ["" : 21, "ai.onnx.preview" : 1]>
        g (float16[1,1,2,1] x) => (float16[1,1,2,1] y) {
            y = ai.onnx.preview.FlexAttention <score_mod =
                level (float[B,H,L,S] s) => (float[B,H,L,S] t) { t = Sub(s, s) }
            > (x, x, x)
        }
    """
    x = np.float16([1, 3]).reshape(1, 1, 2, 1)
    assert_matches(library.run_model(model, {"x": x}), [np.full_like(x, 2)])


@pytest.mark.parametrize("offset", [0, 24, 60, -60, 1e4])
def test_scores_far_from_zero_and_hidden_values_far_from_the_rest(library, offset):
    generator = np.random.default_rng(0)
    q, k, v = generator.standard_normal((3, 2, 3, 300, 8), np.float32)
    mask = np.full((300, 300), offset, np.float32)
    mask[:, -1], v[:, :, -1] = -np.inf, 1e35
    scores = q.astype(np.float64) @ k.mT / np.sqrt(8) + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = np.float32(weights / weights.sum(-1, keepdims=True) @ v)
    # A float32 score near the offset is only so exact.
    assert_matches(
        library.run("Attention", q, k, v, mask), expected, atol=1e-5 + 2e-7 * abs(offset)
    )
