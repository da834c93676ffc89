"""Fused attention, and key-value caches that grow without being copied."""

from __future__ import annotations

from math import inf
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.dlpack import from_dlpack

from onnx_aa.core.context import Context
from onnx_aa.core.symbols import is_at_least
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.attention import attention, both_masks, causal_mask, extend_cache
from onnx_aa.tuned.attention import LEAST_CACHE_BYTES, with_room
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch._private import data_address, is_forward_mode, is_lazy_copy
from onnx_aa_backends.torch.cuda import attention_without_cudnn
from onnx_aa_backends.torch.gradients import may_differentiate
from onnx_aa_backends.torch.matmul import multiplies_natively
from onnx_aa_backends.torch.modes import is_plain_inference

_IS_RECENT = torch.__version__ >= "2.5"
"""Since then query heads can share keys, and a query that sees no key gives zeros on a CPU."""
_MASKED = -(2.0**100)
"""A mask from here down leaves nothing of the score that it is added to."""
_VECTOR_WIDTH = 16
"""With fewer keys and no mask, the CPU kernel turns a row of NaN scores into zeros."""


@override(attention)
def torch_attention(
    ctx: Context,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    scale: float,
    is_causal: bool = False,
) -> Array:
    if not _can_fuse(q, k, v, mask) or scale <= 0:  # A hidden key's -inf may be scaled too.
        return NotImplemented
    options: dict[str, Any] = {}
    (batch, heads, queries, _), groups = q.shape, k.shape[1]
    is_one_token = type(queries) is int and queries == 1 and not is_causal
    if heads != groups and is_one_token and (mask is None or mask.ndim < 3 or mask.shape[-3] == 1):
        # The heads of a group stand in for its queries, so each key is read once.
        y = torch_attention(
            ctx, q.reshape(batch, groups, heads // groups, -1), k, v, mask, scale=scale
        )
        return y.reshape(batch, heads, 1, -1)
    # On CUDA, shared keys would send float32 and masks past the fused kernels.
    if heads != groups and _IS_RECENT and q.is_cpu:
        options["enable_gqa"] = True
    elif heads != groups:
        k, v = (x.repeat_interleave(heads // groups, dim=1) for x in (k, v))
    if mask is None and q.is_cpu and not is_at_least(k.shape[2], _VECTOR_WIDTH):
        mask = q.new_zeros(k.shape[2])
    if mask is None:
        return _fused(ctx, q, k, v, None, is_causal=is_causal, scale=scale, **options)

    seen: Array = both_masks(ctx, mask, causal_mask(ctx, q, k)) if is_causal else mask
    if _IS_RECENT and q.is_cpu:
        return _fused(ctx, q, k, v, _over_keys(seen, k.shape[2]), scale=scale, **options)
    seen, is_fully_masked = ctx.shared(_safe_mask, seen, k.shape[2])
    y = _fused(ctx, q, k, v, seen, is_causal=False, scale=scale, **options)
    # In place, the heads stay side by side, so that merging them copies nothing.
    return (y.masked_fill_ if is_plain_inference([y]) else y.masked_fill)(is_fully_masked, 0)


def _fused(ctx: Context, q: Array, k: Array, v: Array, mask: Array | None, **options: Any) -> Array:
    y = NotImplemented
    if q.is_cuda and q.element_size() == 2 and not ctx.is_in_users_trace(q):
        y = attention_without_cudnn(ctx, q, k, v, mask, **options)
    return scaled_dot_product_attention(q, k, v, mask, **options) if y is NotImplemented else y


def _over_keys(mask: Array, keys: int) -> Array:
    return mask.expand(*(1,) * (4 - max(mask.ndim, 1)), *mask.shape[:-1], keys)


def _safe_mask(ctx: Context, mask: Array, keys: int) -> tuple[Array, Array]:
    """A mask in which each query sees a key, and whether it saw none before."""
    seen, is_boolean = _over_keys(mask, keys), mask.dtype is torch.bool
    if seen.dtype in (torch.float32, torch.bfloat16) and not seen.is_cpu:
        # CUDA's kernel multiplies by log2(e), which turns the lowest float into -inf. So
        # what lies below `_MASKED` moves halfway toward it.
        seen = torch.maximum(seen, torch.rsub(seen, _MASKED / 2, alpha=-0.5))
    is_fully_masked = (~seen if is_boolean else seen == -inf).all(dim=-1, keepdim=True)
    return seen.masked_fill(is_fully_masked, is_boolean), is_fully_masked


def _can_fuse(q: Array, k: Array, v: Array, mask: Array | None) -> bool:
    if not multiplies_natively(q) or q.numel() == 0 or v.numel() == 0:
        return False
    if mask is not None and mask.dtype not in (torch.bool, q.dtype):
        return False
    # The fused kernels have no rule for `vmap`, forward derivatives or second derivatives. On an
    # accelerator, the memory that they save in training is worth the last of these.
    if _private.innermost_transform() is not None or is_forward_mode():
        return False
    return not (q.is_cpu and any(may_differentiate(x) for x in (q, k, v, mask) if x is not None))


class _Buffer(NamedTuple):
    tensor: Array
    alias: Array
    """The same memory, which can be written without torch making a copy."""
    length: int


_buffers: WeakKeyDictionary[Any, _Buffer] = WeakKeyDictionary()
"""By each cache's storage. The first continuation takes the entry, so no two share a spare."""
_spares: WeakKeyDictionary[Any, tuple[_Buffer, ref[Any]]] = WeakKeyDictionary()
"""By each cache's storage: the buffer of the cache that it continues, and that one's storage."""


@override(extend_cache)
def torch_extend_cache(ctx: Context, past: Array, new: Array) -> Array:
    """Each cache is a lazy copy of its buffer, which gets its own memory if anyone writes to it.

    Pickling a tensor writes its whole buffer, so a buffer changes only while no cache shows it. Two
    take turns: the next cache goes into that of the cache before last, which lacks only a few rows.
    """
    if not (
        is_lazy_copy and past.is_cpu and past.dtype is new.dtype and is_plain_inference([past, new])
    ):
        return NotImplemented
    if past.nbytes < LEAST_CACHE_BYTES:
        return NotImplemented
    middle, length = past.shape[2], past.shape[2] + new.shape[2]
    storage = past.untyped_storage()
    own = _buffers.pop(storage, None) if is_lazy_copy(past) else None
    own = own if own and _is_whole(past, own) else None
    spare, shown_by = _spares.pop(storage, (None, lambda: None))
    with torch.inference_mode(False), torch.no_grad():
        if not (own and spare) or shown_by() is not None or spare.tensor.shape[2] < length:
            tensor = past.new_zeros((*past.shape[:2], with_room(length), past.shape[3]))
            spare = _Buffer(tensor, from_dlpack(tensor), 0)
        spare.alias[:, :, spare.length : middle] = past[:, :, spare.length :]
        spare.alias[:, :, middle:length] = new
        cache = _private.lazy_copy(spare.tensor)[:, :, :length]
    _buffers[cache.untyped_storage()] = spare._replace(length=length)
    if own:
        _spares[cache.untyped_storage()] = own, ref(storage)
    return cache


def _is_whole(past: Array, buffer: _Buffer) -> bool:
    """Whether it is a view of all the buffer's filled rows, to which nothing was written."""
    rows = buffer.alias[:, :, : buffer.length]
    is_alike = (past.dtype, past.shape, past.stride()) == (rows.dtype, rows.shape, rows.stride())
    return bool(is_alike and not past.storage_offset() and data_address(past) == data_address(rows))
