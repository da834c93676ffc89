"""XLA's convolution and windowed reductions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from math import prod
from operator import floordiv, mod, mul
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx_aa.core.context import Context
from onnx_aa.core.symbols import has_symbols, is_at_least
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.fused import fused_conv
from onnx_aa.primitives.matmul import upcast
from onnx_aa.primitives.windows import (
    Placement,
    Windows,
    add_bias,
    conv,
    conv_transpose,
    find_maxima,
    lowest,
    max_pool,
    mirrored,
    sum_pool,
)
from onnx_aa.tuned.windows import find_maxima_by_axes, max_by_axes, suits_taps, sum_by_axes
from onnx_aa_backends._overrides import override
from onnx_aa_backends.jax.gradients import differentiate_as
from onnx_aa_backends.jax.jitted import jitted
from onnx_aa_backends.jax.matmul import full_precision, precision
from onnx_aa_backends.jax.tracing import by_platform

_MOST_UNROLLED_TAPS = 49
_FEW_WINDOWS, _FEW_TAPS = 64, 9
"""On a CPU, XLA's convolution of so few takes twice as long as a product of matrices."""


@override(conv)
def jax_conv(
    ctx: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    group: int,
    bound: int | None = None,
    **placement: Unpack[Placement],
) -> Array:
    windows = _hashable(Windows(w.shape[2:], **placement))
    if not _is_supported(x, w) or 0 in windows.counts(x.shape[2:]):
        return NotImplemented
    if windows.is_mostly_padding(x.shape):
        return NotImplemented
    taps, count = prod(windows.kernel), x.shape[0] * prod(windows.counts(x.shape[2:]))
    is_depthwise = group == x.shape[1] == w.shape[0] != 1
    is_product = taps == 1 or (taps <= _FEW_TAPS and is_at_least(_FEW_WINDOWS, count))
    if has_symbols(x.shape[2:]):  # JAX cannot tell that the taps have one shape.
        is_depthwise = is_product = False
    if has_symbols(chain(*windows.pads)):  # Its convolution takes only numbers for these.
        x = ctx.primitives.pad(x, [(0, 0), (0, 0), *windows.pads])
        windows = windows._replace(pads=((0, 0),) * len(windows.pads))
    arrays = upcast(ctx, x), upcast(ctx, w), bias
    with full_precision(x.dtype):
        if is_depthwise and taps <= _MOST_UNROLLED_TAPS:
            y = by_platform(ctx, _depthwise_conv, _conv, *arrays, windows=windows, group=group)
        elif is_product and group == 1:
            y = by_platform(ctx, _conv_as_product, _conv, *arrays, windows=windows, group=group)
        else:
            y = _conv(*arrays, windows, group)
    return y.astype(x.dtype)


@override(fused_conv)
def jax_fused_conv(
    ctx: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    residual: Array | None = None,
    *,
    activation: str | None,
    **placement: Any,
) -> Array:
    if not ctx.is_traced(x):
        return NotImplemented
    # With the channels last here too, XLA cancels every transposition in a chain of layers.
    y = jnp.moveaxis(ctx.primitives.conv(x, w, bias, **placement), 1, -1)
    total = y if residual is None else y + jnp.moveaxis(residual, 1, -1)
    return jnp.moveaxis(ctx.primitives.activate(total, activation), -1, 1)


@override(conv_transpose)
def jax_conv_transpose(
    ctx: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    group: int,
    **placement: Unpack[Placement],
) -> Array:
    windows = _hashable(Windows(w.shape[2:], **placement))
    sizes = windows.covered(x.shape[2:])
    if not _is_supported(x, w) or 0 in sizes or has_symbols(chain(*windows.pads)):
        return NotImplemented
    arrays = upcast(ctx, x), upcast(ctx, w)
    with full_precision(x.dtype):
        if max(windows.dilations) > 1 or any(map(mod, windows.kernel, windows.strides)):
            y = _conv_transpose(*arrays, windows, group)
        else:
            shape = (x.shape[0], group * w.shape[1], *map(mul, x.shape[2:], windows.strides))
            ctx.reserve(shape, x.dtype)
            y = by_platform(
                ctx, _conv_by_phases, _conv_transpose, *arrays, windows=windows, group=group
            )
    return add_bias(ctx, y, bias).astype(x.dtype)


def _is_supported(x: Array, w: Array) -> bool:
    return bool(x.ndim <= 5 and jnp.issubdtype(x.dtype, jnp.floating) and x.size and w.size)


@partial(jax.jit, static_argnames=("windows", "group", "gaps"), inline=True)
def _conv(
    x: Array, w: Array, bias: Array | None, windows: Windows, group: int, gaps: Any = None
) -> Array:
    # With the channels last, a CPU convolves twice as fast.
    spatial = "DHW"[5 - x.ndim :]
    y = lax.conv_general_dilated(
        jnp.moveaxis(x, 1, -1),
        jnp.moveaxis(w, (0, 1), (-1, -2)),
        windows.strides,
        windows.pads,
        lhs_dilation=gaps,
        rhs_dilation=windows.dilations,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=group,
        precision=precision(),
    )
    return jnp.moveaxis(y if bias is None else y + bias, -1, 1)


@partial(jax.jit, static_argnames=("windows", "group"), inline=True)
def _conv_transpose(x: Array, w: Array, windows: Windows, group: int) -> Array:
    pairs = zip(windows.spans, windows.pads, strict=True)
    pads = tuple((span - 1 - before, span - 1 - after) for span, (before, after) in pairs)
    plain = windows._replace(strides=(1,) * len(pads), pads=pads)
    return _conv(x, mirrored(jnp, w, group), None, plain, group, windows.strides)


@partial(jax.jit, static_argnames=("windows", "group"))
def _depthwise_conv(x: Array, w: Array, bias: Array | None, windows: Windows, group: int) -> Array:
    """A sum over the taps, which XLA fuses. On a CPU, its own version is many times slower."""
    per_channel = (-1, *[1] * (x.ndim - 2))
    padded = jnp.pad(x, ((0, 0), (0, 0), *windows.pads))
    y: Array = 0 if bias is None else bias.reshape(per_channel)
    for tap, spans in _taps(windows, x.shape[2:]):
        y = y + padded[:, :, *spans] * w[:, 0, *tap].reshape(per_channel)
    return y


@partial(jax.jit, static_argnames=("windows", "group"), inline=True)
def _conv_as_product(x: Array, w: Array, bias: Array | None, windows: Windows, group: int) -> Array:
    padded = jnp.pad(jnp.moveaxis(x, 1, -1), ((0, 0), *windows.pads, (0, 0)))
    rows = jnp.concatenate([padded[:, *spans] for _, spans in _taps(windows, x.shape[2:])], -1)
    filters = jnp.moveaxis(w, (0, 1), (-1, -2)).reshape(-1, len(w))
    y = jnp.matmul(rows, filters, precision=precision())
    return jnp.moveaxis(y if bias is None else y + bias, -1, 1)


def _taps(windows: Windows, sizes: Sequence[int]) -> Iterator[tuple[tuple[int, ...], list[slice]]]:
    """Each position in the kernel, with the elements of the padded input that it meets."""
    counts = windows.counts(sizes)
    for tap in np.ndindex(*windows.kernel):
        axes = zip(map(mul, tap, windows.dilations), counts, windows.strides, strict=True)
        yield tap, [slice(first, first + (n - 1) * step + 1, step) for first, n, step in axes]


@partial(jax.jit, static_argnames=("windows", "group"), inline=True)
def _conv_by_phases(x: Array, w: Array, windows: Windows, group: int) -> Array:
    """A transposed convolution, as a plain one with a channel for each position within a stride.

    XLA's own version multiplies the zeros that it puts between the elements.
    """
    _, strides, _, pads = windows
    rank, takes, maps = len(strides), x.shape[1] // group, group * w.shape[1]
    kernel = tuple(map(floordiv, w.shape[2:], strides))
    w = w.reshape(group, takes, -1, *chain(*zip(kernel, strides, strict=True)))
    taps, phases = range(3, w.ndim, 2), range(4, w.ndim, 2)
    filters = jnp.flip(w, taps).transpose(0, 2, *phases, 1, *taps).reshape(-1, takes, *kernel)
    windows = Windows(kernel, (1,) * rank, (1,) * rank, tuple((k - 1, k - 1) for k in kernel))
    y = _conv(x, filters, None, windows, group)

    counts = y.shape[2:]
    y = y.reshape(x.shape[0], maps, *strides, *counts)
    y = jnp.moveaxis(y, range(2, 2 + rank), range(3, y.ndim, 2))
    y = y.reshape(x.shape[0], maps, *map(mul, counts, strides))
    cuts = [(-before, -after, 0) for before, after in ((0, 0), (0, 0), *pads)]
    return lax.pad(y, jnp.zeros((), y.dtype), cuts)


@override(max_pool)
def jax_max_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    # JAX has no gradient for dilated windows.
    if max(windows.dilations) > 1 or not suits_taps(x, windows):
        return _as_one_call(ctx, x, windows, max_by_axes)
    pooling = {"identity": lowest(ctx, x), "combine": lax.max, "windows": _hashable(windows)}
    y = by_platform(ctx, _pool_keeping_nan, _pool, x, **pooling)
    # In forward mode, JAX's own rule does not give a tie to the first maximum.
    portable: Any = (
        max_pool if has_symbols(x.shape[2:]) else partial(_as_one_call, pool=max_by_axes)
    )
    return differentiate_as(lambda y, x: portable(ctx, x, windows=windows), y, [x])


@partial(jax.jit, static_argnames=("identity", "combine", "windows"), inline=True)
def _pool(x: Array, identity: float, combine: Callable[..., Array], windows: Windows) -> Array:
    return jnp.moveaxis(_reduce(jnp.moveaxis(x, 1, -1), identity, combine, windows), -1, 1)


@partial(jax.jit, static_argnames=("identity", "combine", "windows"), inline=True)
def _pool_keeping_nan(x: Array, identity: float, combine: Any, windows: Windows) -> Array:
    """XLA on the CPU drops NaN from windows that do not overlap. One sum mostly rules it out."""
    x = jnp.moveaxis(x, 1, -1)
    y = _reduce(x, identity, combine, windows)

    def restore_nan() -> Array:
        return jnp.where(_reduce(jnp.isnan(x), False, lax.bitwise_or, windows), jnp.nan, y)

    if not jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.moveaxis(y, -1, 1)
    return jnp.moveaxis(lax.cond(jnp.isnan(x.sum()), restore_nan, lambda: y), -1, 1)


@override(sum_pool)
def jax_sum_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    if not suits_taps(x, windows):
        return _as_one_call(ctx, x, windows, sum_by_axes)
    return _pool(x, 0, lax.add, _hashable(windows))


@override(find_maxima)
def jax_find_maxima(ctx: Context, x: Array, *, windows: Windows) -> Array:
    return _as_one_call(ctx, x, windows, find_maxima_by_axes)


def _as_one_call(ctx: Context, x: Array, windows: Windows, pool: Callable[..., Array]) -> Array:
    """A portable pool under `jit`. Otherwise each of its many steps would be compiled alone."""
    if has_symbols(x.shape[2:]):
        return NotImplemented
    return jitted(pool)(ctx, x, windows=_hashable(windows))


def _hashable(windows: Windows) -> Windows:
    kernel, strides, dilations, pads = windows
    return Windows(tuple(kernel), tuple(strides), tuple(dilations), tuple(pads))


def _reduce(x: Array, identity: float, combine: Callable[..., Array], windows: Windows) -> Array:
    """With the channels last, as the convolutions around a pool have them."""
    return lax.reduce_window(
        x,
        np.asarray(identity, x.dtype),
        combine,
        (1, *windows.kernel, 1),
        (1, *windows.strides, 1),
        ((0, 0), *windows.pads, (0, 0)),
        window_dilation=(1, *windows.dilations, 1),
    )
