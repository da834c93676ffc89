"""`aa.trace`."""

import tracemalloc
from collections.abc import Mapping

import numpy as np
import pytest

import onnx_aa as aa
from tests.support import assert_matches, parse

X = np.float32([1, 2])
CHAIN = parse("""
g (float[2] x) => (float[2] y) <float[2] w = {3, 4}> {
    [scale] a = Mul(x, w)
    unused = Neg(a)
    size = Shape(a)
    b = Reshape(a, size)
    y = Add(b, x)
}""")
BRANCHES = """[choice] y = If(c) <
    then_branch = yes () => (float[2] t) { t = Add(x, x) },
    else_branch = no () => (float[2] t) { t = Neg(x) }>"""
COUNTDOWN = parse("""
g (int64 n, float[N] x) => (float[N] y) <float one = {1}> {
    [repeat] y = Loop(n, , x) <body = b (int64 i, bool go, float[N] s) => (bool on, float[N] less) {
        on = Identity(go)
        less = Sub(s, one)
        [invert] inverse = Reciprocal(less)
    }>
}""")


def test_trace_maps_every_name_to_an_array_of_the_library(library):
    x = library.array(X)
    trace = aa.trace(CHAIN, {"x": x})
    assert isinstance(trace, Mapping)
    assert list(trace) == ["x", "w", "a", "unused", "size", "b", "y"]
    assert {type(value) for value in trace.values()} == {type(x)}
    assert_matches(
        [trace["w"], trace["unused"], trace["y"]], list(np.float32([[3, 4], [-3, -8], [4, 10]]))
    )
    assert_matches(trace["size"], np.int64([2]))


def test_info_gives_node_shape_dtype_and_device(library):
    trace = aa.trace(CHAIN, {"x": X}, backend=library.backend)
    info = trace.info("a")
    assert (info.node, info.op_type, info.shape, info.dtype) == ("scale", "Mul", (2,), "float32")
    assert info.device == str(trace["a"].device)
    assert trace.info("x").node is None


def test_values_share_no_memory_with_feeds_or_weights():
    x = X.copy()
    trace = aa.trace(CHAIN, {"x": x})
    x[:] = trace["w"][:] = 0
    assert_matches([trace["x"], trace["w"]], [X, np.float32([3, 4])])


def test_unknown_name_is_a_key_error_with_a_suggestion():
    with pytest.raises(KeyError, match='Did you mean "size"'):
        aa.trace(CHAIN, {"x": X})["sizes"]


def test_only_the_branch_that_ran_has_values(backend):
    model = parse(f"g (bool c, float[2] x) => (float[2] y) {{ {BRANCHES} }}")
    trace = aa.trace(model, {"c": np.array(False), "x": X}, backend.backend, native=backend.native)
    assert_matches(trace["t"], -X)
    assert trace.info("t").subgraph == "choice/else_branch/"


def test_equal_names_in_branches_that_both_ran_go_by_their_paths():
    model = parse(f"""
    g (bool[2] cs, float[2] x) => (float[2, 2] ys) {{
        [each] ys = Scan(cs) <
            num_scan_inputs = 1, body = b (bool c) => (float[2] y) {{ {BRANCHES} }}>
    }}""")
    trace = aa.trace(model, {"cs": np.array([True, False]), "x": X})
    assert_matches(trace["each/body/choice/then_branch/t"], X + X)
    assert_matches(trace["each/body/choice/else_branch/t"], -X)
    assert trace.info("each/body/choice/else_branch/t").trip == (1,)
    with pytest.raises(KeyError, match="Several subgraphs have one: each/body/choice/then"):
        trace["t"]


def test_value_in_a_loop_is_that_of_the_last_trip_and_the_latest_are_kept(backend):
    feeds = {"n": np.array(5), "x": X}
    trace = aa.trace(COUNTDOWN, feeds, backend.backend, native=backend.native, keep_trips=2)
    assert_matches(trace["less"], X - 5)
    assert list(trace.trips("less")) == [(3,), (4,)]
    assert_matches(list(trace.trips("s").values()), [X - 3, X - 4])


def test_memory_does_not_grow_with_the_trips():
    x = np.full(10_000, -1, np.float32)
    tracemalloc.start()
    aa.trace(COUNTDOWN, {"n": np.array(500), "x": x})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * x.nbytes


def test_first_infinity_is_found_in_a_trip_that_is_not_kept(library):
    trace = aa.trace(COUNTDOWN, {"n": np.array(5), "x": X + 1}, library.backend, keep_trips=1)
    first = trace.first_nonfinite
    assert (first.node, first.op_type, first.trip) == ("invert", "Reciprocal", (1,))
    assert trace.first_nan is None


@pytest.mark.parametrize(
    ("x", "nonfinite", "nan"), [([1, 2], None, None), ([0, 2], "a", "b"), ([np.nan, 1], "x", "x")]
)
def test_nan_and_infinity_are_found_where_they_first_appear(library, x, nonfinite, nan):
    model = parse("g (float[2] x) => (float[2] y) { a = Log(x) b = Sub(a, a) y = Neg(b) }")
    trace = aa.trace(model, {"x": np.float32(x)}, library.backend)
    assert [i and i.name for i in (trace.first_nonfinite, trace.first_nan)] == [nonfinite, nan]


def test_overflow_in_another_float_type_is_found():
    model = parse("g (float[2] x) => (float[2] y) { big = Exp(x) y = Log(big) }")
    assert aa.trace(model, {"x": X * 10}, float_dtype="float16").first_nonfinite.name == "big"


def test_sequences_and_strings_are_traced():
    model = parse("""g (float[2] x) => (string[2] y) {
        s = SequenceConstruct(x, x)  j = ConcatFromSequence<axis = 0>(s)  y = Cast<to = 8>(x) }""")
    trace = aa.trace(model, {"x": X})
    assert_matches(trace["s"], [X, X])
    assert (trace.info("s").shape, trace.info("y").dtype) == (None, object)


def test_dead_node_that_cannot_run_is_left_out():
    model = parse("g (float[2] x) => (float[2] y) { d = com.microsoft.Nothing(x) y = Neg(x) }")
    assert list(aa.trace(model, {"x": X})) == ["x", "y"]


def test_bad_arguments_are_refused():
    with pytest.raises(aa.InvalidArgumentError, match='"x" has no feed'):
        aa.trace(CHAIN, {})
    with pytest.raises(aa.InvalidArgumentError, match="keep_trips is 0"):
        aa.trace(CHAIN, {"x": X}, keep_trips=0)
