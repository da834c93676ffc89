"""Faster or more accurate forms of products, indexing and elementwise functions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from math import prod
from typing import Any

from onnx_aa.core.context import Context
from onnx_aa.core.overrides import Function, rescue, tuned
from onnx_aa.core.symbols import has_symbols, is_at_least
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._conversion import code_values, float_spacings
from onnx_aa.kernels._indices import flat_positions
from onnx_aa.kernels._kernel import versions_of
from onnx_aa.kernels.math.matmul import grouped_linear, squared_distances
from onnx_aa.kernels.tensor.shapes import tile
from onnx_aa.primitives.bits import binades
from onnx_aa.primitives.einsum import LONG_SUM, read_equation
from onnx_aa.primitives.indexing import pad_sources, slice_axis, sort_order
from onnx_aa.primitives.matmul import (
    LONGER_THAN_ANY_LAYER,
    bounded_matmul,
    linear,
    matmul,
    may_drift,
    steady_matmul,
    upcast,
)
from onnx_aa.tuned.tables import keep, keep_on_device

_MOST_RUNS = 8
"""Past this many exact runs in float32, a CPU is faster in float64. Most GPUs never are."""
_MOST_DIFFERENCES = 2**22
"""How many CDist holds at a time."""

keep(code_values, float_spacings, binades)
keep_on_device(pad_sources, pad_sources, lambda *arguments: arguments[:3])
_read_equation = lru_cache(maxsize=1024)(read_equation)


@rescue(matmul, linear)
def _in_runs(ctx: Context, plain: Function, a: Array, b: Array, *args: Any, **kwargs: Any) -> Array:
    """A long, thin product in short runs, so that its rounding errors do not pile up."""
    depth = a.shape[-1] if a.ndim else 0
    if type(depth) is not int or depth <= LONGER_THAN_ANY_LAYER or not may_drift(ctx, a, b):
        return plain(a, b, *args, **kwargs)
    y, bias = (
        steady_matmul(ctx, upcast(ctx, a), upcast(ctx, b)),
        args[0] if args else kwargs.get("bias"),
    )
    return ctx.xp.astype(y if bias is None else y + upcast(ctx, bias), a.dtype, copy=False)


@tuned(bounded_matmul)
def _in_doubles(ctx: Context, a: Array, b: Array, bound: int) -> Array:
    has_many_runs = is_at_least(a.shape[-1] * bound**2, _MOST_RUNS * 2**24 + 1)
    if not (has_many_runs and ctx.on_cpu) or ctx.is_in_users_trace(a):
        return NotImplemented
    return bounded_matmul(ctx, a, b, max(bound, 257))


@tuned(grouped_linear)
def _in_blocks(ctx: Context, x: Array, weights: Array, groups: Array, bias: Array | None) -> Array:
    xp, take = ctx.xp, ctx.primitives.take
    (tokens, selections), (num_groups, depth, width) = groups.shape, weights.shape
    if 0 in (tokens, selections):
        return xp.zeros((tokens, selections, width), dtype=x.dtype, device=ctx.device)
    # Rows are gathered into equal blocks that each belong to one group. So no shape depends on the
    # indices, and the work is at most twice the least, however the rows are spread.
    groups = xp.astype(xp.reshape(groups, (-1,)), ctx.index_dtype)
    block_size = -(-groups.shape[0] // num_groups)
    slots, owners = assign_blocks(ctx, groups, num_groups, block_size)
    num_blocks = owners.shape[0]
    rows = xp.broadcast_to(x[:, None, :], (tokens, selections, depth))
    rows = xp.reshape(rows, (tokens * selections, depth))
    blank = xp.zeros((num_blocks * block_size, depth), dtype=x.dtype, device=ctx.device)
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


@tuned(squared_distances)
def _distances(ctx: Context, a: Array, b: Array) -> Array:
    xp, rows = ctx.xp, a.shape[0]
    if a.dtype != ctx.widest_float:  # A product is far faster, but cancels half of its digits.
        p, q = xp.astype(a, ctx.widest_float), xp.astype(b, ctx.widest_float)
        cross = ctx.primitives.linear(-2 * p, xp.matrix_transpose(q), xp.sum(q * q, axis=1))
        squares = xp.sum(p * p, axis=1)[:, None] + cross
        return xp.astype(xp.where(squares < 0, 0.0, squares), a.dtype)
    step = max(_MOST_DIFFERENCES // max(prod(b.shape), 1), 1)
    parts = (slice_axis(a, 0, i, min(i + step, rows)) for i in range(0, max(rows, 1), step))
    return xp.concat([squared_distances(ctx, part, b) for part in parts])


def as_sublists(ctx: Context, equation: str, operands: Sequence[Array]) -> list[Any] | None:
    """Checked arguments for a library's `einsum`: each operand and its axes, then the output's.

    None for more than two operands, whose intermediate products may pass the size limit, and
    for long sums, which may drift.
    """
    if len(operands) > 2 or any(0 in x.shape for x in operands):
        return None
    shapes = tuple(tuple(x.shape) for x in operands)
    read = read_equation if any(map(has_symbols, shapes)) else _read_equation  # They have no hash.
    terms, output = read(equation, shapes)
    sizes: dict[str, int] = {}
    for x, term in zip(operands, terms, strict=True):
        for label, size in zip(term, x.shape, strict=True):
            sizes[label] = sizes.get(label, 1) if size == 1 else size
    if is_at_least(prod(n for label, n in sizes.items() if label not in output), LONG_SUM + 1):
        return None
    ctx.reserve([sizes[label] for label in output], operands[0].dtype)
    number = list(sizes).index
    pairs = zip(operands, ([*map(number, term)] for term in terms), strict=True)
    return [*chain.from_iterable(pairs), [*map(number, output)]]


@tuned(flat_positions)
def _all_axes_at_once(ctx: Context, coordinates: Array, sizes: Sequence[int]) -> Array:
    """For coordinates of which one look shows that none is negative or out of range."""
    if len(sizes) < 3 or not ctx.may_read(coordinates) or has_symbols(sizes):
        return NotImplemented
    values = ctx.to_host(coordinates)
    if not ((values >= 0) & (values < sizes)).all():
        return NotImplemented
    strides = ctx.asarray([prod(sizes[axis + 1 :]) for axis in range(len(sizes))])
    terms = ctx.xp.astype(coordinates, strides.dtype, copy=False) * strides
    return ctx.xp.sum(terms, axis=-1, dtype=strides.dtype)


@tuned(sort_order)
def _one_sort(ctx: Context, x: Array, *, descending: bool = False) -> Array:
    if not ctx.type_of(x).is_floating_point() or not ctx.assume(x == x):
        return NotImplemented
    return ctx.xp.argsort(x, descending=descending, stable=True)


@tuned(tile)
def _axis_by_axis(ctx: Context, input: Array, repeats: tuple[int, ...]) -> Array:
    """Some devices repeat no tensor of a rank above 4."""
    if (
        not 4 < input.ndim == len(repeats)
        or ctx.is_traced(input)
        or min(*repeats, *input.shape) < 1
    ):
        return NotImplemented
    shape = tuple(size * count for size, count in zip(input.shape, repeats, strict=True))
    for axis, count in enumerate(repeats):
        if count != 1:
            input = ctx.xp.tile(ctx.xp.reshape(input, (prod(shape[:axis]), -1)), (1, count))
    return ctx.xp.reshape(input, shape)


@tuned(*versions_of("Sinh"))
def _sinh(ctx: Context, x: Array) -> Array:
    return _hyperbolic(ctx, x, is_odd=True)


@tuned(*versions_of("Cosh"))
def _cosh(ctx: Context, x: Array) -> Array:
    return _hyperbolic(ctx, x, is_odd=False)


def _hyperbolic(ctx: Context, x: Array, *, is_odd: bool) -> Array:
    """Far from zero both are exp(|x|) / 2, and libraries overflow where exp(|x|) does."""
    if ctx.is_in_users_trace(x):
        return NotImplemented
    xp = ctx.xp
    is_far = xp.abs(x) > 20.0
    near = (xp.sinh if is_odd else xp.cosh)(xp.where(is_far, 0.0, x))
    root = xp.exp(xp.abs(x) * 0.5)
    # A compiler that sees a constant factor may apply it last, which is too late.
    half = xp.where(x < 0, root * -0.5, root * 0.5) if is_odd else xp.where(is_far, root * 0.5, 0.0)
    return xp.where(is_far, half * root, near)
