"""onnxruntime's operators that the standard has dropped, or taken up in another form."""

from __future__ import annotations

from math import prod
from typing import Unpack

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._checks import check_rank, check_shape
from onnx_aa.kernels._kernel import Number, contrib, kernel
from onnx_aa.kernels.attention._heads import head_size, refuse_options
from onnx_aa.kernels.attention.linear import linear_attention
from onnx_aa.kernels.nn._windows import Ints, WindowAttributes
from onnx_aa.kernels.nn.activations import softplus
from onnx_aa.kernels.nn.conv import causal_conv_with_state, conv_transpose
from onnx_aa.kernels.nn.normalization import mean_variance_normalization
from onnx_aa.kernels.quantized.quantization import NARROW_FLOATS
from onnx_aa.kernels.tensor.creation import range_
from onnx_aa.kernels.tensor.slicing import slice_, trilu
from onnx_aa.kernels.vision.resampling import grid_sample_16

_IMAGES = ("N", "C", "H", "W")


@kernel("Affine", signature="X: T -> Y: T", constraints={"T": FLOATS})
def affine(ctx: Context, x: Array, alpha: float = 1.0, beta: float = 0.0) -> Array:
    """alpha * x + beta."""
    return alpha * x + beta


@kernel("Scale", signature="input: T -> output: T", constraints={"T": FLOATS})
def scale_(ctx: Context, input: Array, scale: float = 1.0) -> Array:
    """scale * x."""
    return scale * input


@kernel("ScaledTanh", signature="input: T -> output: T", constraints={"T": FLOATS})
def scaled_tanh(ctx: Context, input: Array, alpha: float, beta: float) -> Array:
    """alpha * tanh(beta * x)."""
    return alpha * ctx.xp.tanh(beta * input)


@kernel("ParametricSoftplus", signature="X: T -> Y: T", constraints={"T": FLOATS})
def parametric_softplus(ctx: Context, x: Array, alpha: float, beta: float) -> Array:
    """alpha * log(1 + exp(beta * x))."""
    return alpha * softplus(ctx, beta * x)


@kernel("ImageScaler", signature="input: T -> output: T", constraints={"T": FLOATS})
def image_scaler(
    ctx: Context, input: Array, scale: float = 1.0, bias: Array | None = None
) -> Array:
    """y[n, c, h, w] = scale * x[n, c, h, w] + bias[c]."""
    check_shape("input", input, _IMAGES)
    check_shape("bias", bias, input.shape[1:2])
    if bias is None:
        return scale * input
    return scale * input + ctx.xp.astype(bias, input.dtype)[:, None, None]


@kernel("Crop", signature="input: T -> output: T", constraints={"T": FLOATS}, halves=True)
def crop(ctx: Context, input: Array, border: tuple[int, ...], scale: tuple[int, ...] = ()) -> Array:
    """Remove the border [left, top, right, bottom] from each image.

    `scale` gives the result's [height, width] in place of the right and bottom.
    """
    check_shape("input", input, _IMAGES)
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise InvalidArgumentError(
            f'"border" is {list(border)} and "scale" is {list(scale)}. Give [left, top, right, '
            "bottom], and either [height, width] or no scale, none of them negative."
        )
    (left, top, right, bottom), (height, width) = border, input.shape[2:]
    rows, columns = scale or (height - top - bottom, width - left - right)
    if not (0 <= rows <= height - top and 0 <= columns <= width - left):
        raise InvalidArgumentError(
            f"the border {list(border)} and the scale {list(scale)} do not fit into an image of "
            f"{height} by {width}. Make them smaller."
        )
    return slice_(ctx, input, (top, left), (top + rows, left + columns), (2, 3))


@kernel(
    "DynamicSlice",
    signature="data: T, starts: Tind, ends: Tind, axes?: Tind -> output: T",
    constraints={"Tind": (DataType.INT32, DataType.INT64)},
    halves=True,
)
def dynamic_slice(
    ctx: Context,
    data: Array,
    starts: tuple[int, ...],
    ends: tuple[int, ...],
    axes: tuple[int, ...] = (),
) -> Array:
    """data[starts[i]:ends[i]] along each axes[i], as in Slice."""
    return slice_(ctx, data, starts, ends, axes)


@kernel("MeanVarianceNormalization", signature="input: T -> output: T", constraints={"T": FLOATS})
def mean_variance_normalization_1(
    ctx: Context, input: Array, across_channels: bool = False, normalize_variance: bool = True
) -> Array:
    """(x - mean) / deviation, for each channel or else `across_channels`.

    Before opset 9 there is no `axes`, and without `normalize_variance` it is x - mean.
    """
    check_rank("input", input, 2)
    axes = tuple(axis for axis in range(input.ndim) if across_channels or axis != 1)
    if normalize_variance:
        return mean_variance_normalization(ctx, input, axes)
    return input - ctx.primitives.mean(input, axes)


@contrib("GridSample", "X: T, Grid: T -> Y: T", {"T": FLOATS})
def microsoft_grid_sample(
    ctx: Context,
    x: Array,
    grid: Array,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Array:
    """Interpolate each image at the points of `grid`, as GridSample of opset 16 does."""
    return grid_sample_16(ctx, x, grid, mode, padding_mode, align_corners)


@contrib("Trilu", "X: T, k?: int64 -> Y: T", {}, halves=True)
def microsoft_trilu(ctx: Context, x: Array, k: Array | None, upper: bool = True) -> Array:
    """Keep x[..., i, j] where j - i >= k if `upper`, else where j - i <= k. The rest is zero."""
    return trilu(ctx, x, upper, k)


@contrib(
    "Range",
    "start: T, limit: T, delta?: T -> Y: T",
    {"T": (DataType.FLOAT, DataType.DOUBLE, DataType.INT16, DataType.INT32, DataType.INT64)},
    exact_types=True,
)
def microsoft_range(ctx: Context, start: Number, limit: Number, delta: Number = 1) -> Array:
    """y[i] = start + i * delta, up to `limit`, as the standard Range gives."""
    return range_(ctx, start, limit, delta)


@contrib(
    "ConvTransposeWithDynamicPads",
    "X: T, W: T, Pads?: int64, B?: T -> Y: T",
    {"T": FLOATS},
    halves=True,
)
def conv_transpose_with_dynamic_pads(
    ctx: Context,
    x: Array,
    w: Array,
    b: Array | None,
    group: int = 1,
    output_padding: Ints = (),
    **window: Unpack[WindowAttributes],
) -> Array:
    """ConvTranspose whose pads are an input."""
    return conv_transpose(ctx, x, w, b, group, output_padding, **window)


@contrib(
    "CausalConvWithState",
    "input: T, weight: T, bias?: T, past_state?: T -> output: T, present_state: T",
    {"T": FLOATS},
)
def microsoft_causal_conv_with_state(
    ctx: Context,
    input: Array,
    weight: Array,
    bias: Array | None,
    past_state: Array | None,
    activation: str = "none",
    dilation: int = 1,
    channels_last: bool = False,
    ndim: int = 1,
    state_window: int = 0,
    state_length: int = 0,
    state_channels_last: int = -1,
    state_update_capacity: int = 0,
    input_channels: int = 0,
    input_channel_offset: int = 0,
) -> tuple[Array, ...]:
    """Convolve each channel with its past, as the standard CausalConvWithState does.

    With `channels_last`, the input and the state are [batch, length, *channels].
    """
    refuse_options(  # onnxruntime has these only for CUDA.
        ndim=ndim != 1,
        state_window=state_window != 0,
        state_length=state_length != 0,
        state_channels_last=state_channels_last not in (-1, channels_last),
        state_update_capacity=state_update_capacity != 0,
        input_channels=input_channels != 0,
        input_channel_offset=input_channel_offset != 0,
    )
    if not channels_last:
        return causal_conv_with_state(ctx, input, weight, bias, past_state, activation, dilation)

    # The channels may span several axes.
    check_rank("input", input, 3)
    xp, (batch, _, *channels) = ctx.xp, input.shape
    check_shape("past_state", past_state, (batch, "length", *channels))
    input, past_state = (
        x if x is None else xp.matrix_transpose(xp.reshape(x, (*x.shape[:2], prod(channels))))
        for x in (input, past_state)
    )
    results = causal_conv_with_state(ctx, input, weight, bias, past_state, activation, dilation)
    return tuple(
        xp.reshape(xp.matrix_transpose(y), (batch, y.shape[2], *channels)) for y in results
    )


@contrib(
    "LinearAttention",
    "query: T, key: T, value: T, past_state?: S, decay?: T, beta?: T "
    "-> output: T, present_state: S",
    {"T": NARROW_FLOATS, "S": NARROW_FLOATS},
    output_types=lambda attributes, input_types: input_types[0],
)
def microsoft_linear_attention(
    ctx: Context,
    query: Array,
    key: Array,
    value: Array,
    past_state: Array | None,
    decay: Array | None,
    beta: Array | None,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> tuple[Array | None, ...]:
    """Attend through a state that each token updates, as the standard LinearAttention does.

    Queries and keys may have fewer heads than the values, and are then repeated.
    """
    refuse_options(state_window=state_window != 0)
    # "kv_num_heads" counts the values' heads. Queries and keys may have fewer, which are shared.
    size = head_size("query", query, q_num_heads)
    check_shape("key", key, (*query.shape[:2], "hidden"))
    key = _repeat_heads(ctx, "key", key, key.shape[2] // max(size, 1), kv_num_heads)
    if q_num_heads < kv_num_heads:
        query = _repeat_heads(ctx, "query", query, q_num_heads, kv_num_heads)
    heads = max(q_num_heads, kv_num_heads), kv_num_heads
    inputs = (query, key, value, past_state, decay, beta)
    return linear_attention(ctx, *inputs, *heads, update_rule, scale, chunk_size)


def _repeat_heads(ctx: Context, name: str, x: Array, heads: int, wanted: int) -> Array:
    size = head_size(name, x, heads)
    if wanted < 1 or wanted % heads:
        raise InvalidArgumentError(
            f'"{name}" has {heads} heads, and kv_num_heads is {wanted}. Give a multiple.'
        )
    if heads == wanted:
        return x
    xp, tokens = ctx.xp, x.shape[:2]
    repeated = (*tokens, heads, wanted // heads, size)
    x = xp.broadcast_to(xp.reshape(x, (*tokens, heads, 1, size)), repeated)
    return xp.reshape(x, (*tokens, wanted * size))
