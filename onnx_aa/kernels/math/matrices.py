"""onnxruntime's distances between rows, and its inverse of a matrix."""

from __future__ import annotations

from math import nan

from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._indices import diagonals
from onnx_aa.kernels._kernel import MICROSOFT, kernel
from onnx_aa.kernels._shape_checks import check_rank, check_shape


@kernel(
    "CDist",
    domain=MICROSOFT,
    signature="A: T, B: T -> C: T",
    constraints={"T": (DataType.FLOAT, DataType.DOUBLE)},
)
def cdist(ctx: Context, a: Array, b: Array, metric: str = "sqeuclidean") -> Array:
    """y[i, j] = sum((a[i] - b[j])²), or its square root for the metric "euclidean"."""
    check_choice("metric", metric, ("sqeuclidean", "euclidean"))
    check_shape("A", a, ("rows", "features"))
    check_shape("B", b, ("rows", a.shape[1]))
    squares = ctx.primitives.squared_distances(a, b)
    return squares if metric == "sqeuclidean" else ctx.xp.sqrt(squares)


@primitive
def squared_distances(ctx: Context, a: Array, b: Array) -> Array:
    """y[i, j] = sum((a[i] - b[j])²)."""
    differences = ctx.xp.broadcast_to(a[:, None, :], (a.shape[0], *b.shape)) - b
    return ctx.xp.sum(differences * differences, axis=2)


@kernel("Inverse", domain=MICROSOFT, signature="X: T -> Y: T", constraints={"T": FLOATS})
def inverse(ctx: Context, x: Array) -> Array:
    """The inverse of each matrix in the last two axes. A singular one gives NaN."""
    check_rank("X", x, 2)
    check_shape("X", x, (*x.shape[:-1], x.shape[-2]))
    if 0 in x.shape:
        return x
    # At a singular matrix some libraries would raise, and lose the rest of the batch.
    xp = ctx.xp
    is_singular = (xp.linalg.slogdet(x)[0] == 0)[..., None, None]
    identity = xp.astype(diagonals(ctx, *x.shape[-2:]) == 0, x.dtype)
    return xp.where(is_singular, nan, xp.linalg.inv(xp.where(is_singular, identity, x)))
