"""Ensembles of decision trees. ONNX's two encodings are read into one form."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array, DType, HostArray
from onnx_aa.kernels._checks import check_choice
from onnx_aa.kernels._kernel import ML, kernel
from onnx_aa.kernels.ml._common import (
    TRANSFORMS,
    Attributes,
    as_rows,
    check_length,
    class_labels,
    floats,
    label_type,
    pick,
    transform,
    two_classes,
)

AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
"""In the order in which TreeEnsemble numbers them."""

REDUCTIONS = {
    "AVERAGE": ("add", np.add, 0.0),
    "SUM": ("add", np.add, 0.0),
    "MIN": ("min", np.minimum, np.inf),
    "MAX": ("max", np.maximum, -np.inf),
}
"""For each aggregate: how votes are joined, and the score of no vote."""

MISSING, LESS, GREATER, EQUAL = range(4)
"""How a feature compares with a threshold: `(x <= threshold) + 2 * (x >= threshold)`."""

_TRUE_WHEN = {
    "BRANCH_LEQ": (LESS, EQUAL),
    "BRANCH_LT": (LESS,),
    "BRANCH_GTE": (GREATER, EQUAL),
    "BRANCH_GT": (GREATER,),
    "BRANCH_EQ": (EQUAL,),
    "BRANCH_NEQ": (LESS, GREATER),
    "BRANCH_MEMBER": (EQUAL,),
}
"""In the order in which TreeEnsemble numbers the modes."""
_NEQ, _MEMBER = 5, 6
_LEAF = -1


@dataclass(frozen=True, eq=False)
class Trees:
    """Nodes are numbered: branches from 0 upward, and leaves from -1 downward (`~leaf`)."""

    roots: HostArray
    features: HostArray
    thresholds: HostArray
    children: HostArray
    """For each branch, the next node after each of the four outcomes."""
    leaf_count: int
    vote_leaves: HostArray
    vote_targets: HostArray
    vote_weights: HostArray
    targets: int = 1

    def scoring(self, targets: int | None) -> Trees:
        """The same trees, checked, with so many targets. None stands for those that get votes."""
        targets = int(self.vote_targets.max(initial=0)) + 1 if targets is None else targets
        if targets < 1:
            raise InvalidArgumentError(f'"n_targets" is {targets}. Give 1 or more.')
        _check_range("the list of classes or targets", self.vote_targets, targets, "of those")
        _check_range("nodes_featureids", self.features, 2**31, "features at most")
        trees = replace(self, targets=targets)
        if not trees.depths[trees.roots].size:
            raise InvalidArgumentError("it has no trees. Give at least one root.")
        return trees

    @cached_property
    def feature_count(self) -> int:
        return int(self.features.max(initial=0)) + 1

    @cached_property
    def depths(self) -> HostArray:
        """By node: the longest way to a leaf."""
        depths = np.zeros(len(self.children) + self.leaf_count, np.int64)
        pending, depth = np.arange(len(self.children)), 0
        depths[pending] = -1
        while pending.size:
            depth += 1
            is_ready = (depths[self.children[pending]] >= 0).all(axis=1)
            if not is_ready.any():
                raise InvalidArgumentError(
                    f"its trees have a cycle: {pending.size} branches lead into it, and a row that "
                    "enters may never reach a leaf. Export the model again."
                )
            ready, pending = pending[is_ready], pending[~is_ready]
            depths[ready] = depth
        return depths


@kernel("TreeEnsemble", domain=ML, since=5, exact_types=True)
def tree_ensemble(
    ctx: Context, x: Array, aggregate_function: int, post_transform: int, **attributes: Any
) -> Array:
    """post_transform(aggregate(the weights of the leaves that a row reaches)), for each target."""
    check_choice("aggregate_function", aggregate_function, range(len(AGGREGATES)))
    check_choice("post_transform", post_transform, range(len(TRANSFORMS)))
    trees = ctx.primitives.read_trees(**attributes)
    scores = _scores(ctx, x, trees, AGGREGATES[aggregate_function])
    return transform(ctx, scores, TRANSFORMS[post_transform])


@kernel("TreeEnsembleRegressor", domain=ML, exact_types=True)
def tree_ensemble_regressor(
    ctx: Context, x: Array, aggregate_function: str, post_transform: str, **attributes: Any
) -> Array:
    """post_transform(aggregate(the weights of the leaves that a row reaches) + base_values)."""
    check_choice("aggregate_function", aggregate_function, AGGREGATES)
    trees, base = ctx.primitives.read_regressor(_float_for(ctx, x), **attributes)
    return transform(ctx, _scores(ctx, x, trees, aggregate_function) + base, post_transform)


@kernel("TreeEnsembleClassifier", domain=ML, output_types=label_type, exact_types=True)
def tree_ensemble_classifier(
    ctx: Context, x: Array, post_transform: str, **attributes: Any
) -> tuple[Array, Array]:
    """The label of the highest score, and post_transform(scores).

    A class's score is its base value plus its weights in the leaves that a row reaches.
    """
    model = ctx.primitives.read_classifier(_float_for(ctx, x), **attributes)
    scores = _scores(ctx, x, model.trees, "SUM") + model.base
    is_margin = model.is_boosted or post_transform == "LOGISTIC"
    if model.column is None:
        winners = ctx.xp.argmax(scores, axis=1)
    else:
        winners = scores[:, model.column] > (0 if is_margin else 0.5)
    if model.is_mirrored:
        scores = two_classes(ctx, scores, post_transform, is_margin=is_margin)
    else:
        scores = transform(ctx, scores, post_transform)
    return pick(ctx, model.labels, winners), scores


def _scores(ctx: Context, x: Array, trees: Trees, aggregate: str) -> Array:
    xp, rows = ctx.xp, as_rows(ctx, x)
    if rows.shape[1] < trees.feature_count:
        raise InvalidArgumentError(
            f'"X" has {rows.shape[1]} features, but the trees read feature '
            f"{trees.feature_count - 1}. Give it at least {trees.feature_count}."
        )
    rows = xp.astype(rows, _float_for(ctx, x), copy=False)
    totals = ctx.primitives.tree_votes(rows, trees, aggregate)
    if aggregate in ("MIN", "MAX"):  # A target without any vote is zero.
        return xp.where(totals == REDUCTIONS[aggregate][2], 0.0, totals)
    return xp.divide(totals, len(trees.roots)) if aggregate == "AVERAGE" else totals


@primitive
def tree_votes(ctx: Context, rows: Array, trees: Trees, aggregate: str) -> Array:
    """Walk each row from every root to a leaf, and join those leaves' weights for each target."""
    xp, real = ctx.xp, ctx.widest_float

    def look_up(table: HostArray, indices: Array, dtype: DType = None) -> Array:
        return ctx.primitives.take(ctx.asarray(table, dtype), indices, axis=0)

    nodes = xp.broadcast_to(ctx.asarray(trees.roots), (rows.shape[0], len(trees.roots)))
    for _ in range(trees.depths[trees.roots].max()):
        branch = xp.where(nodes < 0, 0, nodes)
        x = ctx.primitives.take_along_axis(rows, look_up(trees.features, branch), axis=1)
        x, threshold = xp.astype(x, real), look_up(trees.thresholds, branch, real)
        outcome = xp.astype(x <= threshold, branch.dtype) + 2 * xp.astype(
            x >= threshold, branch.dtype
        )
        nodes = xp.where(nodes < 0, nodes, look_up(trees.children.ravel(), 4 * branch + outcome))

    reduction, _, nothing = REDUCTIONS[aggregate]
    weights = ctx.primitives.scatter(
        xp.full(trees.leaf_count * trees.targets, nothing, dtype=real, device=ctx.device),
        ctx.asarray(trees.vote_leaves * trees.targets + trees.vote_targets),
        ctx.asarray(trees.vote_weights, real),
        reduction=reduction,
    )
    votes = ctx.primitives.take(xp.reshape(weights, (-1, trees.targets)), ~nodes, axis=0)
    join = {"add": xp.sum, "min": xp.min, "max": xp.max}[reduction]
    return xp.astype(join(votes, axis=1), rows.dtype)


def _float_for(ctx: Context, x: Array) -> DType:
    return x.dtype if ctx.input_types[0].is_floating_point() else ctx.widest_float


@primitive
def read_regressor(ctx: Context, dtype: DType, **attributes: Any) -> tuple[Trees, Array]:
    """The trees and the base values of a TreeEnsembleRegressor."""
    trees = _read_by_ids(attributes, "target").scoring(attributes.get("n_targets"))
    if trees.targets == 1:
        # Only a leaf's first vote counts, as in onnxruntime: skl2onnx repeats it for every class.
        leaves, first = np.unique(trees.vote_leaves, return_index=True)
        targets, weights = trees.vote_targets[first], trees.vote_weights[first]
        trees = replace(trees, vote_leaves=leaves, vote_targets=targets, vote_weights=weights)
    base = _read_floats(attributes, "base_values")
    check_length("base_values", base, trees.targets, 0, why="one for each target")
    return trees, ctx.asarray(base if base.size else 0, dtype)


class Classifier(NamedTuple):
    """Exporters give a binary classifier one score, which speaks for the second class even where
    it is filed under the first. It is a probability from a forest, and a margin from boosting."""

    trees: Trees
    base: Array
    labels: Array
    column: int | None
    """Where that one score is filed."""
    is_mirrored: bool
    """Whether the first class's score follows from it."""
    is_boosted: bool


@primitive
def read_classifier(ctx: Context, dtype: DType, **attributes: Any) -> Classifier:
    """The trees of a TreeEnsembleClassifier, and how their scores are read."""
    labels = class_labels(ctx, **attributes)
    trees, base = _read_by_ids(attributes, "class"), _read_floats(attributes, "base_values")
    classes, voted = labels.shape[0], np.unique(trees.vote_targets).tolist()
    column = voted[0] if classes == 2 and len(voted) == 1 else None
    is_prior_alone = base.size and not trees.children.size  # Boosting has found no split.
    is_boosted = bool((trees.vote_weights < 0).any() or (base < 0).any() or is_prior_alone)
    is_mirrored = column == 0 and base.size < 2
    columns = 1 if is_mirrored else classes
    if classes == 2 and base.size == 1:
        base = np.where(np.arange(columns) == (column or 0), base, 0)
    check_length("base_values", base, columns, 0, why="one for each class")
    base = ctx.asarray(base if base.size else 0, dtype)
    return Classifier(trees.scoring(columns), base, labels, column, is_mirrored, is_boosted)


def _read_floats(attributes: Attributes, name: str) -> HostArray:
    """A list of floats, or the tensor that stands for it."""
    values, tensor = attributes.get(name, ()), attributes.get(f"{name}_as_tensor")
    if tensor is not None and tensor.size and values:
        raise InvalidArgumentError(f'it has both "{name}" and "{name}_as_tensor". Give only one.')
    return np.ravel(floats(values) if tensor is None or values else tensor).astype(np.float64)


def _read_by_ids(attributes: Attributes, prefix: str) -> Trees:
    """The trees of TreeEnsembleClassifier and TreeEnsembleRegressor, whose nodes have ids."""
    modes = _number_modes(attributes.get("nodes_modes", ()))
    names = ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    trees, ids, features, if_true, if_false = _columns(attributes, "nodes", names, len(modes))
    thresholds = _read_floats(attributes, "nodes_values")
    check_length("nodes_values", thresholds, len(modes), why="one for each node")
    weights = _read_floats(attributes, f"{prefix}_weights")
    vote_trees, vote_ids, targets = _columns(
        attributes, prefix, ("treeids", "nodeids", "ids"), len(weights)
    )

    is_leaf = modes == _LEAF
    branches = np.flatnonzero(~is_leaf)
    numbers = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)
    index = _NodeIndex(trees, ids)
    if_true, if_false = (index.find(trees[branches], x[branches]) for x in (if_true, if_false))
    voters = numbers[index.find(vote_trees, vote_ids)]
    counts = voters < 0  # Some converters also give weights to branches, where no row ends.

    tops = np.setdiff1d(np.arange(len(modes)), [if_true, if_false])
    _, first_tops = np.unique(trees[tops], return_index=True)
    thresholds, children = _branch(
        modes[branches],
        thresholds[branches],
        _missing_is_true(attributes, len(modes))[branches],
        numbers[if_true],
        numbers[if_false],
    )
    return Trees(
        roots=numbers[tops[first_tops]],
        features=features[branches],
        thresholds=thresholds,
        children=children,
        leaf_count=int(is_leaf.sum()),
        vote_leaves=~voters[counts],
        vote_targets=targets[counts],
        vote_weights=weights[counts],
    )


@primitive
def read_trees(ctx: Context, **attributes: Any) -> Trees:
    """The trees of TreeEnsemble, which lists branches and leaves apart."""
    modes, thresholds, weights = (
        np.ravel(attributes[name]) for name in ("nodes_modes", "nodes_splits", "leaf_weights")
    )
    for mode in np.unique(modes).tolist():
        check_choice("nodes_modes", mode, range(len(_TRUE_WHEN)))
    check_length("nodes_splits", thresholds, len(modes), why="one for each node")
    (features,) = _columns(attributes, "nodes", ("featureids",), len(modes))
    (targets,) = _columns(attributes, "leaf", ("targetids",), len(weights))
    roots = np.array(attributes["tree_roots"], dtype=np.int64)
    _check_range("tree_roots", roots, len(modes), "nodes")

    def side(name: str) -> HostArray:
        ids, is_leaf = _columns(attributes, "nodes", (f"{name}nodeids", f"{name}leafs"), len(modes))
        _check_range(f"nodes_{name}nodeids", ids[is_leaf == 0], len(modes), "nodes")
        _check_range(f"nodes_{name}nodeids", ids[is_leaf != 0], len(weights), "leaves")
        return np.where(is_leaf, ~ids, ids)

    missing = _missing_is_true(attributes, len(modes))
    thresholds = np.where(modes == _MEMBER, 0, thresholds).astype(np.float64)
    thresholds, children = _branch(modes, thresholds, missing, side("true"), side("false"))
    members = np.ravel(attributes.get("membership_values", ())).astype(np.float64)
    if (modes == _MEMBER).any():
        features, thresholds, children = _search_sets(
            np.flatnonzero(modes == _MEMBER), members, features, thresholds, children
        )
    leaves = np.arange(len(weights))
    weights = weights.astype(np.float64)
    trees = Trees(roots, features, thresholds, children, len(leaves), leaves, targets, weights)
    return trees.scoring(attributes.get("n_targets"))


def _check_range(name: str, values: HostArray, count: int, what: str) -> None:
    if (outside := values[(values < 0) | (values >= count)]).size:
        raise InvalidArgumentError(
            f'"{name}" holds {outside[0]}, but there are {count} {what}. Count them from 0.'
        )


class _NodeIndex:
    """Finds the positions of nodes from the ids of their trees and their own."""

    def __init__(self, trees: HostArray, ids: HostArray) -> None:
        self._trees, self._ids = trees, ids
        self._known = np.unique(trees), np.unique(ids)
        keys = self._keys(trees, ids)
        self._order = np.argsort(keys, kind="stable")
        self._sorted = keys[self._order]
        if (twice := self._order[1:][np.diff(self._sorted) == 0]).size:
            raise InvalidArgumentError(
                f"tree {trees[twice[0]]} has two nodes with the id {ids[twice[0]]}. "
                "Give each node of a tree its own id."
            )

    def find(self, trees: HostArray, ids: HostArray) -> HostArray:
        slots = np.searchsorted(self._sorted, self._keys(trees, ids))
        found = self._order.take(slots, mode="clip")
        if (lost := np.flatnonzero((self._trees[found] != trees) | (self._ids[found] != ids))).size:
            raise InvalidArgumentError(
                f"a branch or weight refers to node {ids[lost[0]]} of tree {trees[lost[0]]}, "
                "which does not exist. Export the model again."
            )
        return found

    def _keys(self, trees: HostArray, ids: HostArray) -> HostArray:
        known_trees, known_ids = self._known
        return known_trees.searchsorted(trees) * len(known_ids) + known_ids.searchsorted(ids)


def _columns(
    attributes: Attributes, prefix: str, names: tuple[str, ...], count: int
) -> list[HostArray]:
    lists = {f"{prefix}_{name}": attributes.get(f"{prefix}_{name}", ()) for name in names}
    for name, values in lists.items():
        check_length(name, values, count, why=f'as many as the other "{prefix}_*" lists have')
    return [np.fromiter(values, np.int64, count) for values in lists.values()]


def _number_modes(modes: tuple[str, ...]) -> HostArray:
    numbers = {mode: n for n, mode in enumerate(_TRUE_WHEN) if n != _MEMBER} | {"LEAF": _LEAF}
    if not modes:
        raise InvalidArgumentError('it has no trees. Give their nodes in the "nodes_*" attributes.')
    for mode in dict.fromkeys(modes):
        check_choice("nodes_modes", mode, numbers)
    return np.array([numbers[mode] for mode in modes])


def _missing_is_true(attributes: Attributes, count: int) -> HostArray:
    name = "nodes_missing_value_tracks_true"
    flags = attributes.get(name, ())
    check_length(name, flags, count, 0, why="one for each node")
    return np.array(flags, dtype=bool) if flags else np.zeros(count, dtype=bool)


def _branch(
    modes: HostArray,
    thresholds: HostArray,
    missing_is_true: HostArray,
    if_true: HostArray,
    if_false: HostArray,
) -> tuple[HostArray, HostArray]:
    """Thresholds without NaN, and the children by outcome."""
    is_true = np.array([np.isin(range(4), outcomes) for outcomes in _TRUE_WHEN.values()])[modes]
    is_nan = np.isnan(thresholds)
    is_true[is_nan] = (modes[is_nan] == _NEQ)[:, None]
    is_true[:, MISSING] = missing_is_true
    return np.where(is_nan, 0, thresholds), np.where(is_true, if_true[:, None], if_false[:, None])


def _search_sets(
    nodes: HostArray,
    members: HostArray,
    features: HostArray,
    thresholds: HostArray,
    children: HostArray,
) -> tuple[HostArray, HostArray, HostArray]:
    """Turn each membership test into a binary search through branches of its own."""
    sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    sets = sets if sets[-1].size else sets[:-1]
    if len(sets) != len(nodes):
        raise InvalidArgumentError(
            f'"membership_values" holds {len(sets)} sets for {len(nodes)} membership nodes. '
            "Give one set for each, and end it with NaN."
        )
    branches = list(zip(features.tolist(), thresholds.tolist(), children.tolist(), strict=True))

    def search(node: int, values: list[float]) -> int:
        feature, _, (missing, outside, _, inside) = branches[node]
        if not values:
            return int(outside)
        half = len(values) // 2
        below, above = search(node, values[:half]), search(node, values[half + 1 :])
        branches.append((feature, values[half], [missing, below, above, inside]))
        return len(branches) - 1

    for node, values in zip(nodes.tolist(), sets, strict=True):
        top = search(node, np.unique(values[~np.isnan(values)]).tolist())
        feature, _, (missing, _, _, _) = branches[node]
        branches[node] = (feature, 0.0, [missing, top, top, top])
    features, thresholds, children = (np.array(column) for column in zip(*branches, strict=True))
    return features, thresholds, children
