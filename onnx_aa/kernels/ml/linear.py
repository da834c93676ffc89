"""Linear models, and support vector machines, whose attributes are laid out as in libsvm."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._checks import check_choice
from onnx_aa.kernels._kernel import ML, kernel
from onnx_aa.kernels.ml._common import (
    as_float,
    as_rows,
    check_length,
    floats,
    label_type,
    pick,
    transform,
    two_classes,
)


@kernel("LinearRegressor", domain=ML)
def linear_regressor(
    ctx: Context,
    x: Array,
    targets: int,
    post_transform: str,
    coefficients: tuple[float, ...] = (),
    intercepts: tuple[float, ...] = (),
) -> Array:
    """post_transform(X @ coefficients.T + intercepts), with a row of coefficients for a target."""
    if targets < 1:
        raise InvalidArgumentError(f'"targets" is {targets}. Give 1 or more.')
    scores = _linear_scores(ctx, as_rows(ctx, x), coefficients, intercepts, targets)
    return transform(ctx, scores, post_transform)


@kernel("LinearClassifier", domain=ML, output_types=label_type, exact_types=True)
def linear_classifier(
    ctx: Context,
    x: Array,
    coefficients: tuple[float, ...],
    multi_class: int,  # It tells how the model was trained, and has no effect.
    post_transform: str,
    intercepts: tuple[float, ...] = (),
    **label_lists: Any,
) -> tuple[Array, Array]:
    """The label of the highest score, and post_transform(X @ coefficients.T + intercepts).

    Two classes may share one row of coefficients, whose score speaks for the second.
    """
    rows, labels = as_rows(ctx, x), ctx.primitives.class_labels(**label_lists)
    classes = labels.shape[0]
    if classes == 2 and len(coefficients) == rows.shape[1] and len(intercepts) < 2:
        score = _linear_scores(ctx, rows, coefficients, intercepts, 1)
        scores = two_classes(ctx, score, post_transform, is_margin=False)
        return pick(ctx, labels, score[:, 0] > 0), scores
    scores = _linear_scores(ctx, rows, coefficients, intercepts, classes)
    return pick(ctx, labels, ctx.xp.argmax(scores, axis=1)), transform(ctx, scores, post_transform)


def _linear_scores(
    ctx: Context,
    rows: Array,
    coefficients: tuple[float, ...],
    intercepts: tuple[float, ...],
    count: int,
) -> Array:
    rows, width = as_float(ctx, rows), rows.shape[1]
    why = f'{count} scores for the {width} features of "X"'
    check_length("coefficients", coefficients, count * width, why=why)
    check_length("intercepts", intercepts, count, 0, why="one for each score")
    weight = ctx.primitives.float_table(coefficients, rows.dtype, count, width)
    bias = ctx.primitives.float_table(intercepts, rows.dtype, count) if intercepts else None
    return ctx.primitives.linear(rows, ctx.xp.matrix_transpose(weight), bias)


MOST_SWEEPS = 100


@kernel("SVMRegressor", domain=ML, exact_types=True)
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
    """post_transform(K(X, support_vectors) @ coefficients + rho), or its sign for `one_class`.

    Without support vectors, it is the linear model X @ coefficients + rho.
    """
    rows = as_rows(ctx, x)
    check_length("rho", rho, 1, why="it is the intercept")
    if n_supports:
        check_length("coefficients", coefficients, n_supports, why="one for each support vector")
        weights = ctx.primitives.float_table(coefficients, ctx.widest_float, n_supports, 1)
        score = ctx.primitives.svm_margins(
            rows, weights, support_vectors, rho, kernel_type, kernel_params
        )
    else:
        score = _linear_scores(ctx, rows, coefficients, rho, 1)
    if one_class:
        score = 2 * ctx.xp.astype(score > 0, score.dtype) - 1
    return transform(ctx, score, post_transform)


@kernel("SVMClassifier", domain=ML, output_types=label_type, exact_types=True)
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
    """The label that wins the most contests between two classes, and the scores.

    A contest's margin is K(X, support_vectors) @ coefficients + rho. The scores are those margins
    or, with `prob_a`, probabilities from Platt's 1 / (1 + exp(prob_a * margin + prob_b)).
    """
    rows, labels = as_rows(ctx, x), ctx.primitives.class_labels(**label_lists)
    classes = labels.shape[0]
    if not any(vectors_per_class):
        winners, scores = _classify_linearly(ctx, rows, coefficients, rho, classes)
        return pick(ctx, labels, winners), transform(ctx, scores, post_transform)

    pairs = classes * (classes - 1) // 2
    check_length("vectors_per_class", vectors_per_class, classes, why="one for each class")
    check_length("rho", rho, pairs, why="one for each pair of classes")
    check_length("prob_a", prob_a, pairs, 0, why="one for each pair of classes")
    check_length("prob_b", prob_b, len(prob_a), why='as many as "prob_a" has')
    weights = ctx.primitives.pair_weights(coefficients, vectors_per_class)
    margins = ctx.primitives.svm_margins(
        rows, weights, support_vectors, rho, kernel_type, kernel_params
    )

    winners = pick(ctx, labels, _vote(ctx, margins, classes))
    if prob_a:
        slope, offset = (ctx.primitives.float_table(x, margins.dtype) for x in (prob_a, prob_b))
        chances = ctx.xp.clip(ctx.primitives.sigmoid(-(margins * slope + offset)), 1e-7, 1 - 1e-7)
        return winners, transform(ctx, ctx.primitives.couple(chances, classes), post_transform)
    if classes == 2:
        is_margin = post_transform == "NONE"
        return winners, two_classes(ctx, margins, post_transform, is_margin=is_margin)
    return winners, transform(ctx, margins, post_transform)


def _classify_linearly(
    ctx: Context, rows: Array, coefficients: tuple[float, ...], rho: tuple[float, ...], classes: int
) -> tuple[Array, Array]:
    """Without support vectors, onnxruntime adds the first `rho` to the score of every class."""
    xp = ctx.xp
    scores = _linear_scores(ctx, rows, coefficients, rho[:1] * classes, classes)
    winners = xp.argmax(scores, axis=1)
    if classes == 2:  # It also reads a high score in either column as a vote for the second.
        best = xp.max(scores, axis=1)
        winners = xp.where(best >= 0.5 if min(coefficients) >= 0 else best > 0, 1, winners)
    return winners, scores


@primitive
def pair_weights(ctx: Context, coefficients: tuple[float, ...], counts: tuple[int, ...]) -> Array:
    """The weight of each support vector in the contest of each pair of classes."""
    classes, total = len(counts), sum(counts)
    if min(counts) < 0 or classes < 2:
        raise InvalidArgumentError(
            f'"vectors_per_class" is {list(counts)}. Give two or more counts, none negative.'
        )
    why = "one for each support vector and each class other than its own"
    check_length("coefficients", coefficients, (classes - 1) * total, why=why)
    by_rival = floats(coefficients).reshape(classes - 1, total).T
    owner = np.repeat(np.arange(classes), counts)[:, None]
    first, second = np.triu_indices(classes, 1)
    weights = np.where(owner == first, by_rival[:, second - 1], 0)
    return ctx.asarray(np.where(owner == second, by_rival[:, first], weights), ctx.widest_float)


@primitive
def svm_margins(
    ctx: Context,
    rows: Array,
    weights: Array,
    support_vectors: tuple[float, ...],
    rho: tuple[float, ...],
    kernel_type: str,
    kernel_params: tuple[float, ...],
) -> Array:
    """K(rows, support vectors) @ weights + rho, where K(x, v) is

    x·v (LINEAR), (gamma x·v + coef0) ** degree (POLY), tanh(gamma x·v + coef0) (SIGMOID), or
    exp(-gamma |x - v|²) (RBF). Large terms of both signs cancel, so it takes the widest float.
    """
    check_choice("kernel_type", kernel_type, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    check_length("kernel_params", kernel_params, 3, 0, why="gamma, coef0 and degree")
    xp, count, width = ctx.xp, weights.shape[0], rows.shape[1]
    why = f'{count} vectors with the {width} features of "X"'
    check_length("support_vectors", support_vectors, count * width, why=why)
    gamma, coef0, degree = floats(kernel_params or (0, 0, 0)).tolist()
    origin, columns, norms = ctx.primitives.centered_vectors(support_vectors, count, kernel_type)
    rows = xp.astype(rows, weights.dtype) - origin
    k = ctx.primitives.matmul(rows, columns)
    match kernel_type:
        case "RBF":
            k = xp.exp(-gamma * (xp.sum(rows * rows, axis=1, keepdims=True) - 2 * k + norms))
        case "POLY":
            k = (gamma * k + coef0) ** (int(degree) if degree % 1 == 0 else degree)
        case "SIGMOID":
            k = xp.tanh(gamma * k + coef0)
    return ctx.primitives.linear(k, weights, ctx.primitives.float_table(rho, k.dtype, len(rho)))


@primitive
def centered_vectors(
    ctx: Context, support_vectors: tuple[float, ...], count: int, kernel_type: str
) -> list[Array]:
    """An origin, the support vectors from there as columns, and their squared lengths.

    Distances are the same from any origin, and cancel least from one among the vectors.
    """
    vectors = floats(support_vectors).reshape(count, len(support_vectors) // count)
    origin = vectors.mean(axis=0) if kernel_type == "RBF" else 0
    centered = vectors.astype(np.float64) - origin
    return [ctx.asarray(x, ctx.widest_float) for x in (origin, centered.T, (centered**2).sum(1))]


def _against_each(ctx: Context, of_first: Array, of_second: Array, classes: int) -> Array:
    """Values by pair as [rows, class, rival], with zeros where a class meets itself."""
    values = ctx.xp.concat([of_first, of_second, ctx.xp.zeros_like(of_first[:, :1])], axis=1)
    return ctx.primitives.take(values, ctx.primitives.pair_places(classes), axis=1)


@primitive
def pair_places(ctx: Context, classes: int) -> Array:
    """For a class and a rival: their pair's number, counted on where the rival comes first."""
    first, second = np.triu_indices(classes, 1)
    pairs = np.arange(first.size)
    square = np.full((classes, classes), 2 * pairs.size)
    square[first, second], square[second, first] = pairs, pairs + pairs.size
    return ctx.asarray(square)


def _vote(ctx: Context, margins: Array, classes: int) -> Array:
    xp = ctx.xp
    wins = xp.astype(margins > 0, xp.int32)
    votes = xp.sum(_against_each(ctx, wins, 1 - wins, classes), axis=2, dtype=xp.int32)
    return xp.argmax(votes, axis=1)


@primitive
def couple(ctx: Context, chances: Array, classes: int) -> Array:
    """Each class's probability, from each pair's, by the second method of Wu, Lin and Weng."""
    q, p, identity = coupling_problem(ctx, chances, classes)
    sweeps = ctx.xp.arange(MOST_SWEEPS, device=ctx.device)
    state, _ = ctx.primitives.scan(
        lambda p, _: coupling_sweep(ctx, q, p, identity)[:1], [p], [sweeps]
    )
    return state[0]


def coupling_problem(ctx: Context, chances: Array, classes: int) -> tuple[Array, Array, Array]:
    """The matrix Q for which the probabilities minimise `p Q p`, a first `p`, and the identity."""
    xp, losses = ctx.xp, _against_each(ctx, 1 - chances, chances, classes)
    positions = xp.arange(classes, dtype=ctx.index_dtype, device=ctx.device)
    identity = xp.astype(positions[:, None] == positions, chances.dtype)
    q = identity * xp.sum(losses * losses, axis=2, keepdims=True) - losses * losses.mT
    return q, xp.full_like(q[:, 0, :], 1 / classes), identity


def coupling_sweep(ctx: Context, q: Array, start: Array, identity: Array) -> tuple[Array, Array]:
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
