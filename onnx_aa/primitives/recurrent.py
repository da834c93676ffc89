"""Recurrent layers, run forward in time, with ONNX's order of gates.

Each takes x [steps, batch, inputs] with at least one step, the weights w and r of one direction,
their biases b end to end, and the first state, a list of [batch, hidden]. It returns the hidden
state of every step, and the last state. Where the mask [steps, batch, 1] is false, a step leaves
the state as it is. `activations=None` stands for the layer's usual ones.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import Array

Activation: TypeAlias = Callable[[Array], Array]
State: TypeAlias = Sequence[Array]


@primitive
def rnn(
    ctx: Context,
    x: Array,
    w: Array,
    r: Array,
    b: Array,
    state: State,
    *,
    mask: Array | None = None,
    activations: Sequence[Activation] | None = None,
) -> tuple[Array, State]:
    """`h = f(x W' + h R' + b)`."""
    (f,) = activations or (ctx.xp.tanh,)
    linear, recurrence = ctx.primitives.linear, r.T

    def step(projected: Array, h: Array) -> State:
        return [f(linear(h, recurrence) + projected)]

    return _recur(ctx, step, linear(x, w.T, _total_bias(b)), state, mask)


@primitive
def gru(
    ctx: Context,
    x: Array,
    w: Array,
    r: Array,
    b: Array,
    state: State,
    *,
    mask: Array | None = None,
    activations: Sequence[Activation] | None = None,
    linear_before_reset: bool = False,
) -> tuple[Array, State]:
    """A gated recurrent unit, with the gates update, reset and hidden."""
    f, g = activations or (ctx.primitives.sigmoid, ctx.xp.tanh)
    linear, size = ctx.primitives.linear, r.shape[1]
    gate_weights, hidden_weights = r[: 2 * size, :].T, r[2 * size :, :].T
    gate_bias, hidden_bias = b[3 * size : 5 * size], b[5 * size :]

    def step(projected: Array, h: Array) -> State:
        gates = f(linear(h, gate_weights, gate_bias) + projected[:, : 2 * size])
        update, reset = gates[:, :size], gates[:, size:]
        if linear_before_reset:
            recalled = reset * linear(h, hidden_weights, hidden_bias)
        else:
            recalled = linear(reset * h, hidden_weights, hidden_bias)
        return [(1 - update) * g(projected[:, 2 * size :] + recalled) + update * h]

    return _recur(ctx, step, linear(x, w.T, b[: 3 * size]), state, mask)


@primitive
def lstm(
    ctx: Context,
    x: Array,
    w: Array,
    r: Array,
    b: Array,
    state: State,
    *,
    mask: Array | None = None,
    activations: Sequence[Activation] | None = None,
    peepholes: Array | None = None,
    input_forget: bool = False,
) -> tuple[Array, State]:
    """A long short-term memory, with the gates input, output, forget and cell."""
    f, g, squash = activations or (ctx.primitives.sigmoid, ctx.xp.tanh, ctx.xp.tanh)
    linear, recurrence, size = ctx.primitives.linear, r.T, r.shape[1]
    i, o, forget, cell = (slice(k * size, (k + 1) * size) for k in range(4))

    def gate(gates: Array, which: slice, c: Array) -> Array:
        return f(gates[:, which] if peepholes is None else gates[:, which] + peepholes[which] * c)

    def step(projected: Array, h: Array, c: Array) -> State:
        gates = linear(h, recurrence) + projected
        admitted = gate(gates, i, c)
        kept = 1 - admitted if input_forget else gate(gates, forget, c)
        c = kept * c + admitted * g(gates[:, cell])
        return [gate(gates, o, c) * squash(c), c]

    return _recur(ctx, step, linear(x, w.T, _total_bias(b)), state, mask)


def is_usual(options: Mapping[str, Any]) -> bool:
    """Whether a layer's keywords ask for no mask, peepholes, coupled gates or other activations."""
    has_arrays = options.get("mask") is not None or options.get("peepholes") is not None
    return not (has_arrays or options.get("activations") or options.get("input_forget"))


def _total_bias(b: Array) -> Array:
    half = b.shape[0] // 2
    return b[:half] + b[half:]


def _recur(
    ctx: Context, step: Callable[..., State], projected: Array, state: State, mask: Array | None
) -> tuple[Array, State]:
    count = len(state)

    def body(*values: Array) -> State:
        old = values[:count]
        new = step(values[count], *old)
        if mask is not None:
            new = [ctx.xp.where(values[-1], *pair) for pair in zip(new, old, strict=True)]
        return [*new, new[0]]

    inputs = [projected] if mask is None else [projected, mask]
    last, (hidden,) = ctx.primitives.scan(body, state, inputs)
    return hidden, last
