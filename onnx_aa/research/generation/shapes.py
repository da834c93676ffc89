"""Recipes for operators that make tensors, rearrange them, or read and write at indices."""

from __future__ import annotations

from math import prod

import numpy as np
from onnx import numpy_helper
from onnx_ir import DataType

from onnx_aa.core.value_types import HostArray
from onnx_aa.kernels._kernel import MICROSOFT
from onnx_aa.research.generation.draw import Draw, recipe


@recipe("Shape Size NonZero", exact=True)
def describe(d: Draw) -> None:
    x = d.tensor(0, d.shape())
    d.maybe(start=d.integer(-5, 5), end=d.integer(-5, 5))
    d.mark("which strings are zero", d.op_type == "NonZero" and x.dtype == object)


@recipe("Reshape", exact=True)
def reshape(d: Draw) -> None:
    x = d.tensor(0, d.shape())
    sizes = d.sample(x.shape, x.ndim)
    cut = d.integer(0, x.ndim)
    target = d.pick(sizes, [prod(sizes[:cut]), *sizes[cut:]]) or [1]
    if x.size:
        place = d.integer(0, len(target) - 1)
        target[place] = d.pick(-1, target[place])
        if x.ndim and target[0] == x.shape[0] and d.chance():
            target[0] = 0
    elif d.has("allowzero"):
        d.set(allowzero=1)
    else:
        target = list(x.shape)
    d.set(shape=target)


@recipe("Flatten", exact=True)
def flatten(d: Draw) -> None:
    x = d.tensor(0, d.shape(1))
    d.maybe(axis=d.pick(d.axis(x.ndim), d.axis(x.ndim), x.ndim))


@recipe("Squeeze Unsqueeze", exact=True)
def squeeze(d: Draw) -> None:
    shape = d.shape(1)
    axes = d.axes(len(shape))
    places = [axis % len(shape) for axis in axes]
    if d.op_type == "Squeeze":
        d.tensor(0, [1 if i in places else size for i, size in enumerate(shape)])
    else:
        d.tensor(0, [size for i, size in enumerate(shape) if i not in places])
    d.maybe(axes=axes)


@recipe("Transpose", exact=True)
def transpose(d: Draw) -> None:
    x = d.tensor(0, d.shape(), special=True)
    d.maybe(perm=d.sample(range(x.ndim), x.ndim) or None)


@recipe("Expand", exact=True)
def expand(d: Draw) -> None:
    shape = d.shape()
    d.tensor(0, d.broadcastable(shape))
    d.set(shape=d.broadcastable(shape))


@recipe("Tile", exact=True)
def tile(d: Draw) -> None:
    x = d.tensor(0, d.shape(1, 3))
    d.set(
        repeats=[d.pick(1, 1, 2, 2, 2, 3, 3, 0) for _ in x.shape],
        tiles=d.integer(1, 3),
        axis=d.axis(x.ndim),
    )


@recipe("Concat", exact=True)
def concat(d: Draw) -> None:
    shape = d.shape(1)
    axis = d.axis(len(shape))
    d.set(axis=axis)
    for index in range(d.pick(1, 2, 3, 5)):
        d.tensor(index, shape)
        shape[axis] = 0 if d.chance(0.15) else d.size()


@recipe("Split", exact=True)
def split(d: Draw) -> None:
    shape = d.shape(1)
    axis, d.outputs = d.axis(len(shape)), d.integer(1, 3)
    if d.chance():
        sizes = d.sizes(d.outputs, 0, 4)
        shape[axis] = sum(sizes)
        if d.version == 1:  # It has both an input and an attribute of this name.
            d.attributes["split"] = sizes
        else:
            d.set(split=sizes)
    else:
        short = d.integer(0, d.outputs - 1) * d.has("num_outputs")
        shape[axis] = d.size(3) * d.outputs - short
        d.cover(short=short)
        d.set(num_outputs=d.outputs)
    d.set(axis=axis)
    d.tensor(0, shape)


@recipe("DepthToSpace SpaceToDepth", exact=True)
def blocks(d: Draw) -> None:
    size = d.integer(1, 3)
    channels, height, width = d.shape(3, 3, empty=False)
    batch = min(d.size(0, 2), 2)
    if d.op_type == "DepthToSpace":
        d.tensor(0, [batch, channels * size**2, height, width])
    else:
        d.tensor(0, [batch, channels, height * size, width * size])
    d.maybe(blocksize=size, mode=d.pick("DCR", "CRD"))


@recipe("Pad", exact=True)
def pad(d: Draw) -> None:
    modes = ["constant", "constant", "reflect", "edge", "wrap"]
    d.maybe(mode=d.pick(*modes[: 4 + (d.version >= 19)]))
    mode = d.get("mode")
    x = d.tensor(0, d.shape(1, empty=mode == "constant"))
    axes = d.axes(x.ndim) if d.has("axes") and d.chance() else None
    sizes = np.array([x.shape[axis] for axis in axes or range(x.ndim)] * 2)
    pads = d.rng.randint(0, 4, len(sizes))
    if d.chance(0.4):
        place = sizes.argmin()
        pads[place + d.pick(0, len(sizes) // 2)] += min(2 * sizes[place], 20)
    if mode == "reflect" and d.chance(0.8):
        pads = np.minimum(pads, sizes - 1)
    if d.version > 1 and sizes[0] > 1 and d.chance(0.25):
        pads[0] = -1
    d.set(pads=pads.tolist(), paddings=pads.tolist(), axes=axes)
    d.cover(longer=np.any(pads > sizes), crops=pads[0] < 0)
    d.maybe(value=1.5)
    d.tensors(constant_value=[])
    d.mark("reflect padding longer than the axis", mode == "reflect" and np.any(pads >= sizes))
    d.mark("whether Pad crops or pads first", mode in ("reflect", "wrap") and pads[0] < 0)
    d.mark("the zero of float8e8m0", "e8m0" in x.dtype.name and d.get("constant_value") is None)


@recipe("CenterCropPad", exact=True)
def center_crop_pad(d: Draw) -> None:
    x = d.tensor(0, d.shape(1, empty=False))
    d.maybe(axes=d.axes(x.ndim))
    d.set(shape=d.sizes(len(d.get("axes") or x.shape), 1, 6))


@recipe("Trilu", exact=True)
@recipe("Trilu", domain=MICROSOFT, exact=True)
def trilu(d: Draw) -> None:
    d.tensor(0, d.shape(2), special=True)
    d.maybe(k=d.integer(-5, 5), upper=d.integer(0, 1))


@recipe("ReverseSequence", exact=True)
def reverse_sequence(d: Draw) -> None:
    x = d.tensor(0, d.shape(2, empty=False))
    time = d.integer(0, 1)
    d.set(time_axis=time, batch_axis=1 - time)
    d.tensor("sequence_lens", [x.shape[1 - time]], 1, x.shape[time])


@recipe("Constant", exact=True)
def constant(d: Draw) -> None:
    forms = {"int": 3, "ints": [1, -2], "float": 0.1, "floats": [0.5], "strings": ["a", "é"]}
    if d.has("value_int") and d.chance(0.3):
        form = d.pick(*forms)
        d.set(**{f"value_{form}": forms[form]})
    else:
        d.set(value=numpy_helper.from_array(d.values(d.output_type(), d.shape(), special=True)))


@recipe("ConstantOfShape", exact=True)
def constant_of_shape(d: Draw) -> None:
    d.set(input=d.shape())
    d.maybe(value=numpy_helper.from_array(d.values(d.output_type(), [1], special=True)))


@recipe("EyeLike", exact=True)
def eye_like(d: Draw) -> None:
    d.tensor(0, d.shape(2, 2))
    d.maybe(dtype=d.output_type(), k=d.integer(-4, 4))


@recipe("Range")
def range_(d: Draw) -> None:
    # Quarters are exact, so that no rounding decides the length.
    unit = 1 if d.type(0).is_integer() else 0.25
    start, limit = d.integers(2, -9 - d.size(), 9 + d.size())
    if d.focus.values == "extreme" and d.type(0).is_integer():
        start, limit = (n + int(d.type(0).max) - 4096 for n in (start, limit))
    delta = d.integer(1, 4) * (-1 if (limit < start) == d.chance(0.85) else 1)
    d.set(start=start * unit, limit=limit * unit, delta=delta * unit)


def _indices(d: Draw, shape: list[int], size: int) -> HostArray:
    return d.tensor("indices", shape, -size if d.version >= 11 else 0, size - 1)


@recipe("Gather", exact=True)
def gather(d: Draw) -> None:
    shape = d.shape(1, 3)
    d.maybe(axis=d.axis(len(shape)))
    size = shape[d.get("axis")] = shape[d.get("axis")] or 3
    d.tensor(0, shape, special=True)
    _indices(d, d.shape(0, 2), size)


@recipe("GatherElements", exact=True)
@recipe("Scatter ScatterElements")
def by_elements(d: Draw) -> None:
    reduces = _reduces(d)
    x = d.tensor(0, d.shape(1, 3, empty=False), special=not reduces)
    d.maybe(axis=d.axis(x.ndim))
    axis = d.get("axis")
    shape = [d.pick(size, d.integer(1, size)) for size in x.shape]
    if d.op_type == "GatherElements" or reduces:
        shape[axis] = d.integer(0, 3) if d.get("reduction") == "mul" else d.size()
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
    reduces = _reduces(d)
    x = d.tensor(0, d.shape(1, 3, empty=False), special=not reduces)
    depth = d.integer(1, x.ndim)
    count = prod(x.shape[:depth])
    places = d.sample(range(count), d.size())
    if reduces:
        places += places[:2]
    indices = np.stack(np.unravel_index(np.array(places, int), x.shape[:depth]), axis=-1)
    d.set(indices=indices - d.rng.randint(0, 2, indices.shape) * x.shape[:depth])
    d.tensors(updates=[len(places), *x.shape[depth:]])


def _reduces(d: Draw) -> bool:
    """Choose a reduction of a scatter, if any."""
    reductions = ["add", "mul", "max", "min"][: 4 if d.version >= 18 else 2]
    type_ = d.type(0)
    is_real = type_.is_integer() or type_.is_floating_point()
    if is_real and d.has("reduction") and d.chance(0.7):
        d.set(reduction=d.pick(*reductions))
        d.mark("integer overflow", d.get("reduction") == "mul" and type_.bitwidth == 8)
        return True
    d.maybe(reduction="none")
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
    steps = [d.pick(1, 1, 2, 3, -1, -2, 9, -9) if d.has("steps") else 1 for _ in range(count)]
    starts, ends = [], []
    for axis, step in zip(axes or range(count), steps, strict=True):
        size = x.shape[axis]
        low, high = sorted(d.integers(2, 0, size))
        lows = 0, low, low - size, -size - 2, -far - 1
        highs = high, high - size - 1, size + 2, far
        # One axis in ten runs against its step, and comes out empty.
        start, end = [d.pick(*lows), d.pick(*highs)][:: 1 if (step > 0) == d.chance(0.9) else -1]
        starts.append(start)
        ends.append(end)
        d.mark("a backward slice from far outside", step < 0 and (start < -size or end == far))
    d.cover(backward=min(steps) < 0, strided=max(map(abs, steps)))
    d.set(starts=starts, ends=ends, axes=axes, steps=None if set(steps) == {1} else steps)


@recipe("Compress", exact=True)
def compress(d: Draw) -> None:
    x = d.tensor(0, d.shape(1, 3))
    d.maybe(axis=d.axis(x.ndim))
    size = x.size if d.get("axis") is None else x.shape[d.get("axis")]
    d.tensor("condition", [d.pick(size, d.integer(0, size))])


@recipe("OneHot", exact=True)
def one_hot(d: Draw) -> None:
    depth = min(d.size(1), 100)
    x = d.tensor(0, d.shape(1, 3), -depth - 1 if d.version >= 11 else 0, depth + 1)
    d.set(depth=d.pick(depth, [depth]))
    d.tensor("values", [2])
    d.maybe(axis=d.axis(x.ndim + 1))
