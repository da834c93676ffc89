"""What a pool or a convolution costs follows its input and its result, however long its window."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import onnx_aa as aa
from tests.kernels.windows import assert_agrees, noise, row
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse, require_compiler

POOLS = [("MaxPool", {}), ("MaxPool", {"outputs": 2}), ("AveragePool", {}), ("LpPool", {})]


@contextmanager
def takes_at_most(mebibytes):
    """Only NumPy's memory is seen, which includes the tables that any library is given."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < mebibytes * 2**20
    finally:
        tracemalloc.stop()


def run_within(backend, limit, op_type, x, **attributes):
    """A call that may ask for no tensor of more than `limit` bytes."""
    limits = aa.Limits(max_tensor_bytes=limit)
    with aa.use(backend.backend):
        context = aa.EagerContext(native=backend.native, limits=limits)
        return aa.to_numpy(context.dispatch(op_type, backend.array(x), **attributes))


def test_efficientnet_ends_in_the_mean_of_each_channel(backend):
    x = noise(1, 2560, 7, 7)
    attributes = {"kernel_shape": [2560] * 2, "strides": [2560] * 2, "count_include_pad": 1}
    y = run_within(backend, 2 * x.nbytes, "AveragePool", x, ceil_mode=1, **attributes)
    assert_matches(y, x.mean((2, 3), np.float64, keepdims=True).astype(np.float32))


@pytest.mark.full_on_jax
@pytest.mark.parametrize(("op_type", "options"), POOLS)
@pytest.mark.parametrize(
    ("sizes", "attributes"),
    [
        ([900], {"kernel_shape": [301], "pads": [150, 77]}),
        ([900], {"kernel_shape": [140], "strides": [7], "dilations": [3], "ceil_mode": 1}),
        ([1024], {"kernel_shape": [256], "strides": [256]}),
        ([40, 37], {"kernel_shape": [13, 13], "pads": [6] * 4}),
        ([5, 150], {"kernel_shape": [9, 140], "pads": [8, 0, 8, 0]}),
        ([150, 5], {"kernel_shape": [140, 9], "pads": [0, 8, 0, 8]}),
    ],
)
def test_long_windows_agree_with_onnxruntime(backend, op_type, options, sizes, attributes):
    assert_agrees(backend, op_type, np.round(20 * noise(2, 2, *sizes)), **options, **attributes)


@pytest.mark.full_on_jax
@pytest.mark.parametrize(("op_type", "options"), POOLS)
@pytest.mark.parametrize("far", [10**9, 2**62])
def test_padding_is_never_made(backend, op_type, options, far):
    x = np.float32([[[[3, 0], [0, 4]]]])
    whole = {"kernel_shape": [far] * 2, "strides": [far] * 2, "pads": [far - 2, 0, 0, far - 2]}
    middle = {"kernel_shape": [3, 3], "dilations": [far] * 2, "pads": [far] * 4}
    pooled = np.float32([[[[{"MaxPool": 4, "AveragePool": 1.75, "LpPool": 5}[op_type]]]]])
    for attributes, values, indices in [(whole, pooled, [[3]]), (middle, x, [[0, 1], [2, 3]])]:
        y = run_within(backend, 1024, op_type, x, **options, **attributes)
        assert_matches(y, [values, np.int64([[indices]])] if options else values)


@pytest.mark.only("numpy")
@pytest.mark.parametrize(("op_type", "options"), POOLS)
def test_an_axis_grows_only_once_the_other_has_shrunk(backend, op_type, options):
    for x, pads in [(noise(1, 1, 1, 3000), [2999, 0] * 2), (noise(1, 1, 3000, 1), [0, 2999] * 2)]:
        backend.run(op_type, x[:, :, :1, :1], kernel_shape=[1, 1], **options)
        with takes_at_most(2):
            backend.run(op_type, x, kernel_shape=[3000, 3000], pads=pads, **options)


@pytest.mark.full_on_jax
def test_a_long_moving_window_keeps_its_digits_and_its_outliers_to_itself(backend):
    # Tap by tap, this would be 10**10 steps.
    taps, x = 100_001, np.full((1, 1, 200_000), 0.1, np.float32)
    x[..., 0], x[..., 1], x[..., 2], x[..., -1] = np.nan, np.inf, 1e30, np.inf
    expected = np.full((1, 1, 100_000), 0.1, np.float32)
    expected[..., :3], expected[..., -1] = [np.nan, np.inf, 1e30], np.inf
    assert_matches(backend.run("MaxPool", x, kernel_shape=[taps]), expected)
    _, indices = backend.run("MaxPool", x, kernel_shape=[taps], outputs=2)
    assert_matches(indices, row(*range(99_999), 199_999, dtype=np.int64))
    expected[..., 2] /= taps
    assert_matches(backend.run("AveragePool", x, kernel_shape=[taps]), expected, rtol=1e-6, atol=0)


@pytest.mark.full_on_jax
@pytest.mark.parametrize("kernel", [[500, 500], [100, 125]])
def test_a_large_average_does_not_drift_after_a_transpose(backend, kernel):
    x = backend.call("Transpose", np.full((1, 500, 500, 3), 0.1, np.float32), perm=[0, 3, 1, 2])
    y = backend.run("AveragePool", x, kernel_shape=kernel, strides=kernel)
    assert_matches(y, np.full_like(y, 0.1), rtol=3e-6, atol=0)


@pytest.mark.full_on_jax
@pytest.mark.parametrize("size", [30_001, 2**40])
def test_lrn_over_many_channels(backend, size):
    x, channels = noise(1, 50_000, 2), np.arange(50_000)
    totals = np.cumsum(np.pad(x, [(0, 0), (1, 0), (0, 0)]).astype(np.float64) ** 2, axis=1)
    ends = np.clip([channels - (size - 1) // 2, channels + size // 2 + 1], 0, 50_000)
    expected = x / np.sqrt(1 + totals[:, ends[1]] - totals[:, ends[0]])
    y = run_within(backend, 2 * x.nbytes, "LRN", x, size=size, alpha=float(size), beta=0.5)
    assert_matches(y, expected.astype(np.float32), atol=0)


@pytest.mark.only("torch", "jax")
@pytest.mark.full
def test_pools_of_many_steps_compile_after_a_convolution(library):
    require_compiler(library)
    model = parse("""g (float[1, 16, 9, 150] x, float[16, 16, 1, 1] w) => (a, b, at, c) {
        t = Conv(x, w)
        a = LpPool <kernel_shape = [3, 3]> (t)
        b, at = MaxPool <kernel_shape = [2, 3], strides = [2, 2], pads = [1, 1, 0, 1]> (t)
        c = AveragePool <kernel_shape = [1, 130], pads = [0, 9, 0, 0]> (t)
    }""")
    feeds = {"x": np.round(9 * noise(1, 16, 9, 150)), "w": np.round(3 * noise(16, 16, 1, 1))}
    assert_matches(library.run_model(model, feeds, compile=True), run_onnxruntime(model, feeds))


@pytest.mark.only("numpy")
@pytest.mark.parametrize("height", [(), (1,)], ids=["signal", "row"])
def test_a_long_kernel_is_convolved_in_blocks(backend, height):
    x, w = noise(1, 1, *height, 15_000), noise(2, 1, *height, 3000)
    with takes_at_most(100):  # All the windows take 137 MiB, and their positions twice that.
        y = backend.run("Conv", x, w)
    expected = [np.correlate(x.ravel().astype(np.float64), taps.ravel()) for taps in w]
    assert_matches(y, np.float32(expected).reshape(1, 2, *height, -1), atol=1e-4)


@pytest.mark.only("numpy")
def test_a_long_kernel_is_spread_in_parts(backend):
    x, w = noise(1, 1, 3000), noise(1, 1, 1500)
    limits = aa.Limits(max_tensor_bytes=2**23)  # All the windows take twice that.
    context = aa.EagerContext(native=backend.native, limits=limits)
    y = context.dispatch("ConvTranspose", x, w, pads=[900, 5], dilations=[2])
    gapped = np.kron(w.ravel().astype(np.float64), [1, 0])[:-1]
    assert_matches(y, row(*np.convolve(x.ravel(), gapped)[900:-5]), atol=1e-4)


def test_a_convolution_never_makes_the_padding_between_far_taps(backend):
    far = 10**10
    y = backend.run("Conv", row(1, 2), row(5, 3, 7), dilations=[far], pads=[far, far])
    assert_matches(y, row(3, 6))
