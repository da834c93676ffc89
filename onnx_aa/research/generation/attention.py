"""Recipes for attention, rotary embeddings and mixtures of experts."""

from __future__ import annotations

from math import ceil

import numpy as np
import onnx.parser
from onnx_ir import DataType

from onnx_aa.kernels._kernel import MICROSOFT
from onnx_aa.research.generation.draw import Draw, recipe
from onnx_aa.research.generation.quantized import draw_scales
from onnx_aa.research.generation.windows import causal_conv


def _heads(d: Draw) -> tuple[int, int]:
    """The numbers of query heads and of key heads."""
    shared = d.integer(1, 2)
    return shared * d.integer(1, 2), shared


@recipe("Attention")
@recipe("FlexAttention", domain="ai.onnx.preview")
def attention(d: Draw) -> None:
    batch, queries, keys, size, value_size = d.integers(5, 1, 3)
    heads, shared = _heads(d)
    d.type("V", [d.type("Q")])
    shapes = {
        "Q": [batch, heads, queries, size],
        "K": [batch, shared, keys, size],
        "V": [batch, shared, keys, value_size],
    }
    if d.has("q_num_heads") and d.chance():
        shapes = {name: [b, length, h * s] for name, (b, h, length, s) in shapes.items()}
        d.set(q_num_heads=heads, kv_num_heads=shared)
    d.tensors(**shapes)
    d.maybe(scale=0.25, softcap=d.pick(0.0, 2.0), is_causal=d.integer(0, 1))
    d.precision = DataType.FLOAT
    if d.op_type == "FlexAttention":
        scores = "double" if d.type("Q") == DataType.DOUBLE else "float"
        text = f"modify ({scores}[B,H,L,S] x) => ({scores}[B,H,L,S] y) {{ y = Tanh(x) }}"
        d.maybe(score_mod=onnx.parser.parse_graph(text), prob_mod=onnx.parser.parse_graph(text))
        return
    if d.chance(0.4):
        past = d.integer(1, 2)
        d.tensor("past_key", [batch, shared, past, size])
        d.tensor("past_value", [batch, shared, past, value_size])
        keys, d.outputs = keys + past, d.integer(3, 4)
        d.maybe(qk_matmul_output_mode=d.integer(0, 3))
    elif d.has("nonpad_kv_seqlen") and queries <= keys and d.chance(0.4):
        d.tensor("nonpad_kv_seqlen", [batch], queries, keys)
    if d.chance():
        d.type("attn_mask", [d.pick(d.type("Q"), DataType.BOOL)])
        d.tensor("attn_mask", [*d.pick([], [batch, 1], [batch, heads]), queries, keys])
    if d.chance(0.3):
        d.maybe(left_window_size=d.integer(0, 2), right_window_size=d.integer(0, 2))


@recipe("LinearAttention")
@recipe("LinearAttention", domain=MICROSOFT)
def linear_attention(d: Draw) -> None:
    batch, steps, size, value_size = d.integers(4, 1, 3)
    heads, shared = _heads(d)
    if d.operator.domain:  # onnxruntime's kernels have one type for both.
        d.type("past_state", [d.type("query")])
    key_heads = shared
    if d.operator.domain and d.chance():
        heads, key_heads = d.pick(1, heads), 1
    rule = d.pick("linear", "gated", "delta", "gated_delta")
    d.maybe(q_num_heads=heads, kv_num_heads=shared, scale=0.5, chunk_size=2)
    d.set(update_rule=rule)
    d.tensors(-1, 1, query=[batch, steps, heads * size], key=[batch, steps, key_heads * size])
    d.tensors(value=[batch, steps, shared * value_size])
    d.tensors(past_state=[batch, shared, size, value_size])
    if "gated" in rule:
        d.tensor("decay", [batch, steps, shared * d.pick(1, size)], -1, 0)
    if "delta" in rule:
        d.tensor("beta", [batch, steps, d.pick(1, shared)], 0, 1)
    d.some_outputs()


@recipe("RotaryEmbedding")
@recipe("RotaryEmbedding MRotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(d: Draw) -> None:
    batch, steps, heads = d.integers(3, 1, 3)
    size = d.pick(4, 8)
    d.tensor(0, d.pick([batch, heads, steps, size], [batch, steps, heads * size]))
    d.set(num_heads=heads)
    d.maybe(rotary_embedding_dim=d.pick(2, size), interleaved=d.integer(0, 1))
    d.tensors(0, 4, position_ids=[*[3] * d.has("mrope_section"), batch, steps])
    half = (d.get("rotary_embedding_dim") or size) // 2
    if d.operator.domain:
        section = np.diff([0, *sorted(d.integers(2, 0, half)), half]).tolist()
        d.maybe(scale=0.5, mrope_section=section, mrope_layout=d.integer(0, 1))
    cache = [batch, steps, half] if d.get("position_ids") is None else [5, half]
    d.tensors(-1, 1, cos_cache=cache, sin_cache=cache)


@recipe("Attention MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(d: Draw) -> None:
    batch, steps, heads = d.integers(3, 1, 3)
    width = heads * d.pick(2, 4)
    tokens = [batch, steps, width]
    for name in ("input", "query", "key", "value"):
        if d.has(name):
            d.tensor(name, tokens, -1, 1)
    d.tensor("bias", [3 * width], -1, 1)
    d.tensors(-1, 1, weights=[width, 3 * width], attention_bias=[batch, heads, steps, steps])
    d.tensors(1, steps, mask_index=[batch], key_padding_mask=[batch])
    d.maybe(num_heads=heads, scale=0.25, unidirectional=d.integer(0, 1))
    d.precision = DataType.FLOAT


@recipe("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(d: Draw) -> None:
    batch, size = d.integer(1, 2), 16
    heads, shared = _heads(d)
    steps, past = d.pick((d.integer(1, 3), 0), (1, d.integer(1, 3)))
    d.tensor("query", [batch, steps, heads * size], -1, 1)
    for name in ("key", "value"):
        d.tensor(name, [batch, steps, shared * size], -1, 1)
        if past:
            cache = d.values(d.type("query"), [batch, shared, past, size], -1, 1)
            d.inputs[d.position(f"past_{name}")] = cache
    d.set(seqlens_k=np.full(batch, past + steps - 1), total_sequence_length=past + steps)
    d.maybe(num_heads=heads, kv_num_heads=shared, scale=0.5, softcap=2.0, local_window_size=2)
    if d.chance():
        d.set(do_rotary=1, rotary_interleaved=d.integer(0, 1))
        for name in ("cos_cache", "sin_cache"):
            d.tensor(name, [4, size // 2], -1, 1)
    d.outputs, d.precision = 3, DataType.FLOAT
    if past and d.chance(0.3):  # A cache as long as the window is full, so no row is left open.
        d.set(sliding_window_cache=1, local_window_size=past)


@recipe("CausalConvWithState", domain=MICROSOFT)
def microsoft_causal_conv(d: Draw) -> None:
    causal_conv(d)
    if d.chance():
        given = {name: d.get(name) for name in ("input", "past_state")}
        d.set(**{name: x.swapaxes(1, 2) for name, x in given.items() if x is not None})
        d.set(channels_last=1)


@recipe("MoE QMoE", domain=MICROSOFT)
def mixture_of_experts(d: Draw) -> None:
    tokens, count = d.shape(1, 2, empty=False), d.integer(1, 4)
    hidden, inner = d.pick((16, 32), (32, 16), (32, 32))
    routes = [int(np.prod(tokens)), count]
    d.tensors(-1, 1, input=[*tokens, hidden], router_probs=routes)
    d.set(k=d.integer(1, count), activation_type=d.pick("swiglu", d.pick("relu", "gelu", "silu")))
    d.flags("normalize_routing_weights")
    is_gated = d.get("activation_type") == "swiglu"
    if is_gated:
        d.set(swiglu_fusion=1)
        d.maybe(activation_alpha=1.75, activation_beta=1.0, swiglu_limit=0.5)
    if d.op_type == "QMoE":
        d.maybe(expert_weight_bits=d.pick(4, 8), block_size=16)
        d.tensors(0.25, 1, router_weights=routes)
    for name, shape in {"fc1": (inner * (1 + is_gated), hidden), "fc2": (hidden, inner)}.items():
        d.tensors(-1, 1, **{f"{name}_experts_bias": [count, shape[0]]})
        if d.op_type == "MoE":
            d.tensor(f"{name}_experts_weights", [count, *shape], -0.5, 0.5)
        else:
            _packed_weights(d, name, count, *shape)
    d.precision, d.slack = DataType.FLOAT, 8
    is_rounded = d.get("expert_weight_bits") == 8 and d.get("block_size")
    d.mark("whether activations are rounded to bytes", is_rounded)


def _packed_weights(d: Draw, name: str, count: int, outputs: int, inputs: int) -> None:
    bits, block = d.get("expert_weight_bits") or 4, d.get("block_size")
    grid = [count, outputs, inputs // block] if block else [count, outputs]
    d.tensor(f"{name}_experts_weights", [count, outputs, inputs * bits // 8], 0, 255)
    d.type(f"{name}_scales", [d.type(0)])
    draw_scales(d, f"{name}_scales", grid, -bits - 3)
    d.tensors(0, 255, **{f"{name}_zero_points": [*grid[:-1], ceil(grid[-1] * bits / 8)]})
