"""The layers that onnxruntime's dynamic quantiser writes: attention, embeddings and LSTM."""

from __future__ import annotations

from typing import Unpack

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._checks import as_scalar, check_shape, check_together
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import FUSED, contrib, kernel
from onnx_aa.kernels.attention._heads import positions, refuse_options
from onnx_aa.kernels.attention.multi_head import self_attention
from onnx_aa.kernels.nn.recurrent import RecurrentAttributes, lstm
from onnx_aa.kernels.quantized.matmul import matmul_integer_to_float
from onnx_aa.kernels.quantized.quantization import BYTES, dequantized
from onnx_aa.primitives.quantization import centered


@contrib(
    "QAttention",
    "input: T1, weight: T2, bias: T3, input_scale: T3, weight_scale: T3, "
    "mask_index?: int32, input_zero_point?: T1, weight_zero_point?: T2, past?: T3 "
    "-> output: T3, present?: T3",
    {"T1": BYTES, "T2": BYTES, "T3": (DataType.FLOAT, DataType.FLOAT16)},
    exact_types=True,
)
def quantized_attention(
    ctx: Context,
    input: Array,
    weight: Array,
    bias: Array,
    input_scale: Array,
    weight_scale: Array,
    mask_index: Array | None,
    input_zero_point: Array | None,
    weight_zero_point: Array | None,
    past: Array | None,
    num_heads: int,
    unidirectional: bool = False,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: bool = False,
    past_present_share_buffer: bool = False,
) -> tuple[Array, Array | None]:
    """onnxruntime's Attention, whose projection is MatMulIntegerToFloat of `input` and `weight`."""
    refuse_options(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    check_shape("input", input, ("batch", "length", "hidden"))
    check_shape("weight", weight, (input.shape[2], "hidden"))
    scales = as_scalar(ctx, "input_scale", input_scale), weight_scale
    zero_points = as_scalar(ctx, "input_zero_point", input_zero_point), weight_zero_point
    projected = matmul_integer_to_float(ctx, input, weight, *scales, *zero_points, bias)
    options = (num_heads, (), unidirectional, scale, mask_filter_value)
    return self_attention(ctx, projected, mask_index, past, None, *options)


@contrib(
    "QEmbedLayerNormalization",
    "input_ids: int32, segment_ids?: int32, word_embedding_quant: T, "
    "position_embedding_quant: T, segment_embedding?: T, gamma_quant: T, beta_quant: T, "
    "mask?: int32, word_embedding_scale: float, position_embedding_scale: float, "
    "segment_embedding_scale?: float, gamma_scale: float, beta_scale: float, "
    "word_embedding_zero_point: T, position_embedding_zero_point: T, "
    "segment_embedding_zero_point?: T, gamma_zero_point: T, beta_zero_point: T "
    "-> layernorm_out: float, mask_index_out?: int32",
    {"T": BYTES},
    exact_types=True,
)
def quantized_embed_layer_normalization(
    ctx: Context,
    input_ids: Array,
    segment_ids: Array | None,
    word_embedding_quant: Array,
    position_embedding_quant: Array,
    segment_embedding: Array | None,
    gamma_quant: Array,
    beta_quant: Array,
    mask: Array | None,
    word_embedding_scale: Array,
    position_embedding_scale: Array,
    segment_embedding_scale: Array | None,
    gamma_scale: Array,
    beta_scale: Array,
    word_embedding_zero_point: Array,
    position_embedding_zero_point: Array,
    segment_embedding_zero_point: Array | None,
    gamma_zero_point: Array,
    beta_zero_point: Array,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # The quantiser copies it from EmbedLayerNormalization.
) -> tuple[Array, Array]:
    """LayerNormalization of the sum of each token's word, position and segment embeddings.

    The tables, gamma and beta are dequantised first. The second output counts the ones in each
    row of `mask`.
    """
    xp = ctx.xp
    check_shape("input_ids", input_ids, ("batch", "length"))
    check_shape("segment_ids", segment_ids, input_ids.shape)
    check_shape("mask", mask, input_ids.shape)
    check_shape("gamma_quant", gamma_quant, ("hidden",))
    check_shape("beta_quant", beta_quant, gamma_quant.shape)
    check_together(segment_ids=segment_ids, segment_embedding=segment_embedding)
    check_together(segment_ids=segment_ids, segment_embedding_scale=segment_embedding_scale)

    def look_up(name: str, ids: Array, table: Array, scale: Array, zero_point: Array) -> Array:
        check_shape(name, table, ("rows", gamma_quant.shape[0]))
        ids = checked_indices(ctx, ids, table.shape[0], negative=False)
        return dequantized(ctx, name, ctx.primitives.take(table, ids, axis=0), scale, zero_point)

    words = word_embedding_quant, word_embedding_scale, word_embedding_zero_point
    places = position_embedding_quant, position_embedding_scale, position_embedding_zero_point
    segments = segment_embedding, segment_embedding_scale, segment_embedding_zero_point
    total = look_up("word_embedding", input_ids, *words)
    total = total + look_up("position_embedding", positions(ctx, input_ids.shape[1]), *places)
    if segment_ids is not None:
        total = total + look_up("segment_embedding", segment_ids, *segments)
    gamma = dequantized(ctx, "gamma", gamma_quant, gamma_scale, gamma_zero_point)
    beta = dequantized(ctx, "beta", beta_quant, beta_scale, beta_zero_point)
    y = ctx.primitives.layer_norm(total, gamma, beta, axis=-1, epsilon=epsilon)
    mask = xp.zeros_like(input_ids) if mask is None else mask
    return y, xp.sum(xp.astype(mask == 1, xp.int32), axis=1, dtype=xp.int32)


@contrib(
    "DynamicQuantizeLSTM",
    "X: float, W: T, R: T, B?: float, sequence_lens?: int32, initial_h?: float, "
    "initial_c?: float, P?: float, W_scale: float, W_zero_point: T, R_scale: float, "
    "R_zero_point: T -> Y?: float, Y_h?: float, Y_c?: float",
    {"T": BYTES},
    exact_types=True,
)
def dynamic_quantize_lstm(
    ctx: Context,
    x: Array,
    w: Array,
    r: Array,
    b: Array | None,
    sequence_lens: Array | None,
    initial_h: Array | None,
    initial_c: Array | None,
    p: Array | None,
    w_scale: Array,
    w_zero_point: Array,
    r_scale: Array,
    r_zero_point: Array,
    input_forget: bool = False,
    **attributes: Unpack[RecurrentAttributes],
) -> tuple[Array, ...]:
    """LSTM with the dequantised W and R, which come transposed.

    The activations stay floats. onnxruntime rounds them to bytes, in groups of rows that depend on
    its number of threads.
    """
    w = lstm_weight(ctx, "W", w, w_scale, w_zero_point)
    r = lstm_weight(ctx, "R", r, r_scale, r_zero_point)
    inputs = (x, w, r, b, sequence_lens, initial_h, initial_c, p)
    return lstm(ctx, *inputs, input_forget, **attributes)


# What a rewrite makes of it, with the weights as floats.
kernel(
    "LSTM",
    domain=FUSED,
    signature="X: T, W: T, R: T, B?: T, sequence_lens?: int32, initial_h?: T, initial_c?: T, P?: T "
    "-> Y?: T, Y_h?: T, Y_c?: T",
)(lstm)


def lstm_weight(ctx: Context, name: str, x: Array, scale: Array, zero_point: Array) -> Array:
    """A weight as floats. It has a scale for each direction, or for each unit of its gates."""
    check_shape(name, x, ("directions", "inputs", "4 * hidden_size"))
    count, _, units = x.shape
    for suffix, values in (("scale", scale), ("zero_point", zero_point)):
        check_shape(f"{name}_{suffix}", values, (count,), (count, units))
    scale, zero_point = (ctx.xp.reshape(v, (count, 1, -1)) for v in (scale, zero_point))
    return ctx.xp.matrix_transpose(centered(ctx, x, zero_point, scale.dtype) * scale)
