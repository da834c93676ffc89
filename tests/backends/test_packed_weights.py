"""Layers that are large enough for torch's packed weights give what the portable ones do."""

from unittest.mock import Mock

import numpy as np
import onnx
import pytest

from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse

pytestmark = pytest.mark.only("torch")

LAYERS = {
    "linear": ("MatMul(x, w)", (2, 40, 96), (96, 96)),
    "transposed": ("Gemm<transB = 1>(x, w, b)", (80, 96), (96, 96)),
    "image": ("Conv<pads = [1, 1, 1, 1]>(x, w, b)", (2, 96, 5, 6), (96, 96, 3, 3)),
    "uneven": ("Conv<pads = [2, 0, 0, 2]>(x, w, b)", (1, 96, 5, 6), (96, 96, 3, 3)),
    "signal": ("Conv<pads = [2, 2], dilations = [2]>(x, w, b)", (1, 96, 40), (96, 96, 3)),
    "long_signal": ("Conv<pads = [2, 2], dilations = [2]>(x, w, b)", (1, 96, 200), (96, 96, 3)),
    "pointwise": ("Conv(x, w, b)", (1, 96, 80), (96, 96, 1)),
    "depthwise": ("Conv<pads = [1, 1], group = 96>(x, w, b)", (2, 96, 9), (96, 1, 3)),
    "spread": ("ConvTranspose<pads = [1, 1]>(x, w, b)", (1, 96, 40), (96, 96, 3)),
}
ENDINGS = {
    "plain": "y = Identity(t)",
    "relu": "y = Relu(t)",
    "gelu": "y = Gelu(t)",
    "tanh": 'y = Gelu<approximate = "tanh">(t)',
    "silu": "s = Sigmoid(t)\n y = Mul(t, s)",
    "residual": "s = Add(t, x)\n y = Relu(s)",
}


def build(layer, ending):
    return build_call(*LAYERS[layer], ending)


def build_call(call, shape, weight_shape, ending="plain"):
    dims = ", ".join("?" * len(shape))
    model = parse(f"g (float[{dims}] x) => (float[{dims}] y) {{ t = {call}\n {ENDINGS[ending]} }}")
    random = np.random.default_rng(0)
    for name, size in (("w", weight_shape), ("b", weight_shape[0])):
        array = random.normal(0, 0.05, size).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model, random.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("layer", LAYERS)
def test_layer_matches_onnxruntime_as_the_batch_changes(library, layer, ending):
    model, x = build(layer, ending)
    session = library.session(model)
    for feed in (x, np.concatenate([x, -x]), x[:0]):
        expected = run_onnxruntime(model, {"x": feed if len(feed) else x})[0][: len(feed)]
        assert_matches(session({"x": feed})["y"], expected, atol=1e-5)


@pytest.mark.parametrize("layer", LAYERS)
def test_relu_after_a_layer_keeps_nan(library, layer):
    model, x = build(layer, "relu")
    (y,) = library.run_model(model, {"x": np.full_like(x, np.nan)})
    assert np.isnan(y).all()


@pytest.mark.parametrize("layer", LAYERS)
def test_gradients_and_vmap_still_work_once_weights_are_packed(library, layer):
    import torch

    model, x = build(layer, "gelu")
    x = library.array(x)

    def results(session):
        def run(x):
            return session({"x": x})["y"]

        plain, leaf = run(x), x.clone().requires_grad_()
        run(leaf).sum().backward()
        return [plain, leaf.grad, torch.vmap(run)(torch.stack([x, -x]))]

    expected = [y.numpy(force=True) for y in results(library.session(model, native=False))]
    assert_matches(results(library.session(model)), expected, atol=1e-5)


@pytest.mark.parametrize("operands", ["x, w", "x, w, b"])
@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize(("channels", "taps"), [(1, 1), (1, 4), (128, 1), (128, 4)])
def test_signals_match_onnxruntime_as_their_length_changes(
    library, channels, taps, stride, operands
):
    call = f"Conv<pads = [3, 3], strides = [{stride}], dilations = [2]>({operands})"
    model, x = build_call(call, (2, channels, 150), (256, channels, taps))
    session = library.session(model)
    for length in (1, 20, 150, 21):
        feeds = {"x": x[..., :length]}
        assert_matches(session(feeds)["y"], run_onnxruntime(model, feeds)[0], atol=1e-5)


@pytest.mark.parametrize(("layer", "copies"), [("signal", 0), ("long_signal", 1)])
def test_only_a_long_signal_keeps_a_second_copy_of_its_weight(library, monkeypatch, layer, copies):
    from onnx_aa_backends.torch import onednn

    packed_once = Mock(wraps=onednn.packed_once)
    monkeypatch.setattr(onednn, "packed_once", packed_once)
    model, x = build(layer, "plain")
    library.session(model)({"x": x})
    assert packed_once.call_count == copies
