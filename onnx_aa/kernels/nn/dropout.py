"""Dropout."""

from __future__ import annotations

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array, Value
from onnx_aa.kernels._conversion import convert
from onnx_aa.kernels._kernel import Condition, kernel
from onnx_aa.kernels._shape_checks import as_scalar, check_shape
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
    """In training, y = data * mask / (1 - ratio), where mask is false with probability `ratio`.

    The ratio is 0.5 by default. Outside training, y = data and the mask is all true.
    """
    check_shape("training_mode", training_mode, (), (1,))
    if training_mode is None or not ctx.to_host(training_mode).item():
        return _unchanged(ctx, data, mask=True)
    if ratio is None:
        return _drop(ctx, data, ctx.asarray(0.5), seed)
    share = widen(ctx, as_scalar(ctx, "ratio", ratio))
    problem = '"ratio" is out of range. Give one of at least 0 and below 1.'
    return _drop(ctx, data, ctx.primitives.check(share, (share >= 0) & (share < 1), problem), seed)


@kernel("Dropout", since=7, halves=True)
def dropout_7(ctx: Context, data: Array, ratio: float) -> Value:
    """y = data. Opsets 7 to 11 leave the mode to the runtime, which infers.

    As in onnxruntime, the mask is all false.
    """
    return _unchanged(ctx, data, mask=False)


@kernel("Dropout", since=1, halves=True, random=True)
def dropout_1(ctx: Context, data: Array, ratio: float, is_test: bool) -> Value:
    """y = data * mask / (1 - ratio), where mask is false with probability `ratio`.

    Before opset 7, it trains unless `is_test`. With that, y = data and the mask is all false.
    """
    if is_test:
        return _unchanged(ctx, data, mask=False)
    if not 0 <= ratio < 1:
        raise InvalidArgumentError(f'"ratio" is {ratio:g}. Give one of at least 0 and below 1.')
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
