"""Adapts the definitions that read a size or a flag to traces in which it has no value."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.overrides import Function, guard
from onnx_aa.core.run import current_run
from onnx_aa.core.symbols import (
    as_numbers,
    expect_at_least,
    has_symbols,
    is_at_least,
    is_symbol,
    smaller,
)
from onnx_aa.core.value_types import Array, Value
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.kernels.tensor.random import dropout
from onnx_aa.kernels.tensor.slicing import Span, strided_slice

_FAR = 2**31 - 2
"""A bound from here on means "to the end" of a symbolic axis."""


@guard(dropout)
def _dropout(
    ctx: Context,
    run: Function,
    data: Array,
    ratio: Array | None = None,
    training_mode: Array | None = None,
    seed: int | None = None,
) -> Value:
    """A traced mode always trains, with a ratio of 0 where it is off."""
    if training_mode is None or not ctx.is_traced(training_mode):
        return run(data, ratio, training_mode, seed)
    check_shape("training_mode", training_mode, (), (1,))
    ratio = ctx.xp.where(training_mode, ctx.asarray(0.5) if ratio is None else ratio, 0.0)
    return run(data, ratio, np.asarray(True), seed)


@guard(strided_slice)
def _strided_slice(ctx: Context, run: Function, x: Array, spans: Sequence[Span]) -> Array:
    numeric = []
    for span in spans:
        if has_symbols((*span, x.shape[span[0]])):
            x = _symbolic_slice(ctx, x, *span)
        else:
            numeric.append(span)
    return run(x, numeric) if numeric else x


def _symbolic_slice(ctx: Context, x: Array, axis: int, start: int, end: int, step: int) -> Array:
    """The library clamps the bounds, by Python's rules."""
    (step,), size = as_numbers([step], "for a step"), x.shape[axis]
    is_of_table = step == 1 and is_symbol(end) and not is_symbol(size)
    if (
        current_run().slices_fit
        and is_of_table
        and is_at_least(start, 0)
        and is_at_least(end, start)
    ):
        expect_at_least(size, end, f"a Slice goes past the end of an axis of size {size}.")
        positions = ctx.xp.arange(end - start, dtype=ctx.index_dtype, device=ctx.device)
        return ctx.primitives.take(x, positions + start, axis=axis)
    if step < 0:
        x, start, end, step = ctx.xp.flip(x, axis=axis), -start - 1, -end - 1, -step
        start = start if is_at_least(-1, start) else smaller(start, size - 1)
    if is_at_least(start, _FAR) or is_at_least(-_FAR, end):
        start = end = 0
    first = None if is_at_least(-_FAR, start) else start
    stop = None if is_at_least(end, _FAR) else end
    return x[(*(slice(None),) * axis, slice(first, stop, min(step, _FAR)), ...)]
