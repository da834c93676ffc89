"""TreeEnsemble, and its predecessors TreeEnsembleClassifier and TreeEnsembleRegressor."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array, DType
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._kernel import ML, kernel
from onnx_aa.kernels.ml._attributes import Attributes, check_length, label_type
from onnx_aa.kernels.ml._forest import AGGREGATES, Forest
from onnx_aa.kernels.ml._scores import (
    TRANSFORMS,
    as_rows,
    class_labels,
    pick,
    transform,
    two_classes,
)
from onnx_aa.kernels.ml._trees import Trees, check_range, read_by_ids, read_by_position, read_floats


@kernel("TreeEnsemble", domain=ML, since=5)
def tree_ensemble(
    ctx: Context,
    x: Array,
    aggregate_function: int,
    post_transform: int,
    n_targets: int | None = None,
    **attributes: Any,
) -> Array:
    check_choice("aggregate_function", aggregate_function, range(len(AGGREGATES)))
    check_choice("post_transform", post_transform, range(len(TRANSFORMS)))

    def build() -> Forest:
        trees = read_by_position(attributes)
        targets = _count_targets(trees, n_targets)
        return Forest(ctx, trees, targets, AGGREGATES[aggregate_function], x.dtype)

    scores = ctx.once("forest", build).scores(as_rows(ctx, x))
    return transform(ctx, scores, TRANSFORMS[post_transform])


@kernel("TreeEnsembleRegressor", domain=ML)
def tree_ensemble_regressor(
    ctx: Context,
    x: Array,
    aggregate_function: str,
    post_transform: str,
    n_targets: int | None = None,
    **attributes: Any,
) -> Array:
    check_choice("aggregate_function", aggregate_function, AGGREGATES)

    def build() -> tuple[Forest, Array]:
        trees, dtype = read_by_ids(attributes, "target"), _float_for(ctx, x)
        targets = _count_targets(trees, n_targets)
        trees = _first_votes(trees) if targets == 1 else trees
        base = read_floats(attributes, "base_values")
        check_length("base_values", base, targets, 0, why="one for each target")
        forest = Forest(ctx, trees, targets, aggregate_function, dtype)
        return forest, ctx.asarray(base if base.size else 0, dtype)

    forest, base = ctx.once("forest", build)
    return transform(ctx, forest.scores(as_rows(ctx, x)) + base, post_transform)


@kernel("TreeEnsembleClassifier", domain=ML, output_types=label_type)
def tree_ensemble_classifier(
    ctx: Context, x: Array, post_transform: str, **attributes: Any
) -> tuple[Array, Array]:
    labels = class_labels(ctx, attributes)
    model = ctx.once(
        "forest", lambda: _Classifier(ctx, attributes, labels.shape[0], _float_for(ctx, x))
    )
    scores = model.forest.scores(as_rows(ctx, x)) + model.base
    is_margin = model.is_boosted or post_transform == "LOGISTIC"
    if model.column is None:
        winners = ctx.xp.argmax(scores, axis=1)
    else:
        winners = scores[:, model.column] > (0 if is_margin else 0.5)
    if model.is_mirrored:
        scores = two_classes(ctx, scores, post_transform, is_margin=is_margin)
    else:
        scores = transform(ctx, scores, post_transform)
    return pick(ctx, labels, winners), scores


class _Classifier:
    """A forest, and how its scores are read.

    Exporters give a binary classifier one score, which speaks for the second class even where it is
    filed under the first. It is a probability from a forest, and a margin from boosting.
    """

    def __init__(self, ctx: Context, attributes: Attributes, classes: int, dtype: DType) -> None:
        trees, base = read_by_ids(attributes, "class"), read_floats(attributes, "base_values")
        voted = np.unique(trees.vote_targets).tolist()
        self.column = voted[0] if classes == 2 and len(voted) == 1 else None
        is_prior_alone = base.size and not trees.children.size  # Boosting has found no split.
        self.is_boosted = bool((trees.vote_weights < 0).any() or (base < 0).any() or is_prior_alone)
        self.is_mirrored = self.column == 0 and base.size < 2
        columns = 1 if self.is_mirrored else classes
        if classes == 2 and base.size == 1:
            base = np.where(np.arange(columns) == (self.column or 0), base, 0)
        check_length("base_values", base, columns, 0, why="one for each class")
        self.base = ctx.asarray(base if base.size else 0, dtype)
        self.forest = Forest(ctx, trees, columns, "SUM", dtype)


def _first_votes(trees: Trees) -> Trees:
    """As in onnxruntime. To report a leaf's number, skl2onnx lists it once for every class."""
    check_range("target_ids", trees.vote_targets, 1, "targets")
    leaves, first = np.unique(trees.vote_leaves, return_index=True)
    targets, weights = trees.vote_targets[first], trees.vote_weights[first]
    return replace(trees, vote_leaves=leaves, vote_targets=targets, vote_weights=weights)


def _float_for(ctx: Context, x: Array) -> DType:
    return x.dtype if ctx.input_types[0].is_floating_point() else ctx.widest_float


def _count_targets(trees: Trees, n_targets: int | None) -> int:
    return int(trees.vote_targets.max(initial=0)) + 1 if n_targets is None else n_targets
