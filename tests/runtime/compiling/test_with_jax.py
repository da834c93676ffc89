"""A compiled session beside JAX's sharding and transforms."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import onnx_aa as aa
from tests.oracles import run_onnxruntime
from tests.runtime.compiling.models import CHAIN, LAYER, floats
from tests.support import assert_matches, parse

pytestmark = [pytest.mark.only("jax"), pytest.mark.x32]


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_a_sharded_feed_gives_sharded_results(library, axis_type):
    import jax
    from jax.sharding import AxisType, NamedSharding, PartitionSpec

    if jax.device_count() < 2:
        pytest.skip("sharding takes two devices")
    mesh = jax.make_mesh((2,), ("batch",), (AxisType[axis_type],), devices=jax.devices()[:2])
    session, x = aa.Session(parse(LAYER), "jax", compile=True), floats(2, 3)
    (expected,) = run_onnxruntime(parse(LAYER), {"x": x})
    for sharding in (None, NamedSharding(mesh, PartitionSpec("batch")), jax.devices()[1]):
        feed = jax.device_put(x, sharding)
        y = session({"x": feed})["y"]
        assert_matches(y, expected)
        assert y.sharding.is_equivalent_to(feed.sharding, ndim=2)


def test_weights_are_arguments_even_within_a_branch(compiler, monkeypatch):
    import jax

    text = """g (float[1, 64] x, bool flag) => (float[1, 64] y) {
        y = If(flag) <
            then_branch = a () => (float[1, 64] first) { first = MatMul(x, w) },
            else_branch = b () => (float[1, 64] second) { second = Neg(x) }
        >
    }"""
    programs, compile_ = [], jax.stages.Lowered.compile

    def spy(lowered, *arguments):
        programs.append(lowered.as_text())
        return compile_(lowered, *arguments)

    monkeypatch.setattr(jax.stages.Lowered, "compile", spy)
    x, w = floats(1, 64), floats(64, 64)
    y = compiler.session(text, weights={"w": w})({"x": x, "flag": np.array(True)})["y"]
    assert_matches(y, x @ w, atol=1e-5)
    assert "dot_general" in programs[-1]
    assert len(programs[-1]) < w.nbytes


def test_the_callers_own_transforms_go_through_the_interpreter(compiler):
    import jax

    session, x = compiler.session(CHAIN), floats(2)
    value, slope = np.exp(-x * x) + x, 1 - 2 * x * np.exp(-x * x)

    def run(x):
        return session({"x": x})["y"]

    assert_matches(jax.jit(run)(x), value)
    assert_matches(jax.jit(lambda: run(x))(), value)
    assert_matches(jax.vmap(run)(x[None]), value[None])
    assert_matches(jax.grad(lambda x: run(x).sum())(x), slope)
    assert compiler.count == 0
    assert_matches(run(x), value)


def test_a_shape_that_the_callers_trace_hides_names_the_node_and_the_input(compiler):
    import jax

    session = compiler.session(
        "g (float[4] x, int64[2] s) => (float[M, N] y) { y = Reshape(x, s) }"
    )
    with pytest.raises(aa.InvalidArgumentError, match=r'Reshape.*node "y", input "s"'):
        jax.jit(lambda x, s: session({"x": x, "s": s})["y"])(floats(4), np.int32([2, 2]))


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("size", [4, 12])
def test_convolution_and_attention_keep_a_batch_sharded(library, monkeypatch, axis_type, size):
    import jax
    from jax.sharding import AxisType, NamedSharding, PartitionSpec

    if jax.device_count() < 2:
        pytest.skip("sharding takes two devices")
    monkeypatch.setattr("onnx_aa_backends.jax.matmul._MOST_SCORES_AT_ONCE", 200)
    graph = onnx.parser.parse_graph("""g (x) => (y) {
        c = Conv <pads = [1, 1, 1, 1]> (x, w)
        s = Add(c, x)
        y = Attention(s, s, s)
    }""")
    x, weights = floats(2, 2, size, size), {"w": floats(2, 2, 3, 3) / 9}
    mesh = jax.make_mesh((2,), ("batch",), (AxisType[axis_type],), devices=jax.devices()[:2])
    feed = jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))
    y = aa.Session(graph, "jax", weights=weights, compile=True)({"x": feed})["y"]
    assert_matches(y, aa.Session(graph, weights=weights)({"x": x})["y"], atol=1e-4)
    assert y.sharding.is_equivalent_to(feed.sharding, ndim=4)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_a_few_rows_against_a_large_weight_keep_a_batch_sharded(library, axis_type):
    import jax
    from jax.sharding import AxisType, NamedSharding, PartitionSpec

    if jax.device_count() < 2:
        pytest.skip("sharding takes two devices")
    graph = onnx.parser.parse_graph("g (x) => (y) { p = MatMul(x, w) y = Add(p, b) }")
    x, weights = floats(2, 4, 32), {"w": floats(32, 48), "b": floats(48)}
    mesh = jax.make_mesh((2,), ("batch",), (AxisType[axis_type],), devices=jax.devices()[:2])
    feed = jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))
    y = aa.Session(graph, "jax", weights=weights, compile=True)({"x": feed})["y"]
    assert_matches(y, x @ weights["w"] + weights["b"], atol=1e-5)
    assert y.sharding.is_equivalent_to(feed.sharding, ndim=3)


def test_quantised_weights_become_floats_one_at_a_time(library, monkeypatch):
    from onnx_aa_backends.jax.compiler import _Executable

    made, real = [], _Executable.of
    monkeypatch.setattr(_Executable, "of", lambda *a: made.append(real(*a)) or made[-1])
    layer = "x{1} = com.microsoft.MatMulNBits<K = 512, N = 512, block_size = 32>(x{0}, w{0}, s)"
    nodes = " ".join(layer.format(i, i + 1) for i in range(6))
    model, scales = parse(f"g (float[8, 512] x0) => (x6) {{ {nodes} }}"), floats(512, 16) / 100
    weights = {f"w{i}": np.full((512, 16, 16), 20 * i, np.uint8) for i in range(6)} | {"s": scales}
    model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in weights.items())
    library.run_model(model, {"x0": floats(8, 512)}, compile=True)
    memory = made[-1].compiled.memory_analysis()
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 3 * 512 * 512 * 4
