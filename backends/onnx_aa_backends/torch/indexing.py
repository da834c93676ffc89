"""Indexing, padding, selection and views of bits, without changing any tensor in place."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.symbols import has_symbols, is_at_least, is_zero
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.bits import bitcast
from onnx_aa.primitives.indexing import pad, scatter, take, take_along_axis, top_k
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch._private import is_jit_tracing
from onnx_aa_backends.torch.gradients import may_differentiate
from onnx_aa_backends.torch.modes import (
    is_plain_inference,
    is_recorded_on_cpu,
    is_recording,
)

_INDEX_TYPES = (torch.int64, torch.int32)
_REDUCTIONS = {"mul": "prod", "max": "amax", "min": "amin"}


@override(take)
def torch_take(ctx: Context, x: Array, indices: Array, *, axis: int) -> Array:
    """torch refuses negative indices. Where it can say so, that is cheaper than turning them."""
    if indices.dtype not in _INDEX_TYPES:
        return NotImplemented
    if not x.is_cpu or not is_plain_inference([x]):
        is_one_launch = x.is_cuda and is_plain_inference([x])
        if not (is_one_launch or is_recording()):
            return NotImplemented
        # `x[:, indices]`. Inductor fails on a constant index of rank 0.
        y = torch.ops.aten.index(
            x, [*[None] * (axis % x.ndim), indices if indices.ndim else indices[None]]
        )
        return y if indices.ndim else y.squeeze(axis)
    if not indices.ndim:
        return x.select(axis, indices.item())
    try:
        taken = x.index_select(axis, indices if indices.ndim == 1 else indices.reshape(-1))
    except (IndexError, RuntimeError):
        return NotImplemented
    return taken if indices.ndim == 1 else taken.unflatten(axis, indices.shape)


@override(take_along_axis)
def torch_take_along_axis(ctx: Context, x: Array, indices: Array, *, axis: int) -> Array:
    if not has_symbols((*x.shape, *indices.shape)):
        return NotImplemented
    # `take_along_dim` would tie the trace to the sizes of its example.
    shape = [
        own if other == 1 else other for own, other in zip(x.shape, indices.shape, strict=True)
    ]
    shape[axis] = indices.shape[axis]
    indices = torch.where(indices < 0, indices + x.shape[axis], indices).expand(shape)
    shape[axis] = -1
    return x.expand(shape).gather(axis, indices)


@override(pad)
def torch_pad(
    ctx: Context,
    x: Array,
    pads: Sequence[tuple[int, int]],
    *,
    mode: str = "constant",
    value: Array | float = 0,
) -> Array:
    amounts = [amount for pair in reversed(pads) for amount in pair]
    if all(map(is_zero, amounts)):
        return x
    # torch takes the value as a double.
    is_exact = isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53)
    if mode != "constant" or not is_exact or not all(is_at_least(n, 0) for n in amounts):
        return NotImplemented
    return torch.nn.functional.pad(x, amounts, value=value)


@override(scatter)
def torch_scatter(
    ctx: Context, x: Array, indices: Array, updates: Array, *, reduction: str = "none"
) -> Array:
    if indices.shape[0] == 0:
        return x
    indices = indices.long()
    by_row = (-1, *(1,) * (x.ndim - 1))
    if reduction != "none" and is_recorded_on_cpu(updates):
        # Inductor writes into `x` even while it reads it as `updates`. It would drop a plain copy.
        updates = updates.neg().neg()
    if reduction == "add":
        return x.index_add(0, indices, updates)
    if reduction == "none":
        # torch leaves open which duplicate wins, and would pass a gradient to each of them.
        positions = torch.arange(indices.shape[0], device=x.device)
        nobody = torch.full(x.shape[:1], -1, device=x.device)
        last = nobody.scatter_reduce(0, indices, positions, "amax")
        if is_plain_inference([x, updates]):  # All duplicates write the winner.
            winners = updates.index_select(0, last.index_select(0, indices))
            return x.index_copy(0, indices, winners)
        # A symbolic number of updates may be 0.
        rows = torch.cat([updates, x[:1]]) if has_symbols(indices.shape) else updates
        return torch.where(last.view(by_row) < 0, x, rows.index_select(0, last.clamp(min=0)))
    # torch's product has a wrong forward derivative, and no second one at several zeros.
    if x.is_complex() or (reduction == "mul" and any(map(may_differentiate, (x, updates)))):
        return NotImplemented
    targets = indices.reshape(by_row).expand(updates.shape)
    return x.scatter_reduce(0, targets, updates, _REDUCTIONS[reduction])


_BATCHES_VIEWS = torch.__version__ >= "2.13"
"""torch 2.4 cannot view another dtype under `vmap`. The versions between are untested.
`torch.jit.trace` never can."""


@override(bitcast)
def torch_bitcast(ctx: Context, x: Array, *, to: DataType) -> Array:
    if is_jit_tracing() or (not _BATCHES_VIEWS and _private.is_wrapped(x)):
        return NotImplemented
    return x.detach().resolve_conj().resolve_neg().view(ctx.dtype(to))


@override(top_k)
def torch_top_k(ctx: Context, x: Array, k: int, *, largest: bool) -> Array:
    if not x.is_cpu or ctx.is_traced(x) or k >= x.shape[-1]:
        return NotImplemented
    # torch breaks ties as it likes. One more element shows whether any tie bears on the result.
    values, indices = torch.topk(x, k + 1, largest=largest)
    earlier, later = values[..., :-1], values[..., 1:]
    is_strict = earlier > later if largest else earlier < later
    return indices[..., :k] if is_strict.all() else NotImplemented
