"""`aa.testing.graphs`: random valid models of many nodes, with feeds that rounding cannot tip."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
import onnx
from onnx import helper
from onnx_ir import DataType

from onnx_aa.api.session import Session
from onnx_aa.core.errors import Error
from onnx_aa.core.libraries import host
from onnx_aa.research.comparison.judge import RoundingNoise
from onnx_aa.research.generation.cases import TOLERANCES, Case, check_series
from onnx_aa.research.generation.graph_blocks import BLOCKS
from onnx_aa.research.generation.graph_builder import Builder, UnfitError, draw_feed
from onnx_aa.research.operator_check import difference
from onnx_aa.research.oracle import oracle
from onnx_aa.research.watch import Watcher

_OPSETS = (13, 14, 17, 17, 18, 18, 20, 21, 23)
_FEWEST_NODES, _MOST_NODES = 3, 30
_NOISE, _NOISY_RUNS, _FEEDS_TRIED = 2e-6, 6, 3
"""The noise is some ten times what a sound float32 kernel loses."""


def graphs(seed: int = 0, count: int = 100) -> Iterator[Case]:
    """Generate valid models of 3 to 30 nodes, with the fields of `cases`.

    They hold the patterns that optimisers fuse and near misses of them, shared values, constants,
    free dimensions, subgraphs and quantised groups. The same seed gives the same models.
    """
    check_series(seed, count)
    return (graph(seed, index) for index in range(count))


def graph(seed: int, index: int) -> Case:
    rng = np.random.RandomState([seed, index])
    while True:
        with np.errstate(all="ignore"):
            model = _model(rng, f"test_graph_seed{seed}_{index}")
        sizes = {"N": int(rng.randint(1, 5)), "L": int(rng.choice([1, 2, 3, 6, 9, 17]))}
        if len(model.graph.node) >= _FEWEST_NODES and (case := with_feeds(model, sizes, rng)):
            return case


def _model(rng: np.random.RandomState, name: str) -> onnx.ModelProto:
    g = Builder(rng, int(rng.choice(_OPSETS)))
    for _ in range(g.pick(1, 1, 2)):
        batch, length = g.pick("N", "N", 1, 2), g.pick("L", "L", 4, 7)
        shapes = [[g.width()], [length, g.width()], [g.width(), g.pick(4, 6), length]]
        g.floats.append(g.input([batch, *g.pick(*shapes, *shapes[1:])]))
    wanted = rng.randint(_FEWEST_NODES, _MOST_NODES - 4)
    for _ in range(4 * wanted):
        if len(g.nodes) >= wanted:
            break
        (add, ranks), g.is_near_miss = g.pick(*BLOCKS), g.chance(0.3)
        with g.attempt():
            add(g, g.earlier(*ranks))
            if len(g.nodes) > _MOST_NODES:
                raise UnfitError
    return g.model(name, [y for y in g.floats if g.chance(0.05)])


def with_feeds(
    model: onnx.ModelProto, sizes: Mapping[str, int], rng: np.random.RandomState
) -> Case | None:
    """A case for these sizes of N and L. None if noise carried each try past the tolerance."""
    session = Session(model, host().definitions, optimize=False)
    tolerance = TOLERANCES[DataType.FLOAT]
    for _ in range(_FEEDS_TRIED):
        feeds = {}
        for declared in model.graph.input:
            tensor = declared.type.tensor_type
            shape = [sizes.get(d.dim_param, d.dim_value) for d in tensor.shape.dim]
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            feeds[declared.name] = draw_feed(rng, dtype, shape)
        with suppress(Error), np.errstate(all="ignore"):
            outputs = oracle(model, feeds)
            case = Case(model.graph.name, model, feeds, outputs, tolerance, tolerance, None)
            noises = (RoundingNoise(trial, _NOISE) for trial in range(_NOISY_RUNS))
            runs = (Watcher(session, n.compute, host().definitions).run(feeds) for n in noises)
            is_finite = all(np.isfinite(y).all() for y in outputs)
            if is_finite and not any(difference(case, run) for run in runs):
                return case
    return None
