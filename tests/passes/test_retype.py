"""`float_dtype=`: a model's floats in another type."""

import ml_dtypes
import numpy as np
import pytest

import onnx_aa as aa
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse

pytestmark = pytest.mark.only("numpy", "torch", "jax")
DTYPES = {"float64": np.float64, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
each_dtype = pytest.mark.parametrize("name", DTYPES)
each_half = pytest.mark.parametrize("name", ["float16", "bfloat16"])
X = np.float32([[1, 2], [3, -4]])


def run(library, model, name, **feeds):
    return library.run_model(model, feeds, float_dtype=name)


def check(library, model, name, **feeds):
    """For models whose results every float type holds exactly."""
    expected = run_onnxruntime(model, feeds)
    expected = [y.astype(DTYPES[name]) if y.dtype.kind == "f" else y for y in expected]
    assert_matches(run(library, model, name, **feeds), expected, rtol=0, atol=0)


@each_dtype
@pytest.mark.parametrize("opset", [11, 21])
def test_weights_constants_casts_and_fills_take_the_type(library, name, opset):
    text = """g (float[2,2] x) => (float[2,2] y, float[2,2] zeros, float[2,2] eye, int64[2,2] n)
        <float[2,2] w = {1, 2, 3, 4}> {
        c = Constant<value = float {0.5}>()
        shape = Shape(x)
        fill = ConstantOfShape<value = float[1] {2}>(shape)
        zeros = ConstantOfShape(shape)
        n = Cast<to = 7>(x)
        eye = EyeLike<dtype = 1>(n)
        back = Cast<to = 1>(n)
        product = MatMul(x, w)
        total = Sum(product, fill, back)
        y = Mul(total, c)
    }"""
    check(library, parse(text, opset), name, x=X)


@each_dtype
def test_random_operators_and_windows_take_the_type(library, name):
    text = """g () => (float[2] noise, float[2] window) <int64 n = {2}> {
        noise = RandomNormal<shape = [2]>()
        window = HannWindow(n)
    }"""
    assert [y.dtype for y in run(library, text, name)] == [DTYPES[name]] * 2


@each_dtype
@pytest.mark.parametrize("opset", [11, 21])
def test_subgraphs_and_sequences_are_retyped(library, name, opset):
    text = """g (float[2,2] x, bool c) => (float[2,2] y, float[2,2] last, float[2,2,2] rows)
        <int64 two = {2}, int64 first = {0}> {
        y = If(c) <
            then_branch = a () => (float[2,2] r) <float[2] w = {1, 2}> { r = Add(x, w) },
            else_branch = b () => (float[2,2] r) { r = Constant<value = float[2,2] {1,1,1,1}>() }>
        list = SequenceConstruct(y, x)
        item = SequenceAt(list, first)
        last, rows = Loop(two, c, item) <body = l (int64 i, bool go, float[2,2] s)
            => (bool more, float[2,2] next, float[2,2] row) {
            more = Identity(go)
            step = Cast<to = 1>(i)
            next = Add(s, step)
            row = Neg(next)
        }>
    }"""
    check(library, parse(text, opset), name, x=X, c=np.array(True))


def test_float64_is_computed_in_float64(library):
    text = """g (float[2,2] x) => (float[2,2] y) <float[2] scale = {1, 1}> {
        y = LayerNormalization<epsilon = 1.0>(x, scale)
    }"""
    x = X.astype(np.float64) / 3
    centred = x - x.mean(1, keepdims=True)
    expected = centred / np.sqrt(x.var(1, keepdims=True) + 1)
    assert_matches(run(library, text, "float64", x=x), [expected], rtol=1e-13, atol=0)


@each_dtype
def test_a_type_that_the_schema_fixes_is_cast_to_and_from(library, name):
    text = """g (float[2,2] x) => (float[2,2] y, float[2,2] z) <float scale = {0.5}> {
        doubled = Add(x, x)
        q = QuantizeLinear(doubled, scale)
        y = DequantizeLinear(q, scale)
        z = ai.onnx.ml.Scaler<scale = [2.0], offset = [1.0]>(doubled)
    }"""
    check(library, parse(text, 13), name, x=X)


@each_half
@pytest.mark.parametrize("opset", [11, 21])
def test_masks_stay_finite_even_after_a_score_is_added(library, name, opset):
    text = """g (float[2,2] x) => (float[2,2] masked, float[2,2] y)
        <float[2] causal = {-3.4028235e38, -3.4028235e38}> {
        shape = Shape(x)
        padding = ConstantOfShape<value = float[1] {-3.4028235e38}>(shape)
        masked = Sum(x, causal, padding)
        y = Softmax(masked)
    }"""
    masked, y = run(library, parse(text, opset), name, x=X * 100)
    assert (masked.astype(np.float64) < -1e4).all()
    assert np.isfinite(masked.astype(np.float64)).all()
    assert_matches(y.astype(np.float32).sum(1), np.float32([1, 1]), rtol=1e-2)


def test_an_epsilon_stays_above_zero_and_a_bound_clips_no_more(library):
    text = """g (float[2] x) => (float[2] y, float[2] z)
        <float tiny = {1e-12}, float top = {3e38}> {
        divisor = Add(x, tiny)
        y = Div(x, divisor)
        z = Clip(x, , top)
    }"""
    results = run(library, text, "float16", x=np.float32([0, 60000]))
    assert_matches(results, [np.float16([0, 1]), np.float16([0, 60000])])


@each_dtype
def test_sizes_computed_in_floats_keep_their_precision(library, name):
    # In float32, 2570 * 0.7 is 1799. It is less in float64, and no half holds it.
    text = """g (float[N] x, float[1] ratio, bool c) => (int64[1] a, int64[1] b, float[N] y)
        <float[1] factor = {0.7}> {
        shape = Shape(x)
        length = If(c) <
            then_branch = t () => (float[1] r) { r = Cast<to = 1>(shape) },
            else_branch = e () => (float[1] r) { r = Identity(factor) }>
        scaled = Mul(length, factor)
        a = Cast<to = 7>(scaled)
        fed = Mul(length, ratio)
        b = Cast<to = 7>(fed)
        y = Mul(x, factor)
    }"""
    feeds = {"x": np.zeros(2570, np.float32), "ratio": np.float32([0.7]), "c": np.array(True)}
    check(library, parse(text), name, **feeds)


@each_half
def test_resize_scales_keep_their_precision(library, name):
    text = """g (float[N] x) => (float[M] y) <float[1] scales = {1.0035}> {
        y = Resize(x, , scales)
    }"""
    check(library, parse(text), name, x=np.ones(2570, np.float32))


@each_half
def test_a_float_counter_still_ends_its_loop(name):
    text = """g () => (float count)
        <float zero = {0}, float one = {1}, float end = {2051}, bool yes = {1},
         int64 most = {3000}> {
        count, trips = Loop(most, yes, zero) <body = l (int64 i, bool go, float s)
            => (bool more, float next, int64 trip) {
            next = Add(s, one)
            more = Less(next, end)
            trip = Identity(i)
        }>
    }"""
    count, trips = aa.Session(parse(text), float_dtype=name).run(["count", "trips"])
    assert (count.dtype, len(trips)) == (DTYPES[name], 2051)


def test_values_keep_their_names_and_are_declared_in_the_new_type():
    text = "g (float[2,2] x) => (float[2,2] y) { h = Erf(x)\n y = Softmax(h) }"
    session = aa.Session(parse(text, 11), float_dtype="bfloat16")
    assert [i.type for i in session.get_inputs() + session.get_outputs()] == [
        "tensor(bfloat16)"
    ] * 2
    assert [y.dtype for y in session.run(["h", "y"], {"x": X})] == [ml_dtypes.bfloat16] * 2


def test_the_given_model_is_left_as_it_was():
    import onnx_ir as ir

    model = ir.from_proto(parse("g (float[2] x) => (float[2] y) <float w = {2}> { y = Mul(x, w) }"))
    before = ir.to_proto(model)
    aa.Session(model, float_dtype=np.float16)
    assert ir.to_proto(model) == before


@pytest.mark.parametrize("dtype", ["int32", "float", "double-ish", 3])
def test_other_types_are_refused(dtype):
    with pytest.raises(aa.InvalidArgumentError, match="bfloat16, float16, float32, float64"):
        aa.Session(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), float_dtype=dtype)


@pytest.mark.parametrize("float_dtype", ["float64", "float16"])
@pytest.mark.parametrize(
    "op", ["ai.onnx.ml.LabelEncoder", "com.microsoft.MurmurHash3", "com.microsoft.QLinearConcat"]
)
def test_keys_hashes_and_fixed_scales_keep_their_floats(op, float_dtype):
    for case in aa.testing.cases(op, dtypes=["float32"], count=6):
        (y,), (expected,) = (
            aa.Session(case.model, float_dtype=float_dtype).run(None, case.feeds),
            case.outputs,
        )
        if expected.dtype.kind != "f":
            assert_matches(y, expected)
