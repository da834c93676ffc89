"""Fused nodes for inputs of any sizes, because written source cannot run their parts instead."""

from __future__ import annotations

from collections.abc import Mapping
from math import nan, prod
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.kernels.nn._windows import conv_windows
from onnx_aa.primitives.attention import sees_nothing


def holds(node: ir.Node, ranks: Mapping[str | None, int]) -> bool:
    """Return whether a fused node is sure to stand for its parts."""
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    rank, *others = (0 if x is None else ranks.get(x.name) for x in node.inputs)
    if given.get("rank", 0) > (rank or 0):
        return False
    match node.op_type:
        case "Linear":
            return others[0] == 2
        case "LayerNorm" | "RMSNorm":
            axes = [axis - (rank or 0) if axis >= 0 else axis for axis in given["axes"]]
            is_small = all(own is not None and own <= (rank or len(axes)) for own in others)
            return is_small and sorted(axes) == list(range(-len(axes), 0))
        case "Attention":
            mask, divisor = node.inputs[3], others[4]
            is_added = mask is None or mask.dtype != ir.DataType.BOOL
            has_matrices = not {0, 1} & {rank, *others[:2]}
            is_plain = is_added and has_matrices and divisor in (0, 1, None)
            return is_plain and given["axis"] in (-1, (rank or 0) - 1)
    return not node.op_type.startswith("Quantized")


def linear(
    ctx: Context,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str | None = None,
    transposed: bool = False,
) -> Array:
    """activation(x @ weight + bias + residual)."""
    weight = ctx.xp.matrix_transpose(weight) if transposed else weight
    return ctx.primitives.fused_linear(x, weight, bias, residual, activation=activation)


def conv_layer(
    ctx: Context,
    x: Array,
    w: Array,
    b: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str | None = None,
    group: int = 1,
    **window: Any,
) -> Array:
    """activation(Conv(x, w, b) + residual)."""
    x, windows = conv_windows(ctx, x, w, b, group, **window)
    options = {"group": group, **windows.placement}
    if residual is None or residual.ndim == x.ndim:
        return ctx.primitives.fused_conv(x, w, b, residual, activation=activation, **options)
    return ctx.primitives.activate(ctx.primitives.conv(x, w, b, **options) + residual, activation)


def attend(
    ctx: Context,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    bias: Array | None = None,
    divisor: Array | None = None,
    *,
    scale: float,
    clears_nan: bool = False,
) -> Array:
    """softmax(scale * q @ k / divisor + mask + bias) @ v. The leading axes broadcast.

    A query that sees no key gives NaN, or zeros with `clears_nan`.
    """
    xp = ctx.xp
    mask = mask if bias is None else mask + bias
    arrays = [q if divisor is None else q / divisor, xp.matrix_transpose(k), v, mask]
    batch = q.shape[:-2]
    if not (q.ndim == 4 and batch == k.shape[:-2] == v.shape[:-2] and _fits(mask, batch)):
        batch = np.broadcast_shapes(*(x.shape[:-2] for x in arrays if x is not None))
        arrays = [None if x is None else _as_heads(ctx, x, batch) for x in arrays]
    y = ctx.primitives.attention(*arrays, scale=scale)
    if mask is not None and not clears_nan:
        y = xp.where(sees_nothing(ctx, arrays[3]), nan, y)
    return y if len(batch) == 2 else xp.reshape(y, (*batch, *y.shape[2:]))


def _fits(mask: Array | None, batch: tuple[int, ...]) -> bool:
    if mask is None or mask.ndim < 3:
        return True
    pairs = zip(mask.shape[-3::-1], batch[::-1], strict=False)
    return mask.ndim <= 4 and all(own in (1, size) for own, size in pairs)


def _as_heads(ctx: Context, x: Array, batch: tuple[int, ...]) -> Array:
    matrix = (1, 1, *x.shape)[-2:]
    whole = ctx.xp.broadcast_to(x, (*batch, *matrix))
    return ctx.xp.reshape(whole, (prod(batch[:-1]), prod(batch[-1:]), *matrix))


FORMS = {"Linear": linear, "Conv": conv_layer, "Attention": attend}
