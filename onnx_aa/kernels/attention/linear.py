"""Attention as a recurrence, whose state is a matrix for each head, and the gates around it."""

from __future__ import annotations

from itertools import pairwise
from math import prod

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._checks import check_choice, check_rank, check_shape, check_together
from onnx_aa.kernels._kernel import contrib, kernel
from onnx_aa.kernels.attention._heads import head_size, refuse_options, scale_or_default
from onnx_aa.kernels.nn.activations import softplus
from onnx_aa.kernels.quantized.quantization import NARROW_FLOATS

_NEEDS = {"linear": (), "gated": ("decay",), "delta": ("beta",), "gated_delta": ("decay", "beta")}
_BOUNDED_GATES = ("sigmoid", "kda")
_SWAP_FIRST_TWO = (1, 0, 2, 3, 4)


@kernel("LinearAttention", since=27, output_types=lambda attributes, input_types: input_types[0])
def linear_attention(
    ctx: Context,
    query: Array,
    key: Array,
    value: Array,
    past_state: Array | None,
    decay: Array | None,
    beta: Array | None,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str,
    scale: float,
    chunk_size: int,  # A hint that never changes the result.
    v_num_heads: int = 0,
) -> tuple[Array | None, ...]:
    """For each token and head: S = exp(decay) * S + kᵀ @ u, and the output is scale * q @ S.

    The state S is [key size, value size], and starts as `past_state` or zeros. u is the value v,
    or in the "delta" rules beta * (v - k @ S) of the decayed S. Only the "gated" rules decay.
    A `scale` of 0 stands for 1 / sqrt(key size).
    """
    xp, heads = ctx.xp, v_num_heads or kv_num_heads
    _check_rule(update_rule, decay=decay, beta=beta)
    key_size, value_size = head_size("key", key, kv_num_heads), head_size("value", value, heads)
    _check_head_counts(q_num_heads, kv_num_heads, v_num_heads)
    batch, length, _ = key.shape
    state_shape = (batch, heads, key_size, value_size)
    check_shape("query", query, (batch, length, q_num_heads * key_size))
    check_shape("value", value, (batch, length, "hidden"))
    check_shape("past_state", past_state, state_shape)
    check_shape("decay", decay, (batch, length, heads), (batch, length, heads * key_size))
    check_shape("beta", beta, (batch, length, heads), (batch, length, 1))

    def by_step(x: Array, count: int, rows: int = 1) -> Array:
        """[batch, length, hidden] as [length, batch, count, rows, size]."""
        size = x.shape[2] // (count * rows)
        return xp.permute_dims(xp.reshape(x, (batch, length, count, rows, size)), _SWAP_FIRST_TWO)

    readers = q_num_heads // kv_num_heads
    q, k = by_step(query, kv_num_heads, readers), by_step(key, kv_num_heads)
    if heads != kv_num_heads:
        shared = xp.arange(heads, device=ctx.device) // (heads // kv_num_heads)
        q, k = (ctx.primitives.take(x, shared, axis=2) for x in (q, k))
    steps = {"q": q * scale_or_default(scale or None, q), "k": k, "v": by_step(value, heads)}
    if decay is not None:
        steps["kept"] = xp.matrix_transpose(xp.exp(by_step(decay, heads)))
    if beta is not None:
        steps["rate"] = by_step(beta, beta.shape[2])

    def step(state: Array, *slices: Array) -> tuple[Array, ...]:
        token = dict(zip(steps, slices, strict=True))
        state = _update(ctx, state, token["k"], token["v"], token.get("kept"), token.get("rate"))
        y = ctx.primitives.matmul(token["q"], state)
        return (state, y, state) if ctx.wants(2) else (state, y)

    def zeros(shape: tuple[int, ...]) -> Array:
        return xp.zeros(shape, dtype=key.dtype, device=ctx.device)

    state = zeros(state_shape) if past_state is None else past_state
    output_shape = (batch, length, heads * readers * value_size)
    if length == 0:
        return zeros(output_shape), state, zeros((batch, length, *state_shape[1:]))
    (state,), stacked = ctx.primitives.scan(step, [state], list(steps.values()))
    y, *history = (xp.permute_dims(x, _SWAP_FIRST_TWO) for x in stacked)
    return xp.reshape(y, output_shape), state, *history


def _update(
    ctx: Context, state: Array, k: Array, v: Array, kept: Array | None, rate: Array | None
) -> Array:
    """The state after one token, whose key and value are rows."""
    if kept is not None:
        state = state * kept
    if rate is not None:
        v = rate * (v - ctx.primitives.matmul(k, state))
    return state + ctx.xp.matrix_transpose(k) * v


def _check_rule(update_rule: str, **inputs: Array | None) -> None:
    if update_rule not in _NEEDS:
        raise InvalidArgumentError(
            f'update_rule is "{update_rule}". Choose one of: {", ".join(_NEEDS)}.'
        )
    for name, x in inputs.items():
        if (x is None) == (name in _NEEDS[update_rule]):
            problem = f'needs "{name}". Give it' if x is None else f'takes no "{name}". Omit it'
            raise InvalidArgumentError(f'update_rule "{update_rule}" {problem}.')


def _check_head_counts(queries: int, keys: int, values: int) -> None:
    if queries < 1 or queries % keys or (values and (queries != keys or values % keys)):
        raise InvalidArgumentError(
            f"q_num_heads is {queries}, kv_num_heads {keys} and v_num_heads {values}. Make the "
            "first a multiple of the second; or make them equal, and the third a multiple."
        )


@contrib(
    "GatedDeltaNet",
    "query: T, key?: T, value?: T, cu_seqlens?: int32, decay?: G, beta?: G, initial_state?: float, "
    "a_log?: float, dt_bias?: float, capture_count?: int32, state_update_active?: int32 "
    "-> output: T, final_state?: float, state_update?: float",
    {"T": NARROW_FLOATS, "G": NARROW_FLOATS},
)
def gated_delta_net(
    ctx: Context,
    query: Array,
    key: Array | None,
    value: Array | None,
    cu_seqlens: tuple[int, ...] | None,
    decay: Array | None,
    beta: Array | None,
    initial_state: Array | None,
    a_log: Array | None,
    dt_bias: Array | None,
    capture_count: Array | None,
    state_update_active: Array | None,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    qk_l2_norm: bool = False,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    beta_activation: str = "none",
    chunk_size: int = 64,
    state_update_capacity: int = 0,
) -> tuple[Array, ...]:
    """LinearAttention of [*tokens, heads, size], with a state of [value size, key size].

    The tokens are [batch, length], or one axis that is cut at `cu_seqlens`, or else evenly. Without
    `key` and `value`, `query` holds all three side by side. `qk_l2_norm` scales Q and K to length
    1. With z = decay + dt_bias, the `gate_activation` "softplus" makes the decay
    -exp(a_log) * softplus(z), and "sigmoid" gate_lower_bound * sigmoid(exp(a_log) * z).
    """
    refuse_options(state_update_capacity=state_update_capacity != 0)
    check_choice("beta_activation", beta_activation, ("none", "sigmoid"))
    check_shape("initial_state", initial_state, ("batch", "heads", "value size", "key size"))
    xp, (q, k, v) = ctx.xp, _token_major_heads(ctx, query, key, value, initial_state)
    (*tokens, heads, value_size), (key_heads, size) = v.shape, k.shape[-2:]
    check_shape("decay", decay, (*tokens, heads), (*tokens, heads, size))
    check_shape("beta", beta, (*tokens, heads))
    if qk_l2_norm:
        epsilon = 1e-6 if gate_activation in _BOUNDED_GATES else 1e-12  # As in onnxruntime.
        q, k = (x / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True) + epsilon) for x in (q, k))
    if decay is not None and gate_activation != "none":
        decay = decay[..., None] if decay.ndim < v.ndim else decay
        decay = _gate(ctx, decay, a_log, dt_bias, gate_activation, gate_lower_bound)
    if beta is not None and beta_activation == "sigmoid":
        beta = ctx.primitives.sigmoid(beta)

    # The items run together where they are equally long, and else one by one.
    outputs, states, done, rank = [], [], 0, len(tokens)
    past = None if initial_state is None else xp.matrix_transpose(initial_state)
    for batch, length, span in _items(tokens, cu_seqlens, initial_state):
        q_, k_, v_, decay_, beta_ = (
            x if x is None else xp.reshape(x[span, ...], (batch, length, prod(x.shape[rank:])))
            for x in (q, k, v, decay, beta)
        )
        own = None if past is None else past[done : done + batch, ...]
        options = (key_heads, key_heads, update_rule, scale, chunk_size, heads)
        y, state, *_ = linear_attention(ctx, q_, k_, v_, own, decay_, beta_, *options)
        outputs.append(xp.reshape(y, (batch * length, heads, value_size)))
        states.append(xp.matrix_transpose(state))
        done += batch
    no_updates = xp.zeros((done, 0), dtype=v.dtype, device=ctx.device)
    return xp.reshape(xp.concat(outputs), v.shape), xp.concat(states), no_updates


def _token_major_heads(
    ctx: Context, q: Array, k: Array | None, v: Array | None, state: Array | None
) -> tuple[Array, Array, Array]:
    """Query, key and value as [*tokens, heads, size]. Packed ones take the state's sizes."""
    check_together(key=k, value=v)
    if k is None or v is None:
        if state is None or 0 in state.shape[1:]:
            raise InvalidArgumentError('"query" is packed. Give "initial_state", for its sizes.')
        check_rank("query", q, 2)
        (*tokens, width), (_, heads, value_size, size) = q.shape, state.shape
        key_heads = max((width - heads * value_size) // (2 * size), 1)
        split = key_heads * size
        check_shape("query", q, (*tokens, 2 * split + heads * value_size))
        v = ctx.xp.reshape(q[..., 2 * split :], (*tokens, heads, value_size))
        q, k = (
            ctx.xp.reshape(q[..., i : i + split], (*tokens, key_heads, size)) for i in (0, split)
        )
    check_shape("query", q, ("tokens", "heads", "size"), ("batch", "length", "heads", "size"))
    check_shape("key", k, q.shape)
    check_shape("value", v, (*q.shape[:-2], "heads", "size"))
    return q, k, v


def _gate(
    ctx: Context, x: Array, a_log: Array | None, dt_bias: Array | None, name: str, lowest: float
) -> Array:
    """The decay, from a projection of [*tokens, heads, 1 or key size]."""
    check_choice("gate_activation", name, ("none", "softplus", "qwen", *_BOUNDED_GATES))
    if a_log is None or dt_bias is None:
        raise InvalidArgumentError(f'gate_activation is "{name}". Give "a_log" and "dt_bias".')
    heads, size = x.shape[-2:]
    check_shape("a_log", a_log, (heads,))
    check_shape("dt_bias", dt_bias, (heads,), (heads, size), (heads * size,))
    rate, z = ctx.xp.exp(a_log)[:, None], x + ctx.xp.reshape(dt_bias, (heads, -1))
    if name in _BOUNDED_GATES:
        return lowest * ctx.primitives.sigmoid(rate * z)
    return -rate * softplus(ctx, z)


def _items(
    tokens: list[int], bounds: tuple[int, ...] | None, state: Array | None
) -> list[tuple[int, int, slice]]:
    """Each run of equally long items: how many they are, their length, and where they lie."""
    if bounds is None and len(tokens) == 2:
        check_shape("initial_state", state, (tokens[0], "heads", "value size", "key size"))
        return [(tokens[0], tokens[1], slice(None))]
    if bounds is None and state is not None and state.shape[0] and not tokens[0] % state.shape[0]:
        return [(state.shape[0], tokens[0] // state.shape[0], slice(None))]
    if not bounds or bounds[0] or [bounds[-1]] != tokens or list(bounds) != sorted(bounds):
        raise InvalidArgumentError(
            f'"cu_seqlens" is {bounds and list(bounds)}, and the tokens are {tokens}. Give bounds '
            'that rise from 0 to their number, or an "initial_state" whose batch divides it.'
        )
    check_shape("initial_state", state, (len(bounds) - 1, "heads", "value size", "key size"))
    return [(1, end - start, slice(start, end)) for start, end in pairwise(bounds)]


@contrib("GatedAdd", "X: T, Y: T, gate: T -> output: T", {"T": NARROW_FLOATS})
def gated_add(ctx: Context, x: Array, y: Array, gate: Array) -> Array:
    """X + Y * gate, where the gate has one value for each row."""
    check_rank("X", x, 1)
    check_shape("Y", y, x.shape)
    check_shape("gate", gate, (*x.shape[:-1], 1))
    return x + y * gate


@contrib("GatedRMSNorm", "X: T, scale: T, gate: T -> Y: T", {"T": NARROW_FLOATS})
def gated_rms_norm(
    ctx: Context,
    x: Array,
    scale: Array,
    gate: Array,
    activation: str = "silu",
    epsilon: float = 1e-5,
) -> Array:
    """x / sqrt(mean(x²) + epsilon) * scale * activation(gate).

    The mean is over each head: a run of the last axis that is as long as `scale`.
    """
    check_choice("activation", activation, ("silu", "swish", "sigmoid"))
    check_rank("X", x, 1)
    check_shape("scale", scale, ("size",))
    check_shape("gate", gate, x.shape)
    width, size = x.shape[-1], scale.shape[0]
    if not size or width % size:
        raise InvalidArgumentError(
            f'"scale" has {size} elements, and the last axis of "X" has {width}. Give a divisor.'
        )
    heads = ctx.xp.reshape(x, (*x.shape[:-1], width // size, size))
    y = ctx.xp.reshape(ctx.primitives.rms_norm(heads, scale, axis=-1, epsilon=epsilon), x.shape)
    y = y * ctx.primitives.sigmoid(gate)
    return y if activation == "sigmoid" else y * gate


@contrib(
    "LinearAttentionGate",
    "a: T, dt_bias: float, decay_scale: float, b?: T -> decay: T, beta?: T",
    {"T": NARROW_FLOATS},
)
def linear_attention_gate(
    ctx: Context, a: Array, dt_bias: Array, decay_scale: Array, b: Array | None
) -> Array | tuple[Array, Array]:
    """LinearAttention's gates: decay = decay_scale * softplus(a + dt_bias), beta = sigmoid(b)."""
    check_rank("a", a, 1)
    check_shape("dt_bias", dt_bias, a.shape[-1:])
    check_shape("decay_scale", decay_scale, a.shape[-1:])
    check_shape("b", b, a.shape)
    decay = decay_scale * softplus(ctx, a + dt_bias)
    return decay if b is None else (decay, ctx.primitives.sigmoid(b))
