"""Rotary position embeddings."""

from __future__ import annotations

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._checks import check_choice, check_shape
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import contrib, kernel
from onnx_aa.kernels.attention._heads import merge_heads, positions, split_heads
from onnx_aa.primitives.matmul import upcast


@kernel("RotaryEmbedding", since=23, halves=True)
def rotary_embedding(
    ctx: Context,
    x: Array,
    cos_cache: Array,
    sin_cache: Array,
    position_ids: Array | None,
    interleaved: bool,
    rotary_embedding_dim: int,
    num_heads: int | None = None,
) -> Array:
    """Turn each pair (a, b) of a head into (a cos - b sin, a sin + b cos).

    The pairs are the first `rotary_embedding_dim` elements, or all: neighbours if `interleaved`,
    and else one from each half. A token takes row `position_ids` of the caches, or without those
    its own row of [batch, length, pairs].
    """
    check_shape("X", x, ("batch", "length", "hidden"), ("batch", "heads", "length", "size"))
    heads = split_heads(ctx, "X", x, num_heads) if x.ndim == 3 else x
    batch, _, length, size = heads.shape
    width = rotary_embedding_dim or size
    if width % 2 or not 0 <= width <= size:
        raise InvalidArgumentError(
            f"cannot rotate {width} elements of heads of size {size} in pairs. Make "
            f"rotary_embedding_dim even, and at most {size}."
        )
    if position_ids is None:
        check_shape("cos_cache", cos_cache, (batch, length, width // 2), (1, length, width // 2))
        check_shape("sin_cache", sin_cache, cos_cache.shape)
        cos, sin = cos_cache, sin_cache
    else:
        check_shape("position_ids", position_ids, (batch, length), (1, length))
        check_shape("cos_cache", cos_cache, ("positions", width // 2))
        cos, sin = angles_at(ctx, cos_cache, sin_cache, position_ids)
    y = rotate(ctx, heads, cos, sin, interleaved)
    return merge_heads(ctx, y) if x.ndim == 3 else y


@contrib(
    "RotaryEmbedding",
    "input: T, position_ids: int64, cos_cache: T, sin_cache: T -> output: T",
    {"T": FLOATS},
    halves=True,
)
def microsoft_rotary_embedding(
    ctx: Context,
    input: Array,
    position_ids: Array,
    cos_cache: Array,
    sin_cache: Array,
    interleaved: bool = False,
    rotary_embedding_dim: int = 0,
    num_heads: int = 0,
    scale: float = 1.0,  # The caches come scaled already, so onnxruntime ignores it too.
    is_packed_batching: bool = False,  # It only allows more tokens than the caches have rows.
) -> Array:
    """Turn each pair (a, b) of a head into (a cos - b sin, a sin + b cos), as ONNX's does.

    A single position is that of the first token. Without `num_heads`, a head has two elements for
    each column of the caches.
    """
    heads = _head_count(input, cos_cache, num_heads, rotary_embedding_dim)
    if tuple(position_ids.shape) in ((), (1,)):  # The position of the first token.
        steps = positions(ctx, input.shape[-2])[None, :]
        position_ids = ctx.xp.astype(position_ids, ctx.index_dtype) + steps
    return rotary_embedding(
        ctx, input, cos_cache, sin_cache, position_ids, interleaved, rotary_embedding_dim, heads
    )


@contrib(
    "MRotaryEmbedding",
    "input: T, position_ids: int64, cos_cache: T, sin_cache: T -> output: T",
    {"T": FLOATS},
    halves=True,
)
def multimodal_rotary_embedding(
    ctx: Context,
    input: Array,
    position_ids: Array,
    cos_cache: Array,
    sin_cache: Array,
    mrope_section: tuple[int, ...],
    mrope_layout: int = 0,
    interleaved: bool = False,
    rotary_embedding_dim: int = 0,
    num_heads: int = 0,
    scale: float = 1.0,
    is_packed_batching: bool = False,
) -> Array:
    """RotaryEmbedding where a token has three positions: a time, a row and a column.

    `mrope_section` counts the pairs that turn by each. They come in that order, or with
    `mrope_layout` 1 they take turns, and time has the rest. `scale` multiplies cos and sin.
    """
    check_choice("mrope_layout", mrope_layout, (0, 1))
    check_shape("position_ids", position_ids, (3, "batch", "length"))
    heads = _head_count(input, cos_cache, num_heads, rotary_embedding_dim)
    xp, pairs = ctx.xp, cos_cache.shape[1]
    if len(mrope_section) != 3 or min(mrope_section) < 0 or sum(mrope_section) != pairs:
        raise InvalidArgumentError(
            f'"mrope_section" is {list(mrope_section)}. Give three counts whose sum is {pairs}.'
        )
    pair, (times, rows, columns) = positions(ctx, pairs), mrope_section
    if mrope_layout == 0:
        by_row, by_column = pair >= times, pair >= times + rows
    else:
        by_row = (pair % 3 == 1) & (pair < 3 * rows)
        by_column = (pair % 3 == 2) & (pair < 3 * columns)
    cos, sin = (
        scale * upcast(ctx, xp.where(by_column, x[2, ...], xp.where(by_row, x[1, ...], x[0, ...])))
        for x in angles_at(ctx, cos_cache, sin_cache, position_ids)
    )
    return rotary_embedding(ctx, input, cos, sin, None, interleaved, rotary_embedding_dim, heads)


def _head_count(input: Array, cos_cache: Array, num_heads: int, rotary_embedding_dim: int) -> int:
    """`num_heads`, or the number of heads that the caches would turn whole."""
    check_shape("input", input, ("batch", "length", "hidden"), ("batch", "heads", "length", "size"))
    check_shape("cos_cache", cos_cache, ("positions", "pairs"))
    if num_heads or rotary_embedding_dim:
        return num_heads
    return input.shape[-1] // max(2 * cos_cache.shape[1], 1)  # type: ignore[no-any-return]


def angles_at(
    ctx: Context, cos_cache: Array, sin_cache: Array, position_ids: Array
) -> tuple[Array, Array]:
    """The rows of both caches at these positions."""
    check_shape("sin_cache", sin_cache, cos_cache.shape)
    position_ids = checked_indices(ctx, position_ids, cos_cache.shape[0], negative=False)
    take = ctx.primitives.take
    return take(cos_cache, position_ids, axis=0), take(sin_cache, position_ids, axis=0)


def rotate(ctx: Context, x: Array, cos: Array, sin: Array, is_interleaved: bool) -> Array:
    """Turn the leading pairs in [batch, heads, length, size] by [batch, length, pairs] angles."""
    xp, pairs = ctx.xp, cos.shape[-1]
    if pairs == 0:
        return x
    wide, cos, sin = upcast(ctx, x), upcast(ctx, cos[:, None, ...]), upcast(ctx, sin[:, None, ...])
    if is_interleaved:
        real, imag = wide[..., 0 : 2 * pairs : 2], wide[..., 1 : 2 * pairs : 2]
    else:
        real, imag = wide[..., :pairs], wide[..., pairs : 2 * pairs]
    parts = [real * cos - imag * sin, real * sin + imag * cos]
    if is_interleaved:
        parts = [xp.reshape(xp.stack(parts, axis=-1), (*x.shape[:-1], 2 * pairs))]
    if 2 * pairs < x.shape[-1]:
        parts.append(wide[..., 2 * pairs :])
    return xp.astype(xp.concat(parts, axis=-1), x.dtype, copy=False)
