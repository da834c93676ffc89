"""`torch.autocast`, which mixes float types that a schema would refuse."""

import numpy as np
import pytest

import onnx_aa as aa
from onnx_aa import ops
from tests.api.training.models import DIGITS, IMAGES, LINEAR, B, W, X
from tests.oracles import run_onnxruntime
from tests.support import assert_matches

pytestmark = pytest.mark.only("torch")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_products_run_in_halves_and_weights_stay_float32(torch, backend, name):
    module = aa.to_torch(DIGITS, native=backend.native)
    with torch.autocast("cpu", getattr(torch, name)):
        (y,) = module(torch.from_numpy(IMAGES))
    y[:, 0].sum().backward()
    (expected,) = run_onnxruntime(DIGITS, {"images": IMAGES})
    assert_matches(y, expected, atol=2e-2)
    assert not np.allclose(aa.to_numpy(y), expected, rtol=1e-4, atol=0)
    assert all(
        p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in module.parameters()
    )


def test_halves_from_other_layers_are_taken_only_under_autocast(torch):
    module, half, b = aa.to_torch(LINEAR), torch.from_numpy(X).bfloat16(), torch.from_numpy(B)
    with torch.autocast("cpu"):
        assert_matches(module(half), (X @ W + B,))
        assert_matches(ops.Add(half, b), X + B)
    with pytest.raises(aa.InvalidArgumentError, match="model declares"):
        module(half)
    with pytest.raises(aa.InvalidArgumentError, match="same type"):
        ops.Add(half, b)


def test_a_model_in_the_other_half_type_keeps_it(torch, backend):
    x = np.ones((1, 1, 2, 2), np.float16)
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches(backend.run("Attention", x, x, x, None, x, x, outputs=3)[0], x)


def test_integer_products_and_transforms_stay_exact(torch, backend):
    a = np.random.default_rng(0).integers(0, 256, (8, 8), dtype=np.uint8)
    signal = a.astype(np.float32).reshape(1, 64, 1)
    with torch.autocast("cpu"):
        quantized = backend.run("MatMulInteger", a, a)
        whole = backend.run("MatMul", a.astype(np.int32), a.astype(np.int32))
        spectrum = backend.run("DFT", signal)
    assert_matches([quantized, whole], [a.astype(np.int32) @ a] * 2)
    assert_matches(spectrum[0, :, 0], np.fft.fft(signal[0, :, 0]).real, atol=1e-2)
