"""onnxruntime's fusions of a sum with the normalisation that follows it."""

from __future__ import annotations

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import MICROSOFT, kernel
from onnx_aa.kernels._shape_checks import check_broadcasts, check_rank, check_shape, check_together
from onnx_aa.kernels.nn.normalization import inverse_rms, mean_and_inverse_deviation
from onnx_aa.primitives.matmul import widen

_SKIP_OUTPUTS = "output: T, mean?: float, inv_std_var?: float, input_skip_bias_sum?: T"


@kernel(
    "SkipLayerNormalization",
    domain=MICROSOFT,
    signature=f"input: T, skip: T, gamma: T, beta?: T, bias?: T -> {_SKIP_OUTPUTS}",
    constraints={"T": FLOATS},
)
def skip_layer_normalization(
    ctx: Context,
    input: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None,
    bias: Array | None,
    epsilon: float = 1e-12,
) -> tuple[Array | None, ...]:
    total = _skip_sum(input, skip, gamma, bias)
    check_shape("beta", beta, gamma.shape)
    y = ctx.primitives.layer_norm(total, gamma, beta, axis=-1, epsilon=epsilon)
    if ctx.wants(1) or ctx.wants(2):
        return y, *mean_and_inverse_deviation(ctx, total, -1, epsilon), total
    return y, None, None, total


@kernel(
    "SkipSimplifiedLayerNormalization",
    domain=MICROSOFT,
    signature=f"input: T, skip: T, gamma: T, bias?: T -> {_SKIP_OUTPUTS}",
    constraints={"T": FLOATS},
)
def skip_simplified_layer_normalization(
    ctx: Context,
    input: Array,
    skip: Array,
    gamma: Array,
    bias: Array | None,
    epsilon: float = 1e-12,
) -> tuple[Array | None, ...]:
    total = _skip_sum(input, skip, gamma, bias)
    y = ctx.primitives.rms_norm(total, gamma, axis=-1, epsilon=epsilon)
    if ctx.wants(1) or ctx.wants(2):
        inverse = inverse_rms(ctx, total, -1, epsilon)
        return y, ctx.xp.zeros_like(inverse), inverse, total  # No mean is taken off.
    return y, None, None, total


def _skip_sum(input: Array, skip: Array, gamma: Array, bias: Array | None) -> Array:
    check_rank("input", input, 2)
    check_broadcasts("skip", skip, input.shape)
    check_shape("gamma", gamma, input.shape[-1:])
    check_shape("bias", bias, gamma.shape)
    return input + skip if bias is None else input + skip + bias


@kernel(
    "EmbedLayerNormalization",
    domain=MICROSOFT,
    signature="input_ids: int32, segment_ids?: int32, word_embedding: T, position_embedding: T, "
    "segment_embedding?: T, gamma: T, beta: T, mask?: int32, position_ids?: int32 "
    "-> output: T, mask_index?: int32, embedding_sum?: T",
    constraints={"T": FLOATS},
    halves=True,  # Only the rows that are looked up need widening.
)
def embed_layer_normalization(
    ctx: Context,
    input_ids: Array,
    segment_ids: Array | None,
    word_embedding: Array,
    position_embedding: Array,
    segment_embedding: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None,
    position_ids: Array | None,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # It serves shape inference alone.
) -> tuple[Array, Array, Array]:
    xp = ctx.xp
    check_shape("input_ids", input_ids, ("batch", "length"))
    batch, length = input_ids.shape
    check_shape("segment_ids", segment_ids, (batch, length))
    check_shape("mask", mask, (batch, length))
    check_shape("position_ids", position_ids, (batch, length), (1, length))
    check_shape("gamma", gamma, ("hidden",))
    check_shape("beta", beta, gamma.shape)
    check_together(segment_ids=segment_ids, segment_embedding=segment_embedding)

    def look_up(name: str, table: Array, ids: Array) -> Array:
        check_shape(name, table, ("rows", gamma.shape[0]))
        ids = checked_indices(ctx, ids, table.shape[0], negative=False)
        return widen(ctx, ctx.primitives.take(table, ids, axis=0))

    if position_ids is None:
        position_ids = xp.arange(length, dtype=ctx.index_dtype, device=ctx.device)
    total = look_up("word_embedding", word_embedding, input_ids)
    total = total + look_up("position_embedding", position_embedding, position_ids)
    if segment_ids is not None:
        total = total + look_up("segment_embedding", segment_embedding, segment_ids)
    y = ctx.primitives.layer_norm(total, gamma, beta, axis=-1, epsilon=epsilon)
    if mask is None:
        return y, xp.zeros((batch,), dtype=xp.int32, device=ctx.device), total
    return y, xp.sum(xp.astype(mask == 1, xp.int32), axis=1, dtype=xp.int32), total
