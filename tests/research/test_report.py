"""The report as text and JSON, and the command `onnx-aa compare`."""

import json
import sys

import numpy as np
import onnx
import pytest

import onnx_aa as aa
from onnx_aa.cli import main
from onnx_aa.research import watch
from tests.research.planted import LAYERS, X, altered, faulty, operators, read_case
from tests.support import parse

OWN_ENGINES = """
import onnx_aa as aa

def sound(model, feeds):
    print("chatter")
    return aa.Session(model).run(None, feeds)

def wrong(model, feeds):
    return aa.Session(model, kernels={"Tanh": lambda ctx, x: x}).run(None, feeds)

def broken(model, feeds):
    raise RuntimeError("out of order")
"""


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `onnx-aa compare` in a folder with a model, an input and a module of engines."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    onnx.save(LAYERS, "m.onnx")
    np.save("x.npy", X)
    (tmp_path / "own_engines.py").write_text(OWN_ENGINES)
    yield lambda line: (main(["compare", *line.split()]), *capsys.readouterr())
    sys.modules.pop("own_engines", None)


def test_text_has_tables_and_names_the_divergence():
    text = str(aa.compare(LAYERS, {"x": X}, {"good": "numpy", "bad": faulty(LAYERS, "Tanh")}))
    rows = [line.split() for line in text.splitlines()]
    assert ["squash", "Tanh", "bad", "diverged", "1.0e-02", "1.0e-02"] in rows
    assert 'bad diverges from good at Tanh node "squash", by 1.0e-02.' in text
    assert "Nearer to a float64 run is good" in text


def test_names_cannot_steer_the_terminal():
    model = onnx.ModelProto.FromString(LAYERS.SerializeToString())
    model.graph.node[1].name = model.graph.name = "\x1b[2J\nnew"
    text = str(aa.compare(model, {"x": X}, ["numpy", faulty(model, "Tanh")]))
    assert "\x1b" not in text
    assert text.count(r"\x1b[2J\nnew") == 3


def test_json_is_valid_with_nan_in_the_results():
    engine = altered(lambda model, feeds, ys: [ys[0] * np.nan] if "Add" in operators(model) else ys)
    content = strict_json(aa.compare(LAYERS, {"x": X}, ["numpy", engine]).to_json())
    first = content["first_divergence"]
    assert (first["node"], first["op_type"], first["error"]) == ("shift", "Add", "inf")
    assert content["nodes"][0]["results"]["engine"]["error"] == 0


def test_agreement_exits_with_0(command):
    status, out, err = command("m.onnx x.npy --on numpy onnxruntime reference")
    assert (status, err) == (0, "")
    assert out.endswith("No divergence: the engines agree up to rounding.\n")


def test_divergence_exits_with_1_and_writes_every_form(command, tmp_path):
    model = parse("g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax(x) }", opset=11)
    onnx.save(model, "old.onnx")
    status, out, _ = command("old.onnx --on numpy reference --json r.json --html r.html --save bug")
    assert status == 1
    assert 'reference diverges from numpy at Softmax node "y"' in out
    assert strict_json((tmp_path / "r.json").read_text())["first_divergence"]["nearer"] == "numpy"
    assert (tmp_path / "r.html").read_text(encoding="utf-8").startswith("<!doctype html>")
    assert operators(read_case(tmp_path / "bug")[0]) == ["Softmax"]


@pytest.mark.parametrize(
    ("engine", "status"),
    [
        ("onnx_aa.onnx_backend", 0),
        ("own_engines:sound", 0),
        ("own_engines:wrong", 1),
        ("own_engines:broken", 2),
        ("own_engines:broken own_engines:wrong", 1),
    ],
)
def test_own_engines_and_json_on_stdout(command, engine, status):
    actual, out, _ = command(f"m.onnx --on numpy {engine} --json")
    assert actual == status
    assert (strict_json(out)["first_divergence"] is None) == (status == 0)


def test_another_float_type(command):
    status, out, _ = command("m.onnx --float-dtype float16 --float-dtype float64 --json")
    assert status == 0
    assert strict_json(out)["engines"] == ["numpy", "numpy (float16)", "numpy (float64)"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.onnx", "missing.onnx"),
        ("m.onnx --on numpy", "at least two"),
        ("m.onnx --on numpy own_engines:absent", "importing it failed"),
        ("m.onnx --on numpy json", "is no engine"),
        ("m.onnx --html nowhere/r.html", "cannot write"),
    ],
)
def test_error_exits_with_2(command, line, message):
    status, out, err = command(line)
    assert (status, out) == (2, "")
    assert message in err


def test_long_run_shows_progress_on_stderr(command, monkeypatch):
    monkeypatch.setattr(watch, "QUIET_SECONDS", 0)
    _, out, err = command("m.onnx x.npy")
    assert err.startswith("Comparing: node 1 of 4\n")
    assert "Comparing" not in out
