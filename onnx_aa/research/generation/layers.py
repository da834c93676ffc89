"""Recipes for products, normalisation, recurrent layers, optimisers, attention and experts."""

from __future__ import annotations

from math import ceil

import numpy as np
import onnx.parser
from onnx_ir import DataType

from onnx_aa.core.value_types import HALVES
from onnx_aa.kernels._kernel import MICROSOFT
from onnx_aa.research.generation.draw import Draw, draw_scales, recipe
from onnx_aa.research.generation.windows import causal_conv

_EQUATIONS = (
    *("ij->ji", "ii->i", "ii", "ij->", "i,i", "i,j->ij", "ij,jk", "kj,ji", "ij,ij->i"),
    *("bij, bjk -> bik", "...ij,...jk->...ik", "...i->...", "ij,jk,kl->il", "iij,jk->ik"),
)
_GEMM_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
}
_RECURRENT_ACTIVATIONS = {
    name.replace("ParametricSoftplus", "Affine"): keys
    for name, keys in _GEMM_ACTIVATIONS.items()
    if name != "Selu"
}


def product_shapes(d: Draw, min_rank: int = 1) -> tuple[list[int], list[int]]:
    (rows, inner, columns), batch = d.sizes(3, 0, 4), d.integers(d.integer(0, 2), 1, 3)
    d.cover(longest=np.argmax([rows, inner, columns]))
    a, b = [*d.broadcastable(batch), rows, inner], [*d.broadcastable(batch), inner, columns]
    a, b = ([inner] if min_rank == 1 and d.chance(0.2) else shape for shape in (a, b))
    return a, b


@recipe("MatMul")
@recipe("FusedMatMul", domain=MICROSOFT)
def matmul(d: Draw) -> None:
    for name, shape in zip("AB", product_shapes(d), strict=True):
        if d.op_type == "FusedMatMul" and len(shape) > 1 and d.chance():
            d.attributes[f"trans{name}"] = 1
            shape[-2:] = shape[-1], shape[-2]
        d.tensor(name, shape)
    d.mark("transposing beside a vector", d.attributes and 1 in map(np.ndim, d.inputs.values()))
    d.maybe(alpha=0.5)


@recipe("Gemm")
@recipe("FusedGemm", domain=MICROSOFT)
def gemm(d: Draw) -> None:
    rows, inner, columns = d.sizes(3, 0, 4)
    d.flags("transA transB broadcast")
    d.maybe(alpha=d.pick(2.0, -3.0 if d.type(0).is_signed() else 3.0), beta=d.pick(0.0, 2.0))
    d.tensors(
        A=[inner, rows] if d.get("transA") else [rows, inner],
        B=[columns, inner] if d.get("transB") else [inner, columns],
        C=[rows, columns] if d.get("broadcast") == 0 else d.broadcastable([rows, columns]),
    )
    if d.has("activation"):
        name = d.pick(*_GEMM_ACTIVATIONS)
        values = {f"activation_{key}": d.pick(0.25, 1.5) for key in _GEMM_ACTIVATIONS[name]}
        d.set(activation=name, **values)
        d.mark("a sum at the threshold", name == "ThresholdedRelu" and d.type(0) in HALVES)
    d.slack = 4


@recipe("GroupedMatMul")
def grouped_matmul(d: Draw) -> None:
    (inner, columns), rows = d.sizes(2), d.size()
    groups, selections = d.integers(2, 1, 4)
    d.flags("transB")
    matrix = [columns, inner] if d.get("transB") else [inner, columns]
    d.tensors(input=[rows, inner], weights=[groups, *matrix], bias=[groups, columns])
    d.tensor("group_indices", [rows, selections], 0, groups - 1)


@recipe("Einsum")
def einsum(d: Draw) -> None:
    equation = d.pick(*_EQUATIONS)
    sizes = {letter: [min(d.size(), 67)] for letter in "jiklb"} | {"*": d.shape(0, 2), " ": []}
    for index, term in enumerate(equation.replace("...", "*").split("->")[0].split(",")):
        d.tensor(index, [size for letter in term for size in sizes[letter]], -2, 2)
    d.set(equation=equation)
    d.mark_overflow(d.type(0), np.einsum(equation, *(x.astype(int) for x in d.inputs.values())))
    d.slack = 4


@recipe("Det")
def det(d: Draw) -> None:
    d.tensor(0, d.shape(0, 2) + [d.integer(1, 6)] * 2, -1, 1)


def _spread_out(d: Draw, shape: list[int]) -> None:
    """Give the first input a checkerboard of signs: a variance near 0 would magnify rounding."""
    x = d.tensor(0, shape, 0.5, 2)
    x[...] = x * (-1) ** np.indices(shape).sum(axis=0) + 0.5
    d.slack = 8


@recipe("BatchNormalization")
def batch_normalization(d: Draw) -> None:
    shape = [d.integer(2, 3), *d.shape(1, 3, empty=False)]
    _spread_out(d, shape)
    channels = shape[1:2]
    d.tensors(scale=channels, B=channels, mean=channels, input_mean=channels)
    d.tensors(0.5, 2, var=channels, input_var=channels)
    d.maybe(epsilon=0.01, momentum=0.75, consumed_inputs=[0, 0, 0, 1, 1])
    d.set(is_test=1)
    if d.has("training_mode") and d.chance(0.4):
        d.set(training_mode=1)
        d.outputs = 3


@recipe("InstanceNormalization GroupNormalization")
def group_normalization(d: Draw) -> None:
    image, groups, size = d.sizes(d.integer(1, 2), 2), d.integer(1, 3), d.size(1, 2)
    _spread_out(d, [d.integer(1, 2), groups * size, *image])
    is_by_group = d.has("num_groups") and d.version < 21
    channels = [groups if is_by_group else groups * size]
    d.tensors(scale=channels, B=channels, bias=channels)
    d.maybe(epsilon=0.01, num_groups=groups)
    d.precision = DataType.FLOAT


@recipe("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def layer_normalization(d: Draw) -> None:
    shape = [d.size(2), *d.shape(0, 2)][::-1]
    d.maybe(axis=d.integer(-len(shape), len(shape) - 1), epsilon=0.01)
    axis = d.get("axis")
    row = shape[-1 if axis is None else axis :]
    _spread_out(d, shape)
    d.type(1, [d.type(0)])
    d.tensors(Scale=d.pick(row, d.broadcastable(row)), scale=row, B=row)
    if d.op_type == "LayerNormalization":
        d.some_outputs()
    d.precision = DataType.FLOAT
    d.mark("the statistics of nothing", 0 in row)


@recipe("SkipLayerNormalization SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_normalization(d: Draw) -> None:
    shape = [d.size(2), *d.sizes(2)][::-1]
    _spread_out(d, shape)
    d.tensors(-0.1, 0.1, skip=d.pick(shape, shape[1:]), bias=shape[-1:])
    d.tensors(gamma=shape[-1:], beta=shape[-1:])
    d.maybe(epsilon=0.01)
    d.precision = DataType.FLOAT


@recipe("EmbedLayerNormalization", domain=MICROSOFT)
def embed_normalization(d: Draw) -> None:
    tokens, size = d.integers(2, 1, 3), d.size(6, 8)
    d.tensors(0, 2, input_ids=tokens, position_ids=tokens)
    d.tensors(word_embedding=[3, size], position_embedding=[3, size], gamma=[size], beta=[size])
    if d.chance():
        d.tensor("segment_ids", tokens, 0, 1)
        d.tensor("segment_embedding", [2, size])
    d.tensors(1, 1, mask=tokens)
    d.maybe(epsilon=0.01)
    d.outputs, d.precision = d.integer(2, 3), DataType.FLOAT


@recipe("MeanVarianceNormalization")
def mean_variance_normalization(d: Draw) -> None:
    _spread_out(d, [2, 2, *d.sizes(2, 2)])
    d.maybe(axes=d.axes(4))
    d.flags("across_channels normalize_variance")
    d.slack = 32


@recipe("GatedAdd GatedRMSNorm LinearAttentionGate", domain=MICROSOFT)
def gate(d: Draw) -> None:
    tokens, size = d.integers(2, 1, 3), d.size(2)
    shape = [*tokens, size * d.integer(1, 2)]
    d.tensor(0, shape)
    d.tensors(Y=shape, scale=[size], gate=shape if d.has("scale") else [*tokens, 1])
    d.tensors(dt_bias=shape[-1:], decay_scale=shape[-1:], b=shape)
    d.maybe(activation=d.pick("silu", "swish", "sigmoid"), epsilon=0.01)
    d.outputs += d.get("b") is not None


@recipe("CDist", domain=MICROSOFT)
def distances(d: Draw) -> None:
    features = d.size(1)
    d.tensors(A=[d.size(), features], B=[d.size(), features])
    d.set(metric=d.pick("sqeuclidean", "euclidean"))


@recipe("Inverse", domain=MICROSOFT)
def inverse(d: Draw) -> None:
    size = d.integer(1, 4)
    x = d.values(DataType.FLOAT, [*d.shape(0, 2), size, size], -1, 1)
    d.set(X=x + (size + 1) * np.eye(size))  # Far from singular.


@recipe("LRN")
def lrn(d: Draw) -> None:
    d.tensor(0, [d.size(1, 6), min(d.size(), 2), *d.sizes(2)])
    d.inputs[0] = d.inputs[0].swapaxes(0, 1).copy()
    d.maybe(size=d.integer(1, 5), alpha=0.5, beta=0.5, bias=2.0)


@recipe("RNN GRU LSTM")
def recurrent(d: Draw) -> None:
    hidden, features, batch = (min(size, 35) for size in d.sizes(3))
    steps, scale = d.integer(1, 4), min(1, 2 / max(hidden, features) ** 0.5)
    gates = {"RNN": 1, "GRU": 3}.get(d.op_type, 4) * hidden
    d.set(hidden_size=hidden, direction=d.pick("forward", "reverse", "bidirectional"))
    d.flags("layout linear_before_reset input_forget")
    ways = 2 if d.get("direction") == "bidirectional" else 1
    state = [batch, ways, hidden] if d.get("layout") else [ways, batch, hidden]
    d.tensor("X", [batch, steps, features] if d.get("layout") else [steps, batch, features])
    d.tensors(
        -scale, scale, W=[ways, gates, features], R=[ways, gates, hidden], B=[ways, 2 * gates]
    )
    d.tensors(-1, 1, initial_h=state, initial_c=state, P=[ways, 3 * hidden])
    d.set(output_sequence=1)
    d.outputs = len(d.signature.outputs)
    if d.chance():
        count = ways * {"RNN": 1, "GRU": 2}.get(d.op_type, 3)
        names = d.sample(list(_RECURRENT_ACTIVATIONS), count)
        d.set(activations=names)
        d.cover(**{name: name if name in names else None for name in _RECURRENT_ACTIVATIONS})
        for key, value in (("alpha", 0.375), ("beta", 0.625)):
            takers = sum(key in _RECURRENT_ACTIVATIONS[name] for name in names)
            d.set(**{f"activation_{key}": [value / (1 + i) for i in range(takers)] or None})
        is_coarse = d.type(0) in HALVES or d.focus.values == "ties" or d.has("W_scale")
        d.mark("a sum at the threshold", "ThresholdedRelu" in names and is_coarse)
    if d.chance(0.4):
        lengths = d.tensor("sequence_lens", [batch], 1, steps)
        d.skipped = int(lengths.min() < steps and d.chance(0.7))  # The last states are decided.
        d.cover(ragged=d.skipped)
        d.mark("outputs past sequence_lens", lengths.min() < steps and not d.skipped)
    if d.chance(0.2):
        d.set(clip=0.5)
        d.mark("whether clip bounds the cell state", d.has("initial_c"))
    d.mark("the text omits the transpose of R", d.has("output_sequence") and hidden > 1)


@recipe("Adagrad Adam Momentum", domain="ai.onnx.preview.training")
def optimizer(d: Draw) -> None:
    d.set(R=0.125, T=d.integer(0, 3))
    shapes = [d.shape(0, 2) for _ in range(d.integer(1, 2))]
    groups = 4 if d.op_type == "Adam" else 3
    for index, shape in enumerate(shapes * groups):
        is_squared = index >= len(shapes) * (groups - 1)
        d.tensor(2 + index, shape, 0.5 if is_squared else -2, 2)
    d.outputs = len(shapes) * (groups - 1)
    d.maybe(alpha=0.75, beta=0.5, norm_coefficient=0.25, norm_coefficient_post=0.125)
    d.maybe(decay_factor=0.5, epsilon=0.01, mode=d.pick("standard", "nesterov"))


def _heads(d: Draw) -> tuple[int, int]:
    """The numbers of query heads and of key heads."""
    shared = d.integer(1, 2)
    return shared * d.integer(1, 2), shared


@recipe("Attention")
@recipe("FlexAttention", domain="ai.onnx.preview")
def attention(d: Draw) -> None:
    batch, (queries, keys, size, value_size) = d.integer(1, 2), d.sizes(4)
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
    d.tensors(*(-1, 1) * d.focus.is_large, **shapes)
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
        mask = d.tensor("attn_mask", [*d.pick([], [batch, 1], [batch, heads]), queries, keys])
        if mask.dtype != bool:
            d.plant(mask, [-np.inf], 0.2)
    if d.chance(0.3):
        d.maybe(left_window_size=d.integer(0, 2), right_window_size=d.integer(0, 2))


@recipe("LinearAttention")
@recipe("LinearAttention", domain=MICROSOFT)
def linear_attention(d: Draw) -> None:
    batch, size, (steps, value_size) = *d.integers(2, 1, 3), d.sizes(2)
    steps = min(steps, 19)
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
    size, steps, (batch, heads) = 2 * d.size(2), d.size(1), d.integers(2, 1, 3)
    d.tensor(0, d.pick([batch, heads, steps, size], [batch, steps, heads * size]))
    d.set(num_heads=heads)
    d.maybe(rotary_embedding_dim=d.pick(2, size), interleaved=d.integer(0, 1))
    d.tensors(0, steps + 3, position_ids=[*[3] * d.has("mrope_section"), batch, steps])
    half = (d.get("rotary_embedding_dim") or size) // 2
    if d.operator.domain:
        section = np.diff([0, *sorted(d.integers(2, 0, half)), half]).tolist()
        d.maybe(scale=0.5, mrope_section=section, mrope_layout=d.integer(0, 1))
    cache = [batch, steps, half] if d.get("position_ids") is None else [steps + 4, half]
    d.tensors(-1, 1, cos_cache=cache, sin_cache=cache)


@recipe("Attention MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(d: Draw) -> None:
    (batch, heads), steps = d.integers(2, 1, 3), min(d.size(1), 67)
    width = heads * min(d.size(2), 9)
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
    length = min(d.size(1), 67)
    steps, past = d.pick((length, 0), (1, length))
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
            d.tensor(name, [length + 1, size // 2], -1, 1)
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
    tokens, count = [*d.integers(d.integer(0, 1), 1, 2), min(d.size(1), 35)], d.integer(1, 4)
    hidden, inner = d.pick((16, 32), (32, 16), (32, 32))
    routes = [int(np.prod(tokens)), count]
    d.tensors(-1, 1, input=[*tokens, hidden])
    d.set(router_probs=d.rng.uniform(size=routes).argsort() * 0.5)  # No two experts tie.
    d.set(
        k=d.integer(1, count),
        activation_type=d.pick("swiglu", d.pick("relu", "gelu", "silu", "identity")),
    )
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
