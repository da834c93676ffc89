"""The node cases of the onnx package, retyped and under `torch.autocast`."""

import numpy as np
import pytest

import onnx_aa as aa
from tests.node_cases import data_sets, node_cases, why_unmatchable

FLOAT_NAMES = {
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(float16)": "float16",
    "tensor(bfloat16)": "bfloat16",
}


def failures(config, run):
    """The cases whose results have other shapes than expected, or that raise an error."""
    found = {}
    for name in sorted(node_cases())[:: 1 if config.getoption("full") else 13]:
        if why_unmatchable(name):
            continue
        feeds, expected = next(data_sets(node_cases()[name]))
        try:
            results = run(node_cases()[name].model, feeds)
        except aa.Error as error:
            found[name] = str(error)
            continue
        shapes = [[getattr(y, "shape", None) for y in each] for each in (results, expected)]
        if shapes[0] != shapes[1]:
            found[name] = shapes
    return found


@pytest.mark.parametrize("name", ["float64", "bfloat16", "float16"])
def test_every_operator_runs_retyped_and_gives_the_declared_type(pytestconfig, name):
    def run(model, feeds):
        session = aa.Session(model, float_dtype=name)
        results = session.run(None, feeds)
        for info, y in zip(session.get_outputs(), results, strict=True):
            if isinstance(y, np.ndarray) and info.type in FLOAT_NAMES:
                assert y.dtype.name == FLOAT_NAMES[info.type] == name, model.graph.name
        return results

    assert failures(pytestconfig, run) == {}


@pytest.mark.only("torch")
def test_every_operator_runs_under_autocast(pytestconfig, backend):
    import torch

    with torch.autocast("cpu"):
        assert failures(pytestconfig, backend.run_model) == {}
