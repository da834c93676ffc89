"""Random arguments for each form in `onnx_aa.tuned`, at the sizes where it switches on."""

import numpy as np
from array_api_compat import array_namespace, device

from onnx_aa.kernels.ml.trees import Trees
from onnx_aa.primitives.resampling import ROUNDINGS, TRANSFORMATIONS, Method, Stretch
from onnx_aa.primitives.windows import Windows
from tests.backends.calls import call
from tests.backends.sweeps import WIDE, sweep

# Rescues of range


def _rows(d, scale=1.0):
    x = d.floats(d.shape(500), d.pick(*WIDE), scale)
    return x, tuple(sorted(d.rng.permutation(x.ndim)[: d.integer(1, x.ndim)].tolist()))


@sweep("total", "mean", "product", "log_total", "norm")
def reduction(d):
    x, axes = _rows(d, 0.1)
    return call(
        1 + x if d.name in ("product", "log_total") else x,
        axes,
        *[d.pick(1, 2, 3)][: d.name == "norm"],
    )


@sweep("unit_norm")
def unit_norm(d):
    x, axes = _rows(d)
    return call(x, axes[0], d.pick(1, 2))


@sweep("standardize")
def standardize(d):
    return call(*_rows(d), 1e-2, center=d.chance(), offset=d.pick(0.0, 0.1))


@sweep("Sum", "Mean")
def elementwise_sum(d):
    return call(*(d.floats((d.pick(1, 5), 7), np.float32) for _ in range(d.integer(1, 4))))


@sweep("weighted_mean")
def weighted_mean(d):
    return call(_rows(d)[0], 30.0)


@sweep("scatter_mean")
def scatter_mean(d):
    dtype = d.pick(*WIDE)
    return call(d.floats((5, 3), dtype), d.integers(12, np.int64, 0, 4), d.floats((12, 3), dtype))


@sweep("average_pool", "norm_pool")
def pool(d):
    windows = Windows((3, 2), (d.integer(1, 2), 1), (1, 1), ((1, 1), (0, d.integer(0, 1))))
    last = d.pick(2, 3) if d.name == "norm_pool" else d.maybe(windows.pads)
    return call(d.floats((2, 3, 9, 8), d.pick(*WIDE)), windows, last)


@sweep("local_response")
def local_response(d):
    return call(d.floats((2, 7, 5), d.pick(*WIDE)), d.integer(1, 5), 0.1, 0.75, 1.0)


# Tensors, products and signals


@sweep("bounded_matmul", exact=True)
def bounded_matmul(d):
    depth = d.pick(2100, 5000)
    return call(*(d.integers(s, np.int32, -255, 255) for s in ((3, depth), (depth, 2))), 255)


@sweep("grouped_linear")
def grouped_linear(d):
    tokens, count, dtype = d.integer(0, 9), d.integer(1, 4), d.pick(*WIDE)
    groups = d.integers((tokens, d.integer(1, 3)), np.int32, 0, count - 1)
    x, weights, bias = (d.floats(s, dtype) for s in ((tokens, 5), (count, 5, 3), (count, 3)))
    return call(x, weights, groups, d.maybe(bias))


@sweep("squared_distances")
def distances(d):
    rows, others, dtype = *d.pick((0, 3), (4, 3), (70, 2000)), d.pick(np.float32, np.float64)
    return call(d.floats((rows, 32), dtype), d.floats((others, 32), dtype))


@sweep("flat_positions", exact=True)
def flat_positions(d):
    sizes = tuple(d.integer(2, 6) for _ in range(d.integer(3, 5)))
    return call(d.rng.integers(sizes, size=(4, 3, len(sizes))), sizes)


@sweep("Tile", exact=True)
def tile(d):
    rank = d.integer(5, 6)
    return call(d.floats(d.rng.integers(1, 3, rank), np.float32), d.rng.integers(1, 4, rank))


@sweep("Sinh", "Cosh")
def hyperbolic(d):
    return call(d.floats(50, d.pick(*WIDE), 15.0, special=True))


# Windows, networks and images


@sweep("tap_positions", exact=True)
def tap_positions(d):
    (x, windows, _), _ = pool(d)
    return call(windows, x.shape[2:])


@sweep("count_taps", exact=True)
def count_taps(d):
    """Some padding is left out. Otherwise the count is one number, which the pools' tests cover."""
    windows = Windows((3, 4), (d.integer(1, 3), 2), (1, d.integer(1, 2)), ((3, 1), (2, 3)))
    return call(np.ones((1, 2, 9, 8), d.pick(*WIDE)), windows, d.maybe(((3, 0), (2, 1))))


@sweep("suppress", exact=True, traced=False)
def suppress(d):
    """Whole coordinates and few scores make ties, and some classes take several blocks."""
    batch, count = d.integer(1, 2), d.pick(1, 30, 200)
    low, sides = (d.integers((2, batch, count), np.int64, 0, n).astype(np.float32) for n in (20, 6))
    boxes = np.concatenate([low, low + sides, sides[:1] * sides[1:]])
    scores = np.round(d.floats((batch, d.integer(1, 3), count), np.float32, 4, special=True))
    return call(boxes, scores, d.pick(1, 9, 500), d.pick(0.0, 0.25, 0.5), d.maybe(-2.0))


@sweep("pool_samples")
def pool_samples(d):
    shape = (d.pick(3, 700), 16)
    indices, weights = d.integers(shape, np.int32, 0, 49), d.floats(shape, np.float32, 0.3)
    return call(d.floats((50, 200), np.float32), indices, weights, d.pick("avg", "max"))


@sweep("bin_maxima", exact=True)
def bin_maxima(d):
    x = d.floats((2, 3, d.size(20), d.size(20)), d.pick(*WIDE), special=True)
    edges = [
        np.sort(d.integers((2, 4, d.size(3)), np.int64, 0, n - 1), axis=0) for n in x.shape[2:]
    ]
    return call(x, d.integers(4, np.int64, 0, 1), *((first, last + 1) for first, last in edges))


class SymbolicStretch(Stretch):
    """Numbers that take the way of symbols, which the definition could not be given."""

    is_symbolic = True


@sweep("resize_axis")
def resize_axis(d):
    x, scale = d.floats((2, d.integer(2, 9), 3), d.pick(*WIDE)), d.pick(0.5, 1.5, 2.0, 4.0)
    stretch = d.pick(Stretch, SymbolicStretch)(x.shape[1], int(x.shape[1] * scale), (scale, 1))
    mode, transformation = d.pick("nearest", "linear", "cubic"), d.pick(*TRANSFORMATIONS[:-1])
    return call(x, 1, stretch, Method(mode, transformation, d.pick(*ROUNDINGS)))


# Classical models


@sweep("tree_votes")
def tree_votes(d):
    """Each branch leads to later branches or to leaves, and features often equal thresholds."""
    branches, leaves, targets = d.integer(1, 30), d.integer(1, 20), d.pick(1, 3, 40)
    later = d.rng.integers(np.arange(branches)[:, None] + 1, branches + leaves, (branches, 4))
    children = np.where(later < branches, later, ~(later - branches))
    children = children[:, d.pick([0, 1, 2, 3], [2, 1, 2, 1], [2, 1, 2, 2])]
    roots, features = d.rng.integers(branches, size=5), d.rng.integers(4, size=branches)
    thresholds = d.rng.integers(-5, 5, branches) / 10
    votes = np.arange(leaves), d.rng.integers(targets, size=leaves), d.floats(leaves, float)
    trees = Trees(roots, features, thresholds, children, leaves, *votes).scoring(targets)
    rows = d.rng.choice([*thresholds, np.nan], (d.pick(1, 7), 4)).astype(d.pick(*WIDE))
    return call(rows, trees, d.pick("SUM", "MIN", "MAX"))


@sweep("svm_margins")
def svm_margins(d):
    rows, count = d.pick((3, 5), (3, 5), (2100, 2048))
    vectors, kind = tuple(d.floats(2 * count, float)), d.pick("LINEAR", "POLY", "RBF", "SIGMOID")
    arrays = d.floats((rows, 2), np.float32), d.floats((count, 1), float, 1 / count)
    return call(*arrays, tuple(map(float, vectors)), (0.5,), kind, (0.5, 1.0, 2.0))


@sweep("couple")
def couple(d):
    return call(d.rng.uniform(0.05, 0.95, (d.integer(1, 5), 3)), 3)


# Attention and quantised weights


@sweep("masked_softmax")
def masked_softmax(d):
    scores = d.floats((2, d.size(9), d.size(9)), d.pick(*WIDE))
    bias = np.where(d.rng.random(scores.shape[1:]) < 0.8, 0, -np.inf).astype(scores.dtype)
    return call(scores + bias, bias)


@sweep("com.microsoft.GroupQueryAttention")
def group_query_attention(d):
    """Mostly a full cache, which may be long enough to grow in place, and sometimes padding."""
    batch, queries, stored = d.size(2), d.pick(1, 1, 3), d.pick(0, 5, 1100)
    total, floats = stored + queries, lambda *shape: d.floats(shape, np.float32)
    qkv = [floats(batch, queries, heads * 16) for heads in (4, 2, 2)]
    qkv = d.pick(qkv, [np.concatenate(qkv, axis=-1), None, None])
    pasts = [floats(batch, 2, stored, 16) for _ in "kv"] if stored or d.chance() else [None] * 2
    lengths = np.int32([total - 1] * (batch - 1) + [max(total - d.pick(1, 1, 1, 2), 0)])
    angles = floats(total + d.integer(0, 2), d.pick(4, 8))
    extras = d.maybe(floats(batch, 1, queries, total + 1)), d.maybe(floats(4)), None, None
    norms = d.pick([None, None], [floats(16) / 2, floats(16) / 2])
    inputs = (*qkv, *pasts, lengths, np.array(total, np.int32), np.cos(angles), np.sin(angles))
    options = {name: d.integer(0, 1) for name in ("do_rotary", "rotary_interleaved")}
    options |= {"local_window_size": d.pick(-1, 4), "softcap": d.pick(0.0, 0.0, 2.0)}
    options |= {"smooth_softmax": d.pick(-1, -1, 1), "scale": d.pick(0.0, 0.2), "outputs": 3}
    return call(*inputs, None, *extras, *norms, num_heads=4, kv_num_heads=2, **options)


@sweep("run_experts")
def run_experts(d):
    count, tokens = d.integer(2, 6), d.size(20)
    factors = d.floats((count, 1, 8), np.float32)

    def expert(pick, x):
        return x * pick(array_namespace(x).asarray(factors, device=device(x)))

    chosen = np.argsort(d.rng.random((tokens, count)))[:, : d.integer(1, 2)].astype(np.int32)
    return call(expert, count, d.floats((tokens, 8), np.float32), chosen)


@sweep("sort_order", exact=True)
def sort_order(d):
    x = d.floats(d.shape(500), np.float32, special=d.chance())
    return call(x.round(), descending=d.chance())
