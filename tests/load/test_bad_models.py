"""A bad model is refused when its session is built, with the cause and the file's name."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnx_aa as aa
from tests.load.models import AFFINE, HEADER, W, affine, function, returning, with_functions, write
from tests.support import parse

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
TEXT = HEADER + AFFINE


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.onnx", b"", "it is empty"),
        ("m.json", b"\r\n", "it is empty"),
        ("m.onnx", affine().SerializeToString()[:40], "cut off"),
        ("m.onnx", returning(np.ones(9000)).SerializeToString()[:9000], "cut off"),
        ("m.onnx", LFS, "Git LFS pointer"),
        ("m.onnxtxt", LFS, "Git LFS pointer"),
        ("m.onnx", b"<!DOCTYPE html>\n<title>Not found</title>", "web page"),
        ("m.pt", b"PK\x03\x04" + bytes(30), "zip archive"),
        ("m.onnx", gzip.compress(b"model", mtime=0), "gzip"),
        ("m.ort", b"\x14\0\0\0ORTM" + bytes(30), "it holds no graph"),
        ("m.onnx", bytes(100), "damaged, or no ONNX model"),
        ("m.onnx", TEXT.encode(), "it is text"),
        ("m.onnxtxt", TEXT.encode("utf-16"), "not UTF-8"),
        ("m.onnxtxt", TEXT.encode("utf-16-le"), "not UTF-8"),
        ("m.onnxtxt", TEXT[:-20].encode(), "no model in ONNX's onnxtxt format.*line"),
        ("m.textproto", b"graph {", "no model in ONNX's textproto format"),
        ("config.json", b'{"hidden_size": 3}', "no model in ONNX's json format.*hidden_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model(library, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(aa.InvalidModelError, match=f"{name}: .*{cause}"):
        library.session(tmp_path / name)


def test_a_model_that_is_cut_off_anywhere():
    model = affine()
    del model.opset_import[1:]
    data = model.SerializeToString()
    for size in range(1, len(data)):
        with pytest.raises(aa.InvalidModelError, match="cut off"):
            aa.Session(data[:size])


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(aa.InvalidModelError, match=r"nowhere\.onnx: there is no such file"):
        aa.Session(tmp_path / "nowhere.onnx")
    with pytest.raises(aa.InvalidModelError, match="it is a folder"):
        aa.Session(tmp_path)
    with pytest.raises(aa.InvalidArgumentError, match="a dict is no model"):
        aa.Session({})


def test_a_pickle_is_never_loaded(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    (tmp_path / "model.onnx").write_bytes(data := pickle.dumps(Touch()))
    with pytest.raises(aa.InvalidModelError, match="pickle"):
        aa.Session(tmp_path / "model.onnx")
    for feed in (data, np.array([Touch()], dtype=object)):
        with pytest.raises(aa.InvalidArgumentError):
            aa.Session(affine())({"x": feed})
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"raw_data": bytes(7)}, "too few bytes: 7, where float.2. takes 8"),
        ({"raw_data": bytes(9000)}, "too many bytes"),
        ({}, "too few bytes: 0"),
        ({"int64_data": [1, 2]}, "too few bytes: 0"),
        ({"float_data": [1]}, "does not match its type and shape"),
        ({"dims": [-1], "float_data": [1]}, r"no tensor has .* the shape \[-1\]"),
        ({"data_type": TensorProto.UNDEFINED}, "no tensor has the type undefined"),
        ({"data_type": TensorProto.STRING, "string_data": [b"a"]}, "does not match"),
        ({"data_type": TensorProto.STRING, "string_data": [b"a", b"\xff"]}, "utf-8"),
    ],
)
def test_a_malformed_weight(library, tmp_path, fields, cause):
    weight = TensorProto(**{"name": "w", "data_type": TensorProto.FLOAT, "dims": [2], **fields})
    with pytest.raises(aa.InvalidModelError, match=f'm.onnx: weight "w": .*{cause}'):
        library.session(write(returning(weight), tmp_path / "m.onnx"))


@pytest.mark.parametrize(
    ("indices", "cause"),
    [([0, 6], "6 is out of range"), ([[0, 0], [0, -1]], "-1 is out of range"), ([0], "for each")],
)
def test_a_malformed_sparse_weight(indices, cause):
    model = parse("g () => (w) {}")
    parts = numpy_helper.from_array(W, "w"), numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    with pytest.raises(aa.InvalidModelError, match=f'sparse weight "w": .*{cause}'):
        aa.Session(model)


def graph(body, opset=21):
    return parse(f"g (float[2] x, int64[2] n, bool c) => (y) {{ {body} }}", opset)


BRANCHES = "then_branch = t () => (p) { p = Neg(%s) }, else_branch = e () => (q) { q = Neg(x) }"
NEGATE = function("f (p) => (q)", "q = Neg(p)")
BAD_GRAPHS = {
    'cycle.*"[ay]" -> "[ay]" -> ': graph("a = Add(x, y) y = Neg(a)"),
    'cycle.*"y" -> "y"': graph(f"y = If(c) <{BRANCHES % 'y'}>"),
    'Add.*"ghost", which is undefined': graph("y = Add(x, ghost)"),
    'Neg.*"ghost", which is undefined': graph(f"y = If(c) <{BRANCHES % 'ghost'}>"),
    'output of the graph: it reads "y"': graph("z = Neg(x)"),
    "'y' is redeclared": graph("y = Neg(x) y = Abs(x)"),
    'operator is unknown.*"Relu"': graph("y = Rellu(x)"),
    "attribute.*alfa": graph("y = LeakyRelu<alfa = 0.5>(x)"),
    'attribute "alpha" must be of type float': graph('y = LeakyRelu<alpha = "a">(x)'),
    "refers to that of a function": graph("y = LeakyRelu<alpha: float = @a>(x)"),
    "opset 999: the newest known": graph("y = Neg(x)", opset=999),
    "there is no opset 0": graph("y = Neg(x)", opset=0),
    "Add.*int64": graph("y = Add(x, n)"),
    "Sqrt.*int64": graph("y = Sqrt(n)"),
    "Constant.*one attribute": graph("y = Constant<value_int = 1, value_float = 1.0>()"),
    '"f" is recursive.*"f" -> "f"': with_functions(
        "y = local.f(x)", function("f (p) => (q)", "q = local.f(p)")
    ),
    'recursive.*"g" -> "f"': with_functions(
        "y = local.f(x)",
        function("f (p) => (q)", "q = local.g(p)"),
        function("g (p) => (q)", "q = local.f(p)"),
    ),
    "the call has 2 inputs": with_functions("y = local.f(x, x)", NEGATE),
    "2 outputs, but the function has": with_functions("y, z = local.f(x)", NEGATE),
    '"x", which is undefined': with_functions(
        "y = local.f(x)", function("f (p) => (q)", "q = Add(p, x)")
    ),
}


@pytest.mark.parametrize("cause", BAD_GRAPHS)
def test_a_bad_graph(library, tmp_path, cause):
    with pytest.raises(aa.Error, match=f"m.onnx: .*{cause}"):
        library.session(write(BAD_GRAPHS[cause], tmp_path / "m.onnx"))


def test_an_attribute_without_a_type_is_not_ignored():
    model = graph("y = LeakyRelu<alpha = 0.5>(x)")
    model.graph.node[0].attribute[0].type = onnx.AttributeProto.UNDEFINED
    with pytest.raises(aa.InvalidModelError, match='"alpha" has no type'):
        aa.Session(model)


def test_a_given_weight_must_be_known():
    with pytest.raises(aa.InvalidArgumentError, match='the weight "v" is no initializer'):
        aa.Session(affine(), weights={"v": W})
