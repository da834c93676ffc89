"""XLA's convolution and windowed reductions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx_aa.context import Context
from onnx_aa.primitives.conv import conv
from onnx_aa.primitives.pooling import lowest, max_pool, sum_pool
from onnx_aa.primitives.windows import Windows
from onnx_aa.value_types import Array
from onnx_aa_backends._overrides import override


@override(conv)
def jax_conv(
    ctx: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    strides: Sequence[int],
    pads: Sequence[tuple[int, int]],
    dilations: Sequence[int],
    group: int,
    bound: int | None = None,
) -> Array:
    if x.ndim > 5 or not jnp.issubdtype(x.dtype, jnp.floating) or not x.size or not w.size:
        return NotImplemented
    return _conv(x, w, bias, tuple(strides), tuple(map(tuple, pads)), tuple(dilations), group)


@partial(jax.jit, static_argnames=("strides", "pads", "dilations", "group"))
def _conv(
    x: Array,
    w: Array,
    bias: Array | None,
    strides: Sequence[int],
    pads: Sequence[tuple[int, int]],
    dilations: Sequence[int],
    group: int,
) -> Array:
    # With the channels last, a CPU convolves twice as fast.
    wide, spatial = jnp.promote_types(x.dtype, jnp.float32), "DHW"[5 - x.ndim :]
    y = lax.conv_general_dilated(
        jnp.moveaxis(x, 1, -1).astype(wide),
        jnp.moveaxis(w, (0, 1), (-1, -2)).astype(wide),
        strides,
        pads,
        rhs_dilation=dilations,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=group,
        precision=lax.Precision.HIGHEST,
    )
    return jnp.moveaxis(y if bias is None else y + bias, -1, 1).astype(x.dtype)


@override(max_pool)
def jax_max_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    if max(windows.dilations) > 1:  # JAX has no gradient for it.
        return NotImplemented
    return _reduce(x, lowest(ctx, x), lax.max, windows)


@override(sum_pool)
def jax_sum_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    return _reduce(x, 0, lax.add, windows)


def _reduce(x: Array, identity: float, combine: Callable[..., Array], windows: Windows) -> Array:
    if not x.size or 0 in windows.counts(x.shape[2:]):
        return NotImplemented
    return lax.reduce_window(
        x,
        np.asarray(identity, x.dtype),
        combine,
        (1, 1, *windows.kernel),
        (1, 1, *windows.strides),
        ((0, 0), (0, 0), *windows.pads),
        window_dilation=(1, 1, *windows.dilations),
    )
