"""How each model is made. A builder writes the file it is given, and imports what it needs."""

from __future__ import annotations

import shutil
from importlib.metadata import distribution
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.models import inputs

if TYPE_CHECKING:
    import torch


def download(repository: str, filename: str, file: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, filename), file)


def silero(file: Path) -> None:
    # Importing the package instead would set torch to one thread.
    source = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    shutil.copyfile(str(source), file)


def forest(file: Path) -> None:
    """Write the model, and beside it the rows it was fitted to as `rows.npy`."""
    from skl2onnx import to_onnx
    from sklearn.datasets import load_digits
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    rows, labels = load_digits(return_X_y=True)
    rows = rows.astype(np.float32)
    pipeline = make_pipeline(StandardScaler(), RandomForestClassifier(100, random_state=0))
    model = to_onnx(pipeline.fit(rows, labels), rows[:1], options={"zipmap": False})
    file.write_bytes(model.SerializeToString())
    np.save(file.with_name("rows.npy"), rows)


def fuse_transformer(source: Path, file: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), model_type="bert").save_model_to_file(str(file))


def _pretrained(architecture: str, repository: str, **config: Any) -> Any:
    import transformers

    return getattr(transformers, architecture).from_pretrained(repository, **config)


def _first_output(model: torch.nn.Module) -> torch.nn.Module:
    from benchmarks.models.wrappers import FirstOutput

    return FirstOutput(model)


def _export(
    module: torch.nn.Module, feeds: inputs.Feeds, output: str, file: Path, **options: Any
) -> None:
    import torch

    torch.onnx.export(
        module,
        tuple(map(torch.from_numpy, feeds.values())),
        file,
        input_names=list(feeds),
        output_names=[output],
        verbose=False,
        **options,
    )


def minilm_module() -> torch.nn.Module:
    """The torch module that minilm was exported from."""
    return _first_output(_pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"))


def resnet50_module() -> torch.nn.Module:
    """The torch module, from pixels to logits, that resnet50 is exported from."""
    return _first_output(_pretrained("AutoModelForImageClassification", "microsoft/resnet-50"))


def _distilgpt2() -> Any:
    return _pretrained("AutoModelForCausalLM", "distilbert/distilgpt2", use_cache=False)


def distilgpt2_module() -> torch.nn.Module:
    """The torch module, from token ids to logits, that distilgpt2 is exported from."""
    return _first_output(_distilgpt2())


def resnet50(file: Path) -> None:
    _export(resnet50_module(), inputs.picture(), "logits", file, dynamo=False, opset_version=17)


def distilgpt2(file: Path) -> None:
    _export(distilgpt2_module(), inputs.gpt2_text(), "logits", file)


def distilgpt2_kv(file: Path) -> None:
    import torch

    from benchmarks.models.wrappers import DecodeStep

    feeds = inputs.gpt2_prompt(past=5)  # The tracer would take a length of 0 or 1 to be fixed.
    input_ids, *past = map(torch.from_numpy, feeds.values())
    torch.onnx.export(
        DecodeStep(_distilgpt2()),
        (input_ids, past),
        file,
        input_names=list(feeds),
        output_names=["logits", *(f"present.{name}" for name in inputs.GPT2_CACHE)],
        dynamic_shapes=({1: "sequence"}, [{2: "past"}] * len(past)),
        verbose=False,
    )


def whisper_encoder(file: Path) -> None:
    encoder = _pretrained("WhisperModel", "openai/whisper-tiny").encoder
    _export(_first_output(encoder), inputs.spectrogram(), "last_hidden_state", file)


def dinov2(file: Path) -> None:
    model = _pretrained("AutoModel", "facebook/dinov2-small")
    _export(_first_output(model), inputs.picture(), "last_hidden_state", file)


def t5_encoder(file: Path) -> None:
    # torch 2.13 fails to export T5's fused attention, over the strides of its result.
    model = _pretrained("T5EncoderModel", "google-t5/t5-small", attn_implementation="eager")
    _export(_first_output(model), inputs.t5_text(), "last_hidden_state", file)


def wav2vec2(file: Path) -> None:
    model = _pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h")
    _export(_first_output(model), inputs.waveform(), "logits", file)


def distilbert(file: Path) -> None:
    model = _pretrained("AutoModel", "distilbert/distilbert-base-uncased")
    _export(_first_output(model), inputs.bert_text(), "last_hidden_state", file)


def mobile_network(model_type: str, file: Path, **config: Any) -> None:
    """An architecture at its published size. Its weights are random, which changes no time."""
    from benchmarks.models.zoo import Tiny

    model = Tiny(model_type, "picture", config, "AutoModelForImageClassification").build()
    _export(_first_output(model), inputs.picture(), "logits", file, dynamo=False, opset_version=17)


def llama(file: Path) -> None:
    model = _pretrained(
        "AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", use_cache=False
    )
    _export(_first_output(model.float()), inputs.short_prompt(), "logits", file)
