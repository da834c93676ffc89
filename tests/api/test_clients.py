"""Packages that were written for onnxruntime give the same answers on onnx_aa, unmodified."""

import pickle
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnxruntime
import pytest

from tests.support import CACHE, assert_matches

pytestmark = pytest.mark.skipif(
    not find_spec("optimum"), reason="the clients have an environment of their own: nox -s clients"
)

MINILM = "Xenova/all-MiniLM-L6-v2"


def on_both_runtimes(program, folder):
    """What a program leaves in `result`: on onnx_aa, and on onnxruntime."""
    results = []
    for prologue in ("import onnx_aa; onnx_aa.install_as_onnxruntime()", ""):
        epilogue = (
            "import onnxruntime, pickle; pickle.dump(result, open('result', 'wb'))\n"
            f"assert ('onnx_aa' in onnxruntime.InferenceSession.__module__) == {bool(prologue)}"
        )
        text = "\n".join([prologue, program, epilogue])
        subprocess.run([sys.executable, "-c", text], check=True, cwd=folder)
        results.append(pickle.loads((folder / "result").read_bytes()))
    return results


def exported(repository, task):
    from optimum.exporters.onnx import main_export

    folder = CACHE / "optimum" / repository
    if not folder.exists():
        scratch = folder.with_suffix(".part")
        main_export(repository, scratch, task, do_validation=False)
        shutil.move(scratch, folder)
    return str(folder)


def test_fastembed(tmp_path):
    program = f"""
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub import snapshot_download
TextEmbedding.add_custom_model("mine", PoolingType.MEAN, True, ModelSource(hf="{MINILM}"), 384)
model = TextEmbedding("mine", threads=1, specific_model_path=snapshot_download("{MINILM}"))
result = list(model.embed(["A short one.", "And a sentence that is quite a lot longer."]))
"""
    assert_matches(*on_both_runtimes(program, tmp_path), atol=1e-5)


def test_optimum_embeds_with_and_without_io_binding(tmp_path):
    program = f"""
from optimum.onnxruntime import ORTModelForFeatureExtraction as Model
from transformers import AutoTokenizer
tokenize = AutoTokenizer.from_pretrained("{MINILM}")
tokens = tokenize(["Hi.", "Good day."], padding=True, return_tensors="pt")
model, result = Model.from_pretrained("{MINILM}", subfolder="onnx", file_name="model.onnx"), []
for model.use_io_binding in (False, True):
    result.append(model(**tokens).last_hidden_state.numpy())
"""
    assert_matches(*on_both_runtimes(program, tmp_path), atol=1e-4)


def test_optimum_generates_with_and_without_io_binding(tmp_path):
    folder = exported("distilbert/distilgpt2", "text-generation-with-past")
    program = f"""
from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoTokenizer
tokens = AutoTokenizer.from_pretrained({folder!r})("The weather today is", return_tensors="pt")
model, result = ORTModelForCausalLM.from_pretrained({folder!r}), []
for model.use_io_binding in (False, True):
    result.append(model.generate(**tokens, max_new_tokens=8, do_sample=False).tolist())
"""
    ours, theirs = on_both_runtimes(program, tmp_path)
    assert ours == theirs
    assert len(ours[0][0]) == 12


def test_onnx_asr_and_optimum_transcribe(tmp_path):
    from benchmarks.models import MODELS

    piper = MODELS["piper"]
    (speech,) = onnxruntime.InferenceSession(piper.path()).run(None, piper.feeds())
    np.save(tmp_path / "speech.npy", speech.ravel())
    folder = exported("openai/whisper-tiny", "automatic-speech-recognition-with-past")
    program = f"""
import numpy as np, onnx_asr, torch
from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
model = onnx_asr.load_model("whisper", {folder!r}, providers=["CPUExecutionProvider"])
result = [model.recognize(np.load("speech.npy"), sample_rate=22050, language="en")]
model = ORTModelForSpeechSeq2Seq.from_pretrained({folder!r})
result.append(model.generate(torch.zeros(1, 80, 3000), max_new_tokens=3, language="en").tolist())
"""
    ours, theirs = on_both_runtimes(program, tmp_path)
    assert ours == theirs
    assert len(ours[0].split()) > 1
