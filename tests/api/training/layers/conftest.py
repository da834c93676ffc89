import pytest

import onnx_aa as aa
from tests.oracles import run_onnxruntime
from tests.support import assert_matches


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def check_saved(tmp_path):
    """Saves a module, and requires onnxruntime to agree with it."""

    def check(model, module, **feeds):
        aa.save(model, module, path := tmp_path / "saved.onnx")
        expected = run_onnxruntime(path, aa.to_numpy(feeds))
        assert_matches(module(**feeds), expected, rtol=1e-4, atol=1e-4)
        return path

    return check


@pytest.fixture
def disturb(torch):
    """Changes every weight, each in its own way, as training would."""

    @torch.no_grad()
    def change(module):
        for weight in module.parameters():
            weight += 0.1 * torch.randn_like(weight)
        return module

    return change
