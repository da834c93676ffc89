"""onnxruntime's forms of operators that the standard has since taken up."""

from __future__ import annotations

from math import prod

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._kernel import MICROSOFT, kernel
from onnx_aa.kernels._shape_checks import check_rank, check_shape
from onnx_aa.kernels.attention._heads import head_size, refuse_options
from onnx_aa.kernels.attention.linear import linear_attention
from onnx_aa.kernels.nn.conv import causal_conv_with_state
from onnx_aa.kernels.quantized.quantization import NARROW_FLOATS
from onnx_aa.kernels.tensor.padding import trilu
from onnx_aa.kernels.vision.resampling import grid_sample_16


@kernel(
    "GridSample", domain=MICROSOFT, signature="X: T, Grid: T -> Y: T", constraints={"T": FLOATS}
)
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


@kernel("Trilu", domain=MICROSOFT, signature="X: T, k?: int64 -> Y: T", halves=True)
def microsoft_trilu(ctx: Context, x: Array, k: Array | None, upper: bool = True) -> Array:
    """Keep x[..., i, j] where j - i >= k if `upper`, else where j - i <= k. The rest is zero."""
    return trilu(ctx, x, upper, k)


@kernel(
    "CausalConvWithState",
    domain=MICROSOFT,
    signature="input: T, weight: T, bias?: T, past_state?: T -> output: T, present_state: T",
    constraints={"T": FLOATS},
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
) -> tuple[Array, ...]:
    """Convolve each channel with its past, as the standard CausalConvWithState does.

    With `channels_last`, the input and the state are [batch, length, *channels].
    """
    refuse_options(ndim=ndim != 1, state_window=state_window != 0)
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


@kernel(
    "LinearAttention",
    domain=MICROSOFT,
    signature="query: T, key: T, value: T, past_state?: S, decay?: T, beta?: T "
    "-> output: T, present_state: S",
    constraints={"T": NARROW_FLOATS, "S": NARROW_FLOATS},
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
