"""Models as people really bring them give the same result as a clean one."""

import json

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import onnx_aa as aa
from onnx_aa.load import load, read
from tests.load.models import W, X, Y, affine, function, nested, returning, with_functions, write
from tests.support import assert_matches, parse

SOFTMAX = "g (float[1, 2, 2] x) => (y) { y = Softmax<axis = 1>(x) }"


def opset_twice(model):
    model.opset_import.add(domain="", version=21)


def domain_spelt_out(model):
    for part in [model.opset_import[0], *model.graph.node]:
        part.domain = "ai.onnx"


def out_of_order(model):
    model.graph.node.reverse()


def weight_as_input(model):
    model.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [2]))


def sparse_weight(model):
    indices = numpy_helper.from_array(np.array([0, 1]))
    sparse = helper.make_sparse_tensor(model.graph.initializer.pop(), indices, [2])
    model.graph.sparse_initializer.append(sparse)


CHANGES = [opset_twice, domain_spelt_out, out_of_order, weight_as_input, sparse_weight]


@pytest.mark.parametrize("change", CHANGES)
def test_another_spelling_gives_the_same_result(library, change):
    change(model := affine())
    assert [info.name for info in library.session(model).get_inputs()] == ["x"]
    assert_matches(library.run_model(model, {"x": X}), [Y])


@pytest.mark.parametrize("change", CHANGES)
def test_a_proto_is_not_changed(change):
    change(model := affine())
    before = model.SerializeToString()
    aa.Session(model, weights={"w": W + 1})({"x": X})
    assert model.SerializeToString() == before


def test_an_ir_model_may_be_out_of_order_and_is_not_changed():
    proto = with_functions(
        "y = local.f(a) a = local.f(x)",
        function("f (p) => (q)", "q = Mul(p, two) two = Constant<value = float {2}>()"),
    )
    model = ir.from_proto(proto)
    before = str(model), ir.to_proto(model).SerializeToString(), model.graph.inputs[0].uses()
    assert_matches(aa.Session(model)({"x": X})["y"], 4 * X)
    assert_matches(aa.Session(model, weights={"x": X.astype(np.float32)})()["y"], 4 * X)
    after = str(model), ir.to_proto(model).SerializeToString(), model.graph.inputs[0].uses()
    assert after == before


@pytest.mark.parametrize("versions", [(11, 13), (13, 11)])
@pytest.mark.parametrize("second", ["", "ai.onnx"])
def test_of_two_imports_the_higher_counts(versions, second):
    model = parse(SOFTMAX, versions[0])
    model.opset_import.add(domain=second, version=versions[1])
    x = np.zeros((1, 2, 2), np.float32)
    assert_matches(aa.Session(model)({"x": x})["y"], x + 0.5)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_constant_is_zero_elsewhere(indices):
    parts = map(numpy_helper.from_array, (W, np.array(indices)))
    sparse = helper.make_sparse_tensor(*parts, [2, 3])
    model = parse("g () => (y) {}")
    model.graph.node.append(helper.make_node("Constant", [], ["y"], sparse_value=sparse))
    assert_matches(aa.Session(model)()["y"], np.array([[0, 10, 0], [0, 0, 20]], np.float32))


def test_a_constant_may_hold_any_script():
    model = parse('g () => (y) { y = Constant<value_strings = ["naïve", "模型"]>() }')
    assert aa.Session(model)()["y"].tolist() == ["naïve", "模型"]


@pytest.mark.parametrize("size", [0, 3, 20_001])
@pytest.mark.parametrize(
    "dtype", [np.float32, np.int64, np.bool_, np.complex64, ml_dtypes.bfloat16, ml_dtypes.int4]
)
def test_small_and_large_weights_are_read_exactly(dtype, size):
    weight = (np.arange(size) % 7).astype(dtype)
    assert_matches(aa.Session(returning(weight).SerializeToString())()["w"], weight, 0, 0)


def test_a_large_weight_may_be_a_list_of_numbers():
    weight = np.arange(5000, dtype=np.float32)
    model = returning(helper.make_tensor("w", onnx.TensorProto.FLOAT, [5000], weight.tolist()))
    assert_matches(aa.Session(model.SerializeToString())()["w"], weight, 0, 0)


@pytest.mark.parametrize(
    "name", ["my models/v 1.onnx", "модели/模型 é.onnx", "no_suffix", "A.ONNX"]
)
def test_a_path_may_be_in_any_script(tmp_path, name):
    path = write(affine(), tmp_path / name)
    for source in (path, str(path)):
        assert_matches(aa.Session(source)({"x": X})["y"], Y)


def test_a_session_outlives_its_file(tmp_path):
    weight = np.arange(5000, dtype=np.float32)
    session = aa.Session(path := write(returning(weight), tmp_path / "model.onnx"))
    path.write_bytes(b"")
    assert_matches(session()["w"], weight)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [".onnxtxt", ".onnxtext", ".textproto", ".pbtxt", ".json"])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_text_formats_run(tmp_path, suffix, encoding, newline):
    onnx.save(affine(), path := tmp_path / f"model{suffix}")
    path.write_text(path.read_text(), encoding=encoding, newline=newline)
    assert_matches(aa.Session(path)({"x": X})["y"], Y)


def test_json_may_be_on_one_line(tmp_path):
    onnx.save(affine(), path := tmp_path / "model.json")
    path.write_text(json.dumps(json.loads(path.read_text())))
    assert_matches(aa.Session(path)({"x": X})["y"], Y)


def test_a_given_weight_reaches_every_subgraph(caplog):
    graph = parse("""g (bool c, float[2, 2] x) => (y) {
        y = If(c) <then_branch = a () => (p) { p = Add(x, w) },
                   else_branch = b () => (q) { q = Mul(x, w) }>
    }""").graph
    session = aa.Session(graph, weights={"w": W.astype(">f4")})
    assert_matches(session({"c": True, "x": X})["y"], X + W)
    assert_matches(session({"c": False, "x": X})["y"], X * W)
    assert not caplog.records


@pytest.mark.parametrize("order", [1, pytest.param(-1, marks=pytest.mark.full)])
def test_20_000_nodes_in_a_row(order):
    model = parse("g (float[2] v0) => (v20000) <float one = {1}> {}")
    for i in range(20_000)[::order]:
        model.graph.node.add(op_type="Add", input=[f"v{i}", "one"], output=[f"v{i + 1}"])
    assert_matches(aa.Session(model).run(None, {"v0": W}), [W + 20_000])


@pytest.mark.parametrize("op_type", ["If", "Loop"])
def test_subgraphs_may_nest_as_deeply_as_the_limit(op_type):
    model = nested(op_type, aa.Limits().max_depth)
    assert_matches(aa.Session(model).run(None, {"x": X}), [2 * X])


def test_a_function_keeps_its_own_opset(library):
    model = with_functions(
        "a = Unsqueeze(x, zero) old = local.f(a) new = Softmax<axis = 1>(a) y = Add(old, new)"
        "zero = Constant<value_ints = [0]>()",
        function("f (p) => (q)", "q = Softmax<axis = 1>(p)", opset=11),
    )
    expected = np.full((1, 2, 2), 1 / 4 + 1 / 2, np.float32)
    assert_matches(library.run_model(model, {"x": 0 * X}), [expected])


def test_a_function_takes_attributes_defaults_and_omitted_inputs():
    model = with_functions(
        "a = local.outer<k = 3.0>(x) y = local.outer(a)",
        function("outer <k> (p) => (q)", "q = local.scale<by: float = @k>(p)"),
        function(
            "scale <by: float = 2.0> (p, low) => (q)",
            "c = Constant<value_float: float = @by>() m = Mul(p, c) q = Clip(m, low)",
        ),
    )
    assert_matches(aa.Session(model)({"x": X})["y"], 6 * X)


def test_a_function_may_return_its_input_or_one_value_twice():
    model = with_functions(
        "a, b, c = local.f(x) s = Add(a, b) y = Add(s, c)",
        function("f (p) => (p, q, q)", "q = Add(p, p)"),
    )
    assert_matches(aa.Session(model).run(["y", "a"], {"x": X}), [5 * X, X])


def test_functions_and_subgraphs_may_hold_each_other():
    branches = """go = Constant<value = bool {1}>()
        q = If(go) <then_branch = a () => (r) <float k = {3}> { r = local.times(p, k) },
                    else_branch = b () => (p) {}>"""
    model = with_functions(
        "a = local.f(x) y = local.f(a)",
        function("f (p) => (q)", branches),
        function("times (a, b) => (c)", "c = Mul(a, b)"),
    )
    assert_matches(aa.Session(model)({"x": X})["y"], 9 * X)


def test_inlining_keeps_names_and_read_keeps_functions():
    model = with_functions(
        "[first] t = local.f(x) y = local.f(t) spare = Neg(x)",
        function("f (p) => (q)", "t = Add(p, p) q = Add(t, p)"),
    )
    model.graph.node[2].output[0] = "y/t"
    names = [node.outputs[0].name for node in load(model, {}, {}, aa.Limits()).graph]
    assert names == ["first/t", "t", "y/t_2", "y", "y/t"]
    assert_matches(aa.Session(model).run(["first/t", "t"], {"x": X}), [2 * X, 3 * X])
    as_given = ir.to_proto(read(model, aa.Limits()))
    assert onnx.printer.to_text(as_given) == onnx.printer.to_text(model)


def test_thousands_of_calls_of_one_function():
    calls = " ".join(f"[call] v{i + 1} = local.f(v{i})" for i in range(2000))
    model = with_functions(
        f"v0 = Identity(x) {calls} y = Identity(v2000)",
        function("f (p) => (q)", "one = Constant<value_float = 1.0>() q = Add(p, one)"),
    )
    assert_matches(aa.Session(model)({"x": X})["y"], X + 2000)
