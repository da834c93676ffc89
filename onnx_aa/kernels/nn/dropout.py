"""Dropout."""

from __future__ import annotations

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array, Value
from onnx_aa.kernels._conversion import convert
from onnx_aa.kernels._kernel import Condition, kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.kernels.tensor.random import unit_uniform
from onnx_aa.primitives.matmul import widen


@kernel("Dropout", since=12, halves=True, random=True)
def dropout(
    ctx: Context,
    data: Array,
    ratio: Array | None = None,
    training_mode: Condition | None = None,
    seed: int | None = None,
) -> Value:
    xp = ctx.xp
    check_shape("training_mode", training_mode, (), (1,))
    is_undecided = training_mode is not None and ctx.is_traced(training_mode)
    if training_mode is None or not (is_undecided or ctx.to_host(training_mode).item()):
        return _unchanged(ctx, data, mask=True)

    check_shape("ratio", ratio, (), (1,))
    is_computed = ratio is not None and (is_undecided or not ctx.may_check(ratio))
    if ratio is None:
        ratio = ctx.asarray(0.5)
    elif not is_undecided and ctx.may_check(ratio):
        _check_ratio(float(ctx.to_host(ratio).item()))
    if is_undecided:  # A ratio of 0 drops nothing.
        ratio = xp.where(training_mode, ratio, 0.0)
    if is_computed:
        problem = '"ratio" is out of range. Give one of at least 0 and below 1.'
        given: Array = ratio
        ratio = ctx.unless_faulty(given, lambda: ~((given >= 0) & (given < 1)), problem)
    return _drop(ctx, data, xp.reshape(widen(ctx, ratio), ()), seed)


@kernel("Dropout", since=7, halves=True)
def dropout_7(ctx: Context, data: Array, ratio: float) -> Value:
    # These versions leave the mode to the runtime. As in onnxruntime, the mask is not filled.
    return _unchanged(ctx, data, mask=False)


@kernel("Dropout", since=1, halves=True, random=True)
def dropout_1(ctx: Context, data: Array, ratio: float, is_test: bool) -> Value:
    if is_test:
        return _unchanged(ctx, data, mask=False)
    _check_ratio(ratio)
    return _drop(ctx, data, ctx.asarray(ratio), seed=None)


def _unchanged(ctx: Context, data: Array, mask: bool) -> Value:
    if ctx.num_outputs < 2:
        return data
    return data, ctx.xp.full(data.shape, mask, dtype=ctx.xp.bool, device=ctx.device)


def _drop(ctx: Context, data: Array, ratio: Array, seed: int | None) -> tuple[Array, Array]:
    xp, x = ctx.xp, widen(ctx, data)
    mask = unit_uniform(ctx, x.shape, seed) >= ratio
    y = x * (xp.astype(mask, x.dtype) / (1 - xp.astype(ratio, x.dtype)))
    return convert(ctx, y, ctx.output_types[0]), mask


def _check_ratio(ratio: float) -> None:
    if not 0 <= ratio < 1:
        raise InvalidArgumentError(f'"ratio" is {ratio:g}. Give one of at least 0 and below 1.')
