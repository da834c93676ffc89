"""What MoE and QMoE share: choosing each token's experts, and running only those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, prod
from typing import TypeAlias

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.kernels.math.matmul import assign_blocks
from onnx_aa.primitives.matmul import widen

Pick: TypeAlias = Callable[[Array], Array]
"""Takes one expert's part of a table that has all of theirs."""
Expert: TypeAlias = Callable[[Pick, Array], Array]
"""Runs one expert on some rows."""

_ACTIVATIONS: dict[str, Callable[[Context, Array], Array]] = {
    "relu": lambda ctx, x: ctx.primitives.relu(x),
    "gelu": lambda ctx, x: ctx.primitives.gelu(x, approximate=True),
    "silu": lambda ctx, x: x * ctx.primitives.sigmoid(x),
    "identity": lambda ctx, x: x,
}


@dataclass(frozen=True)
class Layer:
    """One linear layer of every expert."""

    name: str
    shape: tuple[int, int, int]
    """Experts, outputs and inputs."""
    weight: Callable[[Pick], Array]
    """One expert's, as [outputs, inputs] floats."""
    bias: Array | None

    def __call__(self, ctx: Context, pick: Pick, x: Array) -> Array:
        bias = None if self.bias is None else widen(ctx, pick(self.bias))
        return ctx.primitives.linear(x, ctx.xp.matrix_transpose(self.weight(pick)), bias)


@dataclass(frozen=True)
class Activation:
    """The attributes that say what happens between an expert's layers."""

    type: str
    alpha: float
    beta: float
    fusion: int
    limit: float

    def __call__(self, ctx: Context, x: Array, up: Array | None) -> Array:
        if self.type != "swiglu":
            y = _ACTIVATIONS[self.type](ctx, x)
            return y if up is None else y * up
        if up is None:
            half = x.shape[1] // 2
            x, up = (x[:, ::2], x[:, 1::2]) if self.fusion == 1 else (x[:, :half], x[:, half:])
        if self.limit < inf:
            x = ctx.primitives.clip(x, -inf, self.limit)
            up = ctx.primitives.clip(up, -self.limit, self.limit)
        return x * ctx.primitives.sigmoid(self.alpha * x) * (up + self.beta)


def route(ctx: Context, router_probs: Array, k: int) -> Array:
    """Each token's `k` best experts. As in onnxruntime, the later one wins a tie."""
    check_shape("router_probs", router_probs, ("tokens", "experts"))
    count = router_probs.shape[1]
    if not 1 <= k <= count:
        raise InvalidArgumentError(f'"k" is {k}, with {count} experts. Choose from 1 to {count}.')
    best = ctx.primitives.top_k(ctx.xp.flip(widen(ctx, router_probs), axis=1), k, largest=True)
    return count - 1 - ctx.xp.astype(best, ctx.index_dtype)


def mix(
    ctx: Context,
    input: Array,
    chosen: Array,
    shares: Array,
    layers: Sequence[Layer],
    activation: Activation,
) -> Array:
    """The sum of the chosen experts' results, each by its share. `layers` are fc1, fc2 and fc3."""
    check_shape("input", input, ("tokens", "hidden"), ("batch", "length", "hidden"))
    xp, (tokens, k), hidden = ctx.xp, chosen.shape, input.shape[-1]
    if prod(input.shape[:-1]) != tokens:
        raise InvalidArgumentError(
            f'"input" has the shape {list(input.shape)}, but "router_probs" has {tokens} rows. '
            "Give one row for each token."
        )
    _check_layers(layers, activation, hidden)
    if 0 in input.shape:
        return input
    first, last, *third = layers

    def expert(pick: Pick, x: Array) -> Array:
        up = third[0](ctx, pick, x) if third else None
        return last(ctx, pick, activation(ctx, first(ctx, pick, x), up))

    ctx.reserve((tokens, k, max(hidden, first.shape[1])), xp.float32)
    rows, chosen = widen(ctx, xp.reshape(input, (tokens, hidden))), xp.reshape(chosen, (-1,))
    if ctx.on_cpu and not ctx.is_traced(chosen):
        y = _by_expert(ctx, expert, rows, chosen, k)
    else:
        y = _by_block(ctx, expert, rows, chosen, k, first.shape[0])
    y = xp.sum(xp.reshape(y, (tokens, k, hidden)) * shares[..., None], axis=1)
    return xp.reshape(y, input.shape)


def _by_expert(ctx: Context, expert: Expert, rows: Array, chosen: Array, k: int) -> Array:
    """Where the choices cost nothing to read: each expert that is chosen runs once, in place."""
    take, owners = ctx.primitives.take, ctx.to_host(chosen)
    parts = []
    for owner in np.unique(owners).tolist():
        own = take(rows, ctx.asarray(np.flatnonzero(owners == owner) // k), axis=0)
        parts.append(expert(lambda table, owner=owner: table[owner, ...], own))  # type: ignore[misc]
    places = np.argsort(np.argsort(owners, kind="stable"))
    return take(ctx.xp.concat(parts), ctx.asarray(places), axis=0)


def _by_block(
    ctx: Context, expert: Expert, rows: Array, chosen: Array, k: int, count: int
) -> Array:
    """Elsewhere: equal blocks of rows that each have one expert, at most twice the least work."""
    xp, take, routes = ctx.xp, ctx.primitives.take, chosen.shape[0]
    size = -(-routes // count)
    slots, owners = assign_blocks(ctx, chosen, count, size)
    tokens = xp.arange(routes, dtype=ctx.index_dtype, device=ctx.device) // k
    # A spare row repeats the first token, and nothing reads its result.
    sources = xp.zeros((owners.shape[0] * size,), dtype=tokens.dtype, device=ctx.device)
    sources = xp.reshape(ctx.primitives.scatter(sources, slots, tokens), (-1, size))

    def run(owner: Array, block: Array) -> list[Array]:
        return [expert(lambda table: take(table, owner, axis=0), block)]

    _, (y,) = ctx.primitives.scan(run, [], [owners, take(rows, sources, axis=0)])
    return take(xp.reshape(y, (-1, rows.shape[1])), slots, axis=0)


def _check_layers(layers: Sequence[Layer], activation: Activation, hidden: int) -> None:
    check_choice("activation_type", activation.type, [*_ACTIVATIONS, "swiglu"])
    count, _, inner = layers[1].shape
    is_fused = activation.type == "swiglu" and len(layers) == 2
    if activation.type == "swiglu" and activation.fusion not in ((1, 2) if is_fused else (0,)):
        raise InvalidArgumentError(
            f'"swiglu_fusion" is {activation.fusion}. Choose 0 with fc3. Without it, choose 1 if '
            "fc1's outputs alternate between gate and value, or 2 if the gates come first."
        )
    wanted = [(inner * (1 + is_fused), hidden), (hidden, inner), (inner, hidden)]
    for layer, shape in zip(layers, wanted, strict=False):
        if layer.shape != (count, *shape):
            raise InvalidArgumentError(
                f'"{layer.name}_experts_weights" holds weights of the shape {list(layer.shape)}. '
                f"Give it [experts, outputs, inputs], which is {[count, *shape]} here."
            )
        check_shape(f"{layer.name}_experts_bias", layer.bias, layer.shape[:2])
