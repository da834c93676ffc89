"""What the rules for gradients ask of torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch

from onnx_aa.core.value_types import Array
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch._private import FakeTensor, is_forward_mode, is_jit_tracing
from onnx_aa_backends.torch.modes import is_recording, stored

Function = Callable[..., Array]

_RECORDS_DETACH = bool(torch.__version__ < "2.14")
_is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)


def straight_through(exact: Array, smooth: Array) -> Array:
    return detach(exact) + (smooth - detach(smooth)).nan_to_num(0, 0, 0)


def may_differentiate(x: Array) -> bool:
    if is_forward_mode():
        return True
    return torch.is_grad_enabled() and _requires_grad(x) and not _is_only_exported()


def _is_only_exported() -> bool:
    """Whether this call goes into a program that holds no gradient, though weights require one."""
    is_exported = _is_exporting() or is_jit_tracing()
    return is_exported and _private.innermost_transform() is None


def _is_forward_mode_nested() -> bool:
    """There, torch takes the outer derivative of a Function's `jvp` for 0."""
    return _private.count_jvp_levels() > 1


def differentiate_as(surrogate: Function, y: Array, arrays: Sequence[Array]) -> Array:
    y = detach(y)
    smooth = surrogate(y, *arrays).to(y.dtype)
    # Subtracting a zero keeps the sign of another.
    return torch.where(smooth.isfinite(), y - (detach(smooth) - smooth), smooth)


def guard_gradient(
    is_traced: Callable[[Array], bool],
    function: Function,
    arrays: Sequence[Array],
    is_steep: Function | None,
) -> Array:
    y = function(*arrays)
    if not may_differentiate(y):
        return y
    steep = None if is_steep is None else is_steep(*arrays)
    # Where looking stalls no device, it is far quicker than guarding what needs no guard.
    may_look = y.is_cpu and not is_traced(y)
    if may_look and y.detach().sum().isfinite() and (steep is None or not steep.any()):
        return y
    is_finite = y.isfinite()
    is_smooth = is_finite if steep is None else is_finite & ~steep
    if isinstance(y, FakeTensor) or is_recording() or _is_forward_mode_nested():
        return _recordable(function, arrays, is_finite, is_smooth)
    return _Guarded.apply(function, is_finite, is_smooth, *arrays)  # type: ignore[no-untyped-call]


class _Guarded(torch.autograd.Function):
    """Its backward pass sees which results are used: those whose gradient is not 0."""

    generate_vmap_rule = True

    @staticmethod
    def forward(function: Function, is_finite: Array, is_smooth: Array, *arrays: Array) -> Array:
        return function(*arrays)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
        ctx.function, *tensors = inputs
        ctx.dtype = output.dtype
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Array) -> tuple[Array | None, ...]:
        is_finite, is_smooth, *arrays = ctx.saved_tensors
        passes = torch.where(is_finite, is_smooth, gradient != 0)
        varied = [index for index, needed in enumerate(ctx.needs_input_grad[3:]) if needed]
        y, pull = _pullback(ctx.function, arrays, varied, passes)
        (found,) = pull(gradient.to(y.dtype))
        return None, None, None, *map(found.get, range(len(arrays)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Array | None) -> Array:
        is_finite, is_smooth, *arrays = ctx.saved_tensors
        moves = {i: t for i, t in enumerate(tangents[3:]) if arrays[i].is_floating_point()}
        total = torch.zeros_like(is_finite, dtype=ctx.dtype)
        for index, move in moves.items():
            passes = torch.where(is_finite, is_smooth, move != 0)
            # Forward mode does not nest, but it is the transpose of the backward pass.
            y, pull = _pullback(ctx.function, arrays, [index], passes)
            _, push = torch.func.vjp(pull, torch.ones_like(y))[:2]
            total = total + torch.where(passes, push(({index: move},))[0], 0)
        return total


def _pullback(
    function: Function, arrays: Sequence[Array], varied: Sequence[int], passes: Array
) -> Any:
    def masked(given: dict[int, Array]) -> Array:
        inputs = (
            _mask_gradient(passes, given[i]) if i in given else x for i, x in enumerate(arrays)
        )
        return function(*inputs)

    return torch.func.vjp(masked, {index: arrays[index] for index in varied})


def _recordable(
    function: Function, arrays: Sequence[Array], is_finite: Array, is_smooth: Array
) -> Array:
    """For a graph that is differentiated later, and wherever else torch ignores rules of ours.

    A result that is not finite gets a slope so large that any gradient but 0 overflows.
    """
    varied = [x.is_floating_point() and may_differentiate(x) for x in arrays]
    y = function(
        *(_mask_gradient(is_smooth, x) if v else x for x, v in zip(arrays, varied, strict=True))
    )
    y = _mask_gradient(is_smooth, y)
    wide = torch.promote_types(y.dtype, torch.float32)
    total = y
    for x in compress(arrays, varied):
        # This is 0 or, where `x` is not finite, such that adding it leaves the result as it is.
        move = (x - detach(x).nan_to_num(0, 0, 0)).to(wide)
        huge = torch.where(x.signbit() == y.signbit(), 1, -1).to(wide) * torch.finfo(wide).max
        total = total + (move * huge * huge * huge).sum_to_size(y.shape).to(y.dtype)
    return stored(torch.where(is_finite, y, total))


def _mask_gradient(passes: Array, x: Array) -> Array:
    return torch.where(passes, x, detach(x))


def detach(x: Array) -> Array:
    """From torch 2.14 on, `make_fx` records `detach` as an alias. No gradient passes integers."""
    if _RECORDS_DETACH or not (x.is_floating_point() and is_recording()):
        return x.detach()
    return x.view(getattr(torch, f"int{8 * x.element_size()}")).view(x.dtype)


def _requires_grad(x: torch.Tensor) -> bool:
    while not x.requires_grad and _private.is_wrapped(x):
        x = _private.unwrap_once(x)
    return x.requires_grad


def needs_gradient(x: torch.Tensor) -> bool:
    """Whether autograd follows the tensor, in reverse or in forward mode."""
    if x.requires_grad and torch.is_grad_enabled():
        return True
    return torch.autograd.forward_ad.unpack_dual(x).tangent is not None  # type: ignore[no-untyped-call]
