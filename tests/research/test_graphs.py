"""Generated graphs are valid and varied, and give the definitions' results along every route."""

from contextlib import suppress
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_aa as aa
from onnx_aa.research.generation.graphs import graph
from onnx_aa.research.operator_check import difference
from scripts.differential.tools import search_tool
from tests.research.routes import ROUTES, NotApplicable
from tests.support import require_compiler

BATCH = 50
SIZES = {
    # How many graphs a route takes in CI, and with --full.
    "optimised": (12, 2000),
    "compiled": (1, 200),
    "compiled_at_changing_sizes": (1, 100),
    "exported": (2, 500),
    "exported_with_symbolic_sizes": (2, 500),
    "differentiated": (5, 2000),
}
USUAL_SIZE = 3, 1000


@cache
def sample():
    return list(aa.testing.graphs(seed=0, count=100))


def operators(graph_):
    for node in graph_.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from operators(attribute.g)


def test_graphs_are_valid_and_varied():
    for case in sample():
        onnx.checker.check_model(case.model, full_check=True)
        assert 3 <= len(case.model.graph.node) <= 30
    used = {op for case in sample() for op in operators(case.model.graph)}
    assert len(used) >= 80
    assert {"If", "Loop", "Scan", "QuantizeLinear", "Constant"} <= used


def test_onnxruntime_runs_most_and_meets_their_tolerances():
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    results = {}
    for case in sample():
        with suppress(Exception):
            session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
            results[case] = session.run(None, case.feeds)
    assert len(results) >= 90
    assert [difference(case, ys) for case, ys in results.items()] == [None] * len(results)


def test_a_seed_gives_its_own_graphs_every_time():
    again, other = (next(aa.testing.graphs(seed)) for seed in (0, 1))
    assert again.model == sample()[0].model != other.model
    np.testing.assert_equal(again.feeds, sample()[0].feeds)
    with pytest.raises(aa.InvalidArgumentError, match="seed is -1"):
        aa.testing.graphs(-1)


def pytest_generate_tests(metafunc):
    if "indices" in metafunc.fixturenames:
        batches = {}
        for route in ROUTES:
            count = SIZES.get(route, USUAL_SIZE)[metafunc.config.getoption("full")]
            for start in range(0, count, BATCH):
                batches[f"{route}-{start}"] = route, range(start, min(start + BATCH, count))
        metafunc.parametrize(("route", "indices"), batches.values(), ids=batches)


@pytest.mark.x32
def test_route(library, route, indices):
    run, libraries = ROUTES[route]
    if library.name not in libraries:
        pytest.skip(f"{library.name} has no such route")
    if route.startswith(("compiled", "exported")):
        require_compiler(library)
    for index in indices:
        case = graph(0, index)
        try:
            with suppress(NotApplicable):
                run(case, library)
        except Exception as error:
            error.add_note(f"in {case.name}")
            raise


def without_relu(model):
    for node in model.graph.node:
        node.op_type = "Abs" if node.op_type == "Relu" else node.op_type
    return model


def test_the_search_finds_and_shrinks_a_tools_fault(tmp_path, capsys):
    cases = [case for case in sample() if "Relu" in {n.op_type for n in case.model.graph.node}]
    assert not search_tool("tests.research.test_graphs:without_relu", cases[:2], tmp_path)
    assert "shrunk to Relu\n" in capsys.readouterr().out
    assert list(tmp_path.glob("*/model.onnx"))
    assert search_tool("copy:copy", cases[:1], None)
