"""Fourier transforms, window functions and the mel filter bank."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import as_numbers, expect_at_least, is_at_least, larger, smaller
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels._checks import check_shape, move_axis, normalize_axis
from onnx_aa.kernels._indices import positions_along
from onnx_aa.kernels._kernel import kernel, type_from


@kernel("DFT", since=17)
def dft(
    ctx: Context,
    input: Array,
    dft_length: int | None = None,
    axis: int = -2,  # Opset 17's schema gives 1 instead.
    inverse: bool = False,
    onesided: bool = False,
) -> Array:
    """y[k] = sum over n of x[n] * exp(-2πi * k * n / N) along `axis`, where N = `dft_length`.

    The signal is cut or padded with zeros to N. `inverse` turns the exponent's sign, and divides by
    N. `onesided` keeps the first N // 2 + 1 bins of a real signal's spectrum, or with `inverse`,
    makes the real signal from them.

    The last axis holds the real part, and the imaginary part if it has size 2.
    """
    if input.ndim < 2 or input.shape[-1] not in (1, 2):
        raise InvalidArgumentError(
            f'"input" has the shape {list(input.shape)}. After the signal\'s axes, add one of size '
            "1 for real values or 2 for complex ones."
        )
    if normalize_axis(axis, input.ndim) == input.ndim - 1:
        raise InvalidArgumentError(
            f"axis {axis} holds the real and imaginary parts. Choose one of the axes before it."
        )
    if onesided and input.shape[-1] != (2 if inverse else 1):
        direction, kind = ("inverse", "complex") if inverse else ("forward", "real")
        raise InvalidArgumentError(
            f'a one-sided {direction} transform takes {kind} values, but "input" has the shape '
            f"{list(input.shape)}. Give it {kind} values, or set onesided=0."
        )
    axis %= input.ndim
    if dft_length is None:
        dft_length = 2 * (input.shape[axis] - 1) if inverse and onesided else input.shape[axis]
    if is_at_least(0, dft_length):
        raise InvalidArgumentError(
            f'a transform of length {dft_length} is not defined. Give a positive "dft_length".'
        )
    return ctx.primitives.fourier_transform(input, axis, dft_length, inverse, onesided)


@kernel("STFT", since=17)
def stft(
    ctx: Context,
    signal: Array,
    frame_step: int,
    window: Array | None = None,
    frame_length: int | None = None,
    onesided: bool = True,
) -> Array:
    """y[b, f] = DFT(window * signal[b, f * frame_step : f * frame_step + frame_length]).

    Only whole frames count. `onesided` keeps the first frame_length // 2 + 1 bins. The last axis
    holds the real and imaginary parts.
    """
    xp = ctx.xp
    if signal.ndim == 2:  # torch exports real signals without the last axis.
        signal = signal[..., None]
    check_shape("signal", signal, ["batch", "length", 1], ["batch", "length", 2])
    check_shape("window", window, ["frame_length" if frame_length is None else frame_length])
    _, length, parts = signal.shape
    if frame_length is None:
        frame_length = length if window is None else window.shape[0]
    if is_at_least(0, smaller(frame_step, frame_length)) or is_at_least(frame_length, length + 1):
        raise InvalidArgumentError(
            f"cannot cut frames of {frame_length} samples, {frame_step} apart, from a signal of "
            f"{length}. Give a positive step, and a frame length from 1 to the signal's."
        )

    expect_at_least(length, frame_length, "the signal is shorter than a frame.")
    count = larger((length - frame_length) // frame_step + 1, 1)
    starts = positions_along(ctx, count, 0, 2) * smaller(frame_step, length)
    indices = xp.broadcast_to(starts, (count, frame_length)) + positions_along(
        ctx, frame_length, 1, 2
    )
    frames = ctx.primitives.take(signal, indices, axis=1)
    if window is not None:
        frames = frames * xp.reshape(window, (-1, 1))
    # One side is the default, even for the complex signals that have two different ones.
    spectra = ctx.primitives.fourier_transform(
        frames, 2, frame_length, False, onesided and parts == 1
    )
    return spectra[:, :, : frame_length // 2 + 1, :] if onesided and parts == 2 else spectra


@primitive
def fourier_transform(
    ctx: Context, x: Array, axis: int, length: int, inverse: bool, onesided: bool
) -> Array:
    """The DFT of `length` points along an axis, with real and imaginary parts on the last."""
    xp, (length,) = ctx.xp, as_numbers([length], "for the length of a transform")
    if 0 in x.shape:
        shape = transformed_shape(x, axis, length, inverse, onesided)
        return xp.zeros(shape, dtype=x.dtype, device=ctx.device)
    complex_type = DataType.COMPLEX64 if x.dtype == xp.float32 else DataType.COMPLEX128
    if not ctx.has(complex_type):
        return _by_matrices(ctx, x, axis, length, inverse, onesided)

    if x.shape[-1] == 1 and not inverse:
        y = xp.fft.rfft(x[..., 0], n=length, axis=axis)
        if not onesided:  # Mirroring halves the work, and keeps the spectrum exactly symmetric.
            inner = y[(*[slice(None)] * axis, slice(1, (length + 1) // 2), ...)]
            y = xp.concat([y, xp.conj(xp.flip(inner, axis=axis))], axis=axis)
    else:
        values = xp.astype(x[..., 0], ctx.dtype(complex_type))
        if x.shape[-1] == 2:
            values = values + 1j * x[..., 1]
        if onesided:
            return xp.fft.irfft(values, n=length, axis=axis)[..., None]
        y = (xp.fft.ifft if inverse else xp.fft.fft)(values, n=length, axis=axis)
    return xp.stack([xp.real(y), xp.imag(y)], axis=-1)


def transformed_shape(
    x: Array, axis: int, length: int, inverse: bool, onesided: bool
) -> tuple[int, ...]:
    bins = length // 2 + 1 if onesided and not inverse else length
    return (*x.shape[:axis], bins, *x.shape[axis + 1 : -1], 1 if onesided and inverse else 2)


def _by_matrices(
    ctx: Context, x: Array, axis: int, length: int, inverse: bool, onesided: bool
) -> Array:
    """The transform as a product of real matrices, for a device without complex numbers."""
    xp, parts, half = ctx.xp, x.shape[-1], length // 2 + 1
    used = min(x.shape[axis], half if onesided and inverse else length)
    bins = half if onesided and not inverse else length
    matrix = ctx.primitives.fourier_matrix(used, parts, bins, length, inverse, onesided)
    signals = move_axis(xp, x, axis, -2)[..., :used, :]
    y = ctx.primitives.matmul(xp.reshape(signals, (-1, used * parts)), ctx.asarray(matrix, x.dtype))
    shape = (*signals.shape[:-2], bins, 1 if onesided and inverse else 2)
    return move_axis(xp, xp.reshape(y, shape), -2, axis)


@primitive
def fourier_matrix(
    ctx: Context, used: int, parts: int, bins: int, length: int, inverse: bool, onesided: bool
) -> HostArray:
    """The real matrix from the parts of the first `used` samples to those of each bin."""
    turns = np.outer(np.arange(used), np.arange(bins)) % length / length
    waves = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    if onesided and inverse:
        waves[1 : (length + 1) // 2] *= 2  # These bins stand for their mirror images too.
    by_part = np.stack([waves, 1j * waves][:parts], axis=1)
    results = [by_part.real] if onesided and inverse else [by_part.real, by_part.imag]
    return np.stack(results, axis=-1).reshape(used * parts, -1)


_NAMED_TYPE = type_from("output_datatype", DataType.FLOAT)


@kernel("HannWindow", since=17, output_types=_NAMED_TYPE)
def hann_window(ctx: Context, size: int, periodic: bool, output_datatype: DataType) -> Array:
    """w[n] = 0.5 - 0.5 cos(2πn / N).

    N is `size` if `periodic`, and else size - 1.
    """
    return _cosine_sum(ctx, [0.5, -0.5], size, periodic, output_datatype)


@kernel("HammingWindow", since=17, output_types=_NAMED_TYPE)
def hamming_window(
    ctx: Context,
    size: int,
    periodic: bool,
    output_datatype: DataType,
    alpha: float = 25 / 46,  # Until opset 29, whose schema gives 0.54 and 0.46.
    beta: float = 21 / 46,
) -> Array:
    """w[n] = alpha - beta cos(2πn / N).

    N is `size` if `periodic`, and else size - 1.
    """
    return _cosine_sum(ctx, [alpha, -beta], size, periodic, output_datatype)


@kernel("BlackmanWindow", since=17, output_types=_NAMED_TYPE)
def blackman_window(ctx: Context, size: int, periodic: bool, output_datatype: DataType) -> Array:
    """w[n] = 0.42 - 0.5 cos(2πn / N) + 0.08 cos(4πn / N).

    N is `size` if `periodic`, and else size - 1.
    """
    return _cosine_sum(ctx, [0.42, -0.5, 0.08], size, periodic, output_datatype)


def _cosine_sum(
    ctx: Context, coefficients: Sequence[float], size: int, periodic: bool, type_: DataType
) -> Array:
    if size < 0:
        raise InvalidArgumentError(f'"size" is {size}. Give a size that is not negative.')
    with np.errstate(invalid="ignore"):  # A symmetric window of one element is 0 / 0.
        angles = 2 * np.pi * np.arange(size) / (size if periodic else size - 1)
    window = np.sum([c * np.cos(k * angles) for k, c in enumerate(coefficients)], axis=0)
    return _as_type(ctx, window, type_)


@kernel("MelWeightMatrix", since=17, output_types=_NAMED_TYPE)
def mel_weight_matrix(
    ctx: Context,
    num_mel_bins: int,
    dft_length: int,
    sample_rate: int,
    lower_edge_hertz: float,
    upper_edge_hertz: float,
    output_datatype: DataType,
) -> Array:
    """The matrix from a one-sided spectrum's bins to triangular bands on the mel scale.

    The edges are evenly spaced in mel(f) = 2595 log10(1 + f / 700). Band j rises from 0 at edge j
    to 1 at edge j + 1, and falls to 0 at edge j + 2.
    """
    if num_mel_bins < 0 or dft_length < 1 or sample_rate < 1:
        raise InvalidArgumentError(
            f"cannot make {num_mel_bins} bands for a transform of length {dft_length} at a sample "
            f"rate of {sample_rate}. Give positive numbers."
        )
    bins = dft_length // 2 + 1
    if not 0 <= lower_edge_hertz <= upper_edge_hertz <= bins * sample_rate / (dft_length + 1):
        raise InvalidArgumentError(
            f"the bands run from {lower_edge_hertz} to {upper_edge_hertz} Hz, which is no range "
            f"within the spectrum. Give rising edges from 0 to {sample_rate / 2:g} Hz."
        )

    # Even steps on the mel scale multiply 700 + f by a constant. As in onnxruntime, the last edge
    # falls one step short of the top, and every edge snaps down to a bin.
    shifted = np.geomspace(
        700 + lower_edge_hertz, 700 + upper_edge_hertz, num_mel_bins + 2, endpoint=False
    )
    edges = np.maximum((shifted - 700) * (dft_length + 1) // sample_rate, 0)
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    offsets = np.arange(bins)[:, None] - peak
    widths = np.maximum(np.where(offsets < 0, peak - left, right - peak), 1)
    return _as_type(ctx, np.maximum(1 - np.abs(offsets) / widths, 0), output_datatype)


def _as_type(ctx: Context, table: HostArray, type_: DataType) -> Array:
    if type_.is_integer():  # Through float32, so that a peak of 1 - 1e-16 does not truncate to 0.
        table = np.nan_to_num(table).astype(np.float32).astype(np.int64)
    return ctx.asarray(table, ctx.dtype(type_))
