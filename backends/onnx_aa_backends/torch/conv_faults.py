"""The shapes that oneDNN, which is behind torch's convolutions on a CPU, gets wrong.

These faults need the channels last, but choosing another layout is no guard: a tensor with one
channel is in both, and Inductor picks its own. So such convolutions take the portable way, on every
processor.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from operator import gt

import torch

from onnx_aa.core.symbols import (
    is_at_least,
)
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.windows import Windows

_CHANNEL_BLOCK = 16


def is_faulty(x: Array, w: Array, windows: Windows) -> bool:
    """Whether the result of a convolution, or its gradient, may be wrong."""
    if max(windows.strides) > 1 and _mishandles_strides(x, windows, w.shape[1]):
        return True
    return x.ndim > 3 and _misplaces_rows(windows, windows.counts(x.shape[2:]), w.shape[1])


def is_faulty_transposed(x: Array, w: Array, windows: Windows) -> bool:
    """The same for a transposed one, which oneDNN computes and differentiates with plain ones."""
    sides = (x.shape[2:], windows.covered(x.shape[2:]))
    return _mishandles_strides(x, windows, w.shape[1]) or any(
        _misplaces_rows(windows, counts, w.shape[1]) for counts in sides
    )


def _misplaces_rows(windows: Windows, counts: Sequence[int], channels: int) -> bool:
    """With AVX-512, several rows of a result may be computed as one long row, from stray memory.

    `init_conf` in oneDNN's jit_brgemm_conv_utils.cpp joins rows ("os blocking") if the result is
    one wide, or if the windows of one channel do not overlap. Only in a plain column are the
    joined rows sure to have no gaps between them.
    """
    if prod(counts[:-1]) == 1:
        return False
    span, stride = windows.spans[-1], windows.strides[-1]
    if counts[-1] == 1:
        return span > 1 or stride > 1 or any(windows.pads[-1])
    return channels == windows.strides[-2] == 1 < stride and span <= stride


def _mishandles_strides(x: Array, windows: Windows, channels: int) -> bool:
    if prod(windows.kernel) == 1 and not any(map(any, windows.pads)):
        # The weight's gradient overruns a buffer, or hangs (uxlfoundation/oneDNN#6035).
        return max(windows.strides) > 1 and channels < _CHANNEL_BLOCK
    # With AMX, rows that are skipped overrun a buffer of halves (uxlfoundation/oneDNN#5494).
    return any(map(gt, windows.strides[:-1], windows.kernel)) and (
        x.element_size() == 2 or torch.is_autocast_enabled("cpu")
    )


def may_miss_input(sizes: Sequence[int], windows: Windows) -> bool:
    """Whether a window could read nothing but padding, which must then be added beforehand.

    If all of them do, oneDNN ends the process with a segmentation fault (pytorch/pytorch#195394).
    """
    return any(
        pad > (taps - 1) * gap or (pad and gap > 1 and not is_at_least(size, gap))
        for size, taps, _, gap, (pad, _) in zip(sizes, *windows, strict=True)
    )
