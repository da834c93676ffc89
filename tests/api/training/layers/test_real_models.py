"""Real models come back with the layers and names of their torch modules."""

import pytest

import onnx_aa as aa
from benchmarks.models import MODELS, relative_error, sources
from tests.oracles import run_onnxruntime

pytestmark = [pytest.mark.models, pytest.mark.only("torch")]


@pytest.mark.parametrize(
    ("name", "absent"),
    [("minilm", "pooler"), ("resnet50", "normalization"), ("distilgpt2", "nothing")],
)
def test_it_has_the_originals_names_and_is_saved(torch, name, absent, tmp_path):
    model, original = MODELS[name], getattr(sources, f"{name}_module")()
    module = aa.to_torch(model.path(), layers=True)

    def names(module):
        # Folding a normalisation gives its convolution a bias.
        keys = (key.removeprefix("model.") for key, _ in module.named_parameters())
        return {key for key in keys if absent not in key and "convolution.bias" not in key}

    assert names(module) == names(original)
    with torch.no_grad():
        for weight in module.parameters():
            weight *= 1.01
        aa.save(model.path(), module, tmp_path / "saved.onnx")
        (y,) = module(**model.feeds())
    (expected,) = run_onnxruntime(tmp_path / "saved.onnx", model.feeds())
    assert relative_error(y, expected) < model.bound
