"""Compiled code keeps the results at the values where a compiler's own formulas go wrong."""

from math import erf

import numpy as np
import onnx.parser
import pytest

from tests.support import assert_matches, require_compiler

pytestmark = pytest.mark.only("torch", "jax")


def run_compiled(library, expressions, feeds, constants=""):
    require_compiler(library)
    outputs = ", ".join(f"y{i}" for i in range(len(expressions)))
    nodes = " ".join(f"y{i} = {expression}" for i, expression in enumerate(expressions))
    graph = onnx.parser.parse_graph(
        f"g ({', '.join(feeds)}) => ({outputs}) {constants} {{{nodes}}}"
    )
    return library.run_model(graph, feeds, compile=True)


def test_remainders_are_exact(library):
    values = np.float32([0, 0.1, 1, -1, 3, -7.5, 1e10, -1e10, np.inf, -np.inf, np.nan])
    a, b = (x.ravel() for x in np.meshgrid(values, values))
    found = run_compiled(library, ["Mod(a, b)", "Mod <fmod = 1> (a, b)"], {"a": a, "b": b})
    with np.errstate(invalid="ignore"):
        assert_matches(found, [np.mod(a, b), np.fmod(a, b)], rtol=0, atol=0)


def test_functions_through_zero_keep_small_arguments(library):
    sizes = np.float32([0, *np.geomspace(1e-20, 0.99, 30), 1, 50, 100, np.inf])
    x = np.concatenate([sizes, -sizes])
    functions = {"Expm1": np.expm1, "Atanh": np.arctanh, "Erf": np.vectorize(erf, "d")}
    found = run_compiled(library, [f"{op_type}(x)" for op_type in functions], {"x": x})
    with np.errstate(all="ignore"):
        expected = [f(x.astype(np.float64)).astype(np.float32) for f in functions.values()]
    assert_matches(found, expected, rtol=2e-6, atol=0)


@pytest.mark.parametrize(
    ("dtype", "low"),
    [(np.int8, -100), (np.int8, 5), pytest.param(np.uint8, 0, marks=pytest.mark.full)],
)
def test_extremes_of_bytes(library, dtype, low):
    x = np.random.default_rng(0).integers(low, low + 60, (6, 40)).astype(dtype)
    x[0] = low
    rows = ["ReduceMax(x, axes)", "ReduceMin(x, axes)", "ArgMax <axis = 1> (x)"]
    expressions = [*rows, "ArgMin <axis = 1> (x)", "ReduceMax(x)", "ReduceMin(x)"]
    found = run_compiled(library, expressions, {"x": x}, "<int64[1] axes = {1}>")
    expected = [f(x, axis=1, keepdims=True) for f in (np.max, np.min, np.argmax, np.argmin)]
    assert_matches(found, [*expected, x.max(keepdims=True), x.min(keepdims=True)])


def test_scattering_a_tensor_into_itself(library):
    require_compiler(library)
    expected = {"add": [3, 6, 3], "mul": [2, 6, 3], "max": [2, 3, 3], "mean": [1.5, 2, 3]}
    node = 'n_{0} = Abs(x_{0})  {0} = ScatterND <reduction = "{0}"> (n_{0}, at, n_{0})'
    feeds = {f"x_{reduction}": np.float32([1, -2, 3]) for reduction in expected}
    graph = onnx.parser.parse_graph(f"""g ({", ".join(feeds)}) => ({", ".join(expected)})
        <int64[3, 1] at = {{1, 0, 1}}> {{ {" ".join(map(node.format, expected))} }}""")
    found = library.run_model(graph, feeds, compile=True)
    assert_matches(found, list(map(np.float32, expected.values())))


@pytest.mark.only("torch")
def test_convolutions_of_doubles(library):
    nodes = [f"{op_type} <strides = [2, 2]> (x, w)" for op_type in ("Conv", "ConvTranspose")]
    weight = f"<double[4, 4, 2, 2] w = {{{', '.join(['0.1'] * 64)}}}>"
    found = run_compiled(library, nodes, {"x": np.ones((1, 4, 8, 8))}, weight)
    assert_matches(found, [np.full((1, 4, 4, 4), 1.6), np.full((1, 4, 16, 16), 0.4)], 1e-14, 0)


def test_inputs_that_always_need_a_rescue_get_code_with_it(compiler, monkeypatch):
    session = compiler.session(
        "g (float[2,2] x) => (y) <int64[1] a = {1}> { y = ReduceMean(x, a) }"
    )
    x = compiler.array(np.float32([[-np.inf, 1], [3e38, 3e38]]))
    for _ in range(5):
        assert_matches(session({"x": x})["y"], np.float32([[-np.inf], [3e38]]))
    assert compiler.count == 2
    monkeypatch.setattr("onnx_aa.runtime.compiling._run_stages", pytest.fail)
    assert_matches(session({"x": x})["y"], np.float32([[-np.inf], [3e38]]))


@pytest.mark.only("jax")
def test_norm_pool_keeps_its_range_in_code_for_many_sizes(compiler):
    session = compiler.session("g (float[1,1,N] x) => (y) { y = LpPool<kernel_shape = [4]>(x) }")
    for size, value in [(4, 1), (5, 1), (6, 1), (7, 1e30)]:
        y = session({"x": compiler.array(np.full((1, 1, size), value, np.float32))})["y"]
        assert_matches(y, np.full((1, 1, size - 3), 2 * value, np.float32))
