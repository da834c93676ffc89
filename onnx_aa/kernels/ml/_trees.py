"""Reads and checks ONNX's two encodings of decision trees, into one form on the host."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import HostArray
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels.ml._attributes import Attributes, check_length, floats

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


@dataclass(frozen=True)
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


def read_floats(attributes: Attributes, name: str) -> HostArray:
    """A list of floats, or the tensor that stands for it."""
    values, tensor = attributes.get(name, ()), attributes.get(f"{name}_as_tensor")
    if tensor is not None and tensor.size and values:
        raise InvalidArgumentError(f'it has both "{name}" and "{name}_as_tensor". Give only one.')
    return np.ravel(floats(values) if tensor is None or values else tensor).astype(np.float64)


def read_by_ids(attributes: Attributes, prefix: str) -> Trees:
    """The trees of TreeEnsembleClassifier and TreeEnsembleRegressor, whose nodes have ids."""
    modes = _number_modes(attributes.get("nodes_modes", ()))
    names = ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    trees, ids, features, if_true, if_false = _columns(attributes, "nodes", names, len(modes))
    thresholds = read_floats(attributes, "nodes_values")
    check_length("nodes_values", thresholds, len(modes), why="one for each node")
    weights = read_floats(attributes, f"{prefix}_weights")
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


def read_by_position(attributes: Attributes) -> Trees:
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
    check_range("tree_roots", roots, len(modes), "nodes")

    def side(name: str) -> HostArray:
        ids, is_leaf = _columns(attributes, "nodes", (f"{name}nodeids", f"{name}leafs"), len(modes))
        check_range(f"nodes_{name}nodeids", ids[is_leaf == 0], len(modes), "nodes")
        check_range(f"nodes_{name}nodeids", ids[is_leaf != 0], len(weights), "leaves")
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
    return Trees(roots, features, thresholds, children, len(leaves), leaves, targets, weights)


def check_range(name: str, values: HostArray, count: int, what: str) -> None:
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
