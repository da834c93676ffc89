"""The operators that draw random numbers."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import (
    as_numbers,
    has_negative,
)
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._kernel import Anywhere, kernel, type_from
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.primitives.random import Distribution

_RANDOM = {"random": True, "exact_types": True, "output_types": type_from("dtype")}


@kernel("RandomNormal", **_RANDOM)
def random_normal(
    ctx: Context,
    shape: tuple[int, ...],
    mean: float,
    scale: float,
    dtype: DataType | None = None,
    seed: float | None = None,
) -> Array:
    """Independent normal numbers with the mean `mean` and the standard deviation `scale`."""
    return _draw(ctx, "normal", (mean, scale), shape, seed)


@kernel("RandomUniform", **_RANDOM)
def random_uniform(
    ctx: Context,
    shape: tuple[int, ...],
    low: float,
    high: float,
    dtype: DataType | None = None,
    seed: float | None = None,
) -> Array:
    """Independent uniform numbers in [low, high)."""
    return _draw(ctx, "uniform", (low, high), shape, seed)


# The input is not `Shaped`: that would make these shape arithmetic, which runs on the host.
@kernel("RandomNormalLike", **_RANDOM)
def random_normal_like(
    ctx: Context,
    input: Anywhere,
    mean: float,
    scale: float,
    dtype: DataType | None = None,
    seed: float | None = None,
) -> Array:
    """Normal numbers by `mean` and standard deviation `scale`, in the shape of `input`."""
    return _draw(ctx, "normal", (mean, scale), input.shape, seed)


@kernel("RandomUniformLike", **_RANDOM)
def random_uniform_like(
    ctx: Context,
    input: Anywhere,
    low: float,
    high: float,
    dtype: DataType | None = None,
    seed: float | None = None,
) -> Array:
    """Uniform numbers in [low, high), in the shape of `input`."""
    return _draw(ctx, "uniform", (low, high), input.shape, seed)


@kernel("Bernoulli", since=15, **_RANDOM)
def bernoulli(
    ctx: Context, input: Array, dtype: DataType | None = None, seed: float | None = None
) -> Array:
    """1 with the probability that each element gives, and else 0."""
    return unit_uniform(ctx, input.shape, seed) < input


@kernel("Multinomial", since=7, **_RANDOM)
def multinomial(
    ctx: Context, input: Array, dtype: DataType, sample_size: int, seed: float | None = None
) -> Array:
    """For each row of logits, `sample_size` classes drawn with the probabilities softmax(row)."""
    xp = ctx.xp
    check_shape("input", input, ("batch", "classes"))
    batch, classes = input.shape
    if sample_size < 0 or not classes:
        raise InvalidArgumentError(
            f"cannot draw {sample_size} samples from {classes} classes. Give at least one class, "
            'and a "sample_size" of 0 or more.'
        )
    # As in onnxruntime, a class whose logit is not finite is never drawn.
    logits = xp.astype(xp.where(xp.isfinite(input), input, -xp.inf), ctx.widest_float)
    totals = xp.cumulative_sum(xp.exp(logits - xp.max(logits, axis=1, keepdims=True)), axis=1)
    targets = unit_uniform(ctx, (batch, sample_size), seed) * totals[:, -1:]

    # Bisection counts the running totals that each target has reached.
    found = xp.zeros(targets.shape, dtype=ctx.index_dtype, device=ctx.device)
    for bit in reversed(range((as_numbers([classes], "of classes")[0] - 1).bit_length())):
        tried = xp.clip(found + 2**bit, max=classes - 1)
        found = xp.where(
            ctx.primitives.take_along_axis(totals, tried - 1, axis=1) <= targets, tried, found
        )
    return found


def unit_uniform(ctx: Context, shape: Sequence[int], seed: float | None) -> Array:
    """Numbers in [0, 1), as float32 because every backend has it."""
    return ctx.primitives.draw("uniform", (0.0, 1.0), tuple(shape), DataType.FLOAT, seed=seed)


def _draw(
    ctx: Context,
    distribution: Distribution,
    parameters: tuple[float, float],
    shape: Sequence[int],
    seed: float | None,
) -> Array:
    if has_negative(shape):
        raise InvalidArgumentError(f'"shape" is {list(shape)}. Give sizes of 0 or more.')
    type_ = ctx.output_types[0] if ctx.has(ctx.output_types[0]) else DataType.FLOAT
    return ctx.primitives.draw(distribution, parameters, tuple(shape), type_, seed=seed)
