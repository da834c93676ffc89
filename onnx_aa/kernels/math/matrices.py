"""onnxruntime's distances between rows, and its inverse of a matrix."""

from __future__ import annotations

from math import nan

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._indices import diagonals
from onnx_aa.kernels._kernel import MICROSOFT, kernel
from onnx_aa.kernels._shape_checks import check_rank, check_shape
from onnx_aa.primitives.indexing import slice_axis

_MOST_DIFFERENCES = 2**22
"""How many are held at a time."""


@kernel(
    "CDist",
    domain=MICROSOFT,
    signature="A: T, B: T -> C: T",
    constraints={"T": (DataType.FLOAT, DataType.DOUBLE)},
)
def cdist(ctx: Context, a: Array, b: Array, metric: str = "sqeuclidean") -> Array:
    check_choice("metric", metric, ("sqeuclidean", "euclidean"))
    check_shape("A", a, ("rows", "features"))
    check_shape("B", b, ("rows", a.shape[1]))
    ctx.reserve((a.shape[0], b.shape[0]), a.dtype)
    # A product is far faster, but cancels half of its digits, so it needs a wider type.
    squares = (_by_differences if a.dtype == ctx.widest_float else _by_product)(ctx, a, b)
    return squares if metric == "sqeuclidean" else ctx.xp.sqrt(squares)


def _by_product(ctx: Context, a: Array, b: Array) -> Array:
    xp = ctx.xp
    a, b = xp.astype(a, ctx.widest_float), xp.astype(b, ctx.widest_float)
    squares = xp.sum(a * a, axis=1)[:, None] + ctx.primitives.linear(
        -2 * a, xp.matrix_transpose(b), xp.sum(b * b, axis=1)
    )
    return xp.where(squares < 0, 0.0, squares)


def _by_differences(ctx: Context, a: Array, b: Array) -> Array:
    rows, parts = a.shape[0], []
    step = max(_MOST_DIFFERENCES // max(b.shape[0] * b.shape[1], 1), 1)
    for start in range(0, max(rows, 1), step):
        differences = slice_axis(a, 0, start, min(start + step, rows))[:, None, :] - b
        parts.append(ctx.xp.sum(differences * differences, axis=2))
    return ctx.xp.concat(parts)


@kernel("Inverse", domain=MICROSOFT, signature="X: T -> Y: T", constraints={"T": FLOATS})
def inverse(ctx: Context, x: Array) -> Array:
    check_rank("X", x, 2)
    check_shape("X", x, (*x.shape[:-1], x.shape[-2]))
    if 0 in x.shape:
        return x
    # A singular matrix gives NaN. Some libraries would raise, and lose the rest of the batch.
    xp = ctx.xp
    is_singular = (xp.linalg.slogdet(x)[0] == 0)[..., None, None]
    identity = xp.astype(diagonals(ctx, *x.shape[-2:]) == 0, x.dtype)
    return xp.where(is_singular, nan, xp.linalg.inv(xp.where(is_singular, identity, x)))
