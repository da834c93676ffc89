"""If, Loop and Scan that `torch.export` and `torch.compile` cannot decide while they trace."""

import numpy as np
import pytest

import onnx_aa as aa
from tests.backends.transforms.libraries import require_symbols
from tests.support import assert_matches, parse, require_compiler

pytestmark = pytest.mark.only("torch")

BRANCH = """g (float[N, 2] x) => (y) <float[2] w = {2, 3}, float zero = {0}, int64[1] rest = {-1}> {
    total = ReduceSum<keepdims = 0>(x)
    c = Greater(total, zero)
    [choose] z, shape = If(c) <
        then_branch = a () => (p, s) { p = Mul(x, w)  s = Shape(p) },
        else_branch = b () => (q, t) { q = %s  t = Shape(q) }>
    y = Reshape(z, shape) }"""
GROWTH = """g (float[N, 2] x) => (y) <float[2] w = {2, 3}, float bound = {500}> {
    rows = Shape<end = 1>(x)
    [repeat] y = Loop(%s, "", x) <body = b (int64 i, bool c, v) => (d, u) {
        u = Mul(v, w)  size = ReduceL1<keepdims = 0>(u)  d = Less(size, bound) }> }"""
RECURRENT = """g (float[N, 2] x) => (y) <int64[1] one = {1},
        float[1, 3, 2] w = {0.1, 0.2, 0.3, 0.4, -0.5, 0.6}, float[1, 3, 1] r = {0.3, -0.2, 0.5}> {
    steps = Unsqueeze(x, one)
    y = GRU<hidden_size = 1>(steps, w, r) }"""
FEEDS = [np.ones((3, 2), "f"), -np.ones((5, 2), "f"), np.full((4, 2), 50, "f")]


@pytest.fixture
def torch(library):
    import torch

    require_symbols(library)
    yield torch
    torch.compiler.reset()


def exported(torch, module):
    dynamic = (({0: torch.export.Dim("rows")},),)
    return torch.export.export(module, (torch.tensor(FEEDS[0]),), dynamic_shapes=dynamic).module()


def compiled(torch, module):
    return torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")


@pytest.mark.parametrize("trace", [exported, pytest.param(compiled, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "model",
    [BRANCH % "Identity(x)", GROWTH % '""', GROWTH % "rows", RECURRENT],
    ids=["If", "Loop", "Loop over a size", "GRU"],
)
def test_graph_follows_the_data_and_has_gradients(torch, trace, model):
    module = aa.to_torch(parse(model))
    traced = trace(torch, module)
    for feed in FEEDS:
        x = torch.tensor(feed, requires_grad=True)
        found, expected = ((y, *torch.autograd.grad(y.sum(), x)) for (y,) in (traced(x), module(x)))
        assert_matches(found, aa.to_numpy(expected), rtol=1e-5, atol=1e-6)


def test_branches_may_differ_in_size_but_not_in_rank(torch):
    module = aa.to_torch(parse(BRANCH % "Concat<axis = 0>(x, x)"))
    program = exported(torch, module)
    for x in (torch.ones(2, 2), -torch.ones(2, 2)):
        assert_matches(program(x), aa.to_numpy(module(x)))
    with pytest.raises(aa.InvalidArgumentError, match=r'"choose": output 0 is .* in one branch'):
        exported(torch, aa.to_torch(parse(BRANCH % "ReduceSum<keepdims = 0>(x)")))


def test_exported_loop_stops_at_the_limit(torch):
    program = exported(torch, aa.to_torch(parse(GROWTH % '""'), limits=aa.Limits(max_loop_trips=9)))
    with pytest.raises(RuntimeError, match="has not ended after 9 trips"):
        program(torch.zeros(2, 2))


def test_branch_on_a_size_is_never_taken_for_another_size(torch):
    model = """g (float[N, 2] x) => (y) <int64[1] one = {1}> {
        rows = Shape<end = 1>(x)
        c = Equal(rows, one)
        y = If(c) <then_branch = a () => (p) { p = %s },
                   else_branch = b () => (q) { q = Abs(x) }> }"""
    alike, unlike = (aa.to_torch(parse(model % node)) for node in ("Neg(x)", "Squeeze(x)"))
    x = torch.ones(1, 2)
    assert_matches(exported(torch, alike)(x), [-x.numpy()])
    program = exported(torch, unlike)
    assert_matches(program(torch.tensor(FEEDS[1])), [-FEEDS[1]])
    with pytest.raises((RuntimeError, AssertionError), match=r"other branch|Guard failed"):
        program(x)


@pytest.mark.parametrize("fullgraph", [False, pytest.param(True, marks=pytest.mark.full)])
def test_inductor_takes_a_recurrence_whose_length_and_batch_change(torch, library, fullgraph):
    require_compiler(library)
    model = """g (float[L, N, 2] x) => (y)
    <float[1, 2, 2] w = {0.1, 0.2, 0.3, -0.4}, float[1, 2, 2] r = {0.3, -0.2, 0.5, 0.7}> {
        y = RNN<hidden_size = 2>(x, w, r) }"""
    module = aa.to_torch(parse(model))
    fast = torch.compile(module, dynamic=True, fullgraph=fullgraph)
    for length, batch in ((3, 4), (5, 3)):
        x = torch.arange(length * batch * 2.0).sin().view(length, batch, 2)
        with torch.no_grad():
            assert_matches(fast(x), aa.to_numpy(module(x)), atol=1e-6)
