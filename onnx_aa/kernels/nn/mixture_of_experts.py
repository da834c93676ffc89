"""onnxruntime's mixtures of experts, with float or quantised weights."""

from __future__ import annotations

from math import inf

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._kernel import MICROSOFT, kernel
from onnx_aa.kernels._shape_checks import check_shape, check_together
from onnx_aa.kernels.attention._heads import refuse_options
from onnx_aa.kernels.nn._experts import Activation, Layer, Pick, mix, route
from onnx_aa.kernels.quantized.matmul_nbits import NARROW_FLOATS, check_blocks
from onnx_aa.primitives.block_weights import split_fields
from onnx_aa.primitives.matmul import widen


@kernel(
    "MoE",
    domain=MICROSOFT,
    signature="input: T, router_probs: T, fc1_experts_weights: T, fc1_experts_bias?: T, "
    "fc2_experts_weights: T, fc2_experts_bias?: T, fc3_experts_weights?: T, fc3_experts_bias?: T "
    "-> output: T",
    constraints={"T": NARROW_FLOATS},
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
    refuse_options(
        swiglu_limit_after_activation=swiglu_limit_after_activation,
        use_sparse_mixer=use_sparse_mixer,
    )
    chosen = route(ctx, router_probs, k)

    def layer(name: str, weights: Array, bias: Array | None) -> Layer:
        check_shape(f"{name}_experts_weights", weights, (router_probs.shape[1], "out", "in"))
        return Layer(name, tuple(weights.shape), lambda pick: widen(ctx, pick(weights)), bias)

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
    return mix(ctx, input, chosen, shares, layers, activation)


@kernel(
    "QMoE",
    domain=MICROSOFT,
    signature="input: T, router_probs: T, "
    "fc1_experts_weights: uint8, fc1_scales: S, fc1_experts_bias?: T, "
    "fc2_experts_weights: uint8, fc2_scales: S, fc2_experts_bias?: T, "
    "fc3_experts_weights?: uint8, fc3_scales?: S, fc3_experts_bias?: T, "
    "fc1_zero_points?: uint8, fc2_zero_points?: uint8, fc3_zero_points?: uint8, "
    "router_weights?: T -> output: T",
    constraints={"T": NARROW_FLOATS, "S": NARROW_FLOATS},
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
    refuse_options(
        swiglu_limit_after_activation=swiglu_limit_after_activation,
        use_sparse_mixer=use_sparse_mixer,
        weights_prepacked=weights_prepacked == 1,
    )
    check_choice("quant_type", quant_type, ["int"])
    check_together(fc3_experts_weights=fc3_experts_weights, fc3_scales=fc3_scales)
    chosen = route(ctx, router_probs, k)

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
    return mix(ctx, input, chosen, shares, layers, activation)


def _softmax_shares(ctx: Context, logits: Array, chosen: Array, normalize: bool) -> Array:
    softmax, logits = ctx.primitives.softmax, widen(ctx, logits)
    if normalize:
        return softmax(ctx.primitives.take_along_axis(logits, chosen, axis=1), axis=1)
    return ctx.primitives.take_along_axis(softmax(logits, axis=1), chosen, axis=1)


def _given_shares(ctx: Context, weights: Array, chosen: Array, normalize: bool) -> Array:
    shares = ctx.primitives.take_along_axis(widen(ctx, weights), chosen, axis=1)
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
        return xp.reshape((codes - zero) * widen(ctx, pick(scales))[..., None], (outputs, inputs))

    return Layer(name, (count, outputs, inputs), weight, bias)
