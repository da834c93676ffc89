"""Decision trees as tables, support vectors in blocks of rows, and the tables that nodes keep."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.overrides import tuned
from onnx_aa.core.run import current_run
from onnx_aa.core.symbols import is_symbol, is_zero, larger
from onnx_aa.core.value_types import Array, DType, HostArray
from onnx_aa.kernels.ml import _common, encoders, features, linear
from onnx_aa.kernels.ml.trees import (
    EQUAL,
    GREATER,
    LESS,
    MISSING,
    REDUCTIONS,
    Trees,
    read_classifier,
    read_regressor,
    read_trees,
    tree_votes,
)
from onnx_aa.kernels.text import ngrams, strings
from onnx_aa.tuned.tables import keep

_BLOCK = 2**22
"""How many elements an intermediate array of one block of rows may have."""
_SPARSE = 8
"""Adding one vote by its target costs as much as adding a row of so many."""

keep(_common.float_table, _common.class_labels, features.integer_table)
keep(read_trees, read_regressor, read_classifier)
keep(linear.pair_weights, linear.pair_places, linear.centered_vectors)
keep(encoders.category_mapping, encoders.label_mapping, encoders.category_finder)
keep(ngrams.read_pool, strings.compile_patterns, strings.folded_words)


@tuned(linear.svm_margins)
def _margins_in_blocks(ctx: Context, rows: Array, weights: Array, *rest: Any) -> Array:
    return _in_blocks(
        ctx, lambda x: linear.svm_margins(ctx, x, weights, *rest), rows, weights.shape[0]
    )


@tuned(linear.couple)
def _couple_until_settled(ctx: Context, chances: Array, classes: int) -> Array:
    """Stop as soon as the remaining sweeps would change nothing."""

    def couple(block: Array) -> Array:
        if not ctx.may_read(block):
            return linear.couple(ctx, block, classes)
        q, p, identity = linear.coupling_problem(ctx, block, classes)
        for _ in range(linear.MOST_SWEEPS):
            p, is_open = linear.coupling_sweep(ctx, q, p, identity)
            if not ctx.to_host(is_open).any():
                break
        return p

    return _in_blocks(ctx, couple, chances, classes**2)


@tuned(tree_votes)
def _votes_from_tables(ctx: Context, rows: Array, trees: Trees, aggregate: str) -> Array:
    forest = ctx.once((trees, rows.dtype), lambda: _Forest(ctx, trees, aggregate, rows.dtype))
    return _in_blocks(ctx, forest.votes, rows, max(forest.row_size, rows.shape[1]))


def _in_blocks(ctx: Context, score: Callable[[Array], Array], rows: Array, width: int) -> Array:
    """`score(rows)` in bounded memory, where each row takes `width` intermediate elements."""
    count, step = rows.shape[0], larger(_BLOCK // larger(width, 1), 1)
    if is_symbol(count) or count <= step:
        return score(rows)
    starts = range(0, count, step)
    return ctx.xp.concat([score(rows[i : min(i + step, count), :]) for i in starts], axis=0)


class _Forest:
    """Walks all trees for all rows together, one level at a time, for features of one dtype.

    A walk stands on an edge. The tables hold, for each edge, the test of the node that it leads to
    and that node's first edge; the outcome of the test counts on from there. An edge into a leaf
    leads to itself, so the number of steps is fixed and no value has to be read.
    """

    def __init__(self, ctx: Context, trees: Trees, aggregate: str, dtype: DType) -> None:
        self._ctx, self._targets, self._aggregate, self._dtype = (
            ctx,
            trees.targets,
            aggregate,
            dtype,
        )
        roots = trees.roots[np.argsort(-trees.depths[trees.roots], kind="stable")]
        self._active = _trees_by_level(trees.depths[roots])
        self._leaves = ctx.asarray(np.maximum(~self._lay_out_edges(trees, roots), 0))
        self._lay_out_votes(trees)
        self.row_size = max(len(roots) * max(self._width, 4), trees.targets)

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
        ctx, (_, combine, neutral) = self._ctx, REDUCTIONS[self._aggregate]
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

    def votes(self, rows: Array) -> Array:
        ctx, xp = self._ctx, self._ctx.xp
        leaves = ctx.primitives.take(self._leaves, self._walk(rows), axis=0)
        votes = ctx.primitives.take(self._weights, leaves, axis=0)
        reduction, _, neutral = REDUCTIONS[self._aggregate]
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
            totals = (xp.max if reduction == "max" else xp.min)(votes, axis=0)
        return xp.astype(totals, self._dtype, copy=False)

    def _walk(self, rows: Array) -> Array:
        """The last edge of each walk, by tree and row."""
        ctx, xp, take = self._ctx, self._ctx.xp, self._ctx.primitives.unguarded("take")
        count, width = rows.shape
        flat = xp.reshape(rows, (-1,))
        starts = xp.arange(0, count * width, width, dtype=ctx.index_dtype, device=ctx.device)
        edges, finished, is_single = self._roots, [], is_zero(count - 1)
        is_compiling = current_run().is_compiling
        for active in self._active:
            if active < edges.shape[0]:
                finished.append(edges[active:, :])
                edges = edges[:active, :]
            features = take(self._features, edges, axis=0)
            values = take(flat, features if is_single else features + starts, axis=0)
            outcomes = self._compare(values, take(self._thresholds, edges, axis=0))
            edges = take(self._first_edges, edges, axis=0) + outcomes
            if is_compiling:  # Each level reads it three times.
                edges = ctx.primitives.store(edges)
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
