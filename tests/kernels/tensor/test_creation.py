"""Constant, ConstantOfShape, Range, EyeLike and OneHot."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import onnx_aa as aa
from tests.kernels.movement import INT64_MAX, counting, floats, ints, refused
from tests.oracles import one_node_model, runtime
from tests.support import assert_matches

OFF_ON = floats(0, 1)


def sparse(indices, shape=(2, 2), name="w"):
    values = numpy_helper.from_array(floats(5, 7), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(indices), shape)


@pytest.mark.parametrize(
    ("attribute", "expected"),
    [
        ({"value": counting(2, dtype=ml_dtypes.int4)}, counting(2, dtype=ml_dtypes.int4)),
        ({"value_float": 1.5}, np.float32(1.5)),
        ({"value_floats": [1.5]}, floats(1.5)),
        ({"value_int": INT64_MAX}, np.int64(INT64_MAX)),
        ({"value_ints": [1, 2]}, ints(1, 2)),
        ({"value_string": "naïve"}, np.array("naïve")),
        ({"value_strings": ["", "日本"]}, np.array(["", "日本"])),
        ({"sparse_value": sparse(ints(1, 2))}, floats([0, 5], [7, 0])),
        ({"sparse_value": sparse(ints([0, 0], [1, 1]))}, floats([5, 0], [0, 7])),
    ],
)
def test_constant_in_every_form(library, attribute, expected):
    assert_matches(library.run("Constant", **attribute), expected)
    assert_matches(
        library.run_model(*one_node_model("Constant", opset=21, **attribute)), [expected]
    )


def test_sparse_weights_are_read_and_the_model_is_left_alone(library):
    model, _ = one_node_model("Identity", floats(), opset=21)
    del model.graph.input[:]
    model.graph.sparse_initializer.append(sparse(ints(1, 2), name="x0"))
    before = model.SerializeToString()
    assert_matches(library.run_model(model), [floats([0, 5], [7, 0])])
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        ({"sparse_value": sparse(ints(1, 4))}, aa.Error, "out of range"),
        ({"sparse_value": sparse(ints(1, 2), [2**40])}, aa.LimitError, "limit"),
        ({"value_int": 1, "value_float": 1.0}, aa.Error, "one attribute"),
        ({}, aa.Error, "one attribute"),
    ],
)
def test_bad_constants_are_refused(library, attributes, error, message):
    with pytest.raises(error, match=message):
        library.run("Constant", **attributes)
    with pytest.raises(error, match=message):
        library.run_model(*one_node_model("Constant", opset=21, **attributes))


@pytest.mark.parametrize("shape", [(), (2, 0), (2, 3)])
def test_constant_of_shape_is_float_zeros_by_default(library, shape):
    assert_matches(library.run("ConstantOfShape", ints(*shape)), np.zeros(shape, np.float32))


@pytest.mark.parametrize("dtype", [bool, np.uint64, np.float16, ml_dtypes.float8_e4m3fn])
def test_constant_of_shape_has_the_type_of_its_value(library, dtype):
    y = library.run("ConstantOfShape", [2], value=np.ones(1, dtype))
    assert_matches(y, np.ones(2, dtype))


@pytest.mark.only("numpy", "torch", "strict")
@pytest.mark.parametrize("shape", [(), (1,), (2,)])
def test_changing_a_result_changes_nothing_else(library, shape):
    y = library.call("ConstantOfShape", ints(*shape), value=floats(1))
    y += 1
    assert_matches(y, np.full(shape, 2, np.float32))
    again = library.run("ConstantOfShape", ints(*shape), value=floats(1))
    assert_matches(again, np.ones(shape, np.float32))


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("ConstantOfShape", [[2**20, 2**20]]),
        ("Range", [0, 2**40, 1]),
        ("OneHot", [0, 2**40, OFF_ON]),
    ],
)
def test_huge_results_are_refused_before_they_are_made(library, op_type, inputs):
    with pytest.raises(aa.LimitError):
        library.run(op_type, *inputs)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("ConstantOfShape", [[2, -1]], {}, "negative"),
        ("ConstantOfShape", [[[2]]], {}, "rank 1"),
        ("ConstantOfShape", [[2]], {"value": OFF_ON}, "one element"),
        ("Range", [0, 5, 0], {}, "other than 0"),
        ("Range", [0.0, np.inf, 1.0], {}, "finite"),
        ("EyeLike", [OFF_ON], {}, "rows, columns"),
        ("OneHot", [0, 0, OFF_ON], {}, "depth is 0"),
        ("OneHot", [0, 2, counting(3)], {}, "values"),
    ],
)
def test_refusals(library, op_type, inputs, attributes, message):
    with refused(message):
        library.run(op_type, *inputs, **attributes)


@given(
    dtype=st.sampled_from([np.float32, np.int64, np.int16, np.float64]),
    ends=st.tuples(st.sampled_from([-3, 0, 4.5]), st.sampled_from([5, 0, -4.25])),
    delta=st.sampled_from([2.5, -1.25, 1]),
)
def test_range_agrees_with_onnxruntime(library, dtype, ends, delta):
    inputs = [np.array(number).astype(dtype) for number in (*ends, delta)]
    assert_matches(library.run("Range", *inputs), runtime("Range", *inputs, opset=11))


def test_range_of_large_integers_is_exact(library):
    assert_matches(library.run("Range", INT64_MAX - 3, INT64_MAX, 2), INT64_MAX - ints(3, 1))
    assert_matches(library.run("Range", -(2**62), 2**62 + 1, 2**62), ints(-1, 0, 1) * 2**62)


@pytest.mark.x32
@pytest.mark.only("jax")
def test_range_that_needs_64_bits_gets_them(library):
    assert_matches(library.run("Range", 3, 0, -1), np.array([3, 2, 1], np.int32))
    assert_matches(library.run("Range", 2**31 - 1, 2**31 + 1, 1), np.int64([2**31 - 1, 2**31]))


@pytest.mark.parametrize("k", [-1, 2, INT64_MAX])
def test_eye_like_takes_any_diagonal(library, k):
    y = library.run("EyeLike", counting(2, 3), k=k, dtype="int32")
    assert_matches(y, np.eye(2, 3, min(k, 3), dtype=np.int32))


@pytest.mark.parametrize(("opset", "row"), [(9, [0, 0]), (11, [0, 1])])
def test_one_hot_counts_from_the_end_since_opset_11(library, opset, row):
    assert_matches(library.run("OneHot", -1, 2, OFF_ON, opset=opset), floats(*row))


@pytest.mark.parametrize(
    "indices",
    [floats(1.9, np.nan, 1e30), floats(-1.9, -np.inf, -3), np.array([1, 2**64 - 1, 2], np.uint64)],
)
def test_one_hot_truncates_and_leaves_other_rows_off(library, indices):
    assert_matches(library.run("OneHot", indices, 2, OFF_ON), floats([0, 1], [0, 0], [0, 0]))


def test_one_hot_of_strings_along_the_first_axis(library):
    y = library.run("OneHot", ints(1, 0, 1), 2.5, np.array(["no", "yes"]), axis=0)
    assert_matches(y, np.array([["no", "yes", "no"], ["yes", "no", "yes"]]))
