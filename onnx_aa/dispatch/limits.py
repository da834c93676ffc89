"""Refuses a tensor past `max_tensor_bytes` before it is made.

Every result is checked once it exists. That comes too late for one that is far larger than the
inputs, so two things are checked first: what the namespace is asked to create, and the shapes that
the rules below foresee.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import zip_longest
from math import ceil, prod
from typing import Any, TypeAlias

import numpy as np
from onnx_ir import DataType

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.context import Context
from onnx_aa.core.limits import Limits, check_tensor_size
from onnx_aa.core.namespaces import amended
from onnx_aa.core.overrides import F, Function, guard
from onnx_aa.core.symbols import larger
from onnx_aa.core.value_types import FLOATS, NUMPY_DTYPES, Array, DType, Value, element_type
from onnx_aa.kernels._kernel import versions_of
from onnx_aa.kernels.attention import group_query
from onnx_aa.kernels.math.matmul import squared_distances
from onnx_aa.kernels.ml import linear, trees
from onnx_aa.kernels.nn import conv, pooling
from onnx_aa.kernels.nn._windows import filter_windows
from onnx_aa.kernels.quantized import gguf, qlinear
from onnx_aa.kernels.signal import fourier_matrix, fourier_transform, transformed_shape
from onnx_aa.kernels.vision import detection
from onnx_aa.primitives import fused, quantization, resampling, windows
from onnx_aa.primitives import matmul as products
from onnx_aa.primitives.control_flow import Values, loop, scan
from onnx_aa.primitives.indexing import pad, take
from onnx_aa.primitives.resampling import Method, Stretch
from onnx_aa.primitives.windows import Windows
from onnx_aa.tuned.control_flow import too_many_trips

Size: TypeAlias = tuple[Sequence[int], DType]


@lru_cache(maxsize=64)
def bounded_namespace(backend: Backend, limits: Limits) -> Any:
    """The backend's namespace, whose functions that make large arrays of small ones check first."""
    xp, types = backend.xp, backend.element_types

    def bounded(name: str, size: Callable[..., Size]) -> Function:
        function = getattr(xp, name)

        def run(*args: Any, **kwargs: Any) -> Array:
            shape, dtype = size(*args, **kwargs)
            check_tensor_size(limits, shape, types.get(dtype, DataType.FLOAT))
            return function(*args, **kwargs)

        return run

    return amended(xp, **{name: bounded(name, size) for name, size in _CREATING.items()})


def _filled(shape: Any, *fill: Any, dtype: DType = None, **_: Any) -> Size:
    return shape if isinstance(shape, tuple | list) else (shape,), dtype


def _counted(start: Any, stop: Any = None, step: Any = 1, *, dtype: DType = None, **_: Any) -> Size:
    start, stop = (0, start) if stop is None else (start, stop)
    is_known = all(isinstance(bound, int | float) for bound in (start, stop, step))
    return (ceil((stop - start) / step),) if is_known else (), dtype


def _tiled(x: Array, repetitions: Sequence[int]) -> Size:
    pairs = zip_longest(x.shape[::-1], repetitions[::-1], fillvalue=1)
    return [size * count for size, count in pairs][::-1], x.dtype


_CREATING: dict[str, Callable[..., Size]] = {
    **dict.fromkeys(("zeros", "ones", "empty", "full"), _filled),
    "arange": _counted,
    "broadcast_to": lambda x, shape: (shape, x.dtype),
    "tile": _tiled,
}


def most_elements(limits: Limits, type_: DataType) -> int:
    return limits.max_tensor_bytes // NUMPY_DTYPES[type_].itemsize


def bounded_broadcast(function: Function, limits: Limits, type_: DataType) -> Function:
    """A kernel whose result has the shape that its inputs broadcast to, held to the limit."""
    most = most_elements(limits, type_)

    def bounded(*inputs: Array) -> Value:
        size = 1  # An upper bound, which spares most calls the exact one.
        for x in inputs:
            size *= prod(x.shape)
        if type(size) is int and size > most:
            check_tensor_size(limits, broadcast_shape(x.shape for x in inputs), type_)
        return function(*inputs)

    return bounded


def broadcast_shape(shapes: Iterable[Sequence[int]]) -> list[int]:
    """The shape that these broadcast to, if they do. A symbolic size stands for itself."""
    axes = zip_longest(*map(reversed, shapes), fillvalue=1)
    return [next((n for n in sizes if type(n) is not int or n != 1), 1) for sizes in axes][::-1]


def size_of(*definitions: Function) -> Callable[[F], F]:
    """Register a rule that has a definition's parameters, and gives its largest shape and dtype.

    It runs before the definition has checked its arguments. It may return None.
    """

    def register(rule: F) -> F:
        @guard(*definitions)
        def limited(ctx: Context, run: Function, *args: Any, **kwargs: Any) -> Any:
            if size := rule(ctx, *args, **kwargs):
                most = 16 * prod(size[0])  # No element has more bytes.
                if type(most) is not int or most > ctx.limits.max_tensor_bytes:
                    ctx.reserve(*size)
            return run(*args, **kwargs)

        return rule

    return register


# Tensors, products and signals


@size_of(take)
def _taken(ctx: Context, x: Array, indices: Array, *, axis: int) -> Size | None:
    if x.ndim == 1 or not indices.ndim:  # It then has no more elements than an input.
        return None
    shape = list(x.shape)
    shape[axis : axis + 1 or None] = indices.shape
    return shape, x.dtype


@size_of(products.matmul, products.linear)
def _product(ctx: Context, a: Array, b: Array, *bias: Array, **_: Any) -> Size:
    left, right = a.shape, b.shape
    batch = broadcast_shape((left[:-2], right[:-2])) if len(right) > 2 else left[:-2]
    return (*batch, *left[-2:-1], *right[1:][-1:]), a.dtype


@size_of(pad)
def _padded(ctx: Context, x: Array, pads: Sequence[tuple[int, int]], **_: Any) -> Size:
    return [size + sum(pair) for size, pair in zip(x.shape, pads, strict=False)], x.dtype


@size_of(*versions_of("Concat"))
def _joined(ctx: Context, inputs: Sequence[Array], axis: int = 1) -> Size:
    return (sum([prod(x.shape) for x in inputs]),), inputs[0].dtype


@size_of(*versions_of("ConcatFromSequence"))
def _joined_sequence(ctx: Context, input_sequence: Sequence[Array], **_: Any) -> Size | None:
    return _joined(ctx, list(input_sequence)) if input_sequence else None


@size_of(*versions_of("Constant"))
def _dense(ctx: Context, sparse_value: Any = None, **_: Any) -> Size | None:
    return sparse_value and (sparse_value.dims, ctx.dtype(ctx.output_types[0]))


@size_of(*versions_of("OneHot"))
def _one_hot(ctx: Context, indices: Array, depth: int, values: Array, axis: int) -> Size:
    return [larger(size, 1) for size in (*indices.shape, depth)], values.dtype


@size_of(squared_distances)
def _distances(ctx: Context, a: Array, b: Array) -> Size:
    return (a.shape[0], b.shape[0]), a.dtype


@size_of(*(f for name in ("Hann", "Hamming", "Blackman") for f in versions_of(f"{name}Window")))
def _window(ctx: Context, size: int, **_: Any) -> Size:
    return (size,), ctx.widest_float


@size_of(*versions_of("MelWeightMatrix"))
def _mel_bands(ctx: Context, num_mel_bins: int, dft_length: int, **_: Any) -> Size:
    return (max(dft_length, 0) // 2 + 1, num_mel_bins + 2), ctx.widest_float


@size_of(fourier_transform)
def _spectrum(ctx: Context, x: Array, *arguments: Any) -> Size:
    return transformed_shape(x, *arguments), x.dtype


@size_of(fourier_matrix)
def _fourier_matrix(ctx: Context, used: int, parts: int, bins: int, *_: Any) -> Size:
    return (used, 2, bins, 2), ctx.widest_float


@guard(loop)
def _loop(ctx: Context, run: Function, body: Function, *arguments: Any) -> Any:
    """Counts the trips that run in Python. A library's own loop counts those that it traces."""

    def limited(trip: Array, *inputs: Value) -> Any:
        if not isinstance(trip, np.ndarray):
            return body(trip, *inputs)
        if (done := int(trip)) >= ctx.limits.max_loop_trips:
            raise too_many_trips(done)
        results = body(trip, *inputs)
        _check_rows(ctx, done + 1, results[len(inputs) :])
        return results

    return run(limited, *arguments)


@guard(scan)
def _scan(ctx: Context, run: Function, body: Function, state: Values, inputs: Values) -> Any:
    def limited(*values: Value) -> Any:
        results = body(*values)
        _check_rows(ctx, inputs[0].shape[0], results[len(state) :])
        return results

    return run(limited, state, inputs)


def _check_rows(ctx: Context, count: int, row: Values) -> None:
    for x in row:
        check_tensor_size(ctx.limits, (count, *x.shape), element_type(transfer.type_of(x)))


# Windows, networks and images


@guard(filter_windows)
def _convolved(ctx: Context, run: Function, x: Any, w: Any, group: int, **window: Any) -> Windows:
    """Every convolution places its windows first, from these two shapes. Bytes add up in int32."""
    found: Windows = run(x, w, group, **window)
    type_ = ctx.output_types[0] if ctx.output_types[0] in FLOATS else DataType.INT32
    check_tensor_size(ctx.limits, (x[0], w[0], *found.counts(x[2:])), type_)
    return found


@size_of(windows.conv_transpose)
def _spread(ctx: Context, x: Array, w: Array, bias: Array, *, group: int, **placement: Any) -> Size:
    sizes = Windows(w.shape[2:], **placement).covered(x.shape[2:])
    return (x.shape[0], group * w.shape[1], *sizes), x.dtype


@size_of(windows.sum_pool, windows.max_pool)
def _pooled(ctx: Context, x: Array, *, windows: Windows) -> Size:
    return (*x.shape[:2], *windows.counts(x.shape[2:])), x.dtype


@size_of(windows.find_maxima)
def _maxima(ctx: Context, x: Array, *, windows: Windows) -> Size:
    return _pooled(ctx, x, windows=windows)[0], ctx.index_dtype


@size_of(pooling.count_taps)
def _counts(ctx: Context, x: Array, windows: Windows, padding: object) -> Size:
    return windows.counts(x.shape[2:]), x.dtype


@size_of(windows.tap_positions)
def _tap_positions(ctx: Context, windows: Windows, sizes: Sequence[int]) -> Size:
    return (*windows.kernel, *windows.counts(sizes)), ctx.index_dtype


@size_of(windows.fold)
def _folded(ctx: Context, columns: Array, *, windows: Windows, sizes: Sequence[int]) -> Size:
    return (*columns.shape[:2], *sizes), columns.dtype


@size_of(conv.read_linearly)
def _samples(ctx: Context, planes: Array, points: Sequence[Array], sizes: object) -> Size:
    return (*planes.shape[:-1], points[0].shape[-1]), planes.dtype


@size_of(resampling.resize)
def _resized(ctx: Context, x: Array, stretches: Mapping[int, Stretch], method: Method) -> Size:
    return [stretches[i].resized if i in stretches else n for i, n in enumerate(x.shape)], x.dtype


@size_of(resampling.nearest_indices, resampling.filter_taps)
def _resize_table(ctx: Context, stretch: Stretch, method: Method, *_: DType) -> Size:
    taps = 1 if method.mode == "nearest" else 2 * resampling.filter_width(stretch, method)[1]
    return (taps, stretch.resized), ctx.index_dtype


@size_of(resampling.grid_sample)
def _sampled(ctx: Context, x: Array, grid: Array, **_: Any) -> Size:
    return (*x.shape[:2], *grid.shape[1:-1]), x.dtype


@size_of(*versions_of("AffineGrid"))
def _grid(ctx: Context, theta: Array, size: Sequence[int], **_: Any) -> Size:
    return [max(n, 1) for n in (*size[:1], *size[2:], len(size[2:]))], theta.dtype


@size_of(*versions_of("RoiAlign"))
def _aligned(ctx: Context, x: Array, rois: Array, *_: Array, **given: Any) -> Size:
    return (*rois.shape[:1], *x.shape[1:2], given["output_height"], given["output_width"]), x.dtype


@size_of(*versions_of("MaxRoiPool"))
def _pooled_regions(ctx: Context, x: Array, rois: Array, pooled_shape: Any, **_: Any) -> Size:
    return (*rois.shape[:1], *x.shape[1:2], *pooled_shape), x.dtype


@size_of(detection.align_regions)
def _taps(
    ctx: Context, rows: Array, shape: Any, regions: Any, bins: Any, samples: Any, mode: str
) -> Size:
    return (regions[0].shape[0], *bins, 4, *samples), ctx.index_dtype


@size_of(fused.fused_linear)
def _layer(ctx: Context, x: Array, weight: Array, *_: Array, **__: Any) -> Size:
    return (*x.shape[:-1], weight.shape[1]), x.dtype


# Classical models


@size_of(trees.tree_votes)
def _votes(ctx: Context, rows: Array, forest: trees.Trees, aggregate: str) -> Size:
    return (rows.shape[0], forest.targets), rows.dtype


@size_of(linear.pair_weights)
def _pair_weights(ctx: Context, coefficients: object, counts: Sequence[int]) -> Size:
    return (sum(counts), len(counts) * (len(counts) - 1) // 2), ctx.widest_float


# Attention and quantised weights


@size_of(group_query.append_to_cache)
def _cache(ctx: Context, pasts: object, news: Sequence[Array], *span_and_total: Any) -> Size:
    return (*news[0].shape[:2], span_and_total[-1], news[0].shape[3]), news[0].dtype


@size_of(quantization.quantized_matmul, fused.quantized_linear)
def _byte_product(ctx: Context, a: Array, b: Array, *_: Array) -> Size:
    return _product(ctx, a, b)[0], ctx.xp.int32


@size_of(quantization.block_linear)
def _block_product(ctx: Context, x: Array, codes: Array, *_: Array, **__: Any) -> Size:
    return (*x.shape[:-1], codes.shape[0]), x.dtype


@size_of(qlinear.qlinear_add, qlinear.qlinear_mul, qlinear.qlinear_where)
def _dequantized_operands(ctx: Context, *inputs: Array, **named: Array) -> Size:
    shapes = [x.shape for x in (*inputs, *named.values()) if x is not None]
    return broadcast_shape(shapes), ctx.xp.float32


@size_of(gguf.dequantize_packed)
def _decoded(ctx: Context, x: Array, *, shape: Sequence[int], **_: Any) -> Size:
    return shape, ctx.xp.float32
