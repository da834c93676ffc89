"""What the genai builder writes, decoding with a cache beside onnxruntime."""

import json
import runpy
import sys
from functools import cache

import numpy as np
import onnx
import pytest

import onnx_aa as aa
from benchmarks.models import relative_error, tools
from benchmarks.models.language import decode, empty_cache
from tests.models.tools.language_models import ARCHITECTURES, VOCABULARY, WINDOW, save_random_model
from tests.oracles import run_onnxruntime
from tests.support import ROOT

pytestmark = [pytest.mark.libraries, pytest.mark.x32]

TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(1, 11))
STEPS = np.split(TOKENS, [7, 8, 9], axis=1)  # The prompt overflows a sliding cache.
QUICK = {("gpt_oss", "int4"), ("lfm2", "int4"), ("llama", "fp32")}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @cache
    def build(architecture, precision, **options):
        folder = tmp_path_factory.mktemp(architecture)
        save_random_model(architecture, folder / "source")
        tools.build_language_model(
            folder / "source", folder / "model.onnx", precision=precision, **options
        )
        model = onnx.load(folder / "model.onnx")
        exact = onnx.load(folder / "model.onnx")
        for attribute in (a for node in exact.graph.node for a in node.attribute):
            if attribute.name == "accuracy_level":
                attribute.i = 1
        past = empty_cache(folder / "model.onnx", sliding_rows=WINDOW + 1)

        def answer(model):
            names = [output.name for output in model.graph.output]
            return decode(lambda feeds: run_onnxruntime(model, feeds), names, past, STEPS)

        return folder / "model.onnx", past, answer(exact), answer(model)

    return build


@pytest.mark.parametrize(
    ("architecture", "precision"),
    [
        pytest.param(*form, marks=pytest.mark.full_on_jax if form in QUICK else pytest.mark.full)
        for form in ((a, precision) for a in ARCHITECTURES for precision in ("fp32", "int4"))
    ],
)
def test_decoding_matches_onnxruntime(library, built, architecture, precision):
    """Where `accuracy_level` lets it round activations, we may be as far from exact as it is."""
    path, past, exact, theirs = built(architecture, precision)
    session = library.session(path, fallback="error")

    def run(feeds):
        return session.run(None, {name: library.array(x) for name, x in feeds.items()})

    ours = aa.to_numpy(decode(run, [output.name for output in session.get_outputs()], past, STEPS))
    for actual, expected, rounded in zip(ours, exact, theirs, strict=True):
        assert relative_error(actual, expected) <= 1e-4 + 1.5 * relative_error(rounded, expected)


@pytest.mark.only("numpy", "torch")
def test_decoding_with_a_quantized_cache_matches_onnxruntime(library, built, tmp_path_factory):
    scales = np.random.default_rng(0).uniform(0.04, 0.08, (2, 2, 32)).tolist()
    file = tmp_path_factory.getbasetemp() / "scales.json"
    file.write_text(json.dumps({"scales": {"k_scales": scales[0], "v_scales": scales[1]}}))
    options = {"kv_cache_quant_scheme": "int8_per_channel", "kv_cache_scale_file": file}
    path, past, exact, _ = built("llama", "fp32", **options)
    session = library.session(path, fallback="error")
    names = [output.name for output in session.get_outputs()]
    ours = aa.to_numpy(decode(lambda feeds: session.run(None, feeds), names, past, STEPS))
    assert {x.dtype.name for x in past.values()} == {"int8"}
    assert max(map(relative_error, ours, exact)) <= 1e-4


@pytest.mark.full_on_jax
@pytest.mark.only("numpy", "torch", "jax")
@pytest.mark.parametrize("form", [("llama", "fp32"), ("gpt_oss", "int4")], ids="_".join)
def test_chat_example_prints_the_likeliest_tokens(library, built, form, monkeypatch, capsys):
    path, past, *_ = built(*form)
    capsys.readouterr()
    arguments = [str(path.parent), "w7", "--backend", library.name, "--tokens", "6"]
    monkeypatch.setattr(sys, "argv", ["chat.py", *arguments])
    runpy.run_path(str(ROOT / "examples" / "chat.py"), run_name="__main__")
    reply = [int(word) for word in capsys.readouterr().out.split("w")[1:]]

    model, steps = onnx.load(path), np.reshape([7, *reply[:-1]], (-1, 1, 1))
    names = [output.name for output in model.graph.output]
    logits = np.concatenate(decode(lambda feeds: run_onnxruntime(model, feeds), names, past, steps))
    assert len(reply) == 6
    assert reply == logits.argmax(-1).ravel().tolist()
