"""`onnx-aa bench`, and the time by operator behind it."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_aa as aa
from onnx_aa.cli import main
from onnx_aa.research import profile
from onnx_aa.runtime import plan
from tests.support import parse

LOOP = """g (float[2] x) => (float[2] y) <int64 trips = {3}> {
    last = Loop(trips, , x) <body = b (int64 i, bool c, float[2] a) => (bool d, float[2] e) {
        d = Identity(c)
        e = Sin(a)
    }>
    y = Cos(last)
}"""


@pytest.fixture(autouse=True)
def short_bursts(monkeypatch, tmp_path):
    monkeypatch.setattr(profile, "_BURST_SECONDS", 0)
    monkeypatch.setattr(profile, "_PAUSE_SECONDS", 0)
    monkeypatch.chdir(tmp_path)


def bench(capsys, text, *options):
    onnx.save(parse(text), "model.onnx")
    status = main(["bench", "model.onnx", "--rounds", "1", *options])
    return status, *capsys.readouterr()


def test_bench_compares_with_onnxruntime_and_lists_operators(library, capsys):
    status, out, _ = bench(capsys, LOOP, "--on", library.name, "onnxruntime")
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line}
    assert status == 0
    assert rows["onnxruntime"][1] == "1.00"
    assert float(rows[library.name][0]) > 0
    assert [rows[name][0] for name in ("Loop", "Sin", "Cos")] == ["1", "3", "1"]


def test_trace_has_each_call_of_a_node_within_its_loop(library, capsys):
    assert bench(capsys, LOOP, "--on", library.name, "--trace", "run.json")[0] == 0
    events = json.loads(Path("run.json").read_text(encoding="utf-8"))["traceEvents"]
    (loop,), sines = ([e for e in events if e["name"] == name] for name in ("Loop", "Sin"))
    details = {"node": 'Sin (opset 21), node "e"', "input shapes": [[2]]}
    assert [event["args"] for event in sines] == [details] * 3
    assert loop["ts"] < sines[0]["ts"] < sines[2]["ts"] + sines[2]["dur"] < loop["ts"] + loop["dur"]


@pytest.mark.only("jax")
def test_compile_adds_a_row(capsys):
    _, out, _ = bench(capsys, "g (float[2] x) => (y) { y = Cos(x) }", "--on", "jax", "--compile")
    assert [line.split("  ")[0] for line in out.splitlines()[1:3]] == ["jax", "jax compiled"]


def test_an_engine_that_fails_is_named_and_the_others_are_timed(capsys):
    model = "g (bfloat16[2] x) => (bfloat16[2] y) { y = Sqrt(x) }"
    status, out, _ = bench(capsys, model, "--on", "onnxruntime", "numpy")
    assert status == 0
    assert "onnxruntime cannot run it" in out
    assert "over numpy" in out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--on", "nunpy"], "no backend named 'nunpy'"),
        (["--rounds", "0"], "1 or more"),
        (["--trace", "model.onnx"], ".json file"),
    ],
)
def test_bad_options_are_refused(capsys, options, message):
    status, _, error = bench(capsys, LOOP, *options)
    assert status == 2
    assert message in error


def test_time_in_a_subgraph_is_counted_once_and_includes_waiting(monkeypatch):
    # Only waiting for the device moves this clock, by one second each time.
    waits = []
    monkeypatch.setattr(plan, "perf_counter", lambda: len(waits))
    backend = replace(aa.get_backend("numpy"), wait=waits.append)
    costs = profile.profile(parse(LOOP), backend, {"x": np.ones(2, np.float32)}, runs=2).costs
    seconds = {cost.operator: cost.seconds for cost in costs}
    assert [seconds[name] for name in ("Loop", "Sin", "Cos")] == [1, 3, 1]
    assert sum(seconds.values()) == len(waits) / 3


def test_engines_take_turns():
    order = []
    profile.interleave({name: lambda name=name: order.append(name) for name in "ab"}, rounds=2)
    assert "".join(order) == "aabb" + "abab"
