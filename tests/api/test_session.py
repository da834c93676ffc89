"""What a session takes, and what it gives."""

import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_aa as aa
from tests.support import assert_matches, parse

X = np.float32([[-1, 2], [3, -4], [0, 1]])
W = np.float32([[1, 2], [3, 4]])
LAYER = """
g (float[N, 2] x) => (float[N, 2] y, int64[2] size) <float[2, 2] w = {1, 2, 3, 4}> {
    product = MatMul(x, w)
    y = Relu(product)
    size = Shape(y)
}
"""
EXPECTED = [np.maximum(X @ W, 0), np.int64([3, 2])]


def saved(model, folder, **options):
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(W, "w"))
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


SOURCES = {
    "proto": lambda model, folder: model,
    "bytes": lambda model, folder: model.SerializeToString(),
    "ir": lambda model, folder: ir.from_proto(model),
    "graph": lambda model, folder: model.graph,
    "path": saved,
    "str": lambda model, folder: str(saved(model, folder)),
    "external": lambda model, folder: saved(
        model, folder, save_as_external_data=True, size_threshold=0
    ),
}


@pytest.mark.parametrize("form", SOURCES)
def test_model_in_any_form(library, tmp_path, form):
    session = aa.Session(SOURCES[form](parse(LAYER), tmp_path), library.backend)
    assert_matches(session.run(None, {"x": X}), EXPECTED)


def test_untyped_graph_with_weights(library):
    helper = onnx.helper
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        "g",
        [helper.make_empty_tensor_value_info("x")],
        [helper.make_empty_tensor_value_info("y")],
    )
    session = aa.Session(graph, library.backend, weights={"w": library.array(W)})
    assert_matches(session({"x": X})["y"], X @ W)
    with pytest.raises(aa.InvalidArgumentError, match="same type"):
        session({"x": X.astype(np.float64)})


def test_weights_replace_initializers(library):
    y, _ = library.run_model(LAYER, {"x": X}, weights={"w": -W})
    assert_matches(y, np.maximum(X @ -W, 0))


def test_outputs_by_list_or_name_with_intermediate_values(library):
    session = library.session(LAYER)
    results = session({"x": X})
    assert list(results) == ["y", "size"]
    assert type(results["y"]) is type(results["size"]) is type(library.array(X))
    assert_matches(session.run(["product", "w", "x", "y"], {"x": X}), [X @ W, W, X, EXPECTED[0]])
    with pytest.raises(aa.InvalidArgumentError, match='Did you mean "product"'):
        session.run(["produce"], {"x": X})


def test_inputs_and_outputs_are_described_as_declared():
    session = aa.Session(parse(LAYER))
    described = [(v.name, v.type, v.shape) for v in session.get_inputs() + session.get_outputs()]
    assert described == [
        ("x", "tensor(float)", ["N", 2]),
        ("y", "tensor(float)", ["N", 2]),
        ("size", "tensor(int64)", [2]),
    ]


def test_session_without_a_backend_follows_its_feeds(library):
    session = aa.Session(parse(LAYER))
    for x, name in ((library.array(X), library.name), (X, "numpy")):
        assert type(session({"x": x})["y"]) is type(x)
        assert session.backend.name == name


def test_runs_are_independent_and_shapes_may_change(library):
    session = library.session("""
    g (float[N, 2] x, int64[2] shape) => (float[?, ?] y, float[?] flat) {
        y = Reshape(x, shape)
        size = Size(x)
        zero = Constant<value_ints = [0]>()
        length = Unsqueeze(size, zero)
        flat = Reshape(x, length)
    }""")
    for x, shape in ((X, [2, 3]), (X, [6, 1]), (X[:1], [2, 1]), (X, [2, 3])):
        results = session.run(None, {"x": x, "shape": np.int64(shape)})
        assert_matches(results, [x.reshape(shape), x.ravel()])


def test_local_functions_with_attributes(library):
    model = """
    <ir_version: 10, opset_import: ["" : 21, "local" : 1]>
    g (float[3, 2] x) => (float[3, 2] y) {
        t = local.Twice<slope = 0.5>(x)
        y = local.Leak(t)
    }
    <domain: "local", opset_import: ["" : 21]>
    Leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
    <domain: "local", opset_import: ["local" : 1]>
    Twice <slope> (a) => (c) {
        b = local.Leak<slope: float = @slope>(a)
        c = local.Leak<slope: float = @slope>(b)
    }"""
    assert_matches(library.run_model(model, {"x": X}), [np.where(X < 0, X / 16, X)])


def test_error_names_the_node_and_the_values(library):
    model = "g (float[?, ?] x) => (float[?, ?] y) { [square] y = MatMul(x, x) }"
    message = r'MatMul \(opset 21\), node "square".*\[3, 2\]'
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run_model(model, {"x": X})


def test_absent_directml_warns_once_and_runs_on_numpy(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_directml", None)
    with pytest.warns(aa.FallbackWarning, match="DirectML") as caught:
        session = aa.Session(parse(LAYER), providers=["directml"])
        results = [session.run(None, {"x": X}) for _ in range(2)]
    assert len(caught) == 1
    assert session.backend.name == "numpy"
    assert_matches(results, [EXPECTED] * 2)
    with pytest.raises(aa.DeviceInitError, match="torch_directml"):
        aa.get_backend("directml")
    assert "directml" not in aa.available_backends()


@pytest.mark.x32
@pytest.mark.only("jax")
def test_64_bit_types_narrow_with_x64_off_but_never_lose_a_value(library):
    session = library.session("""
    g (int64[3] x, int64[1] start, int64[1] end) => (int64[?] y) { y = Slice(x, start, end) }""")
    bounds = {"start": np.int64([1]), "end": np.int64([2**63 - 1])}
    assert_matches(session({"x": np.int64([1, 2, 3]), **bounds})["y"], np.int32([2, 3]))
    assert_matches(session({"x": np.int64([1, 2, 2**32]), **bounds})["y"], np.int64([2, 2**32]))


def test_later_change_to_an_array_of_an_ir_model_has_no_effect(library):
    model = ir.from_proto(
        parse("g (float[n, 2] x) => (y) <float[2, 2] w = {0, 0, 0, 0}> { y = MatMul(x, w) }")
    )
    weight = np.eye(2, dtype=np.float32)
    model.graph.initializers["w"].const_value = ir.tensor(weight, name="w")
    session = library.session(model)
    for rows in (1, 70):
        x = np.ones((rows, 2), np.float32)
        assert_matches(session(x=x)["y"], x)
        weight *= 2
