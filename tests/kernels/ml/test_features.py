"""The `ai.onnx.ml` operators that prepare features, look values up, or work on maps."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx_aa as aa
from tests.kernels.classical import ML, check, f32, run, texts
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse

DTYPES = st.sampled_from([np.float32, np.float64, np.int32, np.int64])
SHAPES = st.sampled_from([(3,), (2, 3)])


def sample(shape, dtype):
    return np.resize([-2, 0, 1, 0, 0, 0], shape).astype(dtype)


@given(shape=st.sampled_from([(3,), (2, 3), (2, 1, 3)]), dtype=DTYPES | st.just(str))
def test_array_feature_extractor(backend, shape, dtype):
    x = sample(shape, dtype).astype(object if dtype is str else dtype)
    for indices in (np.array(2), np.array([[2, 0], [0, 1]])):
        check(backend, "ArrayFeatureExtractor", x, indices)


@given(shape=SHAPES, dtype=DTYPES)
def test_scaler_and_normalizer(library, shape, dtype):
    x = sample(shape, dtype)
    check(library, "Scaler", x, offset=[1.0, 0.5, -1.0], scale=[2.0, 0.1, 3.0])
    check(library, "Scaler", x, offset=[1.0], scale=[0.1])
    for norm in ("L1", "L2"):
        check(library, "Normalizer", x, norm=norm)
    check(library, "Normalizer", abs(x), norm="MAX")


def test_normalizer_divides_by_the_largest_magnitude(library):
    y = run(library, "Normalizer", f32([[-1, -2, -4], [-2, 0, 1]]), norm="MAX")
    assert_matches(y, f32([[-0.25, -0.5, -1], [-1, 0, 0.5]]))


def test_scalars_and_empty_rows_keep_their_shape(library):
    assert_matches(run(library, "Scaler", f32(3), offset=[1.0], scale=[2.0]), f32(4))
    assert_matches(run(library, "Imputer", f32(0), imputed_value_floats=[2.0]), f32(2))
    assert_matches(run(library, "Normalizer", f32([[], []])), f32([[], []]))


@given(dtype=DTYPES, threshold=st.sampled_from([-0.5, 0.0, 0.5, 1e30]))
def test_binarizer(library, dtype, threshold):
    x = sample((2, 3), dtype)
    assert_matches(run(library, "Binarizer", x, threshold=threshold), (x > threshold).astype(dtype))


@given(dtype=DTYPES, sizes=st.sampled_from([[3, 1], [2, 2], [4, 0]]))
def test_feature_vectorizer_cuts_and_fills(library, dtype, sizes):
    parts = sample((2, 3), dtype), sample((2, 1), dtype)
    check(library, "FeatureVectorizer", *parts, inputdimensions=sizes)


@pytest.mark.parametrize("fill", [[7], [7, 8, 9]])
def test_imputer(library, fill):
    x = f32([[np.nan, 0.1, 2], [0.1, np.nan, np.nan]])
    for replaced in (np.nan, 0.1):
        options = {"replaced_value_float": replaced, "imputed_value_floats": f32(fill).tolist()}
        check(library, "Imputer", x, **options)
    check(library, "Imputer", sample((2, 3), np.int64), imputed_value_int64s=fill)


def test_imputer_does_not_wrap_the_replaced_value(library):
    x = np.int32([0, 1])
    y = run(library, "Imputer", x, replaced_value_int64=2**32, imputed_value_int64s=[5])
    assert_matches(y, x)


@pytest.mark.parametrize("x", [texts([["b", "?"], ["a", ""]]), np.array([[1, 0], [5, -1]])])
def test_strings_to_integers_and_back(library, x):
    check(library, "CategoryMapper", x, cats_strings=["a", "b", "a"], cats_int64s=[5, 0, 3])
    check(library, "LabelEncoder", x, opset=1, classes_strings=["a", "b"], default_string="none")


LISTS = {"strings": ["c", "a", "b"], "int64s": [2**40 + 1, -3, 0], "floats": [0.1, -np.inf, 2.0]}
INPUTS = {
    "strings": texts(["b", "z", "c"]),
    "int64s": np.array([0, 2**40, 2**40 + 1]),
    "floats": f32([0.1, np.inf, -np.inf]),
}


@pytest.mark.parametrize("opset", [2, 4])
@pytest.mark.parametrize("keys", LISTS)
@pytest.mark.parametrize("values", LISTS)
def test_label_encoder_between_all_types(backend, opset, keys, values):
    mapping = {f"keys_{keys}": LISTS[keys], f"values_{values}": LISTS[values]}
    check(backend, "LabelEncoder", INPUTS[keys], opset=opset, **mapping)


@pytest.mark.parametrize(("opset", "expected"), [(2, [1, 1, 2, 3]), (4, [1, 1, 2, 4])])
def test_label_encoder_on_zeros_nan_and_repeated_keys(library, opset, expected):
    mapping = {"keys_floats": [0.0, np.nan, 1.0, 1.0], "values_int64s": [1, 2, 3, 4]}
    y = run(library, "LabelEncoder", f32([0, -0.0, np.nan, 1]), opset=opset, **mapping)
    assert_matches(y, np.array(expected))


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.float64])
def test_label_encoder_with_tensors_on_a_scalar(library, dtype):
    keys, values = np.array([3, 1], dtype), np.array([5, 6], dtype)
    mapping = {"keys_tensor": keys, "values_tensor": values, "default_tensor": keys[:1]}
    for x, y in [(1, 6), (9, 3)]:
        result = run(library, "LabelEncoder", np.array(x, dtype), opset=4, **mapping)
        assert_matches(result, np.array(y, dtype))


def test_label_encoder_without_keys(library):
    y = run(library, "LabelEncoder", np.array([0, 1]), keys_int64s=[], values_int64s=[])
    assert_matches(y, np.array([-1, -1]))


@pytest.mark.x32
@pytest.mark.only("jax")
def test_wide_keys_never_match_narrow_inputs_and_wide_values_are_kept(library):
    x = np.array([1, 2])
    y = run(library, "LabelEncoder", x, keys_int64s=[2**32 + 1, 2], values_int64s=[5, 6])
    assert y.tolist() == [-1, 6]
    y = run(library, "LabelEncoder", x, keys_int64s=[1], values_int64s=[2**40])
    assert y.tolist() == [2**40, -1]


@pytest.mark.parametrize(
    ("x", "categories"),
    [
        (f32([[1, 1.7], [-0.5, 9]]), {"cats_int64s": [1, 0, 4]}),
        (np.array([[4, 1], [0, 2]]), {"cats_int64s": [1, 0, 4]}),
        (texts(["b", "?"]), {"cats_strings": ["a", "b"]}),
    ],
)
def test_one_hot_encoder(backend, x, categories):
    check(backend, "OneHotEncoder", x, **categories)
    if backend.backend.on_cpu:
        with pytest.raises(aa.InvalidArgumentError, match="is none of its"):
            run(backend, "OneHotEncoder", x, zeros=0, **categories)


def check_graph(library, text, x):
    model = parse(text)
    assert_matches(library.run_model(model, {"x": x}), run_onnxruntime(model, {"x": x}))


@pytest.mark.parametrize("to", ["float", "int64", "string"])
@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
def test_cast_map(library, to, form):
    node = f'ai.onnx.ml.CastMap<cast_to="TO_{to.upper()}", map_form="{form}", max_map=5>(x)'
    text = f"g (map(int64, float) x) => ({to}[1, N] y) {{ y = {node} }}"
    check_graph(library, text, {3: 1.5, 1: -2.75})


@pytest.mark.parametrize(
    ("key", "value", "x", "expected"),
    [
        ("string", "float", {"c": 1.5, "unknown": 2.0}, f32([[0, 1.5, 0]])),
        ("string", "int64", {"a": 2**60 + 1}, np.array([[2**60 + 1, 0, 0]])),
        ("int64", "double", {7: 0.1}, np.array([[0, 0, 0.1]])),
        ("int64", "string", {3: "x"}, texts([["x", "", ""]])),
    ],
)
def test_dict_vectorizer(library, key, value, x, expected):
    words = '["a", "c", "b"]' if key == "string" else "[3, 1, 7]"
    node = f"ai.onnx.ml.DictVectorizer<{key}_vocabulary={words}>(x)"
    text = f"g (map({key}, {value}) x) => ({value}[1, 3] y) {{ y = {node} }}"
    assert_matches(library.run_model(text, {"x": x}), [expected])
    if value == "float":  # onnxruntime's Python interface takes no other maps.
        check_graph(library, text, x)


@pytest.mark.parametrize("x", [f32([[1, 2], [3, 4]]), f32([1, 2])])
@pytest.mark.parametrize("labels", [{"classlabels_int64s": [9, 7]}, {"classlabels_strings": "ba"}])
def test_zip_map(library, x, labels):
    check(library, "ZipMap", x, **{name: list(values) for name, values in labels.items()})


def test_maps_in_eager_calls():
    y = aa.ops.ml.DictVectorizer({"a": 4, "c": 8}, string_vocabulary=["a", "c", "b", "z"])
    assert_matches(y, np.array([[4, 8, 0, 0]]))
    assert_matches(aa.ops.ml.DictVectorizer({}, string_vocabulary=["a"]), f32([[0]]))
    assert_matches(aa.ops.ml.CastMap({2: 0.5, 1: 4.0}), f32([[4, 0.5]]))
    assert_matches(aa.ops.ml.CastMap({0: "12"}, cast_to="TO_INT64"), np.array([[12]]))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("ArrayFeatureExtractor", [f32([1, 2]), np.array([-1])], {}, "index -1"),
        ("ArrayFeatureExtractor", [f32([1, 2]), np.array([2])], {}, "index 2"),
        ("Scaler", [f32([[1]])], {"offset": [1.0, 2.0]}, "has 2 values"),
        ("Imputer", [f32([1])], {"imputed_value_int64s": [1]}, "imputed_value_floats"),
        ("Imputer", [np.int32([1])], {"imputed_value_int64s": [2**40]}, "does not fit"),
        ("Normalizer", [f32([[[1]]])], {}, "shape"),
        ("FeatureVectorizer", [f32([[1], [2]]), f32([1])], {}, "rows"),
        ("LabelEncoder", [f32([1])], {"keys_int64s": [1], "values_int64s": [1]}, "keys are of"),
        ("LabelEncoder", [f32([1])], {"keys_floats": [1.0], "values_int64s": [1, 2]}, "each key"),
        ("OneHotEncoder", [f32([1])], {"cats_strings": ["a"]}, "cats_int64s"),
        ("CastMap", [{4: 1.0}], {"map_form": "SPARSE", "max_map": 4}, "max_map"),
        ("CastMap", [{4: "four"}], {}, "four"),
        ("DictVectorizer", [{4: 1.0}], {"string_vocabulary": ["4"]}, "key 4"),
        ("ZipMap", [f32([[1, 2]])], {"classlabels_int64s": [1]}, "shape"),
    ],
)
def test_refusals(op_type, inputs, attributes, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        aa.dispatch(op_type, *inputs, domain=ML, **attributes)
