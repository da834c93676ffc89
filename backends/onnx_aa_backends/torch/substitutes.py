"""What to record in place of operations that Inductor's code for a CPU gets wrong.

Each returns NotImplemented for the calls that it leaves alone.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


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
    **{reduce.default: partial(_widened, reduce.default) for reduce in _EXTREMES},
}
