"""Optimisers and the Gradient operator."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import FLOATS, UNKNOWN, Array, Type, type_name
from onnx_aa.kernels._checks import as_scalar, check_choice
from onnx_aa.kernels._kernel import Body, TypeRule, kernel

_TRAINING = "ai.onnx.preview.training"


def _with_states(*states: str) -> TypeRule:
    """Every output has the type of the input that it replaces."""
    kinds = ("the tensors", "their gradients", *states)

    def rule(attributes: Mapping[str, Any], input_types: Sequence[Type]) -> Sequence[Type]:
        types = input_types[2:]
        count, rest = divmod(len(types), len(kinds))
        if rest or None in types:
            raise InvalidArgumentError(
                f"{sum(t is not None for t in types)} inputs follow R and T. Give {len(kinds)} "
                f"for each tensor: {', then '.join(kinds)}."
            )
        return [*types[:count], *types[2 * count :]]

    return rule


@kernel("Adagrad", domain=_TRAINING, output_types=_with_states("their sums of squares"))
def adagrad(
    ctx: Context,
    r: Array,
    t: Array,
    inputs: Sequence[Array],
    decay_factor: float,
    epsilon: float,
    norm_coefficient: float,
) -> tuple[Array, ...]:
    """One step of Adagrad, at the learning rate r after t updates.

        g = g + norm_coefficient * x
        h = h + g²
        x = x - r / (1 + t * decay_factor) * g / (√h + epsilon)

    The inputs are all the tensors x, then their gradients g, then their h. The outputs are the new
    x and h.
    """
    r, t = _scalars(ctx, r, t)
    rate = r / (1 + t * decay_factor)

    def step(x: Array, g: Array, h: Array) -> tuple[Array, ...]:
        g = norm_coefficient * x + g
        h = h + g * g
        return x - _like(ctx, rate, x) * g / (ctx.xp.sqrt(h) + epsilon), h

    return _for_each(step, inputs, 3)


@kernel("Adam", domain=_TRAINING, output_types=_with_states("their means", "their mean squares"))
def adam(
    ctx: Context,
    r: Array,
    t: Array,
    inputs: Sequence[Array],
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> tuple[Array, ...]:
    """One step of Adam, at the learning rate r after t updates.

        g = g + norm_coefficient * x
        v = alpha * v + (1 - alpha) * g
        h = beta * h + (1 - beta) * g²
        rate = r * √(1 - beta^t) / (1 - alpha^t), or r at t = 0
        x = (1 - norm_coefficient_post) * (x - rate * v / (√h + epsilon))

    The inputs are all the tensors x, then their gradients g, then their v, then their h. The
    outputs are the new x, v and h.
    """
    xp = ctx.xp
    r, t = _scalars(ctx, r, t)
    rate = r * xp.where(t > 0, xp.sqrt(1 - beta**t) / (1 - alpha**t), 1.0)

    def step(x: Array, g: Array, v: Array, h: Array) -> tuple[Array, ...]:
        g = norm_coefficient * x + g
        v = alpha * v + (1 - alpha) * g
        h = beta * h + (1 - beta) * g * g
        x = x - _like(ctx, rate, x) * v / (xp.sqrt(h) + epsilon)
        return (1 - norm_coefficient_post) * x, v, h

    return _for_each(step, inputs, 4)


@kernel("Momentum", domain=_TRAINING, output_types=_with_states("their momenta"))
def momentum(
    ctx: Context,
    r: Array,
    t: Array,
    inputs: Sequence[Array],
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> tuple[Array, ...]:
    """One step of gradient descent with momentum, at the learning rate r after t updates.

        g = g + norm_coefficient * x
        v = alpha * v + beta * g, with 1 for beta at t = 0
        x = x - r * v, or in the mode "nesterov", x - r * (g + alpha * v)

    The inputs are all the tensors x, then their gradients g, then their v. The outputs are the new
    x and v.
    """
    check_choice("mode", mode, ("standard", "nesterov"))
    r, t = _scalars(ctx, r, t)

    def step(x: Array, g: Array, v: Array) -> tuple[Array, ...]:
        g = norm_coefficient * x + g
        v = alpha * v + ctx.xp.where(t > 0, beta * g, g)
        return x - _like(ctx, r, x) * (g + alpha * v if mode == "nesterov" else v), v

    return _for_each(step, inputs, 3)


def _scalars(ctx: Context, r: Array, t: Array) -> list[Array]:
    """The learning rate and the update count, as the widest floats."""
    scalars = as_scalar(ctx, "R", r), as_scalar(ctx, "T", t)
    return [ctx.xp.astype(x, ctx.widest_float) for x in scalars]


def _like(ctx: Context, scalar: Array, x: Array) -> Array:
    return ctx.xp.astype(scalar, x.dtype, copy=False)


def _for_each(
    step: Callable[..., tuple[Array, ...]], inputs: Sequence[Array], kinds: int
) -> tuple[Array, ...]:
    count = len(inputs) // kinds
    results = [step(*inputs[index::count]) for index in range(count)]
    return tuple(chain.from_iterable(zip(*results, strict=True)))


def _types(attributes: Mapping[str, Any], input_types: Sequence[Type]) -> Sequence[Type]:
    xs = input_types[: len(attributes["xs"])]
    for type_ in [*xs, *(attributes["body"].infer(input_types) or ())]:
        if type_ not in FLOATS and type_ != UNKNOWN:
            raise InvalidArgumentError(
                f'"xs" and "y" must name floats, but one is a {type_name(type_)}. Name an input '
                'that has no gradient in "zs".'
            )
    return xs


# The loader gives the node a `body`: the part of its graph from "xs" and "zs" to "y".
@kernel(
    "Gradient",
    domain="ai.onnx.preview.training",
    signature="Inputs...: any -> Outputs...: any",
    output_types=_types,
    halves=True,
)
def gradient(
    ctx: Context,
    inputs: Sequence[Array],
    body: Body,
    xs: tuple[str, ...],
    y: str,
    zs: tuple[str, ...] = (),
) -> tuple[Array, ...]:
    """The gradient of sum(y) by each of `xs`, at the inputs.

    The inputs are values for `xs`, and then for `zs`, the other tensors that y depends on.
    """

    def total(*variables: Array) -> Array:
        (result,) = body(*variables, *inputs[len(xs) :])
        return ctx.xp.sum(ctx.to_device(result))

    return tuple(ctx.gradient(total, inputs[: len(xs)]))
