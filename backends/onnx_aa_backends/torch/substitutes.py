"""What to record in place of operations that Inductor's code for a CPU gets wrong.

Each returns NotImplemented for the calls that it leaves alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import log, prod
from typing import Any

import torch
from torch import Tensor

from onnx_aa.core.symbols import (
    is_at_least,
)

aten = torch.ops.aten

_LARGE = 2.0**28
"""From here on, x² ± 1 rounds to x² even in float64."""


def _remainder(a: Tensor, b: Tensor) -> Any:
    """Inductor takes `a - floor(a / b) * b`, which is far off once the quotient is large."""
    if not a.is_floating_point():
        return NotImplemented
    rest = torch.fmod(a, b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _expm1(x: Tensor) -> Tensor:
    """Inductor subtracts 1 from the exponential, which leaves nothing of a small argument."""
    return torch.tanh(x / 2) * (torch.exp(x) + 1)


def _atanh(x: Tensor) -> Tensor:
    """Likewise, Inductor's loses a small argument."""
    return (torch.log1p(x) - torch.log1p(-x)) / 2


def _acosh(x: Tensor) -> Tensor:
    """Inductor's overflows where the square of its argument does."""
    near = torch.log1p(x - 1 + torch.sqrt(x - 1) * torch.sqrt(x + 1))
    return torch.where(x > _LARGE, torch.log(x) + log(2), near)


def drifts(x: Tensor, axes: Sequence[int]) -> bool:
    """Whether adding term by term, in each lane of a vector, may lose over 2e-6 of a sum."""
    is_row = sorted(axis % x.ndim for axis in axes) == list(range(x.ndim - len(axes), x.ndim))
    most = 2**12 if is_row and x.stride(-1) == 1 else 2**8
    return not is_at_least(most, prod(x.shape[axis] for axis in axes))


def _in_float64(
    reduce: Callable[..., Tensor],
    x: Tensor,
    axes: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    """Inductor adds thousands of terms one after another."""
    is_single = x.dtype is torch.float32 and dtype in (None, torch.float32)
    if not (x.is_cpu and is_single and x.ndim and drifts(x, axes or range(x.ndim))):
        return NotImplemented
    return reduce(x.double(), axes, keepdim).float()


def _widened(reduce: Callable[..., Tensor], x: Tensor, *arguments: Any, **options: Any) -> Any:
    """Over bytes, Inductor also takes in the lanes of a vector that it has not filled."""
    if x.dtype not in (torch.int8, torch.uint8):
        return NotImplemented
    y = reduce(x.to(torch.int32), *arguments, **options)
    return y.to(x.dtype) if y.dtype is torch.int32 else y  # Indices are int64.


_EXTREMES = (aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.argmin)

SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    aten.remainder.Tensor: _remainder,
    aten.expm1.default: _expm1,
    aten.atanh.default: _atanh,
    aten.acosh.default: _acosh,
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), partial(_in_float64, torch.sum)),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), partial(_in_float64, torch.mean)),
    **{reduce.default: partial(_widened, reduce.default) for reduce in _EXTREMES},
}
