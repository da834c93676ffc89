"""Rewrites meet each other in graphs that no one would write."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.passes.rewrites.graphs import check, normal

# Each makes {y} from the earlier values {a} and {b}. All of those are [1, 4, 4, 4] doubles.
PIECES = [
    "{y} = Identity({a})",
    "{y} = Relu({a})",
    "{y} = Gelu({a})",
    "{y} = Add({a}, {b})",
    "{y} = Add(bias, {a})",
    "{y} = Mul({a}, bias)",
    "{y} = Add({a}, channels)",
    "{y} = Mul(channels, {a})",
    "{y} = Mul({a}, half)",
    "{y} = Mul({a}, one)",
    "{y} = MatMul({a}, w)",
    "{y} = Conv({a}, filters)",
    "{y} = BatchNormalization({a}, bias, bias, bias, variance)",
    "{y} = Reshape({a}, shape)",
    "{y} = Transpose<perm=[0,2,3,1]>({a})",
    "{y} = Transpose<perm=[0,3,1,2]>({a})",
    "s{y} = Sigmoid({a}) {y} = Mul({a}, s{y})",
    "m{y} = ReduceMean({a}, last) {y} = Sub({a}, m{y})",
    "p{y} = Mul({a}, {a}) m{y} = ReduceMean(p{y}, last) e{y} = Add(m{y}, half) "
    "r{y} = Sqrt(e{y}) {y} = Div({a}, r{y})",
    "s{y} = Softmax({a}) {y} = MatMul(s{y}, {b})",
    "m{y} = MatMul({a}, {b}) s{y} = Softmax(m{y}) {y} = MatMul(s{y}, {a})",
    "{y} = If(c) <then_branch = t () => (t{y}) {{ t{y} = Add({a}, {b}) }}, "
    "else_branch = e () => (e{y}) {{ e{y} = Identity({a}) }}>",
]
SHAPES = {"bias": (4,), "channels": (4, 1, 1), "w": (4, 4), "filters": (4, 4, 1, 1)}
WEIGHTS = {
    **{name: normal(*shape, dtype=float) / 2 for name, shape in SHAPES.items()},
    "k": normal(1, 4, 4, 4, dtype=float, seed=1),
    "variance": np.arange(1.0, 5),
    "half": np.array(0.5),
    "one": np.array(1.0),
    "shape": np.array([1, 4, 4, 4]),
    "last": np.array([-1]),
}


@pytest.mark.only("numpy", "torch")
@settings(max_examples=20 * settings().max_examples)
@given(data=st.data())
def test_random_graphs_keep_their_results(library, data):
    values, nodes = ["k", "x"], []
    for index, piece in enumerate(
        data.draw(st.lists(st.sampled_from(PIECES), min_size=4, max_size=9))
    ):
        earlier = st.sampled_from(values)
        a, b = data.draw(st.just(values[-1]) | earlier), data.draw(earlier)
        values.append(f"v{index}")
        nodes.append(piece.format(y=values[-1], a=a, b=b))
    outputs = tuple(dict.fromkeys([values[-1], data.draw(st.sampled_from(values))]))
    feeds = {"x": normal(1, 4, 4, 4, dtype=float), "c": np.array(data.draw(st.booleans()))}
    check(library, " ".join(nodes), feeds, WEIGHTS, outputs)
