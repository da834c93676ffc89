"""Decides when a check of values reads them: at once, at the end of a run, or in traced code."""

from __future__ import annotations

from collections.abc import Callable

from onnx_aa.core.context import Context
from onnx_aa.core.overrides import Function, guard
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.checks import check, check_range


@guard(check)
def _check(ctx: Context, run: Function, x: Array, is_valid: Array, problem: str) -> Array:
    if ctx.may_check(is_valid):
        return run(x, is_valid, problem)
    return ctx.unless_faulty(x, lambda: ~is_valid, problem)


@guard(check_range)
def _check_range(
    ctx: Context,
    run: Function,
    x: Array,
    first: int,
    last: int,
    describe: Callable[[int | None], str],
) -> Array:
    if 0 in x.shape:
        return x
    if ctx.may_check(x):
        return run(x, first, last, describe)
    return ctx.unless_faulty(x, lambda: (x < first) | (x > last), describe(None))
