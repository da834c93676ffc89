"""Keeps NaN out of gradients. See `Context.guard_gradient`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from onnx_aa.value_types import Array


def guard_gradient(
    is_traced: Callable[[Array], bool],
    function: Callable[..., Array],
    arrays: Sequence[Array],
    is_steep: Callable[..., Array] | None,
) -> Array:
    y = function(*arrays)
    if not _needs_gradient(y):
        return y
    steep = None if is_steep is None else is_steep(*arrays)
    # Where looking stalls no device, it is far quicker than guarding what needs no guard.
    may_look = y.is_cpu and not is_traced(y)
    if may_look and y.detach().sum().isfinite() and (steep is None or not steep.any()):
        return y
    passes = y.isfinite() if steep is None else y.isfinite() & ~steep
    gates = (torch.where(passes, x, x.detach()) if _needs_gradient(x) else x for x in arrays)
    return function(*gates)


def _needs_gradient(x: torch.Tensor) -> bool:
    functorch = torch._C._functorch
    while not x.requires_grad and functorch.is_functorch_wrapped_tensor(x):
        x = functorch.get_unwrapped(x)
    return x.requires_grad
