"""Operators that rescale a tensor by its own statistics, or by stored ones."""

from __future__ import annotations

from math import prod

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._axes import normalize_axes, normalize_axis
from onnx_aa.kernels._kernel import kernel, type_from
from onnx_aa.kernels._shape_checks import check_broadcasts, check_rank, check_shape
from onnx_aa.primitives.matmul import widen
from onnx_aa.primitives.normalization import moments, trailing_axes
from onnx_aa.primitives.ranges import to_unit_norm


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
    # From opset 7 on, asking for the statistics is what turns training on.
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
    own = moments(ctx, x, axes, epsilon)
    own_mean, own_var = own.mean * own.unit, own.variance * own.unit * own.unit
    running_mean = mean * momentum + own_mean * (1 - momentum)
    running_var = var * momentum + own_var * (1 - momentum)
    statistics = (xp.reshape(s, shape) for s in (running_mean, running_var, own_mean, own_var))
    return own.centered * (scale / own.deviation(ctx)) + bias, *statistics


@kernel("InstanceNormalization", halves=True)
def instance_normalization(
    ctx: Context, input: Array, scale: Array, b: Array, epsilon: float
) -> Array:
    check_rank("input", input, 2)
    check_shape("scale", scale, input.shape[1:2])
    check_shape("B", b, input.shape[1:2])
    return _normalize_groups(ctx, input, scale, b, max(input.shape[1], 1), epsilon)


@kernel("GroupNormalization", since=18, halves=True)
def group_normalization_18(
    ctx: Context, x: Array, scale: Array, bias: Array, num_groups: int, epsilon: float
) -> Array:
    # At this opset the channels of a group share their scale and bias.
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
    stash_type: DataType,
) -> Array:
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
    stash_type: DataType,
) -> Array | tuple[Array, Array, Array]:
    axis = normalize_axis(axis, x.ndim)
    check_broadcasts("Scale", scale, x.shape)
    check_broadcasts("B", b, x.shape)
    x = _stashed(ctx, x, stash_type)
    y = ctx.primitives.layer_norm(x, scale, b, axis=axis, epsilon=epsilon)
    return y if ctx.num_outputs == 1 else (y, *mean_and_inverse_deviation(ctx, x, axis, epsilon))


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
        wider = ctx.xp.result_type(widen(ctx, x), widen(ctx, scale))
        x, scale, b = (None if t is None else ctx.xp.astype(t, wider) for t in (x, scale, b))
    return layer_normalization(ctx, x, scale, b, axis, epsilon, stash_type)


@kernel("RMSNormalization", since=23, halves=True)
def rms_normalization(
    ctx: Context, x: Array, scale: Array, axis: int, epsilon: float, stash_type: DataType
) -> Array:
    axis = normalize_axis(axis, x.ndim)
    check_broadcasts("scale", scale, x.shape)
    x = _stashed(ctx, x, stash_type)
    if x.dtype == scale.dtype:
        return ctx.primitives.rms_norm(x, scale, axis=axis, epsilon=epsilon)
    y = ctx.primitives.rms_norm(widen(ctx, x), None, axis=axis, epsilon=epsilon)
    return y * widen(ctx, scale)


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
    y = rms_normalization(ctx, x, scale, axis, epsilon, stash_type)
    if ctx.num_outputs == 1:
        return y
    return y, inverse_rms(ctx, _stashed(ctx, x, stash_type), axis, epsilon)


def _stashed(ctx: Context, x: Array, stash_type: DataType) -> Array:
    """`x` in a type at least as precise as `stash_type`. Halves are computed in float32 anyway."""
    if stash_type not in FLOATS:
        raise InvalidArgumentError(
            f"stash_type is {stash_type.name.lower()}. Choose a float of 16, 32 or 64 bits."
        )
    return ctx.xp.astype(x, ctx.widest_float, copy=False) if stash_type == DataType.DOUBLE else x


def mean_and_inverse_deviation(
    ctx: Context, x: Array, axis: int, epsilon: float
) -> tuple[Array, Array]:
    found = moments(ctx, widen(ctx, x), trailing_axes(x, axis), epsilon)
    return found.mean * found.unit, 1.0 / (found.deviation(ctx) * found.unit)


def inverse_rms(ctx: Context, x: Array, axis: int, epsilon: float) -> Array:
    found = moments(ctx, widen(ctx, x), trailing_axes(x, axis), epsilon, center=False)
    return 1.0 / (found.deviation(ctx) * found.unit)


@kernel("LpNormalization")
def lp_normalization(ctx: Context, input: Array, axis: int, p: int) -> Array:
    if p not in (1, 2):
        raise InvalidArgumentError(f"p is {p}. Choose 1 or 2.")
    return to_unit_norm(ctx, input, normalize_axis(axis, input.ndim), p)


@kernel("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    ctx: Context, x: Array, axes: tuple[int, ...], epsilon: float = 1e-9
) -> Array:
    xp, axes = ctx.xp, normalize_axes(axes or range(x.ndim), x.ndim)
    centered, _, variance, _, unit = moments(ctx, x, axes, 0.0)
    is_flat, deviation = variance == 0, xp.sqrt(variance)
    # Where it is flat, epsilon alone divides, and must not underflow.
    centered = xp.where(is_flat, centered * unit, centered)
    return centered / xp.where(is_flat, epsilon, deviation + epsilon / unit)
