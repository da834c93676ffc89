"""Walks all trees for all rows together, one level at a time.

A walk stands on an edge. The tables hold, for each edge, the test of the node that it leads to and
that node's first edge; the outcome of the test counts on from there. An edge into a leaf leads to
itself, so the number of steps is fixed and no value has to be read.
"""

from __future__ import annotations

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import is_zero
from onnx_aa.core.value_types import Array, DType, HostArray
from onnx_aa.kernels.ml._scores import in_blocks
from onnx_aa.kernels.ml._trees import EQUAL, GREATER, LESS, MISSING, Trees, check_range

AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
"""In the order in which TreeEnsemble numbers them."""

_SPARSE = 8
"""Adding one vote by its target costs as much as adding a row of so many."""
_REDUCTIONS = {
    "AVERAGE": ("add", np.add, 0.0),
    "SUM": ("add", np.add, 0.0),
    "MIN": ("min", np.minimum, np.inf),
    "MAX": ("max", np.maximum, -np.inf),
}


class Forest:
    """Trees as tables on the device, for features of one dtype."""

    def __init__(self, ctx: Context, trees: Trees, targets: int, aggregate: str, dtype: DType):
        if targets < 1:
            raise InvalidArgumentError(f'"n_targets" is {targets}. Give 1 or more.')
        check_range("the list of classes or targets", trees.vote_targets, targets, "of those")
        check_range("nodes_featureids", trees.features, 2**31, "features at most")
        self._ctx, self._targets, self._aggregate, self._dtype = ctx, targets, aggregate, dtype
        self._feature_count = int(trees.features.max(initial=0)) + 1

        depths = _depths(trees)
        if not trees.roots.size:
            raise InvalidArgumentError("it has no trees. Give at least one root.")
        roots = trees.roots[np.argsort(-depths[trees.roots], kind="stable")]
        self._active = _trees_by_level(depths[roots])
        ends = self._lay_out_edges(trees, roots)

        self._lay_out_votes(trees)
        self._leaves = ctx.asarray(np.maximum(~ends, 0))

    def scores(self, rows: Array) -> Array:
        """The aggregate of the trees' weights, by row and target."""
        ctx, xp = self._ctx, self._ctx.xp
        if rows.shape[1] < self._feature_count:
            raise InvalidArgumentError(
                f'"X" has {rows.shape[1]} features, but the trees read feature '
                f"{self._feature_count - 1}. Give it at least {self._feature_count}."
            )
        ctx.reserve((rows.shape[0], self._targets), self._dtype)
        tree_count = self._active[0]
        width = max(tree_count * max(self._width, 4), rows.shape[1], self._targets)
        totals = in_blocks(ctx, self._score_block, xp.astype(rows, self._dtype, copy=False), width)
        if self._aggregate in ("MIN", "MAX"):  # A target without any vote is zero.
            return xp.where(totals == _REDUCTIONS[self._aggregate][2], 0.0, totals)
        return xp.divide(totals, tree_count) if self._aggregate == "AVERAGE" else totals

    def _lay_out_edges(self, trees: Trees, roots: HostArray) -> HostArray:
        """Make the tables, and return the node at the end of each edge."""
        ctx = self._ctx
        is_single = self._dtype == ctx.xp.float32
        thresholds, children = _round(trees) if is_single else (trees.thresholds, trees.children)
        self._comparison, outcomes = _fewest_outcomes(children)
        ends = np.concatenate([roots, children[:, outcomes].ravel()])
        is_leaf = ends < 0
        branch = np.where(is_leaf, -1, ends)
        first_edges = np.where(is_leaf, np.arange(ends.size), roots.size + len(outcomes) * ends)
        self._roots = ctx.asarray(np.arange(roots.size)[:, None])
        self._first_edges = ctx.asarray(first_edges)
        self._features = ctx.asarray(np.append(trees.features, 0)[branch])
        # Every comparison with NaN is false, which keeps a walk at its leaf.
        self._thresholds = ctx.asarray(np.append(thresholds, np.nan)[branch], self._dtype)
        return ends

    def _lay_out_votes(self, trees: Trees) -> None:
        """A row of weights for each leaf: for all targets or, if it has few votes, for those.

        A leaf of a boosted tree, or of one that is grown out, votes for a single target.
        """
        ctx, (_, combine, neutral) = self._ctx, _REDUCTIONS[self._aggregate]
        counts = trees.vote_weights != neutral
        leaves, targets = trees.vote_leaves[counts], trees.vote_targets[counts]
        pairs, pair_of_vote = np.unique(leaves * self._targets + targets, return_inverse=True)
        owners, columns = np.divmod(pairs, self._targets)
        ranks = np.arange(pairs.size) - np.searchsorted(owners, owners)
        most = int(ranks.max(initial=0)) + 1
        is_sparse = most * _SPARSE <= self._targets
        self._width = most if is_sparse else self._targets
        ctx.reserve((trees.leaf_count, self._width), ctx.widest_float)
        places = owners * self._width + (ranks if is_sparse else columns)
        weights = np.full(trees.leaf_count * self._width, neutral)
        combine.at(weights, places[pair_of_vote], trees.vote_weights[counts])
        self._weights = ctx.asarray(weights.reshape(-1, self._width), self._dtype)
        self._leaf_targets = None
        if is_sparse:
            table = np.zeros(weights.size, np.int64)
            table[places] = columns
            self._leaf_targets = ctx.asarray(table.reshape(-1, self._width))

    def _score_block(self, rows: Array) -> Array:
        ctx, xp = self._ctx, self._ctx.xp
        leaves = ctx.primitives.take(self._leaves, self._walk(rows), axis=0)
        votes = ctx.primitives.take(self._weights, leaves, axis=0)
        reduction, _, neutral = _REDUCTIONS[self._aggregate]
        if self._leaf_targets is not None:
            count, width = rows.shape[0], self._targets
            starts = xp.arange(count, dtype=ctx.index_dtype, device=ctx.device) * width
            places = ctx.primitives.take(self._leaf_targets, leaves, axis=0) + starts[:, None]
            empty = xp.full(count * width, neutral, dtype=ctx.widest_float, device=ctx.device)
            places, votes = (xp.reshape(x, (-1,)) for x in (places, xp.astype(votes, empty.dtype)))
            totals = ctx.primitives.scatter(empty, places, votes, reduction=reduction)
            totals = xp.reshape(totals, (count, width))
        elif reduction == "add":
            # In float32, the order in which a library adds would break ties between classes.
            totals = xp.sum(votes, axis=0, dtype=ctx.widest_float)
        else:
            totals = ctx.primitives.extreme(votes, largest=reduction == "max", axis=0)
        return xp.astype(totals, self._dtype, copy=False)

    def _walk(self, rows: Array) -> Array:
        """The last edge of each walk, by tree and row."""
        ctx, xp, take = self._ctx, self._ctx.xp, self._ctx.primitives.take
        count, width = rows.shape
        flat = xp.reshape(rows, (-1,))
        starts = xp.arange(0, count * width, width, dtype=ctx.index_dtype, device=ctx.device)
        edges, finished, is_single = self._roots, [], is_zero(count - 1)
        for active in self._active:
            if active < edges.shape[0]:
                finished.append(edges[active:, :])
                edges = edges[:active, :]
            features = take(self._features, edges, axis=0)
            values = take(flat, features if is_single else features + starts, axis=0)
            outcomes = self._compare(values, take(self._thresholds, edges, axis=0))
            edges = take(self._first_edges, edges, axis=0) + outcomes
        return xp.concat([edges, *reversed(finished)], axis=0) if finished else edges

    def _compare(self, values: Array, thresholds: Array) -> Array:
        xp = self._ctx.xp
        match self._comparison:
            case "<=":
                return xp.astype(values <= thresholds, xp.int8)
            case "<":
                return xp.astype(values < thresholds, xp.int8)
        at_most = xp.astype(values <= thresholds, xp.int8)
        return at_most + 2 * xp.astype(values >= thresholds, xp.int8)


def _depths(trees: Trees) -> HostArray:
    """By node: the longest way to a leaf."""
    depths = np.zeros(len(trees.children) + trees.leaf_count, np.int64)
    pending, depth = np.arange(len(trees.children)), 0
    depths[pending] = -1
    while pending.size:
        depth += 1
        is_ready = (depths[trees.children[pending]] >= 0).all(axis=1)
        if not is_ready.any():
            raise InvalidArgumentError(
                f"its trees have a cycle: {pending.size} branches lead into it, and a row that "
                "enters may never reach a leaf. Export the model again."
            )
        ready, pending = pending[is_ready], pending[~is_ready]
        depths[ready] = depth
    return depths


def _trees_by_level(depths: HostArray) -> list[int]:
    """How many trees, deepest first, take each step. Few distinct counts mean few compilations."""
    counts = [len(depths)]
    for level in range(1, depths[0]):
        needed = int((depths > level).sum())
        counts.append(needed if 4 * needed <= 3 * counts[-1] else counts[-1])
    return counts


def _round(trees: Trees) -> tuple[HostArray, HostArray]:
    """Thresholds in float32, with children that still decide as the exact ones would."""
    with np.errstate(over="ignore"):
        rounded = trees.thresholds.astype(np.float32)
    children = trees.children.copy()
    sides = [rounded < trees.thresholds, rounded > trees.thresholds]
    others = [children[:, LESS], children[:, GREATER]]
    children[:, EQUAL] = np.select(sides, others, children[:, EQUAL])
    return rounded, children


def _fewest_outcomes(children: HostArray) -> tuple[str, list[int]]:
    """The comparison that tells enough, and its outcomes. Most ensembles need only two."""
    missing, less, greater, equal = children.T
    if np.array_equal(missing, greater):
        if np.array_equal(equal, less):
            return "<=", [GREATER, LESS]
        if np.array_equal(equal, greater):
            return "<", [GREATER, LESS]
    return "both", [MISSING, LESS, GREATER, EQUAL]
