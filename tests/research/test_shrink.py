"""`aa.shrink` cuts a model down to what shows a fault."""

import shlex
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import onnx_aa as aa
from onnx_aa.cli import main
from onnx_aa.cli.research import _split
from tests.research.planted import LAYERS, X, operators, read_case
from tests.support import parse


def chain(*op_types):
    body = " ".join(f"v{i + 1} = {op_type}(v{i})" for i, op_type in enumerate(op_types))
    return parse(f"g (float[3, 4] v0) => (float[3, 4] v{len(op_types)}) {{ {body} }}")


def has_pair(first, second):
    def fails(model, feeds):
        made = {node.output[0] for node in model.graph.node if node.op_type == first}
        return any(n.op_type == second and n.input[0] in made for n in model.graph.node)

    return fails


def test_two_nodes_of_many_are_left_with_one_element():
    model = chain(*["Neg", "Abs"] * 20, "Tanh", "Exp", *["Neg"] * 23)
    small, feeds = aa.shrink(model, {"v0": X}, fails=has_pair("Tanh", "Exp"))
    onnx.checker.check_model(small, full_check=True)
    assert operators(small) == ["Tanh", "Exp"]
    assert {name: x.tolist() for name, x in feeds.items()} == {"v40": [[2]]}


def test_element_that_shows_the_fault_is_kept():
    def fails(model, feeds):
        return "Log" in operators(model) and np.isnan(aa.Session(model).run(None, feeds)[0]).any()

    x = np.where(X[2, 1] == X, -1, np.abs(X))
    small, feeds = aa.shrink(chain("Identity", "Log", "Neg"), {"v0": x}, fails)
    assert (operators(small), feeds["v1"].tolist()) == (["Log"], [[-1]])


def test_weights_and_written_shapes_shrink_with_the_feeds_and_the_model_stays_valid():
    model = parse("""
    g (float[3, 4] x) => (float[3, 1, 4] y) <float[4] w = {1, 2, 3, 4}> {
        s = Constant<value = int64[3] {3, 1, 4}>()  a = Mul(x, w)  y = Reshape(a, s)
    }""")
    small, feeds = aa.shrink(model, {"x": X}, has_pair("Mul", "Reshape"))
    assert operators(small) == ["Mul", "Reshape"]
    assert aa.Session(small).run(None, feeds)[0].size == 1


@pytest.mark.parametrize("pair", [("Abs", "Unheard"), ("Unheard", "Tanh"), ("Tanh", "Exp")])
def test_model_that_we_cannot_run(pair):
    model = chain("Neg", "Abs", "com.microsoft.Unheard", "Tanh", "Exp", "Neg")
    small, feeds = aa.shrink(model, {"v0": X}, has_pair(*pair))
    assert operators(small) == list(pair)
    assert [x.size for x in feeds.values()] == [1]


@pytest.mark.parametrize(
    ("feeds", "fails", "message"),
    [
        ({"x": X}, lambda model, feeds: False, "does not fail"),
        ({"x": X}, None, "Give a function"),
        ({}, lambda model, feeds: True, "one feed for each"),
    ],
)
def test_bad_arguments_are_refused(feeds, fails, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        aa.shrink(LAYERS, feeds, fails)


def test_command_follows_one_exit_status(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(LAYERS, "m.onnx")
    program = "import sys; sys.exit(3 if b'Tanh' in open(sys.argv[1], 'rb').read() else 1)"
    assert main(["shrink", "m.onnx", "--check", shlex.join([sys.executable, "-c", program])]) == 0
    model, feeds, outputs = read_case(tmp_path / "shrunk")
    assert (operators(model), feeds["a"].shape, outputs) == (["Tanh"], (1, 1), [])
    assert main(["shrink", "m.onnx", "--check", "./absent"]) == 2


def test_command_keeps_its_backslashes_on_windows(monkeypatch):
    monkeypatch.setattr("onnx_aa.cli.research.os", SimpleNamespace(sep="\\"))
    words = _split(r'C:\bin\run.exe "D:\my models\" --tag=#1')
    assert words == [r"C:\bin\run.exe", "D:\\my models\\", "--tag=#1"]
