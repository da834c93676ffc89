"""GridSample and AffineGrid."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import onnx_aa as aa
from tests.oracles import reference, runtime
from tests.support import assert_matches

PADDINGS = ["zeros", "border", "reflection"]
RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(2, 3, 4, 5)).astype(np.float32)
GRID = RNG.uniform(-2.5, 2.5, (2, 3, 4, 2)).astype(np.float32)
GRID[:, 0] = np.round(GRID[:, 0] * 2) / 2  # Borders and ties.


def line(*positions):
    return np.array(positions, np.float32).reshape(1, -1, 1)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", PADDINGS)
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_images_agree_with_onnxruntime(backend, mode, padding_mode, align_corners):
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    expected = runtime("GridSample", IMAGES, GRID, opset=16, **attributes)
    y = backend.run("GridSample", IMAGES, GRID, opset=16, **attributes)
    assert_matches(y, expected, atol=1e-5)


@given(
    lengths=st.lists(st.integers(1, 4), min_size=1, max_size=4),
    order=st.integers(0, 1),
    padding_mode=st.sampled_from(PADDINGS),
    align_corners=st.integers(0, 1),
)
def test_any_rank_agrees_with_scipy(backend, lengths, order, padding_mode, align_corners):
    rng, rank, sizes = np.random.default_rng(1), len(lengths), np.array(lengths)
    x = rng.normal(size=lengths)
    grid = rng.uniform(-3, 3, (*[1] * (rank - 1), 6, rank))
    unit = (grid[..., ::-1] + 1) / 2
    points = np.moveaxis(unit * (sizes - 1) if align_corners else unit * sizes - 0.5, -1, 0)
    reflection = "mirror" if align_corners else "reflect"
    beyond = {"zeros": "grid-constant", "border": "nearest", "reflection": reflection}
    expected = ndimage.map_coordinates(x, points, order=order, mode=beyond[padding_mode])
    attributes = {"padding_mode": padding_mode, "align_corners": align_corners}
    mode = ["nearest", "linear"][order]
    y = backend.run("GridSample", x[None, None], grid[None], mode=mode, **attributes)
    assert_matches(y, expected[None, None])


def test_cubic_volumes(backend):
    x, grid = IMAGES[None, None, :, :, :, 0], GRID[:1, :1, None, 1:, 0] / 2
    grid = np.stack([grid, -grid, grid / 2], axis=-1)
    expected = reference("GridSample", x, grid, mode="cubic", opset=20)
    assert_matches(backend.run("GridSample", x, grid, mode="cubic"), expected, atol=1e-5)


@pytest.mark.x32
@pytest.mark.parametrize(
    ("padding_mode", "expected"),
    [("zeros", [0, 0, 0, 1]), ("border", [4, 1, 4, 1]), ("reflection", [1, 1, 2, 1])],
)
def test_positions_too_large_for_an_index_and_nan(backend, padding_mode, expected):
    x = np.array([[[[1, 2, 4]]]], np.float32)
    across = line(np.inf, -np.inf, 1e30, np.nan)[None]
    grid = np.concatenate([across, np.zeros_like(across)], axis=-1)
    y = backend.run("GridSample", x, grid, padding_mode=padding_mode, align_corners=1)
    assert_matches(y, np.array([[[expected]]], np.float32))


def test_zero_padding_does_not_read_the_border(backend):
    x, grid = np.full((1, 1, 2, 2), np.inf, np.float32), np.full((1, 1, 1, 2), 3, np.float32)
    assert_matches(backend.run("GridSample", x, grid), np.zeros((1, 1, 1, 1), np.float32))


@pytest.mark.parametrize(
    ("values", "dtype", "mode", "expected"),
    [
        ([0, -7], np.int32, "linear", [-5, 0]),
        ([4j, 8], np.complex64, "linear", [6 + 1j, 0]),
        ([4, 8], np.float16, "linear", [7, 0]),
        ([0, 2**62 + 1], np.int64, "nearest", [2**62 + 1, 0]),
        ([False, True], bool, "nearest", [True, False]),
        (["a", "b"], object, "nearest", ["b", ""]),
    ],
)
def test_element_types(library, values, dtype, mode, expected):
    y = library.run("GridSample", np.array([[values]], dtype), line(0.25, 5), mode=mode)
    assert_matches(y, np.array([[expected]], dtype))


def test_an_empty_grid_samples_nothing(library):
    assert_matches(library.run("GridSample", IMAGES, GRID[:, :0]), IMAGES[:, :, :0, :4])


@pytest.mark.parametrize(
    ("x", "grid", "attributes", "message"),
    [
        (IMAGES, GRID[:1], {}, r"\[2, D1_out, D2_out, 2\]"),
        (IMAGES, GRID[..., :1], {}, r"\[2, D1_out, D2_out, 2\]"),
        (IMAGES[:, :, :0], GRID, {}, "nothing to sample"),
        (IMAGES, GRID, {"mode": "bilinear"}, "linear, nearest, cubic"),
        (IMAGES, GRID, {"padding_mode": "wrap"}, "zeros, border, reflection"),
    ],
)
def test_bad_arguments_are_refused(library, x, grid, attributes, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run("GridSample", x, grid, **attributes)


@given(lengths=st.lists(st.integers(1, 3), min_size=2, max_size=3), align_corners=st.integers(0, 1))
def test_affine_grid_agrees_with_onnxruntime(library, lengths, align_corners):
    lengths = [length + align_corners for length in lengths]  # A lone pixel is in the atlas.
    inputs = (IMAGES[:, : len(lengths), 0, : len(lengths) + 1], np.array([2, 1, *lengths]))
    expected = runtime("AffineGrid", *inputs, align_corners=align_corners, opset=20)
    assert_matches(library.run("AffineGrid", *inputs, align_corners=align_corners), expected)


@pytest.mark.parametrize("size", [[2, 1, 3], [2, 1, -1, 3], [1, 1, 3, 3], [2, 1, 3, 3, 3]])
def test_affine_grid_refuses_a_size_that_does_not_fit_theta(library, size):
    with pytest.raises(aa.InvalidArgumentError, match="Give"):
        library.run("AffineGrid", np.zeros((2, 2, 3), np.float32), size)


@pytest.mark.only("torch")
def test_forward_derivative_on_torch(backend):
    import torch

    def sample(x):
        return backend.call("GridSample", x, GRID)

    x = backend.array(IMAGES)
    _, tangent = torch.func.jvp(sample, (x,), (x,))  # Sampling is linear in the image.
    assert_matches(tangent, runtime("GridSample", IMAGES, GRID, opset=20), atol=1e-5)
