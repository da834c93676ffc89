"""Helpers for the `ai.onnx.ml` operators: calls beside onnxruntime, and random trees."""

from collections import defaultdict

import numpy as np

from tests.oracles import runtime
from tests.support import assert_matches

ML = "ai.onnx.ml"
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]


def f32(values):
    return np.array(values, dtype=np.float32)


def texts(values):
    return np.array(values, dtype=object)


def run(backend, op_type, *inputs, opset=3, **attributes):
    return backend.run(op_type, *inputs, domain=ML, opset=opset, **attributes)


def check(backend, op_type, *inputs, opset=3, domain=ML, atol=1e-5, **attributes):
    """The operator gives what onnxruntime gives."""
    keywords = {"domain": domain, "opset": opset, **attributes}
    actual = backend.run(op_type, *inputs, **keywords)
    assert_matches(actual, runtime(op_type, *inputs, **keywords), rtol=1e-4, atol=atol)


def stump(prefix, votes, mode="BRANCH_LEQ", threshold=0.5):
    """One test of feature 0. A vote is (leaf, target, weight), and leaf 1 is the true one."""
    leaves, targets, weights = map(list, zip(*votes, strict=True))
    return {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [0, 0, 0],
        "nodes_modes": [mode, "LEAF", "LEAF"],
        "nodes_values": [threshold, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        f"{prefix}_treeids": [0] * len(votes),
        f"{prefix}_nodeids": leaves,
        f"{prefix}_ids": targets,
        f"{prefix}_weights": weights,
    }


def random_trees(rng, prefix, modes=MODES, targets=3, boosted=False, missing=True):
    """Trees of depths 0 to 4 over three features, with whole thresholds so that ties occur."""
    lists = defaultdict(list)

    def grow(tree, node, depth):
        mode = str(rng.choice(modes)) if depth else "LEAF"
        fields = {
            "treeids": tree,
            "nodeids": node,
            "featureids": int(rng.integers(3)),
            "modes": mode,
            "values": float(rng.integers(-1, 2)),
            "truenodeids": 2 * node + 1,
            "falsenodeids": 2 * node + 2,
            # onnxruntime sends NaN to the true side of BRANCH_NEQ whatever the flag says.
            "missing_value_tracks_true": int(mode == MODES[5] or (missing and rng.random() < 0.5)),
        }
        for name, value in fields.items():
            lists[f"nodes_{name}"].append(value)
        if depth:
            grow(tree, 2 * node + 1, depth - 1)
            grow(tree, 2 * node + 2, int(rng.integers(depth)))
            return
        for target in [tree % targets] if boosted else range(targets):
            vote = {"treeids": tree, "nodeids": node, "ids": target}
            for name, value in {**vote, "weights": rng.uniform(0.01, 0.2)}.items():
                lists[f"{prefix}_{name}"].append(value)

    for tree, depth in enumerate([2, 0, 4, 2]):
        grow(tree, 0, depth)
    return dict(lists)


def random_rows(rng, dtype=np.float32, count=12):
    rows = rng.integers(-2, 3, (count, 3)).astype(dtype)
    return np.where(rng.random(rows.shape) < 0.2, np.nan, rows) if rows.dtype.kind == "f" else rows
