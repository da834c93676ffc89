"""The oracle is more exact than what it judges."""

import math

import numpy as np
import pytest

import onnx_aa as aa
from onnx_aa.research.oracle import oracle
from tests.oracles import one_node_model
from tests.support import assert_matches, parse

TAILS = [
    ("Gelu", [-6], -3 * math.erfc(6 / math.sqrt(2))),
    ("ReduceLogSumExp", [0, -20], math.log1p(math.exp(-20))),
    ("ReduceLogSumExp", [0, -50], math.exp(-50)),
    ("Softplus", [-40], math.exp(-40)),
    ("ReduceSum", [2**30, 1, -(2**30)], 1),
    ("HardSwish", [-3 + 2**-12], (-3 + 2**-12) * 2**-12 / 6),
]


@pytest.mark.parametrize(("op", "x", "expected"), TAILS)
def test_oracle_gives_the_nearest_float(op, x, expected):
    (y,) = oracle(*one_node_model(op, np.float32(x), opset=21))
    assert_matches(y, np.float32([expected]), rtol=0, atol=0)


def test_log_sum_exp_keeps_small_terms(backend):
    y = backend.run("ReduceLogSumExp", np.float32([0, -20]))
    assert_matches(y, np.float32([math.exp(-20)]), atol=0)


def test_oracle_rounds_after_every_node():
    model = parse("g (float16[1] x) => (float16[1] y) { square = Mul(x, x) y = Sqrt(square) }")
    assert_matches(oracle(model, {"x": np.float16([300])}), [np.float16([np.inf])])


@pytest.mark.parametrize("fault", [0, 0.02, 0.15])
def test_a_long_mean_conforms_only_if_it_is_right(fault):
    model = parse("g (float[N,3] x) => (float[1,3] y) { y = ReduceMean <axes = [0]> (x) }", 13)

    def engine(model, feeds):
        (x,) = feeds.values()
        return [np.float32(x.mean(0, np.float64, keepdims=True) * (1 + fault))]

    feeds = {"x": np.full((2**19, 3), 200 / 255, np.float32)}
    if fault:
        with pytest.raises(AssertionError, match="ReduceMean"):
            aa.testing.assert_conforms(engine, model, feeds)
    else:
        aa.testing.assert_conforms(engine, model, feeds)


def test_an_empty_optional_stays_empty():
    nodes = "y = Identity(x)  has = OptionalHasElement(y)"
    model = parse(f"g (optional(float[2]) x) => (y, has) {{ {nodes} }}")
    y, has = oracle(model, {"x": None})
    assert y is None
    assert not has


@pytest.mark.parametrize(
    ("op", "value", "expected"), [("ReduceMean", 1e308, 1e308), ("ReduceL2", 1e-200, 2e-200)]
)
def test_float64_is_right_where_its_plain_formula_leaves_the_range(op, value, expected):
    model = parse(f"g (double[4] x) => (double[1] y) {{ y = {op}(x) }}")
    assert_matches(oracle(model, {"x": np.full(4, value)}), [np.array([expected])], 1e-15, 0)
