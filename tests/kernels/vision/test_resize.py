"""Resize and Upsample."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import onnx_aa as aa
from tests.oracles import reference, runtime
from tests.support import assert_matches

TRANSFORMATIONS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize"}
IMAGE = np.random.default_rng(0).normal(size=(1, 2, 5, 4)).astype(np.float32)
RAMP = np.arange(10, dtype=np.float32)


def floats(*values):
    return np.array(values, np.float32)


@given(
    shape=st.lists(st.integers(1, 7), min_size=1, max_size=3),
    mode=st.sampled_from(["linear", "cubic"]),
    transformation=st.sampled_from([*TRANSFORMATIONS, "tf_crop_and_resize"]),
    antialias=st.integers(0, 1),
    exclude_outside=st.integers(0, 1),
    dtype=st.sampled_from([np.float32, np.float64]),
    seed=st.integers(0, 99),
)
def test_interpolation_agrees_with_the_reference(
    backend, shape, mode, transformation, antialias, exclude_outside, dtype, seed
):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=shape).astype(dtype).T
    roi = rng.uniform(-0.2, 1.2, 2 * x.ndim)
    inputs = (x, roi, None, rng.integers(1, 9, x.ndim))
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": transformation,
        "antialias": antialias,
        "exclude_outside": exclude_outside,
        "extrapolation_value": 9.0,
        "opset": 19,
    }
    expected = reference("Resize", *inputs, **attributes)
    assert_matches(backend.run("Resize", *inputs, **attributes), expected, atol=1e-5)


@given(
    length=st.integers(1, 60),
    tenths=st.integers(1, 35),
    transformation=st.sampled_from(["half_pixel", "pytorch_half_pixel", "asymmetric"]),
    rounding=st.sampled_from(ROUNDINGS),
)
def test_nearest_by_inexact_scales_agrees_with_onnxruntime(
    library, length, tenths, transformation, rounding
):
    assume(length * tenths >= 10)
    inputs = (np.arange(length, dtype=np.float32), None, floats(tenths / 10))
    attributes = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    expected = runtime("Resize", *inputs, opset=19, **attributes)
    assert_matches(library.run("Resize", *inputs, **attributes), expected)


@pytest.mark.parametrize(
    ("length", "size", "transformation", "rounding", "index", "expected"),
    [
        (14, 3, "half_pixel", "round_prefer_floor", 1, 6),  # At 6.5.
        (14, 3, "half_pixel", "round_prefer_ceil", 1, 7),
        (14, 3, "half_pixel_symmetric", "round_prefer_ceil", 1, 7),
        (14, 3, "align_corners", "round_prefer_ceil", 1, 7),
        (14, 3, "tf_half_pixel_for_nn", "floor", 1, 7),  # At 7.
        (14, 3, "tf_half_pixel_for_nn", "ceil", 1, 7),
        (14, 6, "asymmetric", "floor", 3, 7),
        (14, 6, "asymmetric", "ceil", 3, 7),
    ],
)
def test_ties_from_sizes_are_exact(
    library, length, size, transformation, rounding, index, expected
):
    attributes = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    y = library.run("Resize", np.arange(length, dtype=np.int32), sizes=[size], **attributes)
    assert y[index] == expected


@pytest.mark.parametrize(
    ("op_type", "opset", "mode", "scales"),
    [
        ("Upsample", 7, "nearest", [1, 1, 1.4, 2]),
        ("Upsample", 9, "linear", [1, 1, 1.4, 2]),
        ("Resize", 10, "linear", [1, 1, 1.4, 0.6]),
        ("Resize", 10, "nearest", [1, 1, 1.4, 0.6]),
    ],
)
def test_old_versions_use_asymmetric_coordinates(backend, op_type, opset, mode, scales):
    inputs = [IMAGE] if opset == 7 else [IMAGE, floats(*scales)]
    attributes = {"scales": list(map(float, scales))} if opset == 7 else {}
    expected = runtime(op_type, *inputs, mode=mode, opset=opset, **attributes)
    assert_matches(backend.run(op_type, *inputs, mode=mode, opset=opset, **attributes), expected)


def test_upsample_1_scales_height_and_width(library):
    y = library.run("Upsample", IMAGE, height_scale=1.4, width_scale=2.0, mode="bilinear", opset=1)
    assert_matches(y, runtime("Upsample", IMAGE, floats(1, 1, 1.4, 2), mode="linear", opset=9))


def test_resize_11_takes_empty_tensors_for_what_is_absent(library):
    inputs = (IMAGE, floats(), floats(), np.array([1, 2, 7, 8]))
    attributes = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "ceil"}
    expected = runtime("Resize", *inputs, opset=11, **attributes)
    assert_matches(library.run("Resize", *inputs, opset=11, **attributes), expected)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transformation", ["half_pixel", "align_corners"])
@pytest.mark.parametrize("scales", [(2, 2), (1.5, 0.6)])
def test_images_agree_with_onnxruntime(backend, mode, transformation, scales):
    inputs = (IMAGE, None, floats(1, 1, *scales))
    attributes = {"mode": mode, "coordinate_transformation_mode": transformation, "opset": 19}
    expected = runtime("Resize", *inputs, **attributes)
    assert_matches(backend.run("Resize", *inputs, **attributes), expected, atol=1e-5)


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_whole_factors_agree_with_the_reference(backend, transformation, rounding):
    inputs = (IMAGE, None, floats(1, 1, 2, 4))
    attributes = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    expected = reference("Resize", *inputs, opset=19, **attributes)
    assert_matches(backend.run("Resize", *inputs, **attributes), expected)


def test_one_node_meets_changing_sizes(library):
    session = library.session(
        """g (float[n] x, int64[1] sizes) => (float[m] y) {
            y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(
                x, , , sizes
            )
        }"""
    )
    for length, size in [(10, 7), (10, 4), (5, 7), (10, 7)]:
        [y] = session.run(None, {"x": RAMP[:length], "sizes": np.array([size])})
        assert_matches(y, np.linspace(0, length - 1, size, dtype=np.float32))


def test_a_crop_by_scales_has_the_size_of_the_region(library):
    y = library.run("Resize", RAMP, roi=[0.25, 0.75], scales=[2.0], mode="linear", **CROP)
    assert_matches(y, np.linspace(2.25, 6.75, 10, dtype=np.float32))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_linear_truncates_integers_and_cubic_rounds_and_saturates(library, dtype):
    x = np.array([[[[np.iinfo(dtype).max, 7, 100]]]], dtype)
    x = np.minimum(x, 255) if dtype == np.int32 else x
    inputs = (x, None, None, np.array([1, 1, 1, 7]))
    for mode, oracle in [("linear", runtime), ("cubic", reference)]:
        expected = oracle("Resize", *inputs, mode=mode, opset=19)
        assert_matches(library.run("Resize", *inputs, mode=mode), expected)


@pytest.mark.x32
@pytest.mark.parametrize(("dtype", "value"), [(np.uint8, 255), (np.int8, -127), (np.int32, 201)])
def test_an_even_integer_image_stays_even(library, dtype, value):
    y = library.run("Resize", np.full((3, 3), value, dtype), sizes=[7, 11], mode="linear")
    assert_matches(y, np.full((7, 11), value, dtype))


def test_overshoot_does_not_wrap_the_widest_integers(library):
    x = np.array([0, 0, 2**63 - 1, 2**63 - 1])
    assert library.run("Resize", x, sizes=[8], mode="cubic")[5] > 2**63 - 2**11


@pytest.mark.parametrize(
    ("x", "filler"),
    [
        (np.array([2**62 + 1, -(2**62) - 1]), 1),
        (np.array([False, False]), True),
        (np.array([1j, 2], np.complex64), 1.5),
        (np.array(["a", "bc"], object), ""),
    ],
)
def test_nearest_copies_any_type(library, x, filler):
    y = library.run("Resize", x, roi=[0.0, 2.0], sizes=[3], extrapolation_value=1.5, **CROP)
    assert_matches(y, np.array([*x, filler], x.dtype))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.complex64])
def test_linear_keeps_the_type(library, dtype):
    unit = 1 + 2j if dtype == np.complex64 else 1
    y = library.run("Resize", np.array([0, 4 * unit], dtype), scales=[2.0], mode="linear")
    assert_matches(y, (np.array([0, 1, 3, 4]) * unit).astype(dtype))


@pytest.mark.parametrize(
    ("shape", "arguments", "expected"),
    [
        ((0, 2), {"scales": [2.0, 2.0]}, (0, 4)),
        ((0, 2), {"sizes": [0, 3]}, (0, 3)),
        ((3, 2), {"scales": [0.25, 1.0]}, (0, 2)),
        ((3, 2), {"sizes": [0], "axes": [-1]}, (3, 0)),
        ((), {}, ()),
    ],
)
def test_empty_and_scalar_tensors(library, shape, arguments, expected):
    y = library.run("Resize", np.ones(shape, np.float32), mode="cubic", **arguments)
    assert_matches(y, np.ones(expected, np.float32))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"scales": [2.0], "sizes": [4]}, "exactly one"),
        ({"scales": [2.0, 2.0]}, "call for 1 values"),
        ({"scales": [0.0]}, "above 0"),
        ({"scales": [np.nan]}, "finite"),
        ({"sizes": [-1]}, "no negative"),
        ({"sizes": [4], "mode": "area"}, "nearest, linear, cubic"),
        ({"sizes": [4, 4], "axes": [0, -1]}, "twice"),
        ({"sizes": [4], "roi": [0.0], **CROP}, "call for 2 values"),
        ({"scales": [2.0], "roi": [1.0, 0.0], **CROP}, "backward"),
    ],
)
def test_bad_arguments_are_refused(library, arguments, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run("Resize", RAMP, **arguments)


def test_other_refusals(library):
    with pytest.raises(aa.InvalidArgumentError, match="at least 1"):
        library.run("Upsample", RAMP, floats(0.5), opset=9)
    with pytest.raises(aa.InvalidArgumentError, match="strings"):
        library.run("Resize", np.array(["a"], object), sizes=[2], mode="linear")
    with pytest.raises(aa.LimitError):
        library.run("Resize", RAMP, scales=[1e30])
