"""With rewrites, a float16 model keeps float32 between its nodes on a CPU."""

from dataclasses import replace

import numpy as np
import pytest

import onnx_aa as aa
from tests.passes.rewrites.graphs import build, normal, operators, plan_of
from tests.support import assert_matches

X = {"x": np.float16([300, 2])}
SQUARE = "s = Mul(x, x)"
INFINITE = np.float16([np.inf, 2])
ROWS = {"x": np.float16([[[600, 3], [-200, 900], [10, -7], [-410, 24]]])}


def run(nodes, *, outputs=("y",), opset=21, **options):
    model = build(f"{SQUARE} {nodes}", X, None, outputs, opset)
    return aa.Session(model, **options).run(None, X)


def test_a_value_may_pass_the_range_between_nodes(library):
    model = build(f"{SQUARE} t = Transpose(s) y = Div(t, x)", X, outputs=["y", "s"])
    assert_matches(library.run_model(model, X), [X["x"], np.float16([np.inf, 4])])


def test_without_rewrites_and_in_a_trace_every_node_rounds():
    assert_matches(run("y = Div(s, x)", optimize=False), [INFINITE])
    assert aa.trace(build(f"{SQUARE} y = Div(s, x)", X), X).first_nonfinite.name == "s"


@pytest.mark.parametrize(
    "rounding",
    [
        "w = Cast<to = 11>(s) r = CastLike(w, x)",
        "w = Cast<to = 1>(s) r = Cast<to = 10>(w)",
        "b = BitCast<to = 5>(s) r = BitCast<to = 10>(b)",
        "q = SequenceConstruct(s) r = ConcatFromSequence<axis = 0>(q)",
    ],
)
def test_what_needs_the_declared_type_gets_it(rounding):
    assert_matches(run(f"{rounding} y = Div(r, x)", opset=26), [INFINITE])


@pytest.mark.parametrize("cast", ["Cast<to = 10>(s)", "CastLike(s, x)"])
def test_a_cast_from_float16_to_itself_does_nothing(cast):
    assert_matches(run(f"r = {cast} y = Div(r, x)"), [X["x"]])


def test_a_cast_to_float32_is_not_rounded_afterwards():
    assert_matches(run("w = Cast<to = 1>(s) y = Neg(w)"), [np.float32([-90000, -4])])


def test_quantisation_reads_float16():
    # 2.5 + 2**-12 is 2.5 in float16, and that rounds to the even 2.
    feeds, weights = {"x": np.float16([2.5])}, {"c": np.float16(2**-12), "one": np.float16(1)}
    model = build("s = Add(x, c) y = QuantizeLinear(s, one)", feeds, weights)
    assert_matches(aa.Session(model).run(None, feeds), [np.uint8([2])])


@pytest.mark.parametrize("op_type", ["Neg", "Cast"])
def test_a_users_kernel_sees_only_its_nodes_in_their_declared_types(op_type):
    seen = []

    def watch(ctx, x, to=None, saturate=None):
        seen.append(ctx.input_types[0].name)
        return x

    run("n = Neg(s) y = Cast<to = 10>(n)", kernels={op_type: watch})
    assert seen == ["FLOAT16"]


def test_subgraphs_keep_float32_within_and_in_what_they_capture(library):
    nodes = f"""{SQUARE} y, rows = Loop(two, , x) <body = b (i, go, v) => (more, next, row) {{
        more = Identity(go) p = Mul(v, x) next = Div(p, x)
        row = If(go) <then_branch = t () => (a) {{ a = Div(s, v) }},
                      else_branch = e () => (c) {{ c = Identity(s) }}> }}>"""
    model = build(nodes, X, {"two": np.int64(2)}, ["y", "rows"])
    assert_matches(library.run_model(model, X), [X["x"], np.stack([X["x"]] * 2)])


def test_weights_are_upcast_once_and_tables_not_at_all():
    feeds = {"i": np.int64([0, 2])}
    weights = {"table": normal(100, 8, dtype=np.float16), "w": normal(8, 9, dtype=np.float16)}
    session = aa.Session(build("e = Gather(table, i) y = MatMul(e, w)", feeds, weights))
    assert operators(session, feeds) == ["Gather", "Cast", "*Linear", "Cast"]
    held = [get() for get in plan_of(session, feeds).constants.values()]
    assert {x.shape: x.dtype.name for x in held} == {(100, 8): "float16", (8, 9): "float32"}


@pytest.mark.only("torch")
def test_fed_weights_stay_float16_and_get_gradients():
    import torch

    module = aa.to_torch(build("s = Mul(x, w) y = Div(s, x)", X, {"w": np.float16([400, 3])}))
    (y,) = module(torch.from_numpy(X["x"]))
    y.sum().backward()
    assert_matches([y, module.w.grad], [np.float16([400, 3]), np.float16([1, 1])])


@pytest.mark.parametrize(
    ("total", "axis", "is_fused"),
    [("ReduceMean", 1, False), ("ReduceSum", -1, False), ("ReduceMean", -1, True)],
)
def test_off_the_cpu_only_a_normalisation_that_does_not_fuse_is_upcast(total, axis, is_fused):
    nodes = f"""p = Pow(x, two) m = {total}(p, axes) e = Add(m, epsilon) r = Sqrt(e)
        n = Div(x, r) y = Neg(n)"""
    weights = {"two": np.float16(2), "axes": np.int64([axis]), "epsilon": np.float16(1e-3)}
    session = aa.Session(
        build(nodes, ROWS, weights), replace(aa.get_backend("numpy"), on_cpu=False)
    )
    x, reduce = ROWS["x"].astype(np.float64), np.mean if total == "ReduceMean" else np.sum
    expected = -x / np.sqrt(reduce(x * x, axis, keepdims=True) + 1e-3)
    assert_matches(session(ROWS)["y"], expected.astype(np.float16), rtol=2e-3)
    names = operators(session, ROWS)
    assert names == ["*RMSNorm", "Neg"] if is_fused else names[-3:] == ["Cast", "Div", "Neg"]
