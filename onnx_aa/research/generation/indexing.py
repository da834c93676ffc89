"""Recipes for operators that read or write at indices."""

from __future__ import annotations

from math import prod

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.value_types import HostArray
from onnx_aa.research.generation.draw import Draw, recipe


def _indices(d: Draw, shape: list[int], size: int) -> HostArray:
    return d.tensor("indices", shape, -size if d.version >= 11 else 0, size - 1)


@recipe("Gather", exact=True)
def gather(d: Draw) -> None:
    shape = d.shape(1, 3)
    d.maybe(axis=d.axis(len(shape)))
    size = shape[d.get("axis")] = d.integer(1, 4)
    d.tensor(0, shape, special=True)
    _indices(d, d.shape(0, 2), size)


@recipe("GatherElements", exact=True)
@recipe("Scatter ScatterElements")
def by_elements(d: Draw) -> None:
    x = d.tensor(0, d.shape(1, 3, empty=False))
    d.maybe(axis=d.axis(x.ndim))
    axis = d.get("axis")
    shape = [d.pick(size, d.integer(1, size)) for size in x.shape]
    if d.op_type == "GatherElements" or _reduces(d):
        shape[axis] = d.size()
        _indices(d, shape, x.shape[axis])
    else:  # No place may be written twice.
        orders = np.argsort(d.rng.uniform(size=x.shape), axis=axis)
        from_end = d.either_end(0, x.shape[axis])
        d.set(indices=orders[tuple(map(slice, shape))] + from_end)
    d.tensors(updates=shape)


@recipe("GatherND", exact=True)
def gather_nd(d: Draw) -> None:
    x = d.tensor(0, d.shape(1, empty=False))
    d.maybe(batch_dims=d.integer(0, x.ndim - 1))
    batch = d.get("batch_dims") or 0
    sizes = np.array(x.shape[batch : d.integer(batch + 1, x.ndim)])
    d.set(indices=d.rng.randint(-sizes, sizes, [*x.shape[:batch], *d.shape(0, 2), len(sizes)]))


@recipe("ScatterND")
def scatter_nd(d: Draw) -> None:
    x = d.tensor(0, d.shape(1, 3, empty=False))
    depth = d.integer(1, x.ndim)
    count = prod(x.shape[:depth])
    places = d.integers(d.size(), 0, count - 1) if _reduces(d) else d.sample(range(count), d.size())
    indices = np.stack(np.unravel_index(np.array(places, int), x.shape[:depth]), axis=-1)
    d.set(indices=indices)
    d.tensors(updates=[len(places), *x.shape[depth:]])


def _reduces(d: Draw) -> bool:
    """Choose a reduction of a scatter, if any."""
    reductions = ["add", "mul", "max", "min"][: 4 if d.version >= 18 else 2]
    type_ = d.type(0)
    is_real = type_.is_integer() or type_.is_floating_point()
    if is_real and d.has("reduction") and d.chance(0.6):
        d.set(reduction=d.pick(*reductions))
        d.mark("integer overflow", d.get("reduction") == "mul" and type_.bitwidth == 8)
        return True
    return False


@recipe("TensorScatter", exact=True)
def tensor_scatter(d: Draw) -> None:
    shape = d.shape(3, empty=False)
    d.maybe(axis=d.either_end(d.integer(1, len(shape) - 1), len(shape)))
    d.maybe(mode=d.pick("linear", "circular"))
    axis = d.get("axis")
    d.tensor(0, shape)
    room, shape[axis] = shape[axis], d.integer(1, shape[axis])
    d.tensor(1, shape)
    d.tensors(0, room - shape[axis] if d.get("mode") == "linear" else 9, write_indices=shape[:1])


@recipe("Slice DynamicSlice", exact=True)
def slice_(d: Draw) -> None:
    x = d.tensor(0, d.shape(1))
    axes = d.axes(x.ndim) if d.chance(0.7) else None
    count = len(axes or x.shape)
    index_type = d.type("starts") if d.version >= 10 or d.op_type != "Slice" else DataType.INT64
    far = int(index_type.max)
    steps = [d.pick(1, 1, 2, -1, -2) if d.has("steps") else 1 for _ in range(count)]
    starts = [d.pick(0 if step > 0 else -1, d.integer(-5, 5)) for step in steps]
    ends = [d.pick(far if step > 0 else -far - 1, d.integer(-5, 5)) for step in steps]
    d.set(starts=starts, ends=ends, axes=axes, steps=None if set(steps) == {1} else steps)


@recipe("Compress", exact=True)
def compress(d: Draw) -> None:
    x = d.tensor(0, d.shape(1, 3))
    d.maybe(axis=d.axis(x.ndim))
    size = x.size if d.get("axis") is None else x.shape[d.get("axis")]
    d.tensor("condition", [d.pick(size, d.integer(0, size))])


@recipe("OneHot", exact=True)
def one_hot(d: Draw) -> None:
    depth = d.integer(1, 4)
    x = d.tensor(0, d.shape(1, 3), -depth - 1 if d.version >= 11 else 0, depth + 1)
    d.set(depth=d.pick(depth, [depth]))
    d.tensor("values", [2])
    d.maybe(axis=d.axis(x.ndim + 1))
