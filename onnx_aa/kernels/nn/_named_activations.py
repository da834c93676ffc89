"""The activations that recurrent layers and FusedConv name in their attributes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels.nn import activations
from onnx_aa.primitives.recurrent import Activation

Table: TypeAlias = Mapping[str, tuple[Callable[..., Array], Mapping[str, float]]]
"""By name: a function, and the defaults of its parameters."""


def _tanh(ctx: Context, x: Array) -> Array:
    return ctx.xp.tanh(x)


def _scaled_tanh(ctx: Context, x: Array, alpha: float, beta: float) -> Array:
    return alpha * ctx.xp.tanh(beta * x)


def _affine(ctx: Context, x: Array, alpha: float, beta: float) -> Array:
    return alpha * x + beta


def _thresholded_relu(ctx: Context, x: Array, alpha: float) -> Array:
    # Unlike the operator of this name, the recurrent layers keep a value at the threshold.
    return ctx.xp.where(x >= alpha, x, 0.0)


def _clip(ctx: Context, x: Array, low: float, high: float) -> Array:
    return ctx.primitives.clip(x, low, high)


_COMMON: Table = {
    "Relu": (activations.relu, {}),
    "Tanh": (_tanh, {}),
    "Sigmoid": (activations.sigmoid, {}),
    "LeakyRelu": (activations.leaky_relu, {"alpha": 0.01}),
    "HardSigmoid": (activations.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
}
_RECURRENT: Table = {
    **_COMMON,
    "Affine": (_affine, {"alpha": 1.0, "beta": 0.0}),
    "ThresholdedRelu": (_thresholded_relu, {"alpha": 1.0}),
    "ScaledTanh": (_scaled_tanh, {"alpha": 1.0, "beta": 1.0}),
    "Elu": (activations.elu, {"alpha": 1.0}),
    "Softsign": (activations.softsign, {}),
    "Softplus": (activations.softplus, {}),
}
_FUSED: Table = {
    **_COMMON,
    "HardSwish": (activations.hard_swish, {}),
    "Clip": (_clip, {"low": float("-inf"), "high": float("inf")}),
}


def recurrent_activations(
    ctx: Context, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each function that has an alpha or a beta takes the next one, or else its default."""
    remaining = {"alpha": iter(alphas), "beta": iter(betas)}
    functions: list[Activation] = []
    for name in names:
        function, defaults = _look_up(_RECURRENT, name)
        values = {key: next(remaining[key], default) for key, default in defaults.items()}
        functions.append(partial(function, ctx, **values))
    return functions


def fused_activation(ctx: Context, name: str, values: Sequence[float]) -> Activation:
    function, parameters = _look_up(_FUSED, name)
    if parameters and len(values) != len(parameters):
        raise InvalidArgumentError(
            f'"activation_params" is {list(values)}. For {name}, give {" and ".join(parameters)}.'
        )
    return partial(function, ctx, **dict(zip(parameters, values, strict=False)))


def _look_up(table: Table, name: str) -> tuple[Callable[..., Array], Mapping[str, float]]:
    for known, entry in table.items():
        if known.lower() == name.lower():  # Some exporters write "sigmoid".
            return entry
    raise InvalidArgumentError(f'"{name}" is not an activation. Choose from: {", ".join(table)}.')
