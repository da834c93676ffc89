"""Quantisation in place, and products with weights of bytes or of a few bits through BLAS.

A weight keeps its size. Converting bytes takes as long as multiplying them by about five rows.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.memory import release_pages
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.primitives.fused import quantized_linear
from onnx_aa.primitives.quantization import (
    block_linear,
    dequantize,
    dynamic_quantize,
    per_map,
    quantize,
    quantized_conv,
    quantized_matmul,
)
from onnx_aa.tuned.quantized import EXACT, dynamic_steps, rescaled, steps_of
from onnx_aa_backends._overrides import override
from onnx_aa_backends._prepacking import Tiles, is_constant, prepacked

_TILE = 2**18
"""For a few rows, this much of a weight is converted at a time, so that it stays in the cache."""
_FEW_ROWS = 16


@override(quantize)
def numpy_quantize(ctx: Context, x: Array, zero_point: Array | None, *, to: DataType) -> Array:
    if not x.ndim or not x.size or x.dtype.char not in "fd":
        return NotImplemented
    y = np.rint(x)
    if zero_point is not None and zero_point.any():
        y += zero_point.astype(y.dtype)
    low, high = steps_of(to)
    if np.isnan(y.clip(low, high, out=y).min()):
        y[np.isnan(y)] = low
    return y.astype(ctx.dtype(to))


@override(dequantize)
def numpy_dequantize(ctx: Context, x: Array, scale: Array, zero_point: Array | None) -> Array:
    y = _centered(x, zero_point, scale.dtype)
    y *= scale
    return y


@override(dynamic_quantize)
def numpy_dynamic_quantize(ctx: Context, x: Array) -> Any:
    if x.dtype != np.float32 or not x.ndim or not x.size:
        return NotImplemented
    if (steps := dynamic_steps(float(x.min()), float(x.max()))) is None:
        return NotImplemented
    scale, zero_point, saturates = steps
    y = x / scale
    np.rint(y, out=y)
    y += zero_point
    if saturates:
        y.clip(0, 255, out=y)
    return y.astype(np.uint8), np.asarray(scale, x.dtype), np.asarray(zero_point, np.uint8)


@override(quantized_matmul)
def numpy_quantized_matmul(
    ctx: Context, a: Array, b: Array, a_zero_point: Array | None, b_zero_point: Array | None
) -> Array:
    if b.ndim != 2 or a.shape[-1] != len(b) or not (a.size and b.size):
        return NotImplemented
    return _product(a, b, a_zero_point, b_zero_point).astype(np.int32, copy=False)


@override(quantized_linear)
def numpy_quantized_linear(
    ctx: Context,
    a: Array,
    b: Array,
    a_zero_point: Array | None,
    b_zero_point: Array | None,
    scale: Array,
    bias: Array | None,
) -> Array:
    if not (a.size and b.size):
        return NotImplemented
    return rescaled(ctx, _product(a, b, a_zero_point, b_zero_point), None, scale, bias)


@override(quantized_conv)
def numpy_quantized_conv(
    ctx: Context,
    x: Array,
    w: Array,
    x_zero_point: Array | None,
    w_zero_point: Array | None,
    offset: Array | None,
    scale: Array,
    bias: Array | None,
    **placement: Any,
) -> Array:
    if not (x.size and w.size):
        return NotImplemented
    w_zero_point = per_map(ctx, w_zero_point, w.ndim - 1)
    run, group = _exact_run(w, w_zero_point, np.asarray), placement["group"]
    if not run or (group > 1 and run < w.shape[1]):
        return NotImplemented
    image, filters = _centered(x, x_zero_point), _centered(w, w_zero_point)

    def convolve(channels: slice) -> Array:
        part = image[:, channels] if group == 1 else image
        return ctx.primitives.conv(part, filters[:, channels], None, **placement)

    return rescaled(ctx, _in_runs(convolve, w.shape[1], run), offset, scale, bias, x.ndim - 2)


def _centered(x: HostArray, zero_point: HostArray | None, dtype: Any = np.float32) -> HostArray:
    y = x.astype(dtype)
    if zero_point is not None and np.count_nonzero(zero_point):
        y -= zero_point.astype(dtype)
    return y


def _product(
    a: HostArray, b: HostArray, a_zero_point: HostArray | None, b_zero_point: HostArray | None
) -> HostArray:
    rows = _centered(a, a_zero_point).reshape(-1, len(b))
    run = _exact_run(b, b_zero_point, np.transpose)
    if len(rows) <= _FEW_ROWS and b.flags.c_contiguous and b.size > 4 * _TILE:
        run = min(run, max(_TILE // b.shape[1], 4 * _FEW_ROWS))
    sums = _in_runs(lambda span: rows[:, span] @ _centered(b[span], b_zero_point), len(b), run)
    return sums.reshape(*a.shape[:-1], -1)


def _in_runs(multiply: Callable[[slice], HostArray], channels: int, run: int) -> HostArray:
    """The exact sums: as float32 if one run takes all the channels, and else as int32."""
    sums = multiply(slice(run))
    for start in range(run, channels, run):
        sums = sums.astype(np.int32, copy=False)
        sums += multiply(slice(start, start + run)).astype(np.int32)
    return sums


def _exact_run(
    weight: HostArray, zero_point: HostArray | None, by_output: Callable[[HostArray], HostArray]
) -> int:
    """How many input channels float32 can sum without rounding, whatever the input's bytes.

    `by_output` gives the weight the axes [outputs, channels, ...]. The input spans 255 steps about
    zero, so no partial sum exceeds 255 times that of an output's weights of one sign.
    """
    _, channels, *kernel = by_output(weight).shape
    always = EXACT // (255 * 255 * prod(kernel))
    if channels <= always or not is_constant(weight):
        return always

    def measure() -> int:
        w, run = by_output(_centered(weight, zero_point, np.int16)), channels
        signs = [np.maximum(x, 0).reshape(len(w), channels, -1) for x in (w, -w)]
        while run > always:
            parts = (x[:, start : start + run] for x in signs for start in range(0, channels, run))
            if all(255 * part.sum((1, 2), np.int64).max() <= EXACT for part in parts):
                return int(run)
            run = (run + 1) // 2 if run > 1 else 0
        return always

    given = None if zero_point is None else zero_point.tobytes()
    return int(prepacked(weight, ("exact run", by_output), measure, given))


@override(block_linear)
def numpy_block_linear(
    ctx: Context,
    x: Array,
    codes: Array,
    scales: Array,
    zero_points: Array | None,
    bias: Array | None,
    *,
    bits: int,
    may_round: bool,
) -> Array:
    tables = (codes, scales) if zero_points is None else (codes, scales, zero_points)
    if not (x.size and codes.size and x.dtype == np.float32 and all(map(is_constant, tables))):
        return NotImplemented

    def pack() -> tuple[Tiles, object]:
        tiles = Tiles.of(ctx, codes, scales, zero_points, bits)
        for table in tables:
            release_pages(table.ctypes.data, table.nbytes)
        return tiles, tables[1:]  # Their ids must stay theirs.

    tiles, _ = prepacked(codes, "tiles", pack, (id(scales), id(zero_points), bits))
    return tiles.linear(ctx, x, bias)
