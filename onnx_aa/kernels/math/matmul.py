"""Matrix products and determinants."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import FLOATS, INTEGERS, Array
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import MICROSOFT, kernel
from onnx_aa.kernels._shape_checks import check_broadcasts, check_rank, check_shape, reserve_product
from onnx_aa.primitives.matmul import may_drift, steady_matmul, widen


@kernel("MatMul", halves=True)
def matmul(ctx: Context, a: Array, b: Array) -> Array:
    reserve_product(ctx, a, b, a.dtype)
    return steady_matmul(ctx, a, b)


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
    check_shape("B", b, ("rows", "columns"))
    a, b = _transposed(ctx, a, transa), _transposed(ctx, b, transb)
    reserve_product(ctx, a, b, a.dtype)
    c = c if beta else None  # Not even a NaN in it counts.
    check_broadcasts("C", c, (*a.shape[:-1], b.shape[1]))
    if alpha == 1 and (c is None or beta == 1) and not may_drift(ctx, a, b):
        return ctx.primitives.linear(a, b, c)

    terms = [(alpha, steady_matmul(ctx, widen(ctx, a), widen(ctx, b)))]
    terms += [] if c is None else [(beta, widen(ctx, c))]
    if ctx.type_of(a) not in INTEGERS:
        scaled = [factor * x for factor, x in terms]
    elif all(factor.is_integer() and abs(factor) < 2**63 for factor, _ in terms):
        scaled = [ctx.asarray(int(factor), x.dtype) * x for factor, x in terms]
    else:  # The sum is truncated on its way back to an integer.
        scaled = [factor * ctx.xp.astype(x, ctx.widest_float) for factor, x in terms]
    return sum(scaled[1:], scaled[0])


@kernel(
    "FusedMatMul",
    domain=MICROSOFT,
    signature="A: T, B: T -> Y: T",
    constraints={"T": FLOATS},
    halves=True,
)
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
    if transbatcha or transbatchb:
        check_rank("A", a, 3)
        check_shape("B", b, ("any",) * a.ndim)
        first_as_rows = (*range(1, a.ndim - 1), 0, a.ndim - 1)
        a = ctx.xp.permute_dims(a, first_as_rows) if transbatcha else a
        b = ctx.xp.permute_dims(b, first_as_rows) if transbatchb else b
    a, b = _transposed(ctx, a, transa), _transposed(ctx, b, transb)
    reserve_product(ctx, a, b, a.dtype)
    if alpha == 1:
        return steady_matmul(ctx, a, b)
    return alpha * steady_matmul(ctx, widen(ctx, a), widen(ctx, b))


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
    xp, take = ctx.xp, ctx.primitives.take
    check_shape("weights", weights, ("groups", "rows", "columns"))
    weights = _transposed(ctx, weights, transb)
    num_groups, depth, width = weights.shape
    check_shape("input", input, ("tokens", depth))
    check_shape("group_indices", group_indices, (input.shape[0], "selections"))
    check_shape("bias", bias, (num_groups, width))
    group_indices = checked_indices(ctx, group_indices, num_groups, negative=False)
    tokens, selections = group_indices.shape
    if 0 in (tokens, selections):
        return xp.zeros((tokens, selections, width), dtype=input.dtype, device=ctx.device)

    # Rows are gathered into equal blocks that each belong to one group. So no shape depends on the
    # indices, and the work is at most twice the least, however the rows are spread.
    groups = xp.astype(xp.reshape(group_indices, (-1,)), ctx.index_dtype)
    block_size = -(-groups.shape[0] // num_groups)
    slots, owners = assign_blocks(ctx, groups, num_groups, block_size)
    num_blocks = owners.shape[0]
    rows = xp.broadcast_to(input[:, None, :], (tokens, selections, depth))
    rows = xp.reshape(rows, (tokens * selections, depth))
    blank = xp.zeros((num_blocks * block_size, depth), dtype=input.dtype, device=ctx.device)
    blocks = xp.reshape(ctx.primitives.scatter(blank, slots, rows), (num_blocks, block_size, depth))
    y = ctx.primitives.linear(
        blocks,
        take(weights, owners, axis=0),
        None if bias is None else take(bias, owners[:, None], axis=0),
    )
    y = xp.reshape(y, (num_blocks * block_size, width))
    return take(y, xp.reshape(slots, (tokens, selections)), axis=0)


def assign_blocks(
    ctx: Context, groups: Array, num_groups: int, block_size: int
) -> tuple[Array, Array]:
    """Each row's position among the blocks, and each block's group."""
    xp, dtype, count = ctx.xp, groups.dtype, groups.shape[0]
    is_member = groups[:, None] == xp.arange(num_groups, dtype=dtype, device=ctx.device)
    members = xp.astype(is_member, dtype)
    so_far = xp.cumulative_sum(members, axis=0, dtype=dtype)
    lengths = (so_far[-1, :] + (block_size - 1)) // block_size
    ends = xp.cumulative_sum(lengths, dtype=dtype)
    slots = xp.sum(members * ((ends - lengths) * block_size + so_far - 1), axis=1, dtype=dtype)
    blocks = xp.arange(min(count, count // block_size + num_groups), dtype=dtype, device=ctx.device)
    is_past = blocks[:, None] >= ends[: num_groups - 1]
    return slots, xp.sum(xp.astype(is_past, dtype), axis=1, dtype=dtype)


@kernel("Einsum", since=12, halves=True)
def einsum(ctx: Context, inputs: Sequence[Array], equation: str) -> Array:
    return ctx.primitives.einsum(equation, *inputs)


@kernel("Det", since=11)
def det(ctx: Context, x: Array) -> Array:
    check_rank("X", x, 2)
    check_shape("X", x, (*x.shape[:-1], x.shape[-2]))
    if 0 in x.shape:  # The product of no pivots.
        return ctx.xp.ones(x.shape[:-2], dtype=x.dtype, device=ctx.device)
    return ctx.xp.linalg.det(x)
