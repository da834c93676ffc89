"""Equal nodes share one bound call, and nodes that differ in anything do not."""

import numpy as np

import onnx_aa as aa
from onnx_aa.dispatch import binder
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse


def test_equal_nodes_are_bound_once(monkeypatch):
    bound, bind = [], binder.bind
    monkeypatch.setattr(binder, "bind", lambda *args: bound.append(args) or bind(*args))
    nodes = " ".join(f"x{i + 1} = Sin(x{i})" for i in range(50))
    aa.Session(parse(f"g (float[2] x0) => (float[2] x50) {{ {nodes} }}"))
    assert len(bound) == 1


def test_nodes_that_differ_slightly_keep_their_own_results(library):
    text = """g (float[2, 3] x, int32[2, 3] n) => (a, b, c, d, e, f, g, h, i, j, k) <
        int64[1] first = {0}, int64[1] last = {1}, int64[2] two = {1, 2}
    > {
        a = LeakyRelu <alpha = 0.5> (x)
        b = LeakyRelu <alpha = 0.25> (x)
        c = ReduceSum(x, first)
        d = ReduceSum(x, last)
        e = ReduceSum(n, last)
        f, g = Split <axis = 1> (x, two)
        h, i = Split <axis = 1, num_outputs = 2> (x)
        j = Dropout(x)
        unused, k = Dropout(x)
    }"""
    n = np.arange(-3, 3, dtype=np.int32).reshape(2, 3)
    feeds = {"x": n.astype(np.float32), "n": n}
    expected = run_onnxruntime(parse(text), feeds)
    assert_matches(library.run_model(text, feeds, optimize=False), expected)


def test_equal_resize_nodes_meet_different_sizes(library):
    nodes = " ".join(f'x{i + 1} = Resize <mode = "linear"> (x{i}, , s)' for i in range(20))
    text = f"g (float[1, 10] x0) => (x20) <float[2] s = {{1, 1.125}}> {{ {nodes} }}"
    feeds = {"x0": np.linspace(0, 1, 10, dtype=np.float32)[None]}
    assert_matches(library.run_model(text, feeds), run_onnxruntime(parse(text), feeds))


def test_each_node_of_a_users_kernel_has_its_own_context():
    def count(ctx, x):
        calls = ctx.once("calls", list)
        calls.append(None)
        return x + len(calls)

    model = parse("g (float[1] x) => (float[1] z) { y = Sin(x) z = Sin(y) }")
    session = aa.Session(model, kernels={"Sin": count})
    assert_matches(session({"x": np.float32([0])})["z"], np.float32([2]))
