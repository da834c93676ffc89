"""Operators that rescale a tensor by its own statistics, or by stored ones."""

from __future__ import annotations

from math import prod

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._checks import (
    check_broadcasts,
    check_rank,
    check_shape,
    check_together,
    normalize_axes,
    normalize_axis,
)
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import contrib, kernel, type_from
from onnx_aa.primitives.matmul import upcast
from onnx_aa.primitives.normalization import trailing_axes


@kernel("BatchNormalization", since=1)
def batch_normalization_1(
    ctx: Context,
    x: Array,
    scale: Array,
    b: Array,
    mean: Array,
    var: Array,
    epsilon: float,
    momentum: float,
    spatial: bool = True,
    is_test: bool | None = None,
) -> tuple[Array, ...]:
    """As at opset 14, but asking for statistics turns training on, or `is_test` = 0 before opset 7.

    With `spatial` = 0, each position within a channel has statistics of its own.
    """
    is_training = ctx.num_outputs > 1 if is_test is None else not is_test
    parameters = {"scale": scale, "B": b, "mean": mean, "var": var}
    is_per_element = not spatial and (is_training or scale.ndim > 1)
    return _batch_normalization(ctx, x, parameters, epsilon, momentum, is_training, is_per_element)


@kernel("BatchNormalization", since=14)
def batch_normalization(
    ctx: Context,
    x: Array,
    scale: Array,
    b: Array,
    input_mean: Array,
    input_var: Array,
    epsilon: float,
    momentum: float,
    training_mode: bool,
) -> tuple[Array, ...]:
    """(x - mean) / sqrt(var + epsilon) * scale + B, for each channel.

    In training, these are the batch's own mean and variance. The further outputs are then the
    running ones: old * momentum + own * (1 - momentum).
    """
    parameters = {"scale": scale, "B": b, "input_mean": input_mean, "input_var": input_var}
    return _batch_normalization(ctx, x, parameters, epsilon, momentum, training_mode)[:3]


def _batch_normalization(
    ctx: Context,
    x: Array,
    parameters: dict[str, Array],
    epsilon: float,
    momentum: float,
    is_training: bool,
    is_per_element: bool = False,
) -> tuple[Array, ...]:
    """The result and, in training, the running mean and variance and then the batch's own."""
    xp = ctx.xp
    check_rank("X", x, 1)
    shape = tuple(x.shape[1 : None if is_per_element else 2]) or (1,)
    for name, parameter in parameters.items():
        check_shape(name, parameter, shape)
    spread = (*shape, *(1,) * (x.ndim - 1 - len(shape)))
    scale, bias, mean, var = (xp.reshape(p, spread) for p in parameters.values())
    if not is_training:
        return ((x - mean) * (scale / xp.sqrt(var + epsilon)) + bias,)

    axes = (0, *range(1 + len(shape), x.ndim))
    y, own_mean, own_var, _ = ctx.primitives.standardize(x, axes, epsilon)
    running_mean = mean * momentum + own_mean * (1 - momentum)
    running_var = var * momentum + own_var * (1 - momentum)
    statistics = (xp.reshape(s, shape) for s in (running_mean, running_var, own_mean, own_var))
    return y * scale + bias, *statistics


@kernel("InstanceNormalization", halves=True)
def instance_normalization(
    ctx: Context, input: Array, scale: Array, b: Array, epsilon: float
) -> Array:
    """(x - mean) / sqrt(variance + epsilon) * scale + B, over each channel of each sample."""
    check_rank("input", input, 2)
    check_shape("scale", scale, input.shape[1:2])
    check_shape("B", b, input.shape[1:2])
    return _normalize_groups(ctx, input, scale, b, max(input.shape[1], 1), epsilon)


@kernel("GroupNormalization", since=18, halves=True)
def group_normalization_18(
    ctx: Context, x: Array, scale: Array, bias: Array, num_groups: int, epsilon: float
) -> Array:
    """As at opset 21, but the channels of a group share their scale and bias."""
    check_shape("scale", scale, (num_groups,))
    check_shape("bias", bias, (num_groups,))
    return _normalize_groups(ctx, x, scale, bias, num_groups, epsilon)


@kernel("GroupNormalization", since=21, halves=True)
def group_normalization(
    ctx: Context,
    x: Array,
    scale: Array,
    bias: Array,
    num_groups: int,
    epsilon: float,
    stash_type: DataType = DataType.FLOAT,
) -> Array:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias.

    The statistics are those of a group of channels in one sample. Scale and bias are per channel.
    """
    check_rank("X", x, 2)
    check_shape("scale", scale, x.shape[1:2])
    check_shape("bias", bias, x.shape[1:2])
    return _normalize_groups(ctx, _stashed(ctx, x, stash_type), scale, bias, num_groups, epsilon)


def _normalize_groups(
    ctx: Context, x: Array, scale: Array, bias: Array, num_groups: int, epsilon: float
) -> Array:
    xp = ctx.xp
    check_rank("X", x, 2)
    batch, channels, *spatial = x.shape
    if num_groups < 1 or channels % num_groups:
        raise InvalidArgumentError(
            f"num_groups is {num_groups}, but there are {channels} channels. Give a divisor."
        )
    groups = xp.reshape(x, (batch, num_groups, channels // num_groups, prod(spatial)))
    scale, bias = (xp.reshape(p, (num_groups, p.shape[0] // num_groups, 1)) for p in (scale, bias))
    y = ctx.primitives.layer_norm(groups, scale, bias, axis=2, epsilon=epsilon)
    return xp.reshape(y, x.shape)


@kernel("LayerNormalization", since=17, halves=True, output_types=type_from("stash_type"))
def layer_normalization(
    ctx: Context,
    x: Array,
    scale: Array,
    b: Array | None,
    axis: int,
    epsilon: float,
    stash_type: DataType = DataType.FLOAT,
) -> Array | tuple[Array, Array, Array]:
    """(x - mean) / sqrt(variance + epsilon) * scale + B, over the axes from `axis` on.

    The further outputs are the mean and 1 / sqrt(variance + epsilon).
    """
    axis = normalize_axis(axis, x.ndim)
    check_broadcasts("Scale", scale, x.shape)
    check_broadcasts("B", b, x.shape)
    x = _stashed(ctx, x, stash_type)
    y = ctx.primitives.layer_norm(x, scale, b, axis=axis, epsilon=epsilon)
    return y if ctx.num_outputs == 1 else (y, *_mean_and_inverse_deviation(ctx, x, axis, epsilon))


@kernel(
    "LayerNormalization",
    signature="X: T, Scale: V, B?: V -> Y: V, Mean?: U, InvStdDev?: U",
    constraints={"T": FLOATS, "V": FLOATS, "U": FLOATS},
    output_types=type_from("stash_type", DataType.FLOAT),
    halves=True,
)
def layer_normalization_1(
    ctx: Context,
    x: Array,
    scale: Array,
    b: Array | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DataType = DataType.FLOAT,
) -> Array | tuple[Array, Array, Array]:
    """onnxruntime's form, before opset 17. The weights and the result may have their own type."""
    if x.dtype != scale.dtype:
        wider = ctx.xp.result_type(upcast(ctx, x), upcast(ctx, scale))
        x, scale, b = (None if t is None else ctx.xp.astype(t, wider) for t in (x, scale, b))
    return layer_normalization(ctx, x, scale, b, axis, epsilon, stash_type)


@kernel("RMSNormalization", since=23, halves=True)
def rms_normalization(
    ctx: Context,
    x: Array,
    scale: Array,
    axis: int,
    epsilon: float,
    stash_type: DataType = DataType.FLOAT,
) -> Array:
    """x / sqrt(mean(x ** 2) + epsilon) * scale, over the axes from `axis` on."""
    axis = normalize_axis(axis, x.ndim)
    check_broadcasts("scale", scale, x.shape)
    x = _stashed(ctx, x, stash_type)
    if x.dtype == scale.dtype:
        return ctx.primitives.rms_norm(x, scale, axis=axis, epsilon=epsilon)
    y = ctx.primitives.rms_norm(upcast(ctx, x), None, axis=axis, epsilon=epsilon)
    return y * upcast(ctx, scale)


@kernel(
    "SimplifiedLayerNormalization",
    signature="X: T, scale: V -> Y: V, inv_std_var?: U",
    constraints={"T": FLOATS, "V": FLOATS, "U": {DataType.FLOAT, DataType.DOUBLE}},
    output_types=type_from("stash_type", DataType.FLOAT),
    halves=True,
)
def simplified_layer_normalization(
    ctx: Context,
    x: Array,
    scale: Array,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DataType = DataType.FLOAT,
) -> Array | tuple[Array, Array]:
    """onnxruntime's RMSNormalization. Its second output is 1 / sqrt(mean(x ** 2) + epsilon)."""
    y = rms_normalization(ctx, x, scale, axis, epsilon, stash_type)
    if ctx.num_outputs == 1:
        return y
    return y, _inverse_rms(ctx, _stashed(ctx, x, stash_type), axis, epsilon)


def _stashed(ctx: Context, x: Array, stash_type: DataType) -> Array:
    """`x` in a type at least as precise as `stash_type`. Halves are computed in float32 anyway."""
    if stash_type not in FLOATS:
        raise InvalidArgumentError(
            f"stash_type is {stash_type.name.lower()}. Choose a float of 16, 32 or 64 bits."
        )
    return ctx.xp.astype(x, ctx.widest_float, copy=False) if stash_type == DataType.DOUBLE else x


def _mean_and_inverse_deviation(
    ctx: Context, x: Array, axis: int, epsilon: float
) -> tuple[Array, Array]:
    found = ctx.primitives.standardize(upcast(ctx, x), trailing_axes(x, axis), epsilon)
    return found.mean, 1.0 / found.deviation


def _inverse_rms(ctx: Context, x: Array, axis: int, epsilon: float) -> Array:
    found = ctx.primitives.standardize(
        upcast(ctx, x), trailing_axes(x, axis), epsilon, center=False
    )
    return 1.0 / found.deviation


@kernel("LpNormalization")
def lp_normalization(ctx: Context, input: Array, axis: int, p: int) -> Array:
    """x / norm(x) along `axis`, by the L1 or L2 norm. A row of zeros stays."""
    if p not in (1, 2):
        raise InvalidArgumentError(f"p is {p}. Choose 1 or 2.")
    return ctx.primitives.unit_norm(input, normalize_axis(axis, input.ndim), p)[0]


@kernel("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    ctx: Context, x: Array, axes: tuple[int, ...], epsilon: float = 1e-9
) -> Array:
    """(x - mean) / (sqrt(variance) + epsilon) over `axes`."""
    axes = normalize_axes(axes or range(x.ndim), x.ndim)
    return ctx.primitives.standardize(x, axes, 0.0, offset=epsilon).y


_SKIP_OUTPUTS = "output: T, mean?: float, inv_std_var?: float, input_skip_bias_sum?: T"


@contrib(
    "SkipLayerNormalization",
    f"input: T, skip: T, gamma: T, beta?: T, bias?: T -> {_SKIP_OUTPUTS}",
    {"T": FLOATS},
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
    """LayerNormalization(input + skip + bias) over the last axis. The last output is that sum."""
    total = _skip_sum(input, skip, gamma, bias)
    check_shape("beta", beta, gamma.shape)
    y = ctx.primitives.layer_norm(total, gamma, beta, axis=-1, epsilon=epsilon)
    if ctx.wants(1) or ctx.wants(2):
        return y, *_mean_and_inverse_deviation(ctx, total, -1, epsilon), total
    return y, None, None, total


@contrib(
    "SkipSimplifiedLayerNormalization",
    f"input: T, skip: T, gamma: T, bias?: T -> {_SKIP_OUTPUTS}",
    {"T": FLOATS},
)
def skip_simplified_layer_normalization(
    ctx: Context,
    input: Array,
    skip: Array,
    gamma: Array,
    bias: Array | None,
    epsilon: float = 1e-12,
) -> tuple[Array | None, ...]:
    """RMSNormalization(input + skip + bias) over the last axis. The last output is that sum."""
    total = _skip_sum(input, skip, gamma, bias)
    y = ctx.primitives.rms_norm(total, gamma, axis=-1, epsilon=epsilon)
    if ctx.wants(1) or ctx.wants(2):
        inverse = _inverse_rms(ctx, total, -1, epsilon)
        return y, ctx.xp.zeros_like(inverse), inverse, total  # No mean is taken off.
    return y, None, None, total


def _skip_sum(input: Array, skip: Array, gamma: Array, bias: Array | None) -> Array:
    check_rank("input", input, 2)
    check_broadcasts("skip", skip, input.shape)
    check_shape("gamma", gamma, input.shape[-1:])
    check_shape("bias", bias, gamma.shape)
    return input + skip if bias is None else input + skip + bias


@contrib(
    "EmbedLayerNormalization",
    "input_ids: int32, segment_ids?: int32, word_embedding: T, position_embedding: T, "
    "segment_embedding?: T, gamma: T, beta: T, mask?: int32, position_ids?: int32 "
    "-> output: T, mask_index?: int32, embedding_sum?: T",
    {"T": FLOATS},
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
    """LayerNormalization of the sum of each token's word, position and segment embeddings.

    The further outputs are the number of ones in each row of the mask, and that sum.
    """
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
        return upcast(ctx, ctx.primitives.take(table, ids, axis=0))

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
