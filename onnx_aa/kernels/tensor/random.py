"""The operators that draw random numbers, Dropout among them."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import as_numbers, has_negative
from onnx_aa.core.value_types import Array, Value
from onnx_aa.kernels._checks import as_scalar, check_shape
from onnx_aa.kernels._conversion import convert
from onnx_aa.kernels._kernel import Anywhere, Condition, kernel, type_from
from onnx_aa.primitives.matmul import upcast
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


@kernel("Dropout", since=12, halves=True, random=True)
def dropout(
    ctx: Context,
    data: Array,
    ratio: Array | None = None,
    training_mode: Condition | None = None,
    seed: int | None = None,
) -> Value:
    """In training, y = data * mask / (1 - ratio), where mask is false with probability `ratio`.

    The ratio is 0.5 by default. Outside training, y = data and the mask is all true.
    """
    check_shape("training_mode", training_mode, (), (1,))
    if training_mode is None or not ctx.to_host(training_mode).item():
        return _unchanged(ctx, data, mask=True)
    if ratio is None:
        return _drop(ctx, data, ctx.asarray(0.5), seed)
    share = upcast(ctx, as_scalar(ctx, "ratio", ratio))
    problem = '"ratio" is out of range. Give one of at least 0 and below 1.'
    return _drop(ctx, data, ctx.primitives.check(share, (share >= 0) & (share < 1), problem), seed)


@kernel("Dropout", since=7, halves=True)
def dropout_7(ctx: Context, data: Array, ratio: float) -> Value:
    """y = data. Opsets 7 to 11 leave the mode to the runtime, which infers.

    As in onnxruntime, the mask is all false.
    """
    return _unchanged(ctx, data, mask=False)


@kernel("Dropout", since=1, halves=True, random=True)
def dropout_1(ctx: Context, data: Array, ratio: float, is_test: bool) -> Value:
    """y = data * mask / (1 - ratio), where mask is false with probability `ratio`.

    Before opset 7, it trains unless `is_test`. With that, y = data and the mask is all false.
    """
    if is_test:
        return _unchanged(ctx, data, mask=False)
    if not 0 <= ratio < 1:
        raise InvalidArgumentError(f'"ratio" is {ratio:g}. Give one of at least 0 and below 1.')
    return _drop(ctx, data, ctx.asarray(ratio), seed=None)


def _unchanged(ctx: Context, data: Array, mask: bool) -> Value:
    if ctx.num_outputs < 2:
        return data
    return data, ctx.xp.full(data.shape, mask, dtype=ctx.xp.bool, device=ctx.device)


def _drop(ctx: Context, data: Array, ratio: Array, seed: int | None) -> tuple[Array, Array]:
    xp, x = ctx.xp, upcast(ctx, data)
    mask = unit_uniform(ctx, x.shape, seed) >= ratio
    y = x * (xp.astype(mask, x.dtype) / (1 - xp.astype(ratio, x.dtype)))
    return convert(ctx, y, ctx.output_types[0]), mask
