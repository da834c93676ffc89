"""Work past a limit is refused before it begins, and each limit can be raised."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import onnx_aa as aa
from tests.load.models import W, X, Y, affine, function, nested, with_functions
from tests.support import assert_matches, parse

LOOP = """g (float[2] x, int64 trips) => (y) <bool go = {1}> {
    y = Loop(%s, go, x) <body = b (i, c, s) => (c, t) { t = Add(s, x) }>
}"""


def call_chain(length, calls, last="q = Add(p, p)"):
    """Functions that each call the next, once or twice."""
    bodies = {1: "q = local.f{0}(p)", 2: "t = local.f{0}(p) q = local.f{0}(t)"}
    chain = [function(f"f{i} (p) => (q)", bodies[calls].format(i + 1)) for i in range(length - 1)]
    return with_functions("y = local.f0(x)", *chain, function(f"f{length - 1} (p) => (q)", last))


@pytest.mark.parametrize(
    "node",
    [
        "ConstantOfShape(huge)",
        "Expand(x, huge)",
        "Tile(x, huge)",
        "Pad(x, pads)",
        "Range(zero, count, one)",
        "OneHot(zero, count, values)",
        "Resize(x, , , huge)",
        "RandomNormal<shape = [1048576, 1048576]>()",
    ],
)
def test_a_tensor_of_4_tib(backend, node):
    model = f"""g (float[1, 1] x) => (y)
        <int64[2] huge = {{1048576, 1048576}}, int64[4] pads = {{0, 0, 1048576, 1048576}},
         float zero = {{0}}, float one = {{1}}, float count = {{1099511627776}},
         float[2] values = {{0, 1}}>
        {{ y = {node} }}"""
    with pytest.raises(aa.LimitError, match="max_tensor_bytes"):
        backend.run_model(model, {"x": X[:1, :1]})


@pytest.mark.parametrize(
    "node",
    [
        *(f"{op}(column, row)" for op in ("Add", "Pow", "Mod", "Equal", "LessOrEqual", "Max")),
        *(f"{op}(column, row)" for op in ("MatMul", "Gemm", "com.microsoft.FusedMatMul")),
        'Einsum <equation = "ia,aj"> (column, row)',
        "Where(flags, column, row)",
        "Gather(row, zeros)",
        "GatherND(row, zeros)",
        "MatMulInteger(bytes, turned)",
        "com.microsoft.MatMulIntegerToFloat(bytes, turned, column, row)",
        "com.microsoft.QLinearAdd(bytes, one, , turned, one, , one)",
    ],
)
def test_a_result_of_4_tib_from_small_operands(library, node):
    model = f"""g (float[N, 1] column, int64[N, 1] zeros) => (y) <float one = {{1}}> {{
        row = Transpose(column)  flags = IsNaN(column)
        bytes = Cast <to = 2> (column)  turned = Transpose(bytes)  y = {node} }}"""
    feeds = {"column": np.ones((2**20, 1), np.float32), "zeros": np.zeros((2**20, 1), np.int64)}
    with pytest.raises(aa.LimitError, match="max_tensor_bytes"):
        library.run_model(model, feeds)


@pytest.mark.parametrize(
    "node",
    [
        "Conv <pads = [0, 0, 1048576, 1048576]> (x, x)",
        "ConvInteger <pads = [0, 0, 1048576, 1048576]> (bytes, bytes)",
        "ConvTranspose <output_shape = [1048576, 1048576]> (x, x)",
        *(
            f"{op} <kernel_shape = [1, 1], pads = [0, 0, 1048576, 1048576]> (x)"
            for op in ("MaxPool", "AveragePool", "LpPool")
        ),
        "MaxUnpool <kernel_shape = [1048576, 1048576]> (x, at)",
        "Col2Im <strides = [1048576, 1048576]> (columns, sizes, block)",
        "AffineGrid(theta, shape)",
        "RoiAlign <output_height = 1048576, output_width = 1048576> (x, box, image)",
        "RoiAlign <sampling_ratio = 1048576> (x, box, image)",
        "MaxRoiPool <pooled_shape = [1048576, 1048576]> (x, region)",
    ],
)
def test_windows_or_regions_of_4_tib(library, node):
    model = f"""g (float[1, 1, 1, 1] x) => (y)
        <int64[2] sizes = {{1048576, 1048576}}, int64[2] block = {{1, 1}}, int64[1] image = {{0}},
         int64[4] shape = {{1, 1, 1048576, 1048576}}, int64[1, 1, 1, 1] at = {{0}},
         float[1, 1, 1] columns = {{1}}, float[1, 2, 3] theta = {{1, 0, 0, 0, 1, 0}},
         float[1, 4] box = {{0, 0, 1, 1}}, float[1, 5] region = {{0, 0, 0, 1, 1}}>
        {{ bytes = Cast <to = 2> (x)  y = {node} }}"""
    with pytest.raises(aa.LimitError, match="max_tensor_bytes"):
        library.run_model(model, {"x": np.ones((1, 1, 1, 1), np.float32)})


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Concat <axis = 0> (x, x)",
        "y = Cast <to = 11> (x)",
        "y = NonZero(x)",
        "s = SequenceConstruct(x, x)  y = ConcatFromSequence <axis = 0, new_axis = 1> (s)",
        'y = Loop("", "") <body = b (i, c) => (c, t) { t = Neg(x) }>',
        "y = Scan(x) <num_scan_inputs = 1, body = b (s) => (t) { t = Add(s, x) }>",
    ],
)
def test_every_result_is_bounded(library, nodes):
    model, feeds = f"g (float[16] x) => (y) {{ {nodes} }}", {"x": np.ones(16, np.float32)}
    with pytest.raises(aa.LimitError, match="max_tensor_bytes"):
        library.run_model(model, feeds, limits=aa.Limits(max_tensor_bytes=100))


def test_the_size_of_a_weight_is_bounded():
    with pytest.raises(aa.LimitError, match=r'weight "w": .* 8 bytes, and the limit is 7'):
        aa.Session(affine(), limits=aa.Limits(max_tensor_bytes=7))
    session = aa.Session(affine(), limits=aa.Limits(max_tensor_bytes=8))
    assert_matches(session({"x": X[:1]})["y"], Y[:1])


def test_a_sparse_weight_is_bounded_by_its_dense_size():
    model = parse("g () => (w) {}")
    parts = numpy_helper.from_array(W, "w"), numpy_helper.from_array(np.array([0, 1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2**40]))
    with pytest.raises(aa.LimitError, match="max_tensor_bytes"):
        aa.Session(model)


def test_forty_functions_that_each_call_the_next_twice(library):
    with pytest.raises(aa.LimitError, match=f"{2**39:,} nodes.*max_nodes"):
        library.session(call_chain(40, calls=2))


def test_calls_count_even_if_they_expand_to_nothing():
    model = call_chain(40, calls=2, last="")
    model.functions[-1].output[0] = "p"
    with pytest.raises(aa.LimitError, match="max_nodes"):
        aa.Session(model)


def test_nodes_are_counted_exactly():
    model = call_chain(4, calls=2)
    with pytest.raises(aa.LimitError, match="8 nodes"):
        aa.Session(model, limits=aa.Limits(max_nodes=7))
    assert_matches(aa.Session(model, limits=aa.Limits(max_nodes=8))({"x": X})["y"], 2**8 * X)


def test_the_depth_of_calls_is_bounded():
    assert_matches(aa.Session(call_chain(64, calls=1))({"x": X})["y"], 2 * X)
    for length in (65, 2000):
        with pytest.raises(aa.LimitError, match="max_depth"):
            aa.Session(call_chain(length, calls=1))
    session = aa.Session(call_chain(200, calls=1), limits=aa.Limits(max_depth=200))
    assert_matches(session({"x": X})["y"], 2 * X)


def test_the_depth_of_subgraphs_is_bounded():
    with pytest.raises(aa.LimitError, match="max_depth"):
        aa.Session(nested("If", 65))
    with pytest.raises(aa.LimitError, match="max_depth"):
        aa.Session(ir.from_proto(nested("Loop", 3)), limits=aa.Limits(max_depth=2))


def test_nesting_past_what_protobuf_or_python_can_take():
    with pytest.raises(aa.LimitError, match="protobuf"):
        aa.Session(nested("If", 40).SerializeToString())
    with pytest.raises(aa.LimitError, match="setrecursionlimit"):
        aa.Session(call_chain(2000, calls=1), limits=aa.Limits(max_depth=2000))


def test_an_endless_loop_ends(backend):
    with pytest.raises(aa.LimitError, match="max_loop_trips"):
        backend.run_model(LOOP % '""', {"x": W, "trips": 0}, limits=aa.Limits(max_loop_trips=20))


@pytest.mark.full
def test_an_endless_loop_ends_by_default():
    with pytest.raises(aa.LimitError, match="1,000,000"):
        aa.Session(parse(LOOP % '""'))({"x": W, "trips": 0})


def test_a_loop_may_take_as_many_trips_as_the_limit(backend):
    limits = aa.Limits(max_loop_trips=20)
    y = backend.run_model(LOOP % "trips", {"x": W, "trips": 20}, limits=limits)
    assert_matches(y, [21 * W])


@pytest.mark.parametrize("value", [-1, None, "10", float("nan")])
def test_a_limit_is_a_number(value):
    with pytest.raises(aa.InvalidArgumentError, match="max_nodes"):
        aa.Limits(max_nodes=value)
