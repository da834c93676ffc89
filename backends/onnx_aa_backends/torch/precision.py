"""Keeps cuDNN from rounding float32 to TF32, which is its default, without changing any setting.

torch's own setting for matrix products, which is off by default, is how a user asks for TF32.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_innermost_proxy_mode

from onnx_aa.core.value_types import Array
from onnx_aa_backends.torch import _private

_cudnn: Any = torch.backends.cudnn


def cudnn_would_round(x: Array, kind: str) -> bool:
    """Whether a "conv" or an "rnn" on this tensor would use TF32, though nobody asked for it."""
    if not x.is_cuda or x.dtype is not torch.float32 or not _cudnn.enabled:
        return False
    return _allows_tf32(getattr(_cudnn, kind, _cudnn)) and not _allows_tf32(
        torch.backends.cuda.matmul
    )


def exact_convolution(
    x: Array,
    w: Array,
    bias: Array | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    group: int,
    *,
    transposed: bool,
) -> Array:
    """cuDNN's convolution with TF32 off for this call alone."""
    deterministic = _cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    return _private.convolution(
        x,
        w,
        bias,
        strides,
        padding,
        dilations,
        transposed,
        [0] * len(padding),
        group,
        benchmark=_cudnn.benchmark,
        deterministic=deterministic,
        cudnn_enabled=True,
        allow_tf32=False,
    )


def is_replayed(*tensors: Array | None) -> bool:
    """Whether a gradient, `vmap` or a compiler will redo the call, by the global setting."""
    if get_innermost_proxy_mode() is not None or _private.innermost_transform() is not None:
        return True
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _allows_tf32(settings: Any) -> bool:
    # Since torch 2.9, reading `allow_tf32` raises once `fp32_precision` has been set.
    precision = getattr(settings, "fp32_precision", None)
    return bool(settings.allow_tf32 if precision is None else precision == "tf32")
