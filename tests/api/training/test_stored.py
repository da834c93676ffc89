"""What a release has stored opens in every later one. Never make these files again."""

import pickle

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


FORMAT_2 = STORED.with_name("format_2")
"""Its release trained an exponent and a bound, made one layer of two equal matrices, and two
parameters of a matrix that is read both ways and of a shared bias. Every one has been changed."""


def check_format_2(found, name, params, tmp_path):
    with np.load(FORMAT_2 / "results.npz") as results:
        x, expected = results["x"], [results[name]]
    assert_matches(found(x), expected, rtol=1e-4)
    aa.save(FORMAT_2 / "model.onnx", params, tmp_path / "saved.onnx")
    fn, saved = aa.to_function(tmp_path / "saved.onnx")
    assert_matches(fn(saved, x, training=False), expected, rtol=1e-4)


@pytest.mark.parametrize("form", ["pickle", "state_dict", "plain dict"])
@pytest.mark.parametrize("name", ["module", "layers"])
def test_a_module_of_format_2_opens_whole(library, name, form, tmp_path):
    import torch

    module = torch.load(FORMAT_2 / f"{name}.pt", weights_only=False)
    if form != "pickle":
        module = aa.to_torch(FORMAT_2 / "model.onnx", layers=name == "layers")
        state = torch.load(FORMAT_2 / f"{name}_state_dict.pt", weights_only=True)
        module.load_state_dict(state if form == "state_dict" else dict(state))
    check_format_2(module.eval(), name, module, tmp_path)


@pytest.mark.parametrize("is_pickled", [True, False])
def test_a_function_of_format_2_takes_its_parameters(library, is_pickled, tmp_path):
    fn, _ = aa.to_function(FORMAT_2 / "model.onnx")
    if is_pickled:
        fn = pickle.loads((FORMAT_2 / "function.pickle").read_bytes())
    with np.load(FORMAT_2 / "params.npz") as stored:
        params = dict(stored)
    check_format_2(lambda x: fn(params, x, training=False), "function", params, tmp_path)
