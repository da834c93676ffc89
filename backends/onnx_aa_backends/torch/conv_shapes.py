"""The kinds of convolution that may go to oneDNN, which is behind torch's own on a CPU.

On unusual shapes oneDNN returns wrong numbers or corrupts the heap. Its faults need the channels
last, but choosing another layout is no guard: a tensor with one channel is in both, and Inductor
picks its own. So every shape that is not listed here takes the portable way, on every processor.
Before you list another kind, run `python -m tests.backends.conv_sweep`.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from onnx_aa.core.context import Context
from onnx_aa.core.symbols import is_at_least, is_symbol, is_zero
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.windows import Windows

CONVS = {3: torch.conv1d, 4: torch.conv2d, 5: torch.conv3d}
CONV_TRANSPOSES = {3: torch.conv_transpose1d, 4: torch.conv_transpose2d, 5: torch.conv_transpose3d}
_CHANNEL_BLOCK = 16


def is_sound(x: Array, w: Array, windows: Windows, *, transposed: bool = False) -> bool:
    """Whether torch computes a convolution and its gradients rightly.

    A transposed convolution is the gradient of a plain one, and is judged as that one.
    """
    if not x.is_cpu or (windows.is_pointwise and max(windows.dilations) == 1):
        return True
    if transposed:
        sizes, counts = windows.covered(x.shape[2:]), x.shape[2:]
        if may_miss_input(sizes, windows) or not _has_whole_rows(windows, sizes):
            return False
    else:
        sizes, counts = x.shape[2:], windows.counts(x.shape[2:])
    channels = w.shape[1]
    if x.element_size() == 2 or torch.is_autocast_enabled("cpu"):
        is_listed = _is_sliding(windows, channels) and _suits_halves(windows, sizes)
    else:
        is_listed = _is_sliding(windows, channels) or _is_shortcut(windows, channels)
    return is_listed and _has_whole_rows(windows, counts)


def _is_sliding(windows: Windows, channels: int) -> bool:
    """Whether the windows skip no element, and no axis is both strided and dilated.

    Along the rows of a one-channel image they must overlap, or oneDNN takes them for channels.
    """
    axes = zip(windows.kernel, windows.strides, windows.dilations, strict=True)
    if not all(stride == 1 or (stride <= taps and gap == 1) for taps, stride, gap in axes):
        return False
    is_grey_image = channels == 1 and len(windows.kernel) > 1
    return not is_grey_image or windows.strides[-1] < max(windows.kernel[-1], 2)


def _is_shortcut(windows: Windows, channels: int) -> bool:
    """Whether it is ResNet's projection: one tap, at a stride of 2.

    With fewer channels the weight's gradient overruns a buffer (uxlfoundation/oneDNN#6035), and
    with AMX so does the result in halves (uxlfoundation/oneDNN#5494).
    """
    is_unpadded = all(is_zero(pad) for pair in windows.pads for pad in pair)
    is_halving = {*windows.kernel, *windows.dilations} == {1} and set(windows.strides) == {2}
    return is_halving and is_unpadded and channels >= _CHANNEL_BLOCK


def _has_whole_rows(windows: Windows, counts: Sequence[int]) -> bool:
    """Whether a result is one row, is more than one wide, or is a plain column.

    `init_conf` in oneDNN's jit_brgemm_conv_utils.cpp joins rows that are one wide ("os blocking"),
    and reads stray memory where there are gaps between them.
    """
    if prod(counts[:-1]) == 1 or counts[-1] != 1:
        return True
    return windows.along(len(counts) - 1).is_pointwise


def _suits_halves(windows: Windows, sizes: Sequence[int]) -> bool:
    """Whether a window fits in the input, and is not dilated.

    Other gradients are wrong in bfloat16, and for a volume other results too.
    """
    fits = all(
        is_at_least(size, span) or (is_symbol(size) and len(sizes) < 3)
        for size, span in zip(sizes, windows.spans, strict=True)
    )
    return fits and max(windows.dilations) == 1


def may_miss_input(sizes: Sequence[int], windows: Windows) -> bool:
    """Whether a window could read nothing but padding, which must then be added beforehand.

    If all of them do, oneDNN ends the process with a segmentation fault (pytorch/pytorch#195394).
    """
    return any(
        is_at_least(pad, (taps - 1) * gap + 1)
        or (gap > 1 and not is_zero(pad) and not is_at_least(size, gap))
        for size, taps, _, gap, (pad, _) in zip(sizes, *windows, strict=True)
    )


class SoundConvolutions(TorchFunctionMode):
    """Holds torch's own layers to the same rule, by handing other shapes to the primitives."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_transposed = function in CONV_TRANSPOSES.values()
        is_layers_call = len(args) == 7 + is_transposed and not kwargs
        if is_layers_call and (is_transposed or function in CONVS.values()):
            y = self._transpose(*args) if is_transposed else self._convolve(*args)
            if y is not None:
                return y
        return function(*args, **(kwargs or {}))

    def _convolve(self, x: Array, w: Array, bias: Array, *options: Any) -> Array | None:
        strides, padding, dilations, group = options
        windows = Windows(w.shape[2:], strides, dilations, ())
        if isinstance(padding, str):
            totals = [span - 1 if padding == "same" else 0 for span in windows.spans]
        else:
            totals = [2 * pad for pad in padding]
        windows = windows._replace(pads=[(total // 2, total - total // 2) for total in totals])
        if not x.is_cpu or x.ndim != w.ndim or 0 in windows.counts(x.shape[2:]):
            return None  # torch names what is wrong with a shape.
        if is_sound(x, w, windows) and not may_miss_input(x.shape[2:], windows):
            return None
        return self._ctx.primitives.conv(x, w, bias, group=group, **windows.placement)

    def _transpose(self, x: Array, w: Array, bias: Array, *options: Any) -> Array | None:
        strides, padding, extras, group, dilations = options
        pads = [(pad, pad - extra) for pad, extra in zip(padding, extras, strict=True)]
        windows = Windows(w.shape[2:], strides, dilations, pads)
        if x.ndim != w.ndim or is_sound(x, w, windows, transposed=True):
            return None
        return self._ctx.primitives.conv_transpose(x, w, bias, group=group, **windows.placement)
