import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx_aa as aa
from tests.kernels.windows import assert_agrees, noise, row, windows
from tests.oracles import runtime
from tests.support import assert_matches


@given(windows(), st.booleans(), st.sampled_from([np.float32, np.int8, np.uint8, np.float64]))
def test_max_pool_agrees_with_onnxruntime(backend, placed, ceil_mode, dtype):
    sizes, attributes = placed
    x = (4 * noise(2, 2, *sizes)).astype(np.int8).astype(dtype)
    assert_agrees(backend, "MaxPool", x, ceil_mode=int(ceil_mode), **attributes)


@given(windows(), st.integers(0, 1), st.integers(0, 1))
@pytest.mark.only("numpy", "torch", "strict")
def test_max_pool_indices_agree_with_onnxruntime_at_ties(library, placed, ceil_mode, order):
    sizes, attributes = placed
    x = np.round(2 * noise(2, 2, *sizes))
    assert_agrees(
        library, "MaxPool", x, outputs=2, ceil_mode=ceil_mode, storage_order=order, **attributes
    )


@given(windows(), st.integers(0, 1), st.integers(0, 1))
def test_average_pool_agrees_with_onnxruntime(backend, placed, ceil_mode, include):
    sizes, attributes = placed
    if ceil_mode and include:  # Here a dilated pool follows ONNX's conformance suite instead.
        del attributes["dilations"]
    x = noise(2, 2, *sizes)
    assert_agrees(
        backend, "AveragePool", x, ceil_mode=ceil_mode, count_include_pad=include, **attributes
    )


@given(windows(), st.integers(0, 1), st.integers(1, 3))
@pytest.mark.only("numpy", "torch", "strict")
def test_lp_pool_agrees_with_onnxruntime(library, placed, ceil_mode, p):
    sizes, attributes = placed
    assert_agrees(library, "LpPool", noise(2, 2, *sizes), ceil_mode=ceil_mode, p=p, **attributes)


@pytest.mark.parametrize(
    ("op_type", "attributes", "expected"),
    [
        ("MaxPool", {"auto_pad": "VALID", "ceil_mode": 1}, [2, 4, 5]),
        ("MaxPool", {"auto_pad": "VALID", "pads": [1, 1]}, [2, 4]),
        ("MaxPool", {"auto_pad": "SAME_UPPER", "dilations": [2]}, [2, 4, 4]),
        ("AveragePool", {"auto_pad": "SAME_LOWER"}, [1, 2.5, 4.5]),
        ("AveragePool", {"pads": [1, 1], "ceil_mode": 1}, [1, 2.5, 4.5]),
        ("AveragePool", {"ceil_mode": 1, "count_include_pad": 1}, [1.5, 3.5, 5]),
        ("AveragePool", {"pads": [0, 1], "count_include_pad": 1}, [1.5, 3.5, 2.5]),
        ("LpPool", {"pads": [1, 1], "ceil_mode": 1, "p": 1}, [1, 5, 9]),
        ("LpPool", {"p": 0.5, "opset": 1}, [(1 + 2**0.5) ** 2, (3**0.5 + 2) ** 2]),
    ],
)
def test_windows_at_the_edges(backend, op_type, attributes, expected):
    y = backend.run(op_type, row(1, 2, 3, 4, 5), kernel_shape=[2], strides=[2], **attributes)
    assert_matches(y, row(*expected))


def test_only_a_dilated_average_counts_the_overhang(library):
    attributes = {"kernel_shape": [2], "strides": [3], "ceil_mode": 1, "count_include_pad": 1}
    assert_matches(library.run("AveragePool", row(1, 2, 3, 4), **attributes), row(1.5, 4))
    dilated = library.run("AveragePool", row(1, 2, 3, 4), dilations=[2], **attributes)
    assert_matches(dilated, row(2, 2))


@pytest.mark.x32
def test_max_pool_passes_nan_on_and_points_at_it(backend):
    x, expected = row(1, np.nan, 3, 2, np.nan), row(np.nan, np.nan, 3, np.nan)
    assert_matches(backend.run("MaxPool", x, kernel_shape=[2]), expected)
    y, indices = backend.run("MaxPool", x, kernel_shape=[2], outputs=2)
    assert_matches(y, expected)
    assert indices.tolist() == [[[1, 1, 2, 4]]]


@pytest.mark.parametrize(("dtype", "lowest"), [(np.float32, -np.inf), (np.int8, -128)])
def test_padding_never_wins_a_tie(library, dtype, lowest):
    x = row(lowest, lowest, dtype=dtype)
    results = library.run("MaxPool", x, kernel_shape=[2], pads=[1, 2], outputs=2)
    assert_matches(results, [row(*[lowest] * 4, dtype=dtype), row(0, 0, 1, -1, dtype=np.int64)])


@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("MaxPool", {"opset": 11}),
        ("MaxPool", {"outputs": 2, "dilations": [2, 1], "storage_order": 1}),
        ("AveragePool", {"opset": 11}),
        ("AveragePool", {"opset": 11, "count_include_pad": 1, "pads": [0, 1, 1, 0]}),
        ("AveragePool", {"opset": 11, "count_include_pad": 1, "ceil_mode": 1}),
        ("AveragePool", {"count_include_pad": 1, "pads": [1, 1, 0, 0]}),
        ("AveragePool", {"count_include_pad": 1, "dilations": [2, 1]}),
        ("AveragePool", {"auto_pad": "VALID"}),
        ("LpPool", {"p": 3}),
    ],
)
@pytest.mark.parametrize("height", [1, 2])
@pytest.mark.full_on_jax
def test_a_window_may_overhang_its_input(backend, op_type, options, height):
    x = noise(2, 3, height, 7)
    assert_agrees(backend, op_type, x, kernel_shape=[4, 2], strides=[4, 2], **options)


@pytest.mark.parametrize("op_type", ["LpPool", "GlobalLpPool"])
@pytest.mark.parametrize("scale", [1e30, 1e-30])
@pytest.mark.full_on_jax
def test_a_norm_that_fits_is_found_though_its_powers_do_not(library, op_type, scale):
    x = np.float32([[[3, 0, -4], [0, 0, 0], [np.inf, 1, np.inf], [0, np.nan, 0]]]) * scale
    y = library.run(op_type, x, **({"kernel_shape": [3]} if op_type == "LpPool" else {}))
    assert_matches(y, np.float32([[[5], [0], [np.inf], [np.nan]]]) * scale, atol=0)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(("shape", "pooled"), [((0, 2, 4), (0, 2, 2)), ((1, 2, 2), (1, 2, 0))])
def test_pools_may_have_no_windows(library, op_type, shape, pooled):
    assert_matches(library.run(op_type, noise(*shape), kernel_shape=[3]), noise(*pooled))


def test_max_pool_of_many_channels(backend):
    x = noise(2, 17, 4, 6)
    x[0, 3, 1, 1] = np.nan
    y = backend.run("MaxPool", x, kernel_shape=[2, 3], strides=[2, 3])
    assert_matches(y, x.reshape(2, 17, 2, 2, 2, 3).max(axis=(3, 5)))


def test_pools_take_four_spatial_axes(backend):
    x = noise(1, 2, 2, 2, 2, 2)
    for op_type, pool in {"MaxPool": np.max, "AveragePool": np.mean}.items():
        y = backend.run(op_type, x, kernel_shape=[2] * 4)
        assert_matches(y, pool(x, axis=(2, 3, 4, 5), keepdims=True))


@pytest.mark.parametrize(
    ("op_type", "of_nothing"),
    [("GlobalMaxPool", -np.inf), ("GlobalAveragePool", np.nan), ("GlobalLpPool", 0)],
)
def test_global_pools(library, op_type, of_nothing):
    assert_agrees(library, op_type, noise(2, 3, 2, 3, 2), opset=2)
    assert_matches(library.run(op_type, row()), row(of_nothing))


def gradient(backend, op_type, x, **attributes):
    def total(x):
        return backend.call(op_type, x, **attributes).sum()

    if backend.name == "jax":
        from jax import grad
    else:
        from torch.func import grad
    return aa.to_numpy(grad(total)(backend.array(x)))


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize(
    ("dilation", "expected"),
    [(1, [[4, 2], [2, 1]]), (2, [[1, 1], [1, 1]])],
    ids=["dense", "dilated"],
)
@pytest.mark.parametrize("channels", [1, 16])
def test_max_pool_gives_the_gradient_to_the_first_of_a_tie(backend, channels, dilation, expected):
    x = np.ones((1, channels, 2, 2), np.float32)
    attributes = {"kernel_shape": [2, 2], "dilations": [dilation] * 2, "pads": [1] * 4}
    assert_matches(
        gradient(backend, "MaxPool", x, **attributes), np.float32([[expected] * channels])
    )


@pytest.mark.only("torch", "jax")
@pytest.mark.full_on_jax
@pytest.mark.parametrize("pads", [[0, 0, 0, 0], [0, 3, 0, 3]], ids=["shrinking", "growing"])
def test_a_large_max_pool_gives_the_gradient_to_the_first_of_a_tie(backend, pads):
    x = np.zeros((1, 1, 200, 2), np.float32)
    x[0, 0, 5, 1] = x[0, 0, 9, 0] = 1
    slopes = gradient(backend, "MaxPool", x, kernel_shape=[200, 2 + pads[1]], pads=pads)
    assert (slopes[0, 0, 5, 1], slopes[0, 0, 9, 0]) == ((4, 0) if pads[1] else (1, 0))


@pytest.mark.only("torch", "jax")
def test_lp_pool_has_a_finite_gradient_at_zero(backend):
    slopes = gradient(backend, "LpPool", row(0, 0, 3, -4), kernel_shape=[2], strides=[2])
    assert_matches(slopes, row(0, 0, 0.6, -0.8))


def test_max_unpool_restores_the_maxima_of_every_channel(backend):
    x, attributes = noise(2, 2, 5, 4), {"kernel_shape": [3, 2], "strides": [2, 2]}
    attributes["pads"] = [1, 0, 1, 0]
    y, indices = runtime("MaxPool", x, opset=22, outputs=2, **attributes)
    expected = np.where(np.isin(x, y), x, 0)
    assert_matches(backend.run("MaxUnpool", y, indices, opset=9, **attributes), expected)


@pytest.mark.parametrize(("shape", "size"), [((2, 5, 3), 4), ((2, 5), 3), ((1, 2, 2, 2), 9)])
def test_lrn_reaches_further_up_than_down(backend, shape, size):
    x = noise(*shape)
    spans = [slice(max(c - (size - 1) // 2, 0), c + size // 2 + 1) for c in range(shape[1])]
    square_sum = np.stack([np.sum(x[:, span] ** 2, axis=1) for span in spans], axis=1)
    y = backend.run("LRN", x, size=size, alpha=2.0, beta=0.5, bias=3.0)
    assert_matches(y, x / (3 + 2 / size * square_sum) ** 0.5)


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("MaxPool", {"kernel_shape": [2, 2]}, "1 value of at least 1"),
        ("MaxPool", {"kernel_shape": [9]}, "does not fit"),
        ("MaxPool", {"kernel_shape": [2], "storage_order": 2}, "row major"),
        ("AveragePool", {"kernel_shape": [2], "pads": [-1, 0]}, "at least 0"),
        ("LpPool", {"kernel_shape": [2], "p": 0}, "Make it positive"),
        ("LRN", {"size": 0}, "at least one channel"),
    ],
)
def test_bad_attributes_are_refused(library, op_type, attributes, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run(op_type, row(1, 2, 3), **attributes)


@pytest.mark.parametrize(
    ("indices", "shape", "message"),
    [([0, 3], None, "index 3"), ([-1, 0], None, "index -1"), ([0, 1], [1, 2, 3], "same rank")],
)
def test_max_unpool_refuses_what_does_not_fit(library, indices, shape, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run("MaxUnpool", row(1, 2), row(*indices, dtype=np.int64), shape, kernel_shape=[2])
