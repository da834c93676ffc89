"""Folding, and dropping work that changes nothing or was done before."""

import numpy as np
import pytest

import onnx_aa as aa
from tests.passes.rewrites.graphs import build, check, names_of, normal, plan_of

X = {"x": normal(2, 3, 4)}
CONSTANTS = {
    "one": 1.0,
    "ones": np.ones((1, 1, 1, 1), np.float32),
    "no": np.False_,
    "half": 0.5,
    "shape": np.array([0, -1]),
}


@pytest.mark.parametrize(
    ("nodes", "left"),
    [
        ("a = Identity(x)", []),
        ("a = Dropout(x)", []),
        ("a, mask = Dropout(x, half, no)", []),
        ("a = Cast<to=1>(x)", []),
        ("a = CastLike(x, one)", []),
        ("h = Cast<to=10>(x) a = Cast<to=1>(h)", ["Cast", "Cast"]),
        ("m = Mul(one, x) d = Div(m, one) a = Pow(d, one)", []),
        ("a = Div(one, x)", ["Div"]),
        ("a = Mul(x, ones)", ["Mul"]),
        ("t = Transpose<perm=[1,2,0]>(x) a = Transpose<perm=[2,0,1]>(t)", []),
        ("t = Transpose<perm=[1,2,0]>(x) a = Transpose<perm=[0,2,1]>(t)", ["Transpose"]),
        ("s = Shape(x) a = Reshape(x, s)", []),
        ("s = Shape<start=1>(x) a = Reshape(x, s)", ["Shape", "Reshape"]),
        ("r = Reshape(x, shape) a = Reshape(r, shape)", ["Reshape"]),
        ("e = Exp(x) f = Exp(x) a = Sub(e, f)", ["Exp", "Sub"]),
        ("e = Elu<alpha=1.0>(x) f = Elu<alpha=2.0>(x) a = Sub(e, f)", ["Elu", "Elu", "Sub"]),
        (
            "c = Constant<value_float=0.5>() e = Add(x, c) f = Add(x, half) a = Sub(e, f)",
            ["Add", "Sub"],
        ),
        ("e = Exp(half) f = Add(e, ones) a = Sub(x, f)", ["Sub"]),
    ],
)
@pytest.mark.only("numpy", "torch", "strict")
def test_needless_nodes_are_dropped(library, nodes, left):
    assert check(library, f"{nodes} y = Neg(a)", X, CONSTANTS) == [*left, "Neg"]


@pytest.mark.only("numpy")
def test_dropout_stays_for_its_mask(library):
    nodes = "a, mask = Dropout(x) y = Neg(a)"
    assert check(library, nodes, X, outputs=("y", "mask")) == ["Dropout", "Neg"]


def test_subgraphs_are_rewritten_but_outer_work_stays_outside(library):
    nodes = """outer = Sigmoid(x)
        y = Loop(trips, , x) <body = body (i, go, state) => (again, next) {
            again = Identity(go) t = Transpose(w) m = MatMul(state, t) r = Relu(m)
            g = Mul(x, outer) next = Add(r, g)
        }>"""
    weights = {"trips": np.array(2), "w": normal(4, 4)}
    assert check(library, nodes, X, weights) == ["Sigmoid", "Loop"]
    loop = plan_of(library.session(build(nodes, X, weights)), X).steps[-1].node
    assert names_of(loop.attributes["body"].value) == ["Identity", "*Linear", "Mul", "Add"]


def test_constant_results_of_branches_and_graphs_belong_to_the_caller(library):
    nodes = """y = Transpose(w) z = If(c) <
        then_branch = a () => (t) { t = Neg(w) }, else_branch = b () => (e) { e = Neg(w) }>"""
    feeds, w = {"c": np.array(True)}, normal(4, 4)
    assert check(library, nodes, feeds, {"w": w}, ("y", "z")) == ["If"]
    session = library.session(build(nodes, feeds, {"w": w}, ("y", "z")))
    for result in session.run(None, feeds):
        result *= 0
    np.testing.assert_array_equal(aa.to_numpy(session.run(None, feeds)), [w.T, -w])


def constants_of(session, feeds, outputs=("y",)):
    """The arrays that a plan holds, largest first."""
    arrays = [aa.to_numpy(get()) for get in plan_of(session, feeds, outputs).constants.values()]
    return sorted(arrays, key=np.size, reverse=True)


@pytest.mark.only("numpy", "torch")
def test_a_tied_weight_is_transposed_without_a_copy(library):
    nodes, feeds = "e = Gather(w, i) t = Transpose(w) y = MatMul(e, t)", {"i": np.array([3, 1])}
    weights = {"w": normal(50, 4)}
    assert check(library, nodes, feeds, weights) == ["Gather", "*Linear"]
    assert np.shares_memory(*constants_of(library.session(build(nodes, feeds, weights)), feeds))


@pytest.mark.only("numpy", "torch")
def test_plans_and_backends_share_folded_weights(library):
    nodes = "d = DequantizeLinear(w, half) m = MatMul(x, d) y = Neg(m)"
    weights = {"w": np.ones((4, 50), np.int8), "half": 0.5}
    assert check(library, nodes, X, weights) == ["*Linear", "Neg"]
    session = aa.Session(build(nodes, X, weights))
    (first,) = constants_of(session, X)
    session.run(["m"], {"x": library.array(X["x"])})
    assert np.shares_memory(first, *constants_of(session, X, ("m",)))


def test_constant_four_bit_weights_are_unpacked_once(library):
    nodes = "m = com.microsoft.MatMulNBits<K=16, N=4, block_size=16>(x, w, s) y = Relu(m)"
    feeds, w = {"x": normal(3, 16)}, np.arange(0, 224, 7, dtype=np.uint8).reshape(4, 1, 8)
    assert check(library, nodes, feeds, {"w": w, "s": normal(4)}) == ["*Linear"]
    assert check(library, nodes, feeds | {"w": w}, {"s": normal(4)}) == ["MatMulNBits", "Relu"]


@pytest.mark.parametrize(
    ("nodes", "left"),
    [("y = Expand(one, shape)", "Expand"), ("y = Add(row, column)", "Add")],
)
@pytest.mark.only("numpy")
def test_folding_makes_no_large_tensor_from_small_ones(library, nodes, left):
    weights = {
        "one": 1.0,
        "shape": np.array([300, 300]),
        "row": normal(300),
        "column": normal(300, 1),
    }
    assert check(library, nodes, {}, weights) == [left]


@pytest.mark.only("numpy")
def test_folding_stops_at_its_total_allowance(library):
    nodes = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(140))
    weights = {"one": np.array(1.0), "shape": np.array([2**16])}
    left = check(library, f"v0 = Expand(one, shape) {nodes} y = Abs(v140)", {}, weights)
    assert left == ["Neg"] * (140 - 128) + ["Abs"]  # 128 results of 512 KiB make 64 MiB.


def test_folding_keeps_to_the_limits():
    model = build("y = Expand(one, shape)", {}, {"one": 1.0, "shape": np.array([100])})
    session = aa.Session(model, limits=aa.Limits(max_tensor_bytes=399))
    with pytest.raises(aa.LimitError, match=r'^Expand \(opset 21\), node "y"'):
        session.run(None, {})


@pytest.mark.parametrize("failing", ["t = Gather(w, far)", "s = Neg(square) t = Reshape(x, s)"])
def test_a_fold_that_fails_is_reported_only_if_its_node_runs(failing):
    nodes = f"""y = If(c) <then_branch = a () => (t) {{ {failing} }},
        else_branch = b () => (e) {{ e = Neg(x) }}>"""
    weights = {"w": normal(4), "far": np.array(9), "square": np.ones((2, 2), np.int64)}
    session = aa.Session(build(nodes, X | {"c": np.array(True)}, weights))
    np.testing.assert_array_equal(session.run(None, X | {"c": np.array(False)})[0], -X["x"])
    with pytest.raises(aa.InvalidArgumentError, match='node "t"'):
        session.run(None, X | {"c": np.array(True)})
