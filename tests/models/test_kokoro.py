"""Kokoro takes the atan2 of spectra with bins that are exactly zero."""

import numpy as np
import pytest

import onnx_aa as aa
from benchmarks.models import KOKORO
from tests.oracles import run_onnxruntime

pytestmark = [pytest.mark.models, pytest.mark.full, pytest.mark.x32]


def check(results):
    (audio,), (expected,) = aa.to_numpy(results), run_onnxruntime(KOKORO.path(), KOKORO.feeds())
    assert audio.shape == expected.shape
    assert np.isfinite(audio).all()
    assert audio.std() > 0.1


@pytest.mark.only("numpy", "torch", "jax")
@pytest.mark.parametrize("optimize", [True, False])
def test_the_audio_is_finite_and_as_long_as_onnxruntimes(library, optimize):
    check(library.run_model(KOKORO.path(), KOKORO.feeds(), optimize=optimize))


@pytest.mark.only("torch")
def test_a_module_gives_such_audio_too():
    import torch

    with torch.no_grad():
        check(aa.to_torch(KOKORO.path())(*map(torch.from_numpy, KOKORO.feeds().values())))
