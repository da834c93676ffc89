"""Random arguments for each primitive that a backend overrides, on both sides of its thresholds."""

from math import prod

import numpy as np
from onnx_ir import DataType

from onnx_aa.primitives.resampling import ROUNDINGS, Method, Stretch
from onnx_aa.primitives.windows import Windows
from tests.backends.sweeps import FLOATS, WIDE, Weight, sweep

BYTES = (np.int8, np.uint8)
ACTIVATIONS = (None, "relu", "relu6", "gelu", "gelu_tanh", "silu")


def call(*positional, **keywords):
    return positional, keywords


def _any_floats(d, dtypes=FLOATS):
    return d.floats(d.shape(), d.pick(*dtypes), d.pick(0.01, 1, 4, 50), special=True)


def _any_numbers(d, shape):
    dtype = d.pick(*FLOATS, *BYTES, np.int32, np.int64)
    is_integer = np.dtype(dtype).kind in "iu"
    return d.integers(shape, dtype) if is_integer else d.floats(shape, dtype, special=True)


# Elementwise functions


@sweep("relu", "sigmoid", "erf", "store")
def unary(d):
    return call(_any_floats(d))


@sweep("erfc")
def erfc(d):
    return call(_any_floats(d, WIDE))


@sweep("leaky_relu")
def leaky_relu(d):
    return call(_any_floats(d, WIDE), d.pick(0.01, 0.2, 1.0, 0.0, -1.5))


@sweep("gelu")
def gelu(d):
    return call(_any_floats(d), approximate=d.chance())


@sweep("clip", exact=True)
def clip(d):
    x = _any_floats(d)
    bounds = [d.pick(-1.0, 0.0, 3.0, -np.inf), d.pick(0.5, 6.0, np.inf, np.nan)]
    return call(x, *(d.pick(bound, np.array(bound, x.dtype)) for bound in bounds))


@sweep("power")
def power(d):
    x, exponent = _any_floats(d, WIDE), d.pick(2, 3, 0.5, -1)
    dtype = d.pick(x.dtype, np.float32 if exponent == 0.5 else np.int64)
    return call(x, d.weight(np.full(d.pick((), (1,)), exponent, dtype)))


@sweep("bitcast", exact=True)
def bitcast(d):
    pairs = [("FLOAT", "INT32"), ("DOUBLE", "INT64"), ("FLOAT16", "INT16"), ("BFLOAT16", "INT16")]
    real, integer = (DataType[name] for name in d.pick(*pairs))
    x = d.floats(d.shape(), real.numpy())
    return call(x, to=integer) if d.chance() else call(x.view(integer.numpy()), to=real)


# Along an axis


@sweep("softmax")
def softmax(d):
    x = _any_floats(d)
    return call(x, axis=d.integer(-x.ndim, x.ndim - 1))


@sweep("layer_norm", "rms_norm")
def norm(d):
    shape, dtype = d.shape(), d.pick(*FLOATS)
    axis = d.pick(-1, d.integer(0, len(shape) - 1))
    x = d.floats(shape, dtype)
    scale, bias = (
        d.maybe(d.weight(d.floats(d.pick(shape[axis:], shape[axis:], shape[-1:]), dtype, 0.5)))
        for _ in range(2)
    )
    return call(x, scale, *[bias][: d.name == "layer_norm"], axis=axis, epsilon=1e-2)


@sweep("top_k", exact=True)
def top_k(d):
    shape = d.shape(20_000)
    x = _any_numbers(d, shape) if d.chance() else d.floats(shape, np.float32, special=True)
    x = x.astype(np.float32) if x.dtype.name == "bfloat16" else x  # NumPy cannot sort it.
    return call(x, d.size(d.pick(shape[-1], min(shape[-1], 5))), largest=d.chance(0.7))


# Indexing


@sweep("take", exact=True)
def take(d):
    x = _any_numbers(d, d.shape(5000))
    axis = d.integer(-x.ndim, x.ndim - 1)
    size, shape = x.shape[axis], d.pick((), d.shape(40, ranks=(1, 2)))
    return call(x, d.integers(shape, d.pick(np.int32, np.int64), -size, size - 1), axis=axis)


@sweep("overlaps", exact=True)
def overlaps(d):
    count = d.size(300)
    low, sides = (d.integers((2, count), np.int64, 0, 9).astype(np.float32) for _ in range(2))
    table = np.concatenate([low, low + sides, sides[:1] * sides[1:]])
    numbers = d.integers((d.size(8), 64 + d.size(64)), np.int64, -1, count - 1)
    return call(table, numbers, d.pick(0.0, 0.25, 0.5), first=64)


@sweep("pad", exact=True)
def pad(d):
    x, least = _any_numbers(d, d.shape(20_000)), d.pick(0, 0, -1)
    pads = [(d.integer(least, 3), d.integer(0, 2)) for _ in x.shape]
    return call(x, pads, value=d.pick(0, 7, np.array(3, x.dtype)))


@sweep("scatter")
def scatter(d):
    shape, reduction = d.shape(20_000), d.pick("none", "none", "add", "mul", "max", "min")
    count = d.size(min(3 * shape[0], 2000))
    if reduction in ("add", "mul"):  # The order of the updates, and so their rounding, is open.
        dtype = d.pick(*WIDE)
        x, updates = (d.floats(s, dtype, 0.5) for s in (shape, (count, *shape[1:])))
    else:
        x, updates = np.split(_any_numbers(d, (shape[0] + count, *shape[1:])), [shape[0]])
    return call(x, d.integers(count, np.int64, 0, shape[0] - 1), updates, reduction=reduction)


# Products


@sweep("matmul")
def matmul(d):
    rows, depth, columns, dtype = d.size(130), d.size(300), d.size(130), d.pick(*FLOATS)
    left = d.pick((depth,), (rows, depth), (3, rows, depth), (2, 1, rows, depth))
    right = d.pick((depth,), (depth, columns), (3, depth, columns), (1, depth, columns))
    return call(d.floats(left, dtype), d.weight(d.floats(right, dtype, depth**-0.5)))


def _layer_sizes(d):
    """One row times a weight that is beyond the caches, a few rows, or anything."""
    if d.chance(0.15):
        return d.pick((1,), (1, 1)), *d.pick((2304, 512), (512, 2304), (2301, 513))
    if d.chance(0.3):
        return d.pick((2,), (1, 31), (64,), (3, 11)), d.pick(256, 515), d.pick(256, 515)
    return d.pick((d.size(200),), (d.size(3), d.size(70))), d.size(600), d.size(600)


@sweep("linear", "fused_linear")
def linear(d):
    is_fused = d.name == "fused_linear"
    (rows, depth, columns), dtype = _layer_sizes(d), d.pick(*WIDE if is_fused else FLOATS)
    x, w = d.floats((*rows, depth), dtype), d.weight(d.floats((depth, columns), dtype, depth**-0.5))
    bias = d.maybe(d.weight(d.floats(columns, dtype)))
    if not is_fused:
        return call(x, w, bias)
    residual = d.maybe(d.floats((*rows, columns), dtype))
    return call(x, w, bias, residual, activation=d.pick(*ACTIVATIONS))


@sweep("einsum")
def einsum(d):
    equations = ["bij,bjk->bik", "bhid,bhjd->bhij", "ij,kj,k->i", "iij->j", "ij,k->kji", "bij->ib"]
    equation, dtype = d.pick(*equations), d.pick(*WIDE)
    terms, result = equation.split("->")
    sizes = {label: d.size(4 if label in "bh" else 70) for label in "bhijkd"}
    scale = prod(size for label, size in sizes.items() if label in terms and label not in result)
    first, *others = ([sizes[label] for label in term] for term in terms.split(","))
    return call(
        equation, d.floats(first, dtype, scale**-0.5), *(d.floats(s, dtype) for s in others)
    )


@sweep("attention")
def attention(d):
    batch, groups, share, dtype = d.size(2), d.size(3), d.pick(1, 1, 2), d.pick(*FLOATS)
    queries, keys = (760, 700) if d.chance(0.1) else (d.size(150), d.size(150))
    heads, size = groups * share, d.size(64)
    q, k = d.floats((batch, heads, queries, size), dtype), (batch, groups, keys)
    k, v = d.floats((*k, size), dtype), d.floats((*k, d.pick(size, d.size(64))), dtype)
    shape = [d.pick(1, n) for n in (batch, heads, queries, keys)][d.integer(0, 3) :]
    seen = d.rng.random(shape) < 0.7
    mask = d.pick(None, seen, np.where(seen, d.floats(shape, dtype), -np.inf).astype(dtype))
    return call(q, k, v, mask, scale=size**-0.5, is_causal=d.chance(0.3))


@sweep("rnn", "gru", "lstm")
def recurrent(d):
    steps, batch, inputs, hidden, dtype = *map(d.size, (12, 9, 70, 70)), d.pick(*WIDE)
    rows = {"rnn": 1, "gru": 3, "lstm": 4}[d.name] * hidden
    w, r = (d.weight(d.floats((rows, n), dtype, n**-0.5 / 2)) for n in (inputs, hidden))
    state = [d.floats((batch, hidden), dtype) for _ in range(1 + (d.name == "lstm"))]
    options = {"mask": d.rng.random((steps, batch, 1)) < d.pick(0.8, 1)} if d.chance(0.4) else {}
    if d.name == "gru":
        options["linear_before_reset"] = d.chance(0.8)
    if d.name == "lstm" and d.chance(0.2):
        options["peepholes"] = d.floats(3 * hidden, dtype)
    x, b = d.floats((steps, batch, inputs), dtype), d.weight(d.floats(2 * rows, dtype))
    return call(x, w, r, b, state, **options)


# Quantisation


@sweep("quantize", exact=True)
def quantize(d):
    to = d.pick(DataType.INT8, DataType.UINT8, DataType.INT16)
    x = np.round(d.floats(d.shape(), np.float32, d.pick(200, 60_000), special=True)) / 2
    return call(x, d.maybe(d.integers(d.pick((), x.shape[-1:]), to.numpy())), to=to)


@sweep("dynamic_quantize", exact=True)
def dynamic_quantize(d):
    x = d.floats(d.shape(), np.float32, d.pick(1e-3, 1, 1e4))
    return call(d.pick(x, abs(x), -abs(x), np.round(x)))


@sweep("quantized_matmul", exact=True)
def quantized_matmul(d):
    (rows, depth, columns), left, right = _layer_sizes(d), d.pick(*BYTES), d.pick(*BYTES)
    return call(
        d.integers((*rows, depth), left),
        d.weight(d.integers((depth, columns), right)),
        d.maybe(d.integers(d.pick((), (*rows, 1)), left)),
        d.maybe(d.integers(d.pick((), (columns,)), right)),
    )


@sweep("dequantize", exact=True)
def dequantize(d):
    x = d.integers(d.shape(), d.pick(*BYTES, np.int32))
    shape = d.pick((), x.shape[-1:])
    zero_point = d.weight(d.integers(shape, x.dtype, 0, d.pick(0, 100)))
    return call(x, d.floats(shape, np.float32), d.maybe(zero_point))


def _byte_weight(d, shape, outputs):
    """Narrow ones, full ones, those with a few outliers, and those whose sums are greatest."""
    dtype, most = d.pick(np.int8, *BYTES), d.pick(64, 127, 127)
    w = d.integers(shape, np.int8, d.pick(-most, -most, most - 1), most)
    if d.chance(0.3):
        w //= 4
        w.flat[d.rng.integers(w.size, size=3)] = -128
    middle = 0 if dtype == np.int8 else 128
    zero_point = d.integers(d.pick((), (outputs,)), dtype, middle, middle + d.pick(0, 0, 3, 127))
    return d.weight((w.astype(int) + middle).astype(dtype)), d.maybe(d.weight(zero_point))


def _byte_input(d, shape):
    dtype = d.pick(np.uint8, *BYTES)
    x = d.integers(shape, dtype, d.pick(None, None, np.iinfo(dtype).max - 1))
    return x, d.maybe(d.integers((), dtype))


@sweep("quantized_linear", exact=True)
def quantized_linear(d):
    rows, depth, columns = _layer_sizes(d)
    depth = d.pick(depth, depth, 1500)
    a, a_zero_point = _byte_input(d, (*rows, depth))
    b, b_zero_point = _byte_weight(d, (depth, columns), columns)
    scale, bias = d.floats(d.pick((), (columns,)), np.float32), d.floats(columns, np.float32)
    return call(a, b, a_zero_point, b_zero_point, scale, d.maybe(bias))


@sweep("quantized_conv", exact=True)
def quantized_conv(d):
    group, takes, gives = _channels(d)
    windows, counts = _windows(d, min(10_000 // (group * takes), 1000))
    maps = group * gives
    x, x_zero_point = _byte_input(d, (d.size(2), group * takes, *_sizes(d, windows, counts)))
    w, w_zero_point = _byte_weight(d, (maps, takes, *windows.kernel), maps)
    most = d.pick(2**10, 2**10, 2**30)
    offset, bias = d.integers(maps, np.int32, -most, most), d.floats(maps, np.float32)
    scaling = d.maybe(offset), d.floats(d.pick((), (maps,)), np.float32), d.maybe(bias)
    return call(x, w, x_zero_point, w_zero_point, *scaling, group=group, **windows.placement)


@sweep("block_linear")
def block_linear(d):
    bits, size, blocks = d.pick(2, 4, 4, 8), d.pick(16, 32, 128), d.size(12)
    width, depth = d.pick(d.size(70), 64, 3000), blocks * size - d.pick(0, 0, 5)
    codes = d.integers((width, blocks, size * bits // 8), np.uint8)
    scales = d.floats((width, blocks), np.float32, depth**-0.5 / 2**bits)
    zero_points = d.pick(
        d.integers((width, -(-blocks * bits // 8)), np.uint8),
        d.floats(scales.shape, np.float32) + 2 ** (bits - 1),
    )
    tables = codes.view(Weight), d.weight(scales), d.maybe(d.weight(zero_points))
    x, bias = d.floats((d.size(3), d.size(9), depth), np.float32), d.floats(width, np.float32)
    return call(x, *tables, d.maybe(bias), bits=bits, may_round=False)


@sweep("extend_cache", exact=True)
def extend_cache(d):
    batch, heads, size, dtype = d.size(3), d.size(4), d.pick(32, 64), d.pick(*FLOATS)
    return call(*(d.floats((batch, heads, n, size), dtype) for n in (d.size(1200), d.size(9))))


# Windows


def _windows(d, most):
    """Windows with uneven strides, and about `most` of them, often a single one along an axis."""
    rank = d.pick(1, 2, 2, 2, 3)
    longest = {1: 41, 2: 7, 3: 3}[rank]
    kernel = [d.pick(1, 2, 3, 3, d.integer(1, longest)) for _ in range(rank)]
    kernel = [1] * rank if d.chance(0.15) else kernel
    strides = [d.pick(1, 1, 2, taps, d.integer(1, 5)) for taps in kernel]
    dilations = [d.pick(1, 2, 3) for _ in kernel] if d.chance(0.25) else [1] * rank
    pads = d.pick(
        [(0, 0)] * rank,
        [(taps // 2,) * 2 for taps in kernel],
        [(d.integer(0, 3),) * 2 for _ in kernel],
        [(d.integer(0, taps), d.integer(0, taps)) for taps in kernel],
    )
    counts = [d.size(12 if rank == 3 else 30) for _ in range(rank - 1)]
    counts.insert(d.integer(0, rank - 1), d.size(max(most // prod(counts), 1)))
    return Windows(tuple(kernel), tuple(strides), tuple(dilations), tuple(pads)), counts


def _sizes(d, windows, counts):
    """An input that has so many windows, and may have a rest that none of them reaches."""
    axes = zip(windows.covered(counts), windows.strides, strict=True)
    return [max(size + d.integer(0, stride - 1), 1) for size, stride in axes]


def _channels(d):
    """The groups, and the channels that each takes and gives."""
    return d.pick(
        (1, d.size(70), d.size(70)),
        (1, d.size(70), 64),
        (1, 1, d.pick(16, 64)),
        (d.size(70), 1, d.pick(1, 1, 2)),
        (d.integer(2, 3), d.size(20), d.size(20)),
    )


@sweep("conv")
@sweep("fused_conv", traced=True)
def conv(d):
    is_fused, (group, takes, gives) = d.name == "fused_conv", _channels(d)
    windows, counts = _windows(d, min(40_000 // (group * takes), 3000))
    sizes, batch, maps = _sizes(d, windows, counts), d.size(3), group * gives
    x, w = (batch, group * takes, *sizes), (maps, takes, *windows.kernel)
    options = {"group": group, **windows.placement}
    if not is_fused and d.chance(0.1):
        x, w = (d.integers(shape, np.int32, -255, 255) for shape in (x, w))
        return call(x, d.weight(w), None, bound=255, **options)
    dtype = d.pick(*WIDE if is_fused else FLOATS)
    x, w = d.floats(x, dtype), d.weight(d.floats(w, dtype, prod(w[1:]) ** -0.5))
    bias = d.maybe(d.weight(d.floats(maps, dtype)))
    if not is_fused:
        return call(x, w, bias, **options)
    residual = d.maybe(d.floats((batch, maps, *windows.counts(sizes)), dtype))
    return call(x, w, bias, residual, activation=d.pick(*ACTIVATIONS), **options)


def _spread_windows(d, most):
    """Their pads leave a result, and may be margins."""
    windows, counts = _windows(d, most)
    if min(windows.covered(counts)) < 1 or d.chance(0.3):
        least = d.pick(0, -2)
        windows = windows._replace(
            pads=[(d.integer(least, 0), d.integer(least, 0)) for _ in counts]
        )
    return windows, counts


@sweep("conv_transpose")
def conv_transpose(d):
    (group, takes, gives), dtype = _channels(d), d.pick(*FLOATS)
    windows, counts = _spread_windows(d, min(12_000 // (group * gives), 1500))
    x = d.floats((d.size(3), group * takes, *counts), dtype)
    scale = (takes * prod(windows.kernel)) ** -0.5
    w = d.weight(d.floats((group * takes, gives, *windows.kernel), dtype, scale))
    bias = d.maybe(d.weight(d.floats(group * gives, dtype)))
    return call(x, w, bias, group=group, **windows.placement)


@sweep("fold")
def fold(d):
    windows, counts = _spread_windows(d, 300)
    if d.chance(0.1):
        windows, counts = Windows((300,), (d.size(7),), (1,), [(d.integer(-3, 9), 4)]), [300]
    columns = d.floats((d.size(2), d.size(9), *windows.kernel, *counts), d.pick(*WIDE), 0.3)
    return call(columns, windows=windows, sizes=windows.covered(counts))


@sweep("max_pool", "find_maxima", exact=True)
@sweep("sum_pool")
def pool(d):
    windows, counts = _windows(d, 400)
    if d.chance(0.2):  # Past what a library's own pool is given.
        windows = windows._replace(kernel=(*windows.kernel[:-1], d.integer(100, 150)))
        counts = [min(count, 5) for count in counts]
    shape = (d.size(2), d.size(33), *_sizes(d, windows, counts))
    is_max = d.name != "sum_pool"
    if is_max and d.chance(0.2):
        return call(d.integers(shape, d.pick(*BYTES)), windows=windows)
    x = d.floats(shape, d.pick(*FLOATS if is_max else WIDE), 0.3, special=True)
    return call(x, windows=windows)


# Resampling


@sweep("resize")
def resize(d):
    x = d.floats((d.size(2), d.size(20), d.size(20), d.size(20)), d.pick(*WIDE))
    mode, stretches = d.pick("nearest", "linear"), {}
    for axis in (2, 3):
        length = x.shape[axis]
        resized = d.pick(2 * length, 4 * length, 8 * length, length + d.integer(1, 30))
        scale = (resized / length, 1) if resized % length == 0 and d.chance() else (resized, length)
        stretches[axis] = Stretch(length, resized, scale)
    known = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners")
    transformation = d.pick(*known, "asymmetric")
    method = Method(mode, transformation, d.pick(*ROUNDINGS), -0.75, False, d.chance(0.2))
    return call(x, stretches, method._replace(antialias=mode == "linear" and d.chance(0.2)))


@sweep("grid_sample")
def grid_sample(d):
    rank, batch, dtype = d.pick(2, 2, 3), d.size(2), d.pick(*WIDE)
    x = d.floats((batch, d.size(17), *(d.size(12) for _ in range(rank))), dtype)
    grid = d.floats((batch, *(d.size(20) for _ in range(rank)), rank), dtype, 0.8)
    return call(
        x,
        grid,
        mode=d.pick("linear", "linear", "cubic", "nearest"),
        padding_mode=d.pick("zeros", "border", "reflection"),
        align_corners=d.chance(),
    )


# Control flow


@sweep("cond", traced=True)
def cond(d):
    x = d.floats(d.shape(500), np.float32)
    return call(np.full(d.pick((), (1,)), d.chance()), lambda: [x + 1], lambda: [x * 2])


@sweep("scan", traced=True)
def scan(d):
    x = d.floats((d.size(150), *d.shape(40, ranks=(1, 2))), np.float32)
    return call(lambda state, row: [state * 0.5 + row, state - row], [x[0] * 2], [x])


@sweep("loop", traced=True)
def loop(d):
    trips, condition = np.array(d.size(150)), np.array(True)
    is_known = d.chance()  # Only then is the length of a scan output known.
    if is_known:
        trips, condition = trips.view(Weight), condition.view(Weight)

    def body(trip, condition, state):
        return [condition, state * 0.5 + 1, *[state * 2] * is_known]

    return call(body, trips, condition, [d.floats(d.shape(40), np.float32)])
