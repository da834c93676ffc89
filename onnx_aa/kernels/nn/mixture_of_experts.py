"""onnxruntime's mixtures of experts, with float or quantised weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, prod
from operator import itemgetter
from typing import TypeAlias

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._checks import check_choice, check_shape, check_together
from onnx_aa.kernels._kernel import contrib
from onnx_aa.kernels.attention._heads import refuse_options
from onnx_aa.kernels.quantized.block_weights import check_blocks
from onnx_aa.kernels.quantized.quantization import NARROW_FLOATS
from onnx_aa.primitives.matmul import upcast
from onnx_aa.primitives.quantization import split_fields


@contrib(
    "MoE",
    "input: T, router_probs: T, fc1_experts_weights: T, fc1_experts_bias?: T, "
    "fc2_experts_weights: T, fc2_experts_bias?: T, fc3_experts_weights?: T, fc3_experts_bias?: T "
    "-> output: T",
    {"T": NARROW_FLOATS},
    halves=True,  # Only the chosen experts need widening.
)
def moe(
    ctx: Context,
    input: Array,
    router_probs: Array,
    fc1_experts_weights: Array,
    fc1_experts_bias: Array | None,
    fc2_experts_weights: Array,
    fc2_experts_bias: Array | None,
    fc3_experts_weights: Array | None,
    fc3_experts_bias: Array | None,
    k: int = 1,
    normalize_routing_weights: bool = False,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = inf,
    swiglu_limit_after_activation: bool = False,
    use_sparse_mixer: bool = False,
) -> Array:
    """For each token, the sum over its `k` best experts of share * fc2(activation(fc1(x))).

    The shares are the softmax of `router_probs`: over all experts, or with
    `normalize_routing_weights` over the chosen ones. With fc3, the activation is multiplied by
    fc3(x). "swiglu" is g * sigmoid(alpha * g) * (u + beta), where u is fc3(x) or half of fc1(x),
    and both are clipped to `swiglu_limit`, g only from above.
    """
    refuse_options(
        swiglu_limit_after_activation=swiglu_limit_after_activation,
        use_sparse_mixer=use_sparse_mixer,
    )
    chosen = _route(ctx, router_probs, k)

    def layer(name: str, weights: Array, bias: Array | None) -> Layer:
        check_shape(f"{name}_experts_weights", weights, (router_probs.shape[1], "out", "in"))
        return Layer(name, tuple(weights.shape), lambda pick: upcast(ctx, pick(weights)), bias)

    layers = [
        layer("fc1", fc1_experts_weights, fc1_experts_bias),
        layer("fc2", fc2_experts_weights, fc2_experts_bias),
    ]
    if fc3_experts_weights is not None:
        layers.append(layer("fc3", fc3_experts_weights, fc3_experts_bias))
    shares = _softmax_shares(ctx, router_probs, chosen, normalize_routing_weights)
    activation = Activation(
        activation_type, activation_alpha, activation_beta, swiglu_fusion, swiglu_limit
    )
    return _mix(ctx, input, chosen, shares, layers, activation)


@contrib(
    "QMoE",
    "input: T, router_probs: T, "
    "fc1_experts_weights: uint8, fc1_scales: S, fc1_experts_bias?: T, "
    "fc2_experts_weights: uint8, fc2_scales: S, fc2_experts_bias?: T, "
    "fc3_experts_weights?: uint8, fc3_scales?: S, fc3_experts_bias?: T, "
    "fc1_zero_points?: uint8, fc2_zero_points?: uint8, fc3_zero_points?: uint8, "
    "router_weights?: T -> output: T",
    {"T": NARROW_FLOATS, "S": NARROW_FLOATS},
    halves=True,
)
def quantized_moe(
    ctx: Context,
    input: Array,
    router_probs: Array,
    fc1_experts_weights: Array,
    fc1_scales: Array,
    fc1_experts_bias: Array | None,
    fc2_experts_weights: Array,
    fc2_scales: Array,
    fc2_experts_bias: Array | None,
    fc3_experts_weights: Array | None,
    fc3_scales: Array | None,
    fc3_experts_bias: Array | None,
    fc1_zero_points: Array | None,
    fc2_zero_points: Array | None,
    fc3_zero_points: Array | None,
    router_weights: Array | None,
    k: int = 1,
    normalize_routing_weights: bool = False,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = inf,
    swiglu_limit_after_activation: bool = False,
    use_sparse_mixer: bool = False,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    accuracy_level: int = 0,  # The least that is acceptable. We always give float32's.
) -> Array:
    """MoE, for the weights (codes - zero_points) * scales.

    Bytes pack the codes, lowest bits first. A scale serves an output, or `block_size` of its
    inputs, and the zero point defaults to 2 ** (bits - 1). The shares are `router_weights` if
    given, and else the softmax of the chosen experts' `router_probs`.
    """
    refuse_options(
        swiglu_limit_after_activation=swiglu_limit_after_activation,
        use_sparse_mixer=use_sparse_mixer,
        weights_prepacked=weights_prepacked == 1,
    )
    check_choice("quant_type", quant_type, ["int"])
    check_together(fc3_experts_weights=fc3_experts_weights, fc3_scales=fc3_scales)
    chosen = _route(ctx, router_probs, k)

    def layer(name: str, bits: int, weights: Array, *tables: Array | None) -> Layer:
        check_shape(f"{name}_experts_weights", weights, (router_probs.shape[1], "out", "bytes"))
        return _packed_layer(ctx, name, bits or expert_weight_bits, block_size, weights, *tables)

    fc1 = fc1_experts_weights, fc1_scales, fc1_zero_points, fc1_experts_bias
    fc2 = fc2_experts_weights, fc2_scales, fc2_zero_points, fc2_experts_bias
    fc3 = fc3_experts_weights, fc3_scales, fc3_zero_points, fc3_experts_bias
    layers = [
        layer("fc1", fc1_expert_weight_bits, *fc1),
        layer("fc2", fc2_expert_weight_bits, *fc2),
    ]
    if fc3_experts_weights is not None:
        layers.append(layer("fc3", fc3_expert_weight_bits, *fc3))
    if router_weights is None:  # Unlike its MoE, onnxruntime's QMoE then always normalises.
        shares = _softmax_shares(ctx, router_probs, chosen, normalize=True)
    else:
        check_shape("router_weights", router_weights, router_probs.shape)
        shares = _given_shares(ctx, router_weights, chosen, normalize_routing_weights)
    activation = Activation(
        activation_type, activation_alpha, activation_beta, swiglu_fusion, swiglu_limit
    )
    return _mix(ctx, input, chosen, shares, layers, activation)


def _softmax_shares(ctx: Context, logits: Array, chosen: Array, normalize: bool) -> Array:
    softmax, logits = ctx.primitives.softmax, upcast(ctx, logits)
    if normalize:
        return softmax(ctx.primitives.take_along_axis(logits, chosen, axis=1), axis=1)
    return ctx.primitives.take_along_axis(softmax(logits, axis=1), chosen, axis=1)


def _given_shares(ctx: Context, weights: Array, chosen: Array, normalize: bool) -> Array:
    shares = ctx.primitives.take_along_axis(upcast(ctx, weights), chosen, axis=1)
    if not normalize:
        return shares
    total = ctx.xp.sum(shares, axis=1, keepdims=True)
    return ctx.xp.divide(shares, ctx.xp.where(total == 0, inf, total))


def _packed_layer(
    ctx: Context,
    name: str,
    bits: int,
    block_size: int,
    weights: Array,
    scales: Array,
    zero_points: Array | None,
    bias: Array | None,
) -> Layer:
    """A layer with a scale for each output, or for each block of that output's inputs."""
    check_choice("expert_weight_bits", bits, (2, 4, 8))
    xp, (count, outputs, size) = ctx.xp, weights.shape
    inputs = size * 8 // bits
    grid: tuple[int, ...] = (outputs,)
    if block_size > 0:
        check_blocks(block_size)
        if inputs % block_size:
            raise InvalidArgumentError(
                f'"block_size" is {block_size}, but {name} has {inputs} inputs. Give a divisor.'
            )
        grid = (outputs, inputs // block_size)
    check_shape(f"{name}_scales", scales, (count, *grid))
    check_shape(f"{name}_zero_points", zero_points, (count, *grid[:-1], -(-grid[-1] * bits // 8)))

    def weight(pick: Pick) -> Array:
        codes = xp.astype(split_fields(ctx, pick(weights), bits), xp.float32)
        codes = xp.reshape(codes, (*grid, block_size if block_size > 0 else inputs))
        zero: Array = 2.0 ** (bits - 1)
        if zero_points is not None:
            zero = split_fields(ctx, pick(zero_points), bits)[..., : grid[-1], None]
            zero = xp.astype(zero, xp.float32)
        return xp.reshape((codes - zero) * upcast(ctx, pick(scales))[..., None], (outputs, inputs))

    return Layer(name, (count, outputs, inputs), weight, bias)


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
        bias = None if self.bias is None else upcast(ctx, pick(self.bias))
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


def _route(ctx: Context, router_probs: Array, k: int) -> Array:
    """Each token's `k` best experts. As in onnxruntime, the later one wins a tie."""
    check_shape("router_probs", router_probs, ("tokens", "experts"))
    count = router_probs.shape[1]
    if not 1 <= k <= count:
        raise InvalidArgumentError(f'"k" is {k}, with {count} experts. Choose from 1 to {count}.')
    best = ctx.primitives.top_k(ctx.xp.flip(upcast(ctx, router_probs), axis=1), k, largest=True)
    return count - 1 - ctx.xp.astype(best, ctx.index_dtype)


def _mix(
    ctx: Context,
    input: Array,
    chosen: Array,
    shares: Array,
    layers: Sequence[Layer],
    activation: Activation,
) -> Array:
    """The sum of the chosen experts' results, each by its share. `layers` are fc1, fc2 and fc3."""
    check_shape("input", input, ("tokens", "hidden"), ("batch", "length", "hidden"))
    xp, tokens, hidden = ctx.xp, chosen.shape[0], input.shape[-1]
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

    rows = upcast(ctx, xp.reshape(input, (tokens, hidden)))
    y = ctx.primitives.run_experts(expert, first.shape[0], rows, chosen)
    return xp.reshape(xp.sum(y * shares[..., None], axis=1), input.shape)


@primitive
def run_experts(ctx: Context, expert: Expert, count: int, rows: Array, chosen: Array) -> Array:
    """[tokens, k, hidden]: what each of a token's `k` chosen experts makes of its row."""
    y = ctx.xp.zeros((*chosen.shape, rows.shape[1]), dtype=rows.dtype, device=ctx.device)
    for index in range(count):
        own = expert(itemgetter((index, ...)), rows)
        y = ctx.xp.where(chosen[..., None] == index, own[:, None, :], y)
    return y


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
