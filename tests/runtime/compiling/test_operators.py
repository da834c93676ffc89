"""Generated cases of every operator compile on torch, many side by side in one graph."""

import onnx
import pytest

import onnx_aa as aa
from scripts.differential.__main__ import operator_versions
from tests.support import assert_matches, require_compiler

pytestmark = [pytest.mark.only("torch"), pytest.mark.full]
GROUPS = 16


@pytest.mark.parametrize("group", range(GROUPS))
def test_cases_of_many_operators_in_one_graph(library, group):
    require_compiler(library)
    operators = [op for op, versions in operator_versions() if versions][group::GROUPS]
    # The searches know their subgraphs' inputs by name, which a prefix would change.
    operators = [op for op in operators if not op.endswith("Search")]
    cases = [case for op in operators for case in aa.testing.cases(op, count=2, hard=False)]
    graph, feeds, opsets = onnx.GraphProto(), {}, {}
    for number, case in enumerate(cases):
        part = onnx.compose.add_prefix(case.model, f"{number}/")
        versions = {entry.domain: entry.version for entry in part.opset_import}
        for node in part.graph.node:
            node.metadata_props.add(key="onnx_aa.opset", value=str(versions[node.domain]))
        graph.MergeFrom(part.graph)
        feeds |= {f"{number}/{name}": feed for name, feed in case.feeds.items()}
        opsets |= {domain: max(n, opsets.get(domain, n)) for domain, n in versions.items()}
    imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
    model = onnx.helper.make_model(graph, opset_imports=imports)
    results = iter(library.run_model(model, feeds, compile=True, fallback="allow"))
    for case in cases:
        found = [next(results) for _ in case.outputs]
        try:
            assert_matches(found, case.outputs, case.rtol, case.atol)
        except AssertionError as error:
            error.add_note(case.name)
            raise
