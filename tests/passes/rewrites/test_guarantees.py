"""What no rewrite may change."""

import sys

import numpy as np
import onnx_ir as ir
import pytest
from onnx_ir import DataType

import onnx_aa as aa
from tests.passes.rewrites.graphs import build, check, normal, operators, plan_of
from tests.passes.rewrites.patterns import PATTERNS, typed
from tests.support import assert_matches

X = {"x": normal(2, 3, 4)}
LAYER = "t = Neg(w) m = MatMul(x, t) a = Add(m, b) y = Relu(a)"
WEIGHTS = {"w": normal(4, 4), "b": normal(4)}


def test_optimize_false_runs_node_for_node():
    session = aa.Session(build(LAYER, X, WEIGHTS), optimize=False)
    assert operators(session, X) == ["Neg", "MatMul", "Add", "Relu"]


def test_the_programs_model_is_not_changed():
    session = aa.Session(build(LAYER, X, WEIGHTS))
    model = session._program.model

    def state():
        values = [*model.graph.inputs, *model.graph.initializers.values()]
        return ir.to_proto(model), [value.uses() for value in values]

    before = state()
    assert operators(session, X) == ["*Linear"]
    assert state() == before


def test_fused_and_folded_values_can_be_asked_for(library):
    session = library.session(build(LAYER, X, WEIGHTS))
    session.run(None, X)
    assert_matches(session.run(["t", "m"], X), [-WEIGHTS["w"], X["x"] @ -WEIGHTS["w"]])


def test_a_fed_initializer_is_no_constant(library):
    session = library.session(build(LAYER, X | {"w": WEIGHTS["w"]}, WEIGHTS))
    for feeds in (X, X | {"w": normal(4, 4, seed=1)}, X):
        expected = np.maximum(X["x"] @ -(WEIGHTS | feeds)["w"] + WEIGHTS["b"], 0)
        assert_matches(session.run(None, feeds), [expected])


def test_a_value_inside_a_pattern_can_be_fed():
    program, m = aa.Session(build(LAYER, X, WEIGHTS))._program, normal(3, 4)
    plan = program.plan(aa.get_backend("numpy"), {"m": DataType.FLOAT}, ["y"])
    assert_matches(plan.run([m]), [np.maximum(m + WEIGHTS["b"], 0)])


@pytest.mark.parametrize("how", ["given", "registered"])
@pytest.mark.parametrize(
    ("op_type", "nodes"),
    [
        ("Identity", "a = Identity(x) b = Identity(x) y = Add(a, b)"),
        ("Neg", "a = Neg(w) b = Neg(w) y = Add(a, b)"),
        ("Relu", "m = MatMul(x, w) a = Relu(m) n = MatMul(a, w) y = Relu(n)"),
        ("Sigmoid", "s = Sigmoid(x) a = Mul(x, s) t = Sigmoid(a) y = Mul(a, t)"),
    ],
)
def test_a_users_kernel_runs_for_each_of_its_nodes(how, op_type, nodes):
    calls, model = [], build(nodes, X, {"w": normal(4, 4)})

    def own(ctx, x):
        calls.append(x)
        return x

    if how == "given":
        session = aa.Session(model, kernels={op_type: own})
        session.run(None, X)
        session.run(None, X)
    else:
        session = aa.Session(model)
        session.run(None, X)
        with aa.register_kernel(op_type, own):
            session.run(None, X)
            session.run(None, X)
    assert len(calls) == 4


@pytest.mark.only("numpy")
def test_a_users_kernel_is_not_given_fused_nodes_of_its_name(library):
    pattern = PATTERNS["attention"]
    kernels = {"Attention": lambda ctx, *inputs: pytest.fail("it ran")}
    assert check(library, pattern.nodes, pattern.feeds, kernels=kernels) == ["*Attention"]


def test_a_users_operator_may_have_a_subgraph_that_it_never_runs():
    nodes = "y = com.microsoft.Mine<body = g () => (n) { n = Neg(x) }>(x)"
    session = aa.Session(build(nodes, X), kernels={"Mine": lambda ctx, x, body: x})
    assert_matches(session.run(None, X), [X["x"]])


@pytest.mark.parametrize("draw", ["RandomUniform<shape=[64]>()", "Dropout(w, half, yes)"])
def test_random_operators_are_neither_folded_nor_merged(draw):
    weights = {"w": normal(64), "half": 0.5, "yes": np.True_}
    session = aa.Session(build(f"a = {draw} b = {draw} y = Sub(a, b)", {}, weights))
    (first,), (second,) = session.run(None, {}), session.run(None, {})
    assert first.any()
    assert not np.array_equal(first, second)


@pytest.mark.only("torch", "jax", "strict")
def test_folding_hides_no_fallback(library):
    model = build("y = Identity(x) text = Cast<to=8>(w)", X, {"w": normal(4)})
    with pytest.warns(aa.FallbackWarning, match='node "text"'):
        library.session(model, fallback="warn").run(["text"], X)
    model = build("y = Identity(x) n = Cast<to=1>(w)", X, {"w": np.array(["1"], object)})
    with pytest.raises(aa.DispatchError, match='node "n"'):
        library.session(model, fallback="error").run(["n"], X)


@pytest.mark.parametrize(
    ("feeds", "culprit"),
    [
        ({"x": normal(3, 5)}, r'MatMul \(opset 21\), node "m"'),
        (X | {"b": normal(5)}, r'Add \(opset 21\), node "a"'),
    ],
)
def test_an_error_inside_a_fused_node_names_the_users_node(library, feeds, culprit):
    session = library.session(build(LAYER, feeds, WEIGHTS))
    assert operators(session, feeds) == ["*Linear"]
    with pytest.raises(aa.InvalidArgumentError, match=f"^{culprit}: [^(]"):
        session.run(None, feeds)


@pytest.mark.parametrize("name", ["attention_guarded", "layer_norm", "linear_and_gelu", "conv"])
@pytest.mark.only("torch")
def test_gradients_are_those_of_the_nodes_as_written(backend, name):
    import torch

    pattern = PATTERNS[name]
    model = build(pattern.nodes, pattern.feeds, typed(pattern.weights), opset=pattern.opset)

    def gradients(optimize):
        feeds = {key: backend.array(x).requires_grad_() for key, x in pattern.feeds.items()}
        (y,) = backend.session(model, optimize=optimize).run(None, feeds)
        return torch.autograd.grad((y * y).sum(), list(feeds.values()))

    torch.testing.assert_close(gradients(True), gradients(False), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["attention_guarded", "attention_scaled_after", "attention_where_seen"]
)
@pytest.mark.only("jax")
def test_fused_attention_can_be_traced(library, name):
    import jax

    pattern = PATTERNS[name]
    mask = pattern.feeds["mask"].copy()
    mask[0] = False if mask.dtype == bool else -np.inf
    feeds = pattern.feeds | {"mask": mask}
    model = build(pattern.nodes, feeds, typed(pattern.weights))
    session = library.session(model)
    actual = jax.jit(lambda feeds: session.run(None, feeds))(feeds)
    assert_matches(actual, library.run_model(model, feeds, optimize=False))


@pytest.mark.parametrize("name", [name for name in PATTERNS if name.startswith("attention")])
@pytest.mark.only("numpy", "torch")
def test_checking_indices_does_not_choose_how_attention_is_computed(library, name):
    pattern = PATTERNS[name]
    model = build(pattern.nodes, pattern.feeds, typed(pattern.weights), opset=pattern.opset)
    checked, unchecked = (
        library.run_model(model, pattern.feeds, limits=aa.Limits(check_indices=check))
        for check in (True, False)
    )
    assert_matches(unchecked, checked, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["attention", "attention_scaled_after"])
@pytest.mark.only("torch")
def test_exported_attention_repairs_no_nan_of_its_own_accord(library, name):
    import torch

    pattern = PATTERNS[name]
    model = build(pattern.nodes, pattern.feeds, typed(pattern.weights))
    feeds = tuple(map(torch.tensor, pattern.feeds.values()))
    program = torch.export.export(aa.to_torch(model).eval(), feeds)
    targets = " ".join(str(node.target) for node in program.graph.nodes)
    assert targets.count("scaled_dot_product_attention") + targets.count("softmax") == 1
    assert not [word for word in ("where", "isnan", "masked_fill") if word in targets]


@pytest.mark.parametrize(
    "link",
    [
        "{y} = Mul({x}, half)",
        "{y} = Transpose<perm=[1,2,0]>({x})",
        "m{y} = MatMul({x}, w) {y} = Add(m{y}, x)",
        "m{y} = Mul({x}, shared) {y} = Add(m{y}, m{y})",
    ],
)
def test_planning_makes_a_number_of_calls_linear_in_the_nodes(link):
    def calls(length):
        chain = " ".join(link.format(x=f"v{i}", y=f"v{i + 1}") for i in range(length))
        nodes = f"shared = Sigmoid(x) v0 = Neg(x) {chain} y = Neg(v{length})"
        session, events = aa.Session(build(nodes, X, WEIGHTS | {"half": 0.5})), []
        previous = sys.getprofile()
        sys.setprofile(lambda *_: events.append(None))
        try:
            plan_of(session, X)
        finally:
            sys.setprofile(previous)
        return len(events)

    assert calls(400) < 11 * calls(40)
