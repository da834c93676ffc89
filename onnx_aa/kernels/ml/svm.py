"""SVMClassifier and SVMRegressor, whose attributes are laid out as in libsvm."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._kernel import ML, kernel
from onnx_aa.kernels.ml._attributes import check_length, floats, label_type
from onnx_aa.kernels.ml._scores import (
    as_rows,
    class_labels,
    in_blocks,
    pick,
    table,
    transform,
    two_classes,
)
from onnx_aa.kernels.ml.linear import linear_scores

_MOST_SWEEPS = 100


@kernel("SVMRegressor", domain=ML)
def svm_regressor(
    ctx: Context,
    x: Array,
    kernel_type: str,
    n_supports: int,
    one_class: bool,
    post_transform: str,
    coefficients: tuple[float, ...] = (),
    kernel_params: tuple[float, ...] = (),
    rho: tuple[float, ...] = (),
    support_vectors: tuple[float, ...] = (),
) -> Array:
    rows = as_rows(ctx, x)
    check_length("rho", rho, 1, why="it is the intercept")
    if n_supports:
        check_length("coefficients", coefficients, n_supports, why="one for each support vector")
        weights = table(ctx, "weights", lambda: floats(coefficients)[:, None], ctx.widest_float)
        score = _margins(ctx, rows, support_vectors, weights, rho, kernel_type, kernel_params)
    else:
        score = linear_scores(ctx, rows, coefficients, rho, 1)
    if one_class:
        score = 2 * ctx.xp.astype(score > 0, score.dtype) - 1
    return transform(ctx, score, post_transform)


@kernel("SVMClassifier", domain=ML, output_types=label_type)
def svm_classifier(
    ctx: Context,
    x: Array,
    kernel_type: str,
    post_transform: str,
    coefficients: tuple[float, ...] = (),
    kernel_params: tuple[float, ...] = (),
    prob_a: tuple[float, ...] = (),
    prob_b: tuple[float, ...] = (),
    rho: tuple[float, ...] = (),
    support_vectors: tuple[float, ...] = (),
    vectors_per_class: tuple[int, ...] = (),
    **label_lists: Any,
) -> tuple[Array, Array]:
    rows, labels = as_rows(ctx, x), class_labels(ctx, label_lists)
    classes = labels.shape[0]
    if not any(vectors_per_class):
        winners, scores = _classify_linearly(ctx, rows, coefficients, rho, classes)
        return pick(ctx, labels, winners), transform(ctx, scores, post_transform)

    pairs = classes * (classes - 1) // 2
    check_length("vectors_per_class", vectors_per_class, classes, why="one for each class")
    check_length("rho", rho, pairs, why="one for each pair of classes")
    check_length("prob_a", prob_a, pairs, 0, why="one for each pair of classes")
    check_length("prob_b", prob_b, len(prob_a), why='as many as "prob_a" has')
    weights = ctx.once("weights", lambda: _pair_weights(ctx, coefficients, vectors_per_class))
    margins = _margins(ctx, rows, support_vectors, weights, rho, kernel_type, kernel_params)

    winners = pick(ctx, labels, _vote(ctx, margins, classes))
    if prob_a:
        scores = in_blocks(
            ctx, lambda m: _probabilities(ctx, m, prob_a, prob_b, classes), margins, classes**2
        )
        return winners, transform(ctx, scores, post_transform)
    if classes == 2:
        is_margin = post_transform == "NONE"
        return winners, two_classes(ctx, margins, post_transform, is_margin=is_margin)
    return winners, transform(ctx, margins, post_transform)


def _classify_linearly(
    ctx: Context, rows: Array, coefficients: tuple[float, ...], rho: tuple[float, ...], classes: int
) -> tuple[Array, Array]:
    """Without support vectors, onnxruntime adds the first `rho` to the score of every class."""
    xp = ctx.xp
    scores = linear_scores(ctx, rows, coefficients, rho[:1] * classes, classes)
    winners = xp.argmax(scores, axis=1)
    if classes == 2:  # It also reads a high score in either column as a vote for the second.
        best = ctx.primitives.extreme(scores, largest=True, axis=1)
        winners = xp.where(best >= 0.5 if min(coefficients) >= 0 else best > 0, 1, winners)
    return winners, scores


def _pair_weights(ctx: Context, coefficients: tuple[float, ...], counts: tuple[int, ...]) -> Array:
    """The weight of each support vector in the contest of each pair of classes."""
    classes, total = len(counts), sum(counts)
    if min(counts) < 0 or classes < 2:
        raise InvalidArgumentError(
            f'"vectors_per_class" is {list(counts)}. Give two or more counts, none negative.'
        )
    why = "one for each support vector and each class other than its own"
    check_length("coefficients", coefficients, (classes - 1) * total, why=why)
    ctx.reserve((total, classes * (classes - 1) // 2), ctx.widest_float)
    by_rival = floats(coefficients).reshape(classes - 1, total).T
    owner = np.repeat(np.arange(classes), counts)[:, None]
    first, second = np.triu_indices(classes, 1)
    weights = np.where(owner == first, by_rival[:, second - 1], 0)
    return ctx.asarray(np.where(owner == second, by_rival[:, first], weights), ctx.widest_float)


def _margins(
    ctx: Context,
    rows: Array,
    support_vectors: tuple[float, ...],
    weights: Array,
    rho: tuple[float, ...],
    kernel_type: str,
    kernel_params: tuple[float, ...],
) -> Array:
    # Large terms of both signs cancel here, so float32 would leave few digits.
    dtype, count, width = ctx.widest_float, weights.shape[0], rows.shape[1]
    why = f'{count} vectors with the {width} features of "X"'
    check_length("support_vectors", support_vectors, count * width, why=why)
    similarity = ctx.once(
        "similarity",
        lambda: _similarity(
            ctx, floats(support_vectors).reshape(count, width), kernel_type, kernel_params
        ),
    )
    bias = table(ctx, "rho", lambda: floats(rho), dtype)

    def score(block: Array) -> Array:
        return ctx.primitives.linear(similarity(ctx.xp.astype(block, dtype)), weights, bias)

    return in_blocks(ctx, score, rows, count)


def _similarity(
    ctx: Context, vectors: HostArray, kernel_type: str, kernel_params: tuple[float, ...]
) -> Callable[[Array], Array]:
    """The kernel function, of rows against all support vectors."""
    check_choice("kernel_type", kernel_type, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    check_length("kernel_params", kernel_params, 3, 0, why="gamma, coef0 and degree")
    xp, dtype = ctx.xp, ctx.widest_float
    gamma, coef0, degree = floats(kernel_params or (0, 0, 0)).tolist()
    # Distances are the same from any origin, and cancel least from one among the vectors.
    mean = vectors.mean(axis=0) if kernel_type == "RBF" else 0
    centred = vectors.astype(np.float64) - mean
    origin, columns = ctx.asarray(mean, dtype), ctx.asarray(centred.T, dtype)
    norms = ctx.asarray(np.sum(centred**2, axis=1), dtype)

    def similarity(rows: Array) -> Array:
        rows = rows - origin
        products = ctx.primitives.matmul(rows, columns)
        match kernel_type:
            case "RBF":
                distances = xp.sum(rows * rows, axis=1, keepdims=True) - 2 * products + norms
                return xp.exp(-gamma * distances)
            case "POLY":
                return (gamma * products + coef0) ** (int(degree) if degree % 1 == 0 else degree)
            case "SIGMOID":
                return xp.tanh(gamma * products + coef0)
        return products

    return similarity


def _against_each(ctx: Context, of_first: Array, of_second: Array, classes: int) -> Array:
    """Values by pair as [rows, class, rival], with zeros where a class meets itself."""

    def places() -> HostArray:
        first, second = np.triu_indices(classes, 1)
        pairs = np.arange(first.size)
        square = np.full((classes, classes), 2 * pairs.size)
        square[first, second], square[second, first] = pairs, pairs + pairs.size
        return square

    values = ctx.xp.concat([of_first, of_second, ctx.xp.zeros_like(of_first[:, :1])], axis=1)
    return ctx.primitives.take(values, table(ctx, "places", places, ctx.index_dtype), axis=1)


def _vote(ctx: Context, margins: Array, classes: int) -> Array:
    xp = ctx.xp
    wins = xp.astype(margins > 0, xp.int32)
    votes = xp.sum(_against_each(ctx, wins, 1 - wins, classes), axis=2, dtype=xp.int32)
    return xp.argmax(votes, axis=1)


def _probabilities(
    ctx: Context, margins: Array, prob_a: tuple[float, ...], prob_b: tuple[float, ...], classes: int
) -> Array:
    """Platt's probabilities for each pair, coupled by the second method of Wu, Lin and Weng."""
    xp, dtype = ctx.xp, margins.dtype
    slope = table(ctx, "prob_a", lambda: floats(prob_a), dtype)
    offset = table(ctx, "prob_b", lambda: floats(prob_b), dtype)
    identity = table(ctx, "identity", lambda: np.eye(classes), dtype)
    chance = xp.clip(ctx.primitives.sigmoid(-(margins * slope + offset)), 1e-7, 1 - 1e-7)
    losses = _against_each(ctx, 1 - chance, chance, classes)
    q = identity * xp.sum(losses * losses, axis=2, keepdims=True) - losses * losses.mT

    p = xp.full_like(q[:, 0, :], 1 / classes)
    if not ctx.may_check(q):
        sweeps = xp.arange(_MOST_SWEEPS, device=ctx.device)
        state, _ = ctx.primitives.scan(lambda p, _: _sweep(ctx, q, p, identity)[:1], [p], [sweeps])
        return state[0]
    for _ in range(_MOST_SWEEPS):
        p, is_open = _sweep(ctx, q, p, identity)
        if not ctx.to_host(xp.any(is_open)):  # The remaining sweeps would change nothing.
            break
    return p


def _sweep(ctx: Context, q: Array, start: Array, identity: Array) -> tuple[Array, Array]:
    """Lower `p Q p` one class at a time, in the rows that libsvm's tolerance leaves open."""
    xp, classes, p = ctx.xp, start.shape[1], start
    qp = xp.sum(q * p[:, None, :], axis=2)
    errors = xp.abs(qp - xp.sum(p * qp, axis=1, keepdims=True))
    is_open = xp.max(errors, axis=1, keepdims=True) >= 0.005 / classes
    for i in range(classes):
        step = ((xp.sum(p * qp, axis=1) - qp[:, i]) / q[:, i, i])[:, None]
        p = (p + step * identity[i, :]) / (1 + step)
        qp = (qp + step * q[:, i, :]) / (1 + step)
    return xp.where(is_open | xp.isnan(qp), p, start), is_open
