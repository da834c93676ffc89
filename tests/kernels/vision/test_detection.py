"""RoiAlign, MaxRoiPool and NonMaxSuppression."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx_aa as aa
from tests.oracles import runtime
from tests.support import assert_matches

FEATURES = np.random.default_rng(0).normal(size=(2, 3, 9, 12)).astype(np.float32)
ROIS = np.array(
    [[0.3, 1.1, 7.9, 8.2], [-4.1, -3, 3.7, 4.2], [2.2, 2.4, 2.6, 2.7], [8.1, 5.3, 15.8, 12.4]],
    np.float32,
)
IMAGES = np.array([1, 0, 0, 1])


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align_shifts_by_half_a_pixel_from_opset_16(backend, opset, mode, sampling_ratio):
    attributes = {"mode": mode, "sampling_ratio": sampling_ratio, "opset": opset}
    attributes |= {"output_height": 2, "output_width": 3, "spatial_scale": 0.9}
    expected = runtime("RoiAlign", FEATURES, ROIS, IMAGES, **attributes)
    y = backend.run("RoiAlign", FEATURES, ROIS, IMAGES, **attributes)
    assert_matches(y, expected, atol=1e-5)


@pytest.mark.only("numpy", "torch")
def test_roi_align_of_more_regions_than_are_gathered_at_once(library):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(2, 128, 9, 12))
    rois = np.sort(rng.uniform(0, 9, (50, 2, 2)), axis=1).reshape(-1, 4)
    inputs = (x, rois, rng.integers(0, 2, 50))
    attributes = {"output_height": 7, "output_width": 7, "sampling_ratio": 2, "opset": 16}
    assert_matches(
        library.run("RoiAlign", *inputs, **attributes),
        runtime("RoiAlign", *inputs, **attributes),
        atol=1e-5,
    )


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_a_region_without_samples_gives_zeros(library, mode):
    rois = floats([3, 3, 0, 0], [1, 1, 1, 5])
    y = library.run("RoiAlign", FEATURES, rois, IMAGES[:2], mode=mode)
    assert_matches(y, np.zeros((2, 3, 1, 1), np.float32))


def test_no_regions(library):
    empty = np.zeros((0, 3, 1, 1), np.float32)
    assert_matches(library.run("RoiAlign", FEATURES, ROIS[:0], IMAGES[:0]), empty)
    rois = np.zeros((0, 5), np.float32)
    assert_matches(library.run("MaxRoiPool", FEATURES, rois, pooled_shape=[1, 1]), empty)


@pytest.mark.parametrize(
    ("rois", "images", "attributes", "message"),
    [
        (ROIS, IMAGES + 1, {}, "index 2 is out of range"),
        (ROIS, IMAGES - 1, {}, "index -1 is out of range"),
        (ROIS, IMAGES[:3], {}, "batch_indices"),
        (ROIS[:, :3], IMAGES, {}, "rois"),
        (ROIS * np.nan, IMAGES, {}, "finite"),
        (ROIS, IMAGES, {"sampling_ratio": -1}, "sampling_ratio"),
        (ROIS, IMAGES, {"output_width": 0}, "positive height and width"),
    ],
)
def test_roi_align_refuses_bad_arguments(library, rois, images, attributes, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run("RoiAlign", FEATURES, rois, images, **attributes)


def test_roi_align_refuses_a_region_with_too_many_samples(library):
    with pytest.raises(aa.LimitError):
        library.run("RoiAlign", FEATURES, floats([0, 0, 1e30, 1e30]), IMAGES[:1])


@pytest.mark.x32
@pytest.mark.parametrize("pooled_shape", [pytest.param([1, 1], marks=pytest.mark.full), [7, 3]])
@given(scale=st.sampled_from([0.25, 0.5, 1.0]), seed=st.integers(0, 99))
def test_max_roi_pool_agrees_with_onnxruntime(library, pooled_shape, scale, seed):
    rng = np.random.default_rng(seed)
    rois = np.column_stack([rng.integers(0, 2, 40), rng.integers(-6, 32, (40, 4))])
    inputs = (FEATURES, rois.astype(np.float32))
    attributes = {"pooled_shape": pooled_shape, "spatial_scale": scale, "opset": 21}
    expected = runtime("MaxRoiPool", *inputs, **attributes)
    assert_matches(library.run("MaxRoiPool", *inputs, **attributes), expected)


def test_max_roi_pool_refuses_a_missing_image(library):
    with pytest.raises(aa.InvalidArgumentError, match="index 2 is out of range"):
        library.run("MaxRoiPool", FEATURES, floats([2, 0, 0, 1, 1]), pooled_shape=[1, 1])


def assert_suppresses_as_onnxruntime(library, *inputs, **attributes):
    expected = runtime("NonMaxSuppression", *inputs, opset=11, **attributes)
    assert_matches(library.run("NonMaxSuppression", *inputs, **attributes), expected)


@given(
    limit=st.sampled_from([1, 20, 2**63 - 1]),
    iou=st.sampled_from([0, 0.25, 0.5, 1]),
    score=st.sampled_from([None, 0.25, 2]),
    centred=st.integers(0, 1),
    seed=st.integers(0, 99),
)
def test_suppression_agrees_with_onnxruntime(library, limit, iou, score, centred, seed):
    # Whole coordinates and few scores give ties, empty boxes and overlaps right at the threshold.
    rng = np.random.default_rng(seed)
    boxes = rng.integers(-1, 7, (2, 100, 4)).astype(np.float32)
    scores = rng.integers(0, 8, (2, 3, 100)).astype(np.float32) / 8
    thresholds = (floats(iou), None if score is None else floats(score))
    inputs = (boxes, scores, np.array([limit]), *thresholds)
    assert_suppresses_as_onnxruntime(library, *inputs, center_point_box=centred)


@pytest.mark.only("numpy", "torch")
def test_suppression_over_many_boxes_and_classes(library):
    rng = np.random.default_rng(2)
    boxes = rng.uniform([0, 0, 5, 5], [200, 200, 40, 40], (1, 500, 4)).astype(np.float32)
    scores = (rng.random((1, 40, 500)) * rng.random((40, 1))).astype(np.float32)
    inputs = (boxes, scores, np.array([150]), floats(0.3), floats(0.2))
    assert_suppresses_as_onnxruntime(library, *inputs, center_point_box=1)


@pytest.mark.x32
def test_a_suppressed_box_suppresses_no_other(library):
    # Each box overlaps only its neighbours, so every second one survives.
    boxes = floats(*([0, i, 1, i + 1.5] for i in range(100)))[None]
    scores = -np.arange(100, dtype=np.float32)[None, None]
    y = library.run("NonMaxSuppression", boxes, scores, 100)
    assert y.tolist() == [[0, 0, i] for i in range(0, 100, 2)]


def test_nan_scores_rank_last_and_pass_no_threshold(library):
    boxes, scores = np.zeros((1, 3, 4), np.float32), floats([[np.nan, -1, 1]])
    assert library.run("NonMaxSuppression", boxes, scores, 9)[:, 2].tolist() == [2, 1, 0]
    assert library.run("NonMaxSuppression", boxes, scores, 9, 0.0, -5.0)[:, 2].tolist() == [2, 1]


def test_suppression_of_no_boxes(library):
    boxes, scores = np.zeros((1, 0, 4), np.float32), np.zeros((1, 2, 0), np.float32)
    assert_matches(library.run("NonMaxSuppression", boxes, scores, 5), np.zeros((0, 3), np.int64))


def test_suppression_refuses_bad_arguments(library):
    boxes, scores = np.zeros((1, 3, 4), np.float32), np.zeros((1, 2, 3), np.float32)
    with pytest.raises(aa.InvalidArgumentError, match="from 0 to 1"):
        library.run("NonMaxSuppression", boxes, scores, 5, 1.5)
    with pytest.raises(aa.InvalidArgumentError, match=r"\[1, num_classes, 3\]"):
        library.run("NonMaxSuppression", boxes, scores[..., :2], 5)


@pytest.mark.x32
@pytest.mark.only("jax")
def test_max_roi_pool_compiles(library):
    import jax

    rois = floats(*([i % 2, -i, 0, 11, i] for i in range(40)))
    pool = jax.jit(lambda x, rois: library.call("MaxRoiPool", x, rois, pooled_shape=[7, 3]))
    expected = runtime("MaxRoiPool", FEATURES, rois, pooled_shape=[7, 3], opset=21)
    assert_matches(pool(library.array(FEATURES), library.array(rois)), expected)
