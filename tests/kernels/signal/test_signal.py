"""Fourier transforms, windows and the mel filter bank."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import scipy.fft
from hypothesis import given
from hypothesis import strategies as st
from onnx_ir import DataType
from scipy.signal import windows

import onnx_aa as aa
from tests.oracles import runtime
from tests.support import assert_matches

SIGNALS = np.random.default_rng(0).normal(size=(2, 5, 6, 2)).astype(np.float32)
FORMS = [(0, 0, 1), (0, 0, 2), (0, 1, 1), (1, 0, 1), (1, 0, 2), (1, 1, 2)]
"""inverse, onesided, and the size of the last axis."""


def scipy_dft(x, length, axis, inverse, onesided):
    values = x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]
    name = "i" * inverse + "r" * onesided + "fft"
    y = getattr(scipy.fft, name)(values, length, axis % x.ndim)
    return np.stack([y.real, y.imag], axis=-1) if np.iscomplexobj(y) else y[..., None]


@given(
    form=st.sampled_from(FORMS),
    length=st.none() | st.integers(1, 12),
    axis=st.sampled_from([0, 1, 2, -2, -4]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_dft_agrees_with_scipy(library, form, length, axis, dtype):
    inverse, onesided, parts = form
    x = SIGNALS.astype(dtype)[..., :parts]
    y = library.run("DFT", x, length, axis, inverse=inverse, onesided=onesided)
    assert_matches(y, scipy_dft(x, length, axis, inverse, onesided), atol=1e-5)


@pytest.mark.parametrize(("inverse", "onesided", "parts"), FORMS)
@pytest.mark.parametrize("length", [None, 1, 4, 7, 12])
def test_dft_on_a_device_without_complex_numbers(inverse, onesided, parts, length):
    numpy = aa.get_backend("numpy")
    real = {t: dtype for t, dtype in numpy.dtypes.items() if "COMPLEX" not in t.name}
    x = SIGNALS[..., :parts]
    with aa.use(replace(numpy, dtypes=real)):
        y = aa.ops.DFT(x, length, 1, inverse=inverse, onesided=onesided)
    assert_matches(y, scipy_dft(x, length, 1, inverse, onesided), atol=1e-5)


@pytest.mark.x32
@pytest.mark.parametrize(("opset", "axis"), [(17, 1), (20, 2)])
def test_the_default_axis_moved_at_opset_20(library, opset, axis):
    y = library.run("DFT", SIGNALS, opset=opset)
    assert_matches(y, scipy_dft(SIGNALS, None, axis, 0, 0), atol=1e-5)


@pytest.mark.parametrize("length", [1, 2, 5, 10])
def test_the_spectrum_of_a_real_signal_is_exactly_symmetric(library, length):
    x = SIGNALS[0, 0, :, :1]
    y = library.run("DFT", x, length)
    assert_matches(y, scipy_dft(x, length, 0, 0, 0))
    np.testing.assert_array_equal(y[1:], y[:0:-1] * [1, -1])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_dft_of_halves(library, dtype):
    y = library.run("DFT", np.array([[0], [1], [2], [3]], dtype), onesided=1)
    assert_matches(y, np.array([[6, 0], [-2, 2], [-2, 0]], dtype))


@pytest.mark.parametrize(("shape", "expected"), [((0, 4, 1), (0, 3, 2)), ((2, 0, 2), (2, 3, 2))])
def test_dft_of_empty_tensors(library, shape, expected):
    y = library.run("DFT", np.zeros(shape, np.float32), 3)
    assert_matches(y, np.zeros(expected, np.float32))


@pytest.mark.parametrize(
    ("x", "arguments", "message"),
    [
        (SIGNALS[..., 0], {}, "size 1 for real"),
        (SIGNALS, {"axis": -1}, "imaginary parts"),
        (SIGNALS, {"dft_length": 0}, "positive"),
        (SIGNALS, {"onesided": 1}, "takes real"),
        (SIGNALS[..., :1], {"onesided": 1, "inverse": 1}, "takes complex"),
    ],
)
def test_dft_refuses_bad_arguments(library, x, arguments, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run("DFT", x, **arguments)


@given(
    parts=st.integers(1, 2),
    step=st.sampled_from([4, 31]),
    length=st.sampled_from([7, 30]),
    windowed=st.booleans(),
    onesided=st.integers(0, 1),
)
def test_stft_transforms_each_frame(library, parts, step, length, windowed, onesided):
    signal = SIGNALS.reshape(2, 30, 2)[..., :parts]
    window = np.linspace(0.5, 1 if windowed else 0.5, length, dtype=np.float32) * 2
    frames = np.stack([signal[:, i : i + length] for i in range(0, 31 - length, step)], axis=1)
    expected = scipy_dft(frames * window[:, None], None, 2, 0, 0)
    arguments = {"window": library.array(window)} if windowed else {"frame_length": length}
    y = library.run("STFT", signal, step, onesided=onesided, **arguments)
    assert_matches(y, expected[:, :, : length // 2 + 1] if onesided else expected, atol=1e-5)


def test_stft_takes_a_real_signal_of_rank_2(library):
    inputs = (SIGNALS[:, 0, :, 0], np.array(2), None, np.array(4))
    assert_matches(library.run("STFT", *inputs), runtime("STFT", *inputs, opset=17))


def test_stft_without_a_frame_length_has_one_frame(library):
    signal = SIGNALS[:, 0, :, :1]
    assert_matches(library.run("STFT", signal, 2), scipy_dft(signal, None, 1, 0, 1)[:, None])


@pytest.mark.parametrize(
    "inputs", [(0, None, 4), (1, None, 7), (1, None, 0), (1, np.ones(3, np.float32), 4)]
)
def test_stft_refuses_frames_that_do_not_fit(library, inputs):
    with pytest.raises(aa.InvalidArgumentError, match="Give"):
        library.run("STFT", SIGNALS[:, 0], *inputs)


@pytest.mark.parametrize(
    ("op_type", "attributes", "coefficients"),
    [
        ("HannWindow", {}, [0.5, 0.5]),
        ("BlackmanWindow", {}, [0.42, 0.5, 0.08]),
        ("HammingWindow", {"opset": 17}, [25 / 46, 21 / 46]),
        ("HammingWindow", {"opset": 29}, [0.54, 0.46]),
        ("HammingWindow", {"alpha": 0.75, "beta": 0.125}, [0.75, 0.125]),
    ],
)
@given(size=st.sampled_from([0, 2, 7, 16]), periodic=st.integers(0, 1))
def test_windows_agree_with_scipy(library, op_type, attributes, coefficients, size, periodic):
    y = library.run(op_type, size, periodic=periodic, output_datatype=DataType.DOUBLE, **attributes)
    assert_matches(y, windows.general_cosine(size, coefficients, sym=not periodic))


@pytest.mark.parametrize(
    ("size", "attributes"),
    [(1, {"periodic": 0}), (1, {}), (8, {"output_datatype": int(DataType.INT32)})],
)
def test_window_corners_agree_with_onnxruntime(library, size, attributes):
    expected = runtime("BlackmanWindow", np.array(size), opset=17, **attributes)
    assert_matches(library.run("BlackmanWindow", size, **attributes), expected)


@given(
    bands=st.integers(1, 80),
    length=st.sampled_from([16, 400, 1024]),
    edges=st.sampled_from([(0, 8000), (20, 7600), (300, 3400)]),
)
def test_mel_weights_agree_with_onnxruntime(library, bands, length, edges):
    counts = [np.array(value) for value in (bands, length, 16000)]
    inputs = (*counts, *(np.array(edge, np.float32) for edge in edges))
    expected = runtime("MelWeightMatrix", *inputs, opset=17)
    assert_matches(library.run("MelWeightMatrix", *inputs), expected)


def test_tables_refuse_bad_arguments(library):
    with pytest.raises(aa.InvalidArgumentError, match="not negative"):
        library.run("HannWindow", -1)
    with pytest.raises(aa.LimitError):
        library.run("HannWindow", 2**40)
    with pytest.raises(aa.InvalidArgumentError, match="within the spectrum"):
        library.run("MelWeightMatrix", 2, 8, 8000, 0.0, 8000.0)
