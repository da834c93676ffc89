"""The array API for torch, where array-api-compat's would be wrong, and its symbolic sizes."""

from __future__ import annotations

from functools import partial
from typing import Any

import array_api_compat.torch as compat
import torch

from onnx_aa.core.backend import Symbols
from onnx_aa.core.errors import SymbolicSizeError
from onnx_aa.core.namespaces import amended
from onnx_aa.core.run import current_run
from onnx_aa.core.value_types import Array
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch.exporting import is_exporting
from onnx_aa_backends.torch.modes import is_recording


def divide(x: Array, y: Array, /) -> Array:
    """`x / y`. On a GPU torch would multiply by the reciprocal of a Python number, and Inductor by
    that of any constant, so that 41 / 41 is less than 1. Triton's float32 division is approximate.
    """
    if not isinstance(x, torch.Tensor) or not x.is_floating_point():
        return x / y
    if x.is_cpu:
        return _quotient(x, y)
    if not isinstance(y, torch.Tensor):
        y = torch.full((), y, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
        return divide(x.to(y.dtype), y).to(x.dtype)
    if x.device.type not in ("cuda", "xpu") or not is_recording():
        return _quotient(x, y)
    dtype = torch.result_type(x, y)
    if dtype is torch.float64:  # Where this changes the divisor, the quotient is NaN anyway.
        return _quotient(x, torch.where(x.isnan(), x, y))
    return (x.double() / y.double()).to(dtype)  # Either error is then too small to show.


def _quotient(x: Array, y: Array) -> Array:
    """Inductor takes the divisor of attention's scores for a number, and fails on a tensor.

    Its patterns (`_sfdp_pattern_5` and others) do not know the overload with a rounding mode.
    """
    if x.ndim > 2 and isinstance(y, torch.Tensor) and is_recording():
        return torch.div(x, y, rounding_mode=None)
    return x / y


def arange(start: Any, /, stop: Any = None, step: Any = 1, **options: Any) -> Array:
    """array-api-compat asks whether a range is empty, and torch answers for sizes from 2 on."""
    is_symbolic = stop is None and isinstance(start, torch.SymInt)
    return (
        torch.arange(0, start, step, **options)
        if is_symbolic
        else compat.arange(start, stop, step, **options)
    )


def reshape(x: Array, /, shape: tuple[int, ...], *, copy: bool | None = None) -> Array:
    """torch would tie an export to whether one leading size divides the other in the example."""
    if type(x.numel()) is torch.SymInt and is_exporting():
        from torch.fx.experimental.symbolic_shapes import statically_known_true as is_sure

        differing = (n for n in zip(x.shape, shape, strict=False) if not is_sure(n[0] == n[1]))
        old, new = next(differing, (1, 1))
        if not is_sure(new <= 0) and not (is_sure(old % new == 0) or is_sure(new % old == 0)):
            x = x.flatten()
    return torch.reshape(x, shape) if copy is None else compat.reshape(x, shape, copy=copy)


def _extreme(reduce: Any, end: str, x: Array, /, axis: Any = None, keepdims: bool = False) -> Array:
    """`max` or `min`. torch would refuse a size of 0 that an export follows from data."""
    for each in range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]:
        if isinstance(size := x.shape[each], torch.SymInt) and not size.node.has_hint():
            sign = torch.inf if end == "max" else -torch.inf
            is_integer = not x.is_floating_point() and x.dtype is not torch.bool
            fill = (
                getattr(torch.iinfo(x.dtype), end)
                if is_integer
                else sign
                if x.is_floating_point()
                else sign > 0
            )
            x = torch.nn.functional.pad(x.movedim(each, -1), (0, 1), value=fill).movedim(-1, each)
    return reduce(x, axis=axis, keepdims=keepdims)


xp = amended(
    compat,
    arange=arange,
    divide=divide,
    reshape=reshape,
    max=partial(_extreme, compat.max, "min"),
    min=partial(_extreme, compat.min, "max"),
)


def _simplify(size: Any) -> Any:
    expression = size.node.expr
    return int(expression) if expression.is_number else size


def _is_natural(size: Any) -> bool:
    """torch itself takes every size to be 2 or more, and then runs an exported graph on 1."""
    bounds = _private.value_ranges()
    expression, known = size.node.expr, size.node.shape_env.var_to_range
    ranges = {symbol: known[symbol] for symbol in expression.free_symbols}
    from_one = {
        symbol: bounds.ValueRanges(1, r.upper) for symbol, r in ranges.items() if r.lower == 2
    }
    return bool(bounds.bound_sympy(expression, ranges | from_one).lower >= 0)


def _expect_natural(size: Any, problem: str) -> None:
    if not current_run().is_compiling:
        _private.assert_scalar(size >= 0, problem)
    elif size < 0:  # This is a guard, so a session compiles anew where it fails.
        raise SymbolicSizeError(problem)


SYMBOLS = Symbols(
    simplify=_simplify,
    is_natural=_is_natural,
    maximum=torch.sym_max,
    minimum=torch.sym_min,
    expect_natural=_expect_natural,
    to_array=lambda size, dtype, device: torch.full((), size, dtype=dtype, device=device),
)
