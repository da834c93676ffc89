"""Losses for classification."""

from __future__ import annotations

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels._shape_checks import check_shape

_REDUCTIONS = ("none", "sum", "mean")


@kernel("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood_loss(
    ctx: Context,
    input: Array,
    target: Array,
    weight: Array | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
) -> Array:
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
    if reduction not in _REDUCTIONS:
        raise InvalidArgumentError(
            f'"reduction" is "{reduction}". Choose from: {", ".join(_REDUCTIONS)}.'
        )
    limits = xp.iinfo(labels.dtype)
    if ignore_index is not None and limits.min <= ignore_index <= limits.max:
        counts = labels != ignore_index
    else:
        counts = xp.ones_like(labels, dtype=xp.bool)
    labels = xp.astype(xp.where(counts, labels, 0), ctx.index_dtype, copy=False)
    labels = checked_indices(ctx, labels, log_prob.shape[1], negative=False)

    picked = ctx.primitives.take_along_axis(log_prob, xp.expand_dims(labels, axis=1), axis=1)[
        :, 0, ...
    ]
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
