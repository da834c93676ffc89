"""LinearClassifier and LinearRegressor."""

from __future__ import annotations

from typing import Any

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._kernel import ML, kernel
from onnx_aa.kernels.ml._attributes import check_length, floats, label_type
from onnx_aa.kernels.ml._scores import (
    as_float,
    as_rows,
    class_labels,
    pick,
    table,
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
    if targets < 1:
        raise InvalidArgumentError(f'"targets" is {targets}. Give 1 or more.')
    scores = linear_scores(ctx, as_rows(ctx, x), coefficients, intercepts, targets)
    return transform(ctx, scores, post_transform)


@kernel("LinearClassifier", domain=ML, output_types=label_type)
def linear_classifier(
    ctx: Context,
    x: Array,
    coefficients: tuple[float, ...],
    multi_class: int,  # It tells how the model was trained, and has no effect.
    post_transform: str,
    intercepts: tuple[float, ...] = (),
    **label_lists: Any,
) -> tuple[Array, Array]:
    rows, labels = as_rows(ctx, x), class_labels(ctx, label_lists)
    classes = labels.shape[0]
    if classes == 2 and len(coefficients) == rows.shape[1] and len(intercepts) < 2:
        score = linear_scores(ctx, rows, coefficients, intercepts, 1)
        scores = two_classes(ctx, score, post_transform, is_margin=False)
        return pick(ctx, labels, score[:, 0] > 0), scores
    scores = linear_scores(ctx, rows, coefficients, intercepts, classes)
    return pick(ctx, labels, ctx.xp.argmax(scores, axis=1)), transform(ctx, scores, post_transform)


def linear_scores(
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
    weight = table(ctx, "weight", lambda: floats(coefficients).reshape(count, width).T, rows.dtype)
    bias = table(ctx, "bias", lambda: floats(intercepts), rows.dtype) if intercepts else None
    return ctx.primitives.linear(rows, weight, bias)
