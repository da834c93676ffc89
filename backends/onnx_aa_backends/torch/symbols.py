"""`torch.SymInt`, the size of a dynamic axis under `torch.export` and `torch.compile`."""

from __future__ import annotations

from typing import Any

import torch

from onnx_aa.core.backend import Symbols
from onnx_aa.core.errors import SymbolicSizeError
from onnx_aa.core.run import current_run
from onnx_aa_backends.torch import _private


def _simplify(size: Any) -> Any:
    expression = size.node.expr
    return int(expression) if expression.is_number else size


def _is_natural(size: Any) -> bool:
    """torch itself takes every size to be 2 or more, and then runs an exported graph on 1."""
    bounds = _private.value_ranges()
    expression, known = size.node.expr, size.node.shape_env.var_to_range
    ranges = {symbol: known[symbol] for symbol in expression.free_symbols}
    widened = {
        symbol: bounds.ValueRanges(1, r.upper) for symbol, r in ranges.items() if r.lower == 2
    }
    return bool(bounds.bound_sympy(expression, ranges | widened).lower >= 0)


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
