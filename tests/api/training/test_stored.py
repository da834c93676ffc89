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
