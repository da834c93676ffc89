"""Where the extreme elements are: ArgMax, ArgMin and TopK."""

from __future__ import annotations

from collections.abc import Callable

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import (
    expect_at_least,
    has_negative,
)
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._axes import move_axis, normalize_axis
from onnx_aa.kernels._kernel import kernel


@kernel("ArgMax")
def arg_max(
    ctx: Context, data: Array, axis: int, keepdims: bool, select_last_index: bool = False
) -> Array:
    """The index of the largest element along `axis`. NaN counts as the largest.

    A tie gives the first index, or the last with `select_last_index`.
    """
    return _locate(ctx, ctx.xp.argmax, data, axis, keepdims, select_last_index)


@kernel("ArgMin")
def arg_min(
    ctx: Context, data: Array, axis: int, keepdims: bool, select_last_index: bool = False
) -> Array:
    """The index of the smallest element along `axis`. NaN counts as the smallest.

    A tie gives the first index, or the last with `select_last_index`.
    """
    return _locate(ctx, ctx.xp.argmin, data, axis, keepdims, select_last_index)


def _locate(
    ctx: Context, find_first: Callable[..., Array], x: Array, axis: int, keepdims: bool, last: bool
) -> Array:
    axis = normalize_axis(axis, x.ndim)
    if x.shape[axis] == 0:
        raise InvalidArgumentError(
            f"axis {axis} of the shape {list(x.shape)} is empty, so there is no index to return. "
            "Give it at least one element."
        )
    if not last:
        return find_first(x, axis=axis, keepdims=keepdims)
    from_end = find_first(ctx.xp.flip(x, axis=axis), axis=axis, keepdims=keepdims)
    return -from_end + (x.shape[axis] - 1)


@kernel("TopK")
def top_k(
    ctx: Context, x: Array, k: int, axis: int, largest: bool = True, sorted: bool = True
) -> tuple[Array, Array]:
    """The k largest elements along `axis`, or else the k smallest, and their indices.

    The most extreme comes first, even with sorted=0. Ties give the lower index first, and NaN is
    larger than all else.
    """
    xp, axis = ctx.xp, normalize_axis(axis, x.ndim)
    if has_negative([k, x.shape[axis] - k]):
        raise InvalidArgumentError(
            f"k is {k}, but axis {axis} of the shape {list(x.shape)} has {x.shape[axis]} elements. "
            f"Choose k from 0 to {x.shape[axis]}."
        )
    expect_at_least(x.shape[axis], k, f"TopK's axis has fewer than {k} elements.")
    rows = move_axis(xp, x, axis, -1)
    indices = move_axis(xp, ctx.primitives.top_k(rows, k, largest=largest), -1, axis)
    return ctx.primitives.take_along_axis(x, indices, axis=axis), indices
