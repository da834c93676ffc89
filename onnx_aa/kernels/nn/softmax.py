"""Softmax, LogSoftmax and Hardmax, and the losses for classification."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._checks import check_choice, check_shape, normalize_axis
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import kernel


@kernel("Softmax", since=13, halves=True)
def softmax(ctx: Context, input: Array, axis: int) -> Array:
    """exp(x) / sum(exp(x)) along `axis`."""
    return ctx.primitives.softmax(input, axis=normalize_axis(axis, input.ndim))


@kernel("LogSoftmax", since=13, halves=True)
def log_softmax(ctx: Context, input: Array, axis: int) -> Array:
    """x - log(sum(exp(x))) along `axis`."""
    return ctx.primitives.log_softmax(input, axis=normalize_axis(axis, input.ndim))


@kernel("Hardmax", since=13)
def hardmax(ctx: Context, input: Array, axis: int) -> Array:
    """1 at the first maximum along `axis`, and 0 elsewhere."""
    xp, axis = ctx.xp, normalize_axis(axis, input.ndim)
    if 0 in input.shape:
        return input
    first = xp.argmax(input, axis=axis, keepdims=True)
    positions = xp.arange(input.shape[axis], dtype=first.dtype, device=ctx.device)
    positions = xp.reshape(positions, (-1, *(1,) * (input.ndim - axis - 1)))
    return xp.astype(positions == first, input.dtype)


@kernel("Softmax", since=1, halves=True)
def softmax_1(ctx: Context, input: Array, axis: int) -> Array:
    """exp(x) / sum(exp(x)) over all axes from `axis` on, which form one row."""
    return _on_flattened(ctx, softmax, input, axis)


@kernel("LogSoftmax", since=1, halves=True)
def log_softmax_1(ctx: Context, input: Array, axis: int) -> Array:
    """x - log(sum(exp(x))) over all axes from `axis` on, which form one row."""
    return _on_flattened(ctx, log_softmax, input, axis)


@kernel("Hardmax", since=1)
def hardmax_1(ctx: Context, input: Array, axis: int) -> Array:
    """1 at the first maximum and 0 elsewhere, over all axes from `axis` on, which form one row."""
    return _on_flattened(ctx, hardmax, input, axis)


def _on_flattened(ctx: Context, function: Callable[..., Array], x: Array, axis: int) -> Array:
    """Before opset 13, all dimensions from `axis` onward form one row."""
    axis, shape = normalize_axis(axis, x.ndim), x.shape
    if axis == x.ndim - 1:
        return function(ctx, x, axis)
    rows = ctx.xp.reshape(x, (prod(shape[:axis]), prod(shape[axis:])))
    return ctx.xp.reshape(function(ctx, rows, 1), shape)


@kernel("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood_loss(
    ctx: Context,
    input: Array,
    target: Array,
    weight: Array | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
) -> Array:
    """-input[n, c, ...] * weight[c], where c = target[n, ...], and then their sum or mean.

    The mean divides by the sum of those weights. A target of `ignore_index` counts for nothing.
    """
    _check_shapes(("input", "target", "weight"), input, target, weight)
    return _loss(ctx, input, target, weight, reduction, ignore_index)


@kernel("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy_loss(
    ctx: Context,
    scores: Array,
    labels: Array,
    weights: Array | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
) -> tuple[Array, Array]:
    """NegativeLogLikelihoodLoss of LogSoftmax(scores) along axis 1, which is the second result."""
    _check_shapes(("scores", "labels", "weights"), scores, labels, weights)
    log_prob = ctx.primitives.log_softmax(scores, axis=1)
    return _loss(ctx, log_prob, labels, weights, reduction, ignore_index), log_prob


def _check_shapes(
    names: tuple[str, str, str], scores: Array, labels: Array, weights: Array | None
) -> None:
    check_shape(names[0], scores, ("batch", "classes", *scores.shape[2:]))
    check_shape(names[1], labels, (scores.shape[0], *scores.shape[2:]))
    check_shape(names[2], weights, scores.shape[1:2])


def _loss(
    ctx: Context,
    log_prob: Array,
    labels: Array,
    weights: Array | None,
    reduction: str,
    ignore_index: int | None,
) -> Array:
    xp = ctx.xp
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    limits = xp.iinfo(labels.dtype)
    if ignore_index is not None and limits.min <= ignore_index <= limits.max:
        counts = labels != ignore_index
    else:
        counts = xp.ones_like(labels, dtype=xp.bool)
    labels = xp.astype(xp.where(counts, labels, 0), ctx.index_dtype, copy=False)
    labels = checked_indices(ctx, labels, log_prob.shape[1], negative=False)

    picked = ctx.primitives.take_along_axis(log_prob, labels[:, None, ...], axis=1)[:, 0, ...]
    # Not a product with a weight of 0: an ignored sample may have a probability of 0.
    losses = xp.where(counts, -picked, 0.0)
    if weights is None:
        shares = xp.astype(counts, losses.dtype)
    else:
        shares = xp.where(counts, ctx.primitives.take(weights, labels, axis=0), 0.0)
        losses = losses * shares
    if reduction == "none":
        return losses
    return ctx.primitives.weighted_mean(losses, 1.0 if reduction == "sum" else xp.sum(shares))


@primitive
def weighted_mean(ctx: Context, losses: Array, total_weight: Array | float) -> Array:
    """The sum of weighted losses, divided by the sum of their weights."""
    return ctx.xp.divide(ctx.xp.sum(losses), total_weight)
