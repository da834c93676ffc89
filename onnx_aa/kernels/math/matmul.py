"""Matrix products, determinants, inverses and distances between rows."""

from __future__ import annotations

from collections.abc import Sequence
from math import nan

from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import FLOATS, INTEGERS, Array
from onnx_aa.kernels._checks import check_broadcasts, check_choice, check_rank, check_shape
from onnx_aa.kernels._indices import checked_indices, diagonals
from onnx_aa.kernels._kernel import contrib, kernel
from onnx_aa.primitives.matmul import upcast


@kernel("MatMul", halves=True)
def matmul(ctx: Context, a: Array, b: Array) -> Array:
    """y[..., i, j] = sum over k of a[..., i, k] * b[..., k, j].

    The leading axes broadcast. A vector counts as a row on the left and as a column on the right,
    and that axis is dropped. Halves accumulate in float32, and integers wrap.
    """
    return ctx.primitives.matmul(a, b)


@kernel("Gemm", since=1, halves=True)
def gemm_1(
    ctx: Context,
    a: Array,
    b: Array,
    c: Array,
    alpha: float,
    beta: float,
    transa: bool,
    transb: bool,
    broadcast: bool,
) -> Array:
    """alpha * A @ B + beta * C, with A transposed if `transa`, and B if `transb`.

    Before opset 7, C must have the result's shape unless `broadcast` is set.
    """
    y = gemm_7(ctx, a, b, c, alpha, beta, transa, transb)
    if beta and not broadcast:
        check_shape("C", c, y.shape)
    return y


@kernel("Gemm", since=7, halves=True)
def gemm_7(
    ctx: Context,
    a: Array,
    b: Array,
    c: Array | None,
    alpha: float,
    beta: float,
    transa: bool,
    transb: bool,
) -> Array:
    """alpha * A @ B + beta * C, with A transposed if `transa`, and B if `transb`.

    Before opset 29, A must be a matrix. C broadcasts to the result, and is ignored if beta is 0.
    """
    check_shape("A", a, ("rows", "columns"))
    return gemm(ctx, a, b, c, alpha, beta, transa, transb)


@kernel("Gemm", since=29, halves=True)
def gemm(
    ctx: Context,
    a: Array,
    b: Array,
    c: Array | None,
    alpha: float,
    beta: float,
    transa: bool,
    transb: bool,
) -> Array:
    """alpha * A @ B + beta * C, with A transposed if `transa`, and B if `transb`.

    A may have leading axes. C broadcasts to the result, and is ignored if beta is 0.
    """
    check_shape("B", b, ("rows", "columns"))
    a, b = _transposed(ctx, a, transa), _transposed(ctx, b, transb)
    c = c if beta else None  # Not even a NaN in it counts.
    check_broadcasts("C", c, (*a.shape[:-1], b.shape[1]))
    if alpha == 1 and (c is None or beta == 1):
        return ctx.primitives.linear(a, b, c)

    terms = [(alpha, ctx.primitives.matmul(upcast(ctx, a), upcast(ctx, b)))]
    terms += [] if c is None else [(beta, upcast(ctx, c))]
    if ctx.type_of(a) not in INTEGERS:
        scaled = [factor * x for factor, x in terms]
    elif all(factor.is_integer() and abs(factor) < 2**63 for factor, _ in terms):
        scaled = [ctx.asarray(int(factor), x.dtype) * x for factor, x in terms]
    else:  # The sum is truncated on its way back to an integer.
        scaled = [factor * ctx.xp.astype(x, ctx.widest_float) for factor, x in terms]
    return sum(scaled[1:], scaled[0])


@contrib("FusedMatMul", "A: T, B: T -> Y: T", {"T": FLOATS}, halves=True)
@contrib("TransposeMatMul", "A: T, B: T -> Y: T", {"T": FLOATS}, halves=True)
def fused_matmul(
    ctx: Context,
    a: Array,
    b: Array,
    alpha: float = 1.0,
    transa: bool = False,
    transb: bool = False,
    transbatcha: bool = False,
    transbatchb: bool = False,
) -> Array:
    """alpha * A @ B, with the last two axes of A swapped if `transa`, and of B if `transb`.

    Before that, `transbatcha` and `transbatchb` move the first axis to the place before the last.
    """
    if transbatcha or transbatchb:
        check_rank("A", a, 3)
        check_shape("B", b, ("any",) * a.ndim)
        first_as_rows = (*range(1, a.ndim - 1), 0, a.ndim - 1)
        a = ctx.xp.permute_dims(a, first_as_rows) if transbatcha else a
        b = ctx.xp.permute_dims(b, first_as_rows) if transbatchb else b
    a, b = _transposed(ctx, a, transa), _transposed(ctx, b, transb)
    if alpha == 1:
        return ctx.primitives.matmul(a, b)
    return alpha * ctx.primitives.matmul(upcast(ctx, a), upcast(ctx, b))


def _transposed(ctx: Context, x: Array, is_asked: bool) -> Array:
    return ctx.xp.matrix_transpose(x) if is_asked and x.ndim > 1 else x


@kernel("GroupedMatMul", since=29, halves=True)
def grouped_matmul(
    ctx: Context,
    input: Array,
    weights: Array,
    group_indices: Array,
    bias: Array | None,
    transb: bool,
) -> Array:
    """y[t, s] = input[t] @ weights[g] + bias[g], where g = group_indices[t, s].

    With `transb`, each group's weights are transposed.
    """
    check_shape("weights", weights, ("groups", "rows", "columns"))
    weights = _transposed(ctx, weights, transb)
    num_groups, depth, width = weights.shape
    check_shape("input", input, ("tokens", depth))
    check_shape("group_indices", group_indices, (input.shape[0], "selections"))
    check_shape("bias", bias, (num_groups, width))
    group_indices = checked_indices(ctx, group_indices, num_groups, negative=False)
    return ctx.primitives.grouped_linear(input, weights, group_indices, bias)


@primitive
def grouped_linear(
    ctx: Context, x: Array, weights: Array, groups: Array, bias: Array | None
) -> Array:
    """y[t, s] = x[t] @ weights[groups[t, s]] + bias[groups[t, s]]."""
    chosen = ctx.primitives.take(weights, groups, axis=0)
    bias = None if bias is None else ctx.primitives.take(bias, groups[..., None], axis=0)
    return ctx.primitives.linear(x[:, None, None, :], chosen, bias)[:, :, 0, :]


@kernel("Einsum", since=12, halves=True)
def einsum(ctx: Context, inputs: Sequence[Array], equation: str) -> Array:
    """The product of the inputs, summed over the letters that the equation's output lacks.

    Each input has a term with a letter for each axis, and "..." for axes that broadcast. A repeated
    letter takes a diagonal. Without "->", the output is "..." and then the letters that occur once,
    in sorted order.
    """
    return ctx.primitives.einsum(equation, *inputs)


@kernel("Det", since=11)
def det(ctx: Context, x: Array) -> Array:
    """The determinant of each matrix in the last two axes."""
    check_rank("X", x, 2)
    check_shape("X", x, (*x.shape[:-1], x.shape[-2]))
    if 0 in x.shape:  # The product of no pivots.
        return ctx.xp.ones(x.shape[:-2], dtype=x.dtype, device=ctx.device)
    return ctx.xp.linalg.det(x)


@contrib("CDist", "A: T, B: T -> C: T", {"T": (DataType.FLOAT, DataType.DOUBLE)})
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


@contrib("Inverse", "X: T -> Y: T", {"T": FLOATS})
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
