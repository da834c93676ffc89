"""`aa.diff` pairs the values of two models, and tells a layer's own error from its drift."""

import html
import json

import numpy as np
import onnx
import pytest

import onnx_aa as aa
from onnx_aa.cli import main
from tests.research.planted import LAYERS, X
from tests.support import parse

FEEDS = {"x": X}


def renamed(factor):
    """LAYERS with other names throughout, and with its first weight off by a factor."""
    v = ", ".join(str(factor * w) for w in (0.3, 0.7, 1.1, 1.3))
    return parse(f"""
    g (float[3, 4] i) => (float[3, 4] o) <float[4] v = {{{v}}}, float[4] w = {{0.3, 0.7, 1.1, 1.3}}>
    {{ p = Mul(i, v)  q = Tanh(p)  r = Add(q, w)  o = Softmax(r) }}""")


@pytest.mark.parametrize("factor", [1.1, -3.0])
def test_renamed_layer_has_its_own_error_and_later_ones_only_drift(factor):
    worst, *rest = aa.diff(LAYERS, renamed(factor), FEEDS).ranking
    assert (worst.name, worst.counterpart) == ("a", "p")
    assert worst.own_error == worst.drift == pytest.approx(abs(factor - 1), rel=1e-4)
    assert {x.name: x.counterpart for x in rest} == {"b": "q", "c": "r", "y": "o"}
    assert all(x.own_error == 0 < x.drift for x in rest)


def test_quantiser_that_does_the_work_of_a_relu_belongs_to_its_layer():
    head = "g (float[3, 4] x) => (float[3, 4] y) <float s = {0.02}, uint8 z = {0}>"
    a = parse(head + "{ n = Neg(x)  r = Relu(n)  y = Exp(r) }")
    pair = "q = QuantizeLinear(r, s, z)  d = DequantizeLinear(q, s, z)"
    report = aa.diff(a, parse(f"{head} {{ r = Neg(x) {pair} y = Exp(d) }}"), FEEDS)
    worst = report.ranking[0]
    assert (worst.name, worst.counterpart) == ("r", "d")
    assert 0 < worst.own_error < 0.01


def test_models_with_other_inputs_are_refused():
    other = parse("g (float[3, 4] x, float[3, 4] z) => (float[3, 4] y) { y = Add(x, z) }")
    with pytest.raises(aa.InvalidArgumentError, match="inputs do not correspond"):
        aa.diff(LAYERS, other, FEEDS)


def test_report_shows_in_a_notebook():
    report = aa.diff(LAYERS, renamed(1.1), FEEDS)
    assert (
        html.unescape(report._repr_html_().split('srcdoc="')[1].split('"')[0]) == report.to_html()
    )


def test_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(LAYERS, "a.onnx")
    onnx.save(renamed(1.1), "b.onnx")
    np.save("x.npy", X)
    assert main(["diff", "a.onnx", "b.onnx", "x.npy", "--json", "r.json"]) == 0
    assert '"a" loses the most, 1.0e-01.' in capsys.readouterr().out
    assert json.loads((tmp_path / "r.json").read_text())["ranking"][0]["name"] == "a"


@pytest.mark.models
def test_quantised_minilm_loses_most_in_its_position_embeddings():
    from benchmarks.models import MODELS

    a, b = MODELS["minilm"], MODELS["minilm_int8"]
    first, *rest = aa.diff(a.path(), b.path(), a.feeds()).ranking[:3]
    assert "position_embeddings" in first.name
    assert first.own_error == pytest.approx(0.18, abs=0.02)
    assert {x.name for x in rest} == {
        f"/encoder/layer.{n}/output/dense/MatMul_output_0" for n in (1, 3)
    }
