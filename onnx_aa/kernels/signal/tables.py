"""Window functions and the mel filter bank, which depend on host parameters alone."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels._kernel import kernel, type_from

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
