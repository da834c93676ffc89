"""What a release has stored opens in every later one. Never make these files again."""

import numpy as np
import pytest

import onnx_aa as aa
from tests.support import ROOT, assert_matches

pytestmark = pytest.mark.only("torch")

STORED = ROOT / "tests" / "stored" / "format_1"
"""The model as a module, with every parameter multiplied by 1.5."""


def pickled(torch):
    return torch.load(STORED / "module.pt", weights_only=False)


def from_state_dict(torch):
    module = aa.to_torch(STORED / "model.onnx")
    module.load_state_dict(torch.load(STORED / "state_dict.pt", weights_only=True))
    return module


@pytest.mark.parametrize("load", [pickled, from_state_dict])
def test_format_1_opens_whole(library, load, tmp_path):
    import torch

    module, x = load(torch), torch.tensor([[1.0, -2.0]])
    assert list(module.state_dict()) == list(torch.load(STORED / "state_dict.pt"))
    aa.save(STORED / "model.onnx", module, tmp_path / "saved.onnx")
    for flip, expected in ((True, [5.859375, 20.015625]), (False, [0.140625, -11.015625])):
        assert_matches(module(x, torch.tensor(flip)), [np.float32([expected])], atol=1e-4)
        saved = aa.Session(tmp_path / "saved.onnx")({"x": x, "flip": np.array(flip)})
        assert_matches(saved["y"], np.float32([expected]), atol=1e-4)


def test_a_module_with_layers_opens_whole(library, tmp_path):
    """Its model has every operator that calls a layer, and its parameters are times 1.5."""
    import torch

    folder, x = STORED.with_name("layers_1"), np.linspace(-1, 1, 80, dtype="f4").reshape(2, 2, 5, 4)
    module = torch.load(folder / "module.pt", weights_only=False)
    model = folder / "model.onnx"
    fn, params = aa.to_function(model)
    expected = fn({name: 1.5 * weight for name, weight in params.items()}, x)
    assert_matches(module(x), expected, rtol=1e-4)
    aa.save(model, module, tmp_path / "saved.onnx")
    assert_matches(aa.Session(tmp_path / "saved.onnx").run(None, {"x": x}), expected, rtol=1e-4)
