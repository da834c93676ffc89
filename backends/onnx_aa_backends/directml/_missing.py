"""The operations that torch-directml's wheel lacks, from those that it has.

It would run each on the CPU, with a warning. Python's `<<` and `>>` reach no namespace of ours, so
these are registered with torch, for the device's key.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import lshift, rshift
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_aa_backends.torch import _private

_KEY = "PrivateUse1"


def _amin(x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    reverse = torch.neg if x.is_floating_point() else torch.bitwise_not
    return reverse(torch.amax(reverse(x), tuple(dim), keepdim))


def _trunc(x: Tensor) -> Tensor:
    return torch.where(x < 0, x.ceil(), x.floor()) if x.is_floating_point() else x.clone()


def _signbit(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x < 0
    return x.view(torch.int32 if x.dtype is torch.float32 else torch.int16) < 0


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.reshape(-1), shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, dims, strict=True):
        x = torch.cat(x.tensor_split([-shift % max(x.shape[axis], 1)], axis)[::-1], axis)
    return x


def _cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """Each pass doubles the number of factors that an element holds."""
    y = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64), copy=True)
    size, reach = y.shape[dim] if y.ndim else 1, 1
    while reach < size:
        done, rest = y.tensor_split([reach], dim)
        y, reach = torch.cat([done, rest * y.narrow(dim, 0, size - reach)], dim), 2 * reach
    return y


def _searchsorted(
    ordered: Tensor,
    values: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Finds each place bit by bit, from the highest."""
    ordered = ordered if sorter is None else ordered.gather(-1, sorter)
    size, keys = ordered.shape[-1], values.reshape(-1) if ordered.ndim == 1 else values
    is_past = torch.gt if right or side == "right" else torch.ge
    places = torch.zeros_like(keys, dtype=torch.int64)
    for bit in reversed(range(size.bit_length())):
        further = (places + 2**bit).clamp(max=size)
        places = torch.where(is_past(ordered.gather(-1, further - 1), keys), places, further)
    return places.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


def _shift(move: Callable[[Any, Any], Any], x: Tensor, amount: Tensor | int) -> Tensor:
    """The host works out where each bit goes. A division might round, as floats do."""
    dtype = torch.result_type(x, amount)
    x, width = x.to(dtype), 8 * dtype.itemsize
    counts = torch.arange(width + 1, dtype=dtype).numpy()
    bits = np.left_shift(counts[1], counts[:-1])
    moved = move(bits[:, None], counts)
    if isinstance(amount, Tensor):
        is_outside = (amount < 0) | (amount > width)
        column = amount.masked_fill(is_outside, width).to(x).long()
        targets = [row[column.reshape(-1)].reshape(column.shape) for row in x.new_tensor(moved)]
    else:
        targets = moved[:, amount if 0 <= amount < width else width].tolist()
    y = torch.zeros_like(x)
    for bit, target in zip(bits.tolist(), targets, strict=True):
        if isinstance(target, Tensor) or target:
            y = y | ((x & bit) != 0).to(dtype) * target
    return y


SUBSTITUTES: dict[str, Callable[..., Tensor]] = {
    "amin": _amin,
    "cumprod": _cumprod,
    "roll": _roll,
    "searchsorted.Tensor": _searchsorted,
    "signbit": _signbit,
    "trunc": _trunc,
    **dict.fromkeys(
        ["__lshift__.Scalar", "__lshift__.Tensor", "bitwise_left_shift.Tensor"],
        partial(_shift, lshift),
    ),
    **dict.fromkeys(
        ["__rshift__.Scalar", "__rshift__.Tensor", "bitwise_right_shift.Tensor"],
        partial(_shift, rshift),
    ),
}


@cache
def register() -> Any:
    """They last as long as the result does."""
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for name, function in SUBSTITUTES.items():
        if not _private.has_kernel(f"aten::{name}", _KEY):
            library.impl(name, function, _KEY)
    return library
