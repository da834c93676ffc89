"""The programs in examples/ run, and do what they say."""

import runpy
import sys

import numpy as np
import pytest
from PIL import Image

from benchmarks.models import MODELS, VARIANTS
from tests.oracles import run_onnxruntime
from tests.support import ROOT

pytestmark = pytest.mark.libraries
EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(monkeypatch):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    monkeypatch.syspath_prepend(EXAMPLES)
    return run_example


@pytest.mark.parametrize(
    "command", ["fine_tune_torch.py", "fine_tune_torch.py --dtype bfloat16", "fine_tune_jax.py"]
)
def test_fine_tuning_saves_a_model_that_has_learnt(run, command, tmp_path):
    digits = run(*command.split(), tmp_path / "tuned.onnx")["digits"]
    images, labels = digits.HELD_OUT
    before, after = (
        np.mean(run_onnxruntime(model, {"images": images})[0].argmax(1) == labels)
        for model in (digits.MODEL, tmp_path / "tuned.onnx")
    )
    assert before < 0.6 < 0.85 < after


def test_the_saliency_picture_shows_both_signs(run, tmp_path):
    example = run("saliency.py", tmp_path / "saliency.png")
    with Image.open(tmp_path / "saliency.png") as picture:
        colours = {colour for _, colour in picture.getcolors(2**16)}
    assert {example["FOR"], example["AGAINST"]} <= colours


@pytest.mark.models
@pytest.mark.parametrize("name", [pytest.param("minilm", marks=pytest.mark.full), "minilm_int4"])
def test_lora_teaches_minilm_moods(run, name, tmp_path):
    model = (MODELS | VARIANTS)[name].path()
    example = run("lora_minilm.py", tmp_path / "tuned.onnx", "--model", model)
    assert example["after"] > example["before"] + 0.3
