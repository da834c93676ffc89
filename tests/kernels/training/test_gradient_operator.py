"""The Gradient operator of ai.onnx.preview.training."""

import numpy as np
import pytest

import onnx_aa as aa
from tests.support import assert_matches, parse

GRADIENT = "ai.onnx.preview.training.Gradient"
X = np.float32([1, 2])
differentiates = pytest.mark.only("torch", "jax")


def model(nodes, outputs="d"):
    imports = '<ir_version: 10, opset_import: ["" : 21, "ai.onnx.preview.training" : 1]>'
    return parse(f"""{imports} g (float[2] x) => ({outputs})
        <float[2] w = {{3, 4}}, int64[2] at = {{0, 0}}, float[2] other = {{5, 6}}> {{
        {nodes}
        square = Mul(x, x)
        cube = Mul(square, x)
        weighted = Mul(cube, w)
        picked = Gather(weighted, at)
    }}""")


@differentiates
@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (f'd = {GRADIENT}<xs = ["x"], y = "weighted">(x)', [9, 48]),
        (f'd = {GRADIENT}<xs = ["x"], y = "weighted">(other)', [225, 432]),
        (f'd = {GRADIENT}<xs = ["square"], zs = ["x"], y = "weighted">(square, x)', [3, 8]),
        (f'"", d = {GRADIENT}<xs = ["x", "w"], zs = ["at"], y = "picked">(x, w, at)', [2, 0]),
        (f'd = {GRADIENT}<xs = ["w"], zs = ["x"], y = "cube">(w, x)', [0, 0]),
        (f'd = {GRADIENT}<xs = ["x"], y = "x">(x)', [1, 1]),
        (
            f"""d = {GRADIENT}<xs = ["x"], y = "first">(x)
            first = {GRADIENT}<xs = ["x"], y = "cube">(x)""",
            [6, 12],
        ),
    ],
    ids=["plain", "elsewhere", "inner", "omitted", "independent", "itself", "second"],
)
def test_gradient(library, nodes, expected):
    assert_matches(library.run_model(model(nodes), {"x": X}), [np.float32(expected)])


@differentiates
def test_it_works_on_portable_primitives_retyped_and_in_a_function(library):
    nodes = f'd = {GRADIENT}<xs = ["x"], y = "weighted">(x)'
    fn, params = aa.to_function(model(nodes), library.backend, native=False, float_dtype="float64")
    assert_matches(fn({"w": -params["w"]}, X), (np.float64([-9, -48]),))


def test_numpy_says_that_it_cannot_differentiate():
    session = aa.Session(model(f'd = {GRADIENT}<xs = ["x"], y = "cube">(x)', "d, cube"))
    assert_matches(session.run(["cube"], {"x": X}), [X**3])
    with pytest.raises(aa.Error, match=r'Gradient.*numpy cannot differentiate.*backend="torch"'):
        session.run(None, {"x": X})


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (f'd = {GRADIENT}<xs = ["x"], y = "nothing">(x)', 'names "nothing"'),
        (f'd = {GRADIENT}<xs = ["x", "w"], y = "cube">(x)', "one input for each name"),
        (f'd = {GRADIENT}<xs = ["x"], y = "d">(x)', "its own results"),
        (f'd = {GRADIENT}<xs = ["at"], y = "picked">(at)', "must name floats"),
    ],
)
def test_a_malformed_node_is_refused(nodes, message):
    with pytest.raises(aa.Error, match=message):
        aa.Session(model(nodes))
