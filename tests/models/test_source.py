"""Real models as source, at two sizes, in a process that has neither onnx nor onnx_aa."""

import numpy as np
import pytest

import onnx_aa as aa
from benchmarks.models import MODELS, VARIANTS, relative_error
from benchmarks.models.zoo import ZOO
from tests.api.source.packages import complaints_of_ruff, run_alone, written
from tests.oracles import run_onnxruntime

pytestmark = [pytest.mark.models, pytest.mark.only("numpy", "torch", "jax")]

NAMES = ["minilm", "resnet50", "distilgpt2", "whisper_encoder", "silero", "minilm_optimized", *ZOO]
SIZES = {"text": (17,), "picture": (64, 96), "waveform": (1700,)}
USUAL = {"numpy": ["llama"], "torch": ["silero", "resnet"]}


def feeds_of(name):
    """The files of resnet50, distilgpt2 and whisper_encoder take only one size."""
    if name in ZOO:
        model = ZOO[name]
        return model, [
            model.feeds(),
            model.feeds(2, *SIZES[model.kind] if model.is_resizable else ()),
        ]
    model = (MODELS | VARIANTS)[name]
    feeds = model.feeds()
    if name.startswith("minilm"):
        return model, [feeds, {key: np.tile(x[:, :9], (3, 1)) for key, x in feeds.items()}]
    if name == "silero":
        chunk, state = np.tile(feeds["input"][:, :288], (2, 1)), np.tile(feeds["state"], (1, 2, 1))
        return model, [feeds, {"input": chunk, "state": state, "sr": np.array(8000)}]
    return model, [feeds]


def check(library, names, folder):
    calls, expected = [], []
    for name in names:
        model, all_feeds = feeds_of(name)
        order = [value.name for value in aa.Session(model.path()).get_inputs()]
        for form in [None, *[library.name] * (library.name != "numpy")]:
            package = written(model.path(), folder, form)
            calls += [(package.__name__, [feeds[key] for key in order]) for feeds in all_feeds]
            expected += [(model, run_onnxruntime(model.path(), feeds)) for feeds in all_feeds]
    for results, (model, wanted) in zip(
        run_alone(folder, library.name, calls), expected, strict=True
    ):
        errors = [relative_error(*pair) for pair in zip(results, wanted, strict=True)]
        assert max(errors) <= model.bound, model.name
    assert not complaints_of_ruff(folder)


@pytest.mark.only("numpy", "torch")
def test_a_few_models(library, tmp_path):
    check(library, USUAL[library.name], tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_every_model(library, name, tmp_path):
    check(library, [name], tmp_path)
