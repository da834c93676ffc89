"""The commands demo, run, check and backends."""

import io
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnx_aa.cli import main
from tests.support import assert_matches, parse

A, B = np.float32([[1, 2]]), np.float32([[10, 30]])
SUBTRACT = "g (float[n, 2] a, float[n, 2] b) => (float[n, 2] y) { t = Sub(a, b)\n y = Relu(t) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.save("b.npy", B)
    save(SUBTRACT)


def save(text):
    onnx.save(parse(text), "model.onnx")


def test_demo_runs_on_every_installed_backend(library):
    command = [sys.executable, "-m", "onnx_aa", "demo"]
    lines = subprocess.check_output(command, text=True).splitlines()
    (row,) = (line for line in lines if line.startswith(library.name))
    assert "198 of 200" in row
    assert row.endswith(" ms")


@pytest.mark.parametrize(
    "inputs",
    [
        ["a.npy", "b.npy"],
        ["b=b.npy", "a=a.npy"],
        ["b.npy", "a=a.npy"],
        ["named.npz"],
        ["unnamed.npz"],
    ],
)
def test_run_reads_npy_and_npz(library, inputs):
    np.savez_compressed("named.npz", b=B, a=A)
    np.savez("unnamed.npz", A, B)
    options = ["--backend", library.name, "--value", "t", "-o", "out.npy"]
    assert main(["run", "model.onnx", *inputs, *options]) == 0
    assert_matches(np.load("out.npy"), A - B)


def test_random_inputs_follow_the_seed_and_dimensions():
    def run(seed):
        assert main(["run", "model.onnx", "--seed", seed, "--dim", "n=5", "-o", "out.npz"]) == 0
        return np.load("out.npz")["y"]

    assert run("1").shape == (5, 2)
    assert np.array_equal(run("1"), run("1"))
    assert not np.array_equal(run("1"), run("2"))


def test_every_kind_of_result_is_saved_without_pickles():
    save("""
    g (bfloat16[1, 2] x) => (bfloat16[1, 2] file, string[1, 2] text, seq(float[1, 2]) items,
                             seq(map(int64, float)) rows) {
        file = Identity(x)
        wide = Cast<to = 1>(x)
        whole = Cast<to = 7>(x)
        text = Cast<to = 8>(whole)
        items = SequenceConstruct(wide, wide)
        rows = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8]>(wide)
    }""")
    np.save("raw.npy", A.astype(ml_dtypes.bfloat16))
    expected = {"file": A, "items.0": A, "items.1": A, "rows.keys": [7, 8], "rows.values": A}
    for file in ("a.npy", "raw.npy"):
        assert main(["run", "model.onnx", file, "-o", "out.npz"]) == 0
        saved = dict(np.load("out.npz", allow_pickle=False))
        np.testing.assert_equal(saved, {**expected, "text": np.array([["1", "2"]])})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx"], "absent.onnx"),
        (["a.npy"], "a.npy"),
        (["model.onnx", "absent.npy"], "absent.npy"),
        (["model.onnx", "model.onnx"], "no whole .npy"),
        (["model.onnx", "pickled.npy", "b.npy"], "pickled objects are never loaded"),
        (["model.onnx", "a.npy"], '"b" has no feed'),
        (["model.onnx", "a.npy", "b.npy", "b.npy"], "hold 3 arrays"),
        (["model.onnx", "a=a.npy", "c=b.npy"], 'no input "c"'),
        (["model.onnx", "--dim", "m=2"], 'no input has a dimension named "m"'),
        (["model.onnx", "--dim", "n=999999999999"], "size limit"),
        (["model.onnx", "--backend", "numbpy"], "no backend named"),
        (["model.onnx", "-o", "out.txt"], "must end in .npy or .npz"),
        (["model.onnx", "-o", "absent/out.npz"], "cannot write"),
        (["model.onnx", "--value", "t", "--value", "y", "-o", "out.npy"], "holds one"),
    ],
)
def test_bad_input_is_one_message_and_a_failing_status(capsys, arguments, message):
    np.save("pickled.npy", np.array([{}], dtype=object))
    assert main(["run", *arguments]) == 2
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("onnx-aa: error: ")
    assert message in last


def test_names_from_the_model_cannot_steer_the_terminal(capsys):
    model = parse(SUBTRACT)
    model.graph.node[1].output[0] = model.graph.output[0].name = "y\x1b[2J"
    onnx.save(model, "model.onnx")
    assert main(["run", "model.onnx"]) == 0
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert r"y\x1b[2J" in printed


def test_check_lists_every_lack_at_once(library, capsys):
    save("""
    g (float[2] x, bool c) => (float[2] y, float[2] z) {
        a = Frobnicate(x)
        b = Relu(a)
        y = Softmax<axes = 1>(x)
        z = If(c) <
            then_branch = t () => (float[2] p) { p = com.microsoft.Mystery(b) },
            else_branch = e () => (float[2] q) { q = Neg(b) }>
    }""")
    assert main(["check", "model.onnx", "--backend", library.name]) == 1
    problems = [line for line in capsys.readouterr().out.splitlines() if line.startswith("- ")]
    assert len(problems) == 3
    assert all(map(str.__contains__, problems, ["Frobnicate", '"axes"', "Mystery"]))


def test_check_shows_what_falls_back(library, capsys):
    save("g (string[2] x) => (string[2] y) { [join] y = StringConcat(x, x) }")
    assert main(["check", "model.onnx", "--backend", library.name]) == 0
    printed = capsys.readouterr().out
    assert (
        ("1 of its nodes fall back" in printed) == ("join" in printed) == (library.name != "numpy")
    )


def test_backends_says_what_starts_and_why_not(library, capsys):
    assert main(["backends", library.name, f"{library.name}:nowhere"]) == 0
    _, good, bad = map(str.split, capsys.readouterr().out.splitlines())
    assert (good[1], bad[1]) == ("yes", "no")
    assert "'nowhere':" in bad


def test_a_name_that_the_output_cannot_encode_is_escaped(tmp_path, monkeypatch):
    model = parse("g () => (float[1] y) { y = Constant<value_floats=[1.0]>() }")
    model.graph.node[0].output[0] = model.graph.output[0].name = "输出"
    onnx.save(model, tmp_path / "m.onnx")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["run", str(tmp_path / "m.onnx")]) == 0
    assert rb"\u8f93\u51fa" in sys.stdout.buffer.getvalue()
