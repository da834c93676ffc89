"""`onnx-aa selftest` catches what a device gets wrong, and outlives what ends its process."""

import json

import pytest

from onnx_aa import NoKernelError
from onnx_aa.cli import main
from onnx_aa.research.selftest.models import MODELS

PLANTED = """
import os
from dataclasses import replace

import numpy as np

import onnx_aa as aa

is_spoilt = False


def asserts(*arguments, **options):
    global is_spoilt
    is_spoilt = True
    raise RuntimeError("device-side assert triggered")


def softmax(ctx, x, *, axis):
    assert not is_spoilt
    return np.exp(x) / np.exp(x).sum()


def start(device):
    wrong = {"softmax": softmax, "erf": lambda *x: os._exit(139), "einsum": asserts}
    return replace(aa.get_backend("numpy"), name="planted", overrides=wrong)


LIBRARY = aa.Library(owns=lambda x: False, start=start)
"""


def selftest(tmp_path, *arguments):
    status = main(["selftest", "--json", str(tmp_path / "report.json"), *arguments])
    return status, json.loads((tmp_path / "report.json").read_text())


def test_a_wrong_override_a_crash_and_an_assert_are_all_reported(tmp_path, monkeypatch, capsys):
    (tmp_path / "planted.py").write_text(PLANTED)
    (info := tmp_path / "planted-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: planted\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[onnx_aa.backends]\nplanted = planted:LIBRARY\n")
    monkeypatch.syspath_prepend(tmp_path)
    only = ["Einsum", "Erf", "Softmax", "Tanh"]
    status, report = selftest(tmp_path, "--on", "planted", "--only", *only)
    assert status == 1
    problems = "\n".join(report["engines"]["planted"]["problems"])
    assert len(problems.splitlines()) == 3
    for text in ["device-side assert", "ended with status 139", "test_Softmax", "differs in"]:
        assert text in problems
    names = [outcome["name"] for outcome in report["engines"]["planted"]["operators"]]
    assert names.count("Tanh") == 20
    assert "Problems: 3" in capsys.readouterr().out


@pytest.mark.only("numpy", "torch")
def test_a_sound_backend_passes_and_the_report_has_versions(library, tmp_path):
    status, report = selftest(tmp_path, "--on", library.name, "--only", "Mul")
    assert status == 0
    assert library.name in report["versions"]
    done = report["engines"][library.name]["operators"]
    assert any(outcome["has_gradient"] for outcome in done) == (library.name == "torch")


@pytest.mark.parametrize(
    "name", [pytest.param(m, marks=[pytest.mark.full] * (m != "transformer")) for m in MODELS]
)
def test_a_model_is_checked_and_timed(name, tmp_path):
    status, report = selftest(tmp_path, "--on", "numpy", "--only", name)
    assert status == 0
    forms = {outcome["form"]: outcome for outcome in report["engines"]["numpy"]["models"]}
    assert list(forms) == ["interpreted", "float16", "onnxruntime:cpu"]
    assert all(outcome["seconds"] > 0 for outcome in forms.values())
    assert forms["onnxruntime:cpu"]["error"] < MODELS[name][1]


def test_a_missing_device_and_a_lack_of_time_are_no_success(tmp_path):
    status, report = selftest(tmp_path, "--on", "numpy:cuda")
    assert status == 2
    assert "cuda" in report["engines"]["numpy:cuda"]["failure"]
    status, report = selftest(tmp_path, "--on", "numpy", "--seconds", "0")
    assert status == 2
    assert report["engines"]["numpy"]["out_of_time"]["graphs"] == 100


def test_operators_that_need_what_is_not_installed_are_left_out(monkeypatch):
    import onnx

    from onnx_aa.dispatch import registry
    from onnx_aa.research import selftest as module

    every, schema = set(module._operators()), registry._schema
    monkeypatch.setattr(module, "find_spec", lambda name: None)
    monkeypatch.setattr(
        registry, "_schema", lambda op, *at: None if op == "Det" else schema(op, *at)
    )
    monkeypatch.setattr(registry, "_resolve", registry._resolve.__wrapped__)
    assert every - set(module._operators()) == {"ImageDecoder", "Det"}
    with pytest.raises(NoKernelError, match=f"onnx {onnx.__version__} has no schema for it"):
        registry.resolve("Det", "", 22)


@pytest.mark.only("torch")
@pytest.mark.parametrize(("op", "x"), [("Unique", [0] * 9), ("Neg", [3e38, 1])])
def test_step_that_changes_a_size_or_is_rounded_away_has_no_slope(library, op, x):
    import numpy as np

    from onnx_aa.research.generation.cases import case_from, find_operator
    from onnx_aa.research.gradient_check import gradient_errors

    case = case_from(find_operator(op, None), {"X": np.float32(x)}, op)
    assert gradient_errors(case, library.backend) is None
