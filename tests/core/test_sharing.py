"""A result is the user's own: writing to it, or to a feed, changes nothing else."""

import numpy as np
import pytest

import onnx_aa as aa
from tests.support import assert_matches, parse

VIEWS = [
    "Identity(x)",
    "Flatten(x)",
    "Transpose(x)",
    "BitCast <to = 6> (x)",
    "Cast <to = 1> (x)",
    "Dropout(x)",
    "Sum(x)",
    'Einsum <equation = "ii->i"> (x)',
    "SplitToSequence(x)",
]
ONES = np.ones((2, 2), np.float32)
pytestmark = [pytest.mark.only("numpy", "torch"), pytest.mark.parametrize("node", VIEWS)]


def erase(value):
    for x in value if isinstance(value, list) else [value]:
        x[...] = 0


def snapshot(value):
    return np.array(aa.to_numpy(value))


@pytest.fixture(params=["plain", "inference mode", "NumPy backend"])
def options(request, library):
    if request.param == "inference mode" and library.name == "torch":
        import torch

        with torch.inference_mode():
            yield {"backend": library.backend}
    else:
        yield {"backend": "numpy" if request.param == "NumPy backend" else library.backend}


def test_result_does_not_follow_its_feed(library, options, node):
    x = library.array(ONES.copy())
    session = aa.Session(parse(f"g (float[2,2] x) => (y) {{ y = {node} }}", 26), **options)
    y = session({"x": x})["y"]
    before = snapshot(y)
    erase(x)
    assert_matches(snapshot(y), before)


@pytest.mark.parametrize("optimize", [True, False])
def test_result_is_no_view_of_a_weight(options, node, optimize):
    model = parse(f"g () => (y) <float[2,2] x = {{1, 1, 1, 1}}> {{ y = {node} }}", 26)
    session = aa.Session(model, optimize=optimize, **options)
    y = session()["y"]
    before = snapshot(y)
    erase(y)
    assert_matches(snapshot(session()["y"]), before)


def test_results_do_not_follow_each_other(library, options, node):
    model = parse(f"g (float[2,2] a) => (x, y) {{ x = Neg(a)  y = {node} }}", 26)
    x, y = aa.Session(model, **options).run(None, {"a": library.array(ONES)})
    before = snapshot(y)
    erase(x)
    assert_matches(snapshot(y), before)
