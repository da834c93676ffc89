"""The random operators and Dropout. Every statistical test has a seed, so none is flaky."""

import ml_dtypes
import numpy as np
import pytest
from onnx_ir import DataType
from scipy import special, stats

import onnx_aa as aa
from tests.oracles import reference, runtime
from tests.support import assert_matches

COUNT = 20_000
HALF = np.full(COUNT, 0.5, np.float32)
CALLS = {
    "RandomNormal": ([], {"shape": [COUNT]}),
    "RandomUniform": ([], {"shape": [COUNT]}),
    "RandomNormalLike": ([HALF], {}),
    "RandomUniformLike": ([HALF], {}),
    "Bernoulli": ([HALF], {}),
    "Multinomial": ([np.zeros((2, 5), np.float32)], {"sample_size": COUNT}),
    "Dropout": ([HALF, np.array(0.5, np.float32), np.array(True)], {}),
}


@pytest.mark.x32
@pytest.mark.parametrize("op_type", CALLS)
def test_a_seed_gives_the_same_numbers_on_every_run_and_backend(library, op_type):
    inputs, attributes = CALLS[op_type]
    first, again, other, fresh, fresher = (
        library.run(op_type, *inputs, seed=seed, **attributes) for seed in (7, 7, -7, None, None)
    )
    assert_matches(first, aa.dispatch(op_type, *inputs, seed=7, **attributes), rtol=0, atol=0)
    assert_matches(again, first, rtol=0, atol=0)
    assert (first != other).any()
    assert (fresh != fresher).any()


def test_a_model_draws_afresh_for_each_node_and_run(library):
    session = library.session(
        "g () => (float[9] a, float[9] b) "
        "{ a = RandomNormal<shape = [9]>()  b = RandomNormal<shape = [9]>() }"
    )
    draws = aa.to_numpy([*session.run(None, {}), *session.run(None, {})])
    assert len({draw.tobytes() for draw in draws}) == 4


def test_a_fractional_seed_means_the_same_in_a_model(library):
    (y,) = library.run_model(
        "g () => (float[3] y) { y = RandomUniform<shape = [3], seed = 0.1>() }"
    )
    assert_matches(library.run("RandomUniform", shape=[3], seed=0.1), y)
    assert (library.run("RandomUniform", shape=[3], seed=0.2) != y).all()


@pytest.mark.parametrize(
    ("op_type", "attributes", "distribution"),
    [
        ("RandomNormalLike", {"mean": 2.0, "scale": 3.0}, stats.norm(2, 3)),
        ("RandomUniformLike", {"low": -1.0, "high": 4.0}, stats.uniform(-1, 5)),
    ],
)
def test_draws_follow_their_distribution(library, op_type, attributes, distribution):
    y = library.run(op_type, np.zeros(COUNT, bool), dtype=DataType.DOUBLE, seed=1, **attributes)
    assert y.dtype == np.float64
    assert stats.kstest(y, distribution.cdf).pvalue > 0.01


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_rounding_never_reaches_the_upper_bound(library, dtype):
    y = library.run("RandomUniformLike", np.zeros(COUNT, dtype), low=1.0, high=2.0, seed=1)
    assert (y.dtype, y.min()) == (dtype, 1)
    assert 1.99 < float(y.max()) < 2


@pytest.mark.parametrize("shape", [(), (0, 2)])
def test_scalar_and_empty_draws(library, shape):
    assert library.run("RandomUniform", shape=shape).shape == shape
    assert_matches(library.run("Bernoulli", np.ones(shape)), np.ones(shape))


@pytest.mark.parametrize("dtype", [None, DataType.BOOL, DataType.INT32])
def test_bernoulli_gives_one_with_each_probability(library, dtype):
    chances = np.array([0, 0.05, 0.5, 0.9, 1], np.float32)
    y = library.run("Bernoulli", np.tile(chances, (COUNT, 1)), dtype=dtype, seed=2)
    assert y.dtype == (dtype or DataType.FLOAT).numpy()
    assert set(np.unique(y)) == {0, 1}
    for ones, chance in zip(y.sum(axis=0), chances, strict=True):
        assert stats.binomtest(int(ones), COUNT, float(chance)).pvalue > 0.001


def test_multinomial_draws_by_softmax_and_never_a_masked_class(library):
    logits = np.array([[-np.inf, 1, 2, -np.inf, 0], [1000, 999, 1001, 998, -np.inf]], np.float32)
    y = library.run("Multinomial", logits, sample_size=COUNT, dtype=DataType.INT64, seed=3)
    assert (y.dtype, y.shape) == (np.int64, (2, COUNT))
    for row, shares in zip(y, special.softmax(logits.astype(np.float64), axis=1), strict=True):
        counts = np.bincount(row, minlength=5)
        assert not counts[shares == 0].any()
        assert stats.chisquare(counts[shares > 0], COUNT * shares[shares > 0]).pvalue > 0.001


@pytest.mark.parametrize("dtype", [np.float16, np.float64, ml_dtypes.float8_e4m3fn])
def test_training_dropout_matches_the_reference(library, dtype):
    x, ratio = np.arange(12, dtype=np.float32), np.array(0.25, np.float32)
    y, mask = reference("Dropout", x, ratio, np.array(True), opset=22, seed=5, outputs=2)
    actual = library.run("Dropout", x.astype(dtype), ratio, True, seed=5, outputs=2)
    assert_matches(actual, (y.astype(dtype), mask))


@pytest.mark.parametrize("opset", [7, 10, 12, 22])
def test_inference_dropout_matches_onnxruntime(library, opset):
    assert_matches(library.run("Dropout", HALF, opset=opset), HALF)
    expected = runtime("Dropout", HALF, opset=opset, outputs=2)
    assert_matches(library.run("Dropout", HALF, opset=opset, outputs=2), expected)


@pytest.mark.parametrize("opset", [1, 6])
def test_the_first_dropouts_train_unless_told_otherwise(library, opset):
    assert_matches(library.run("Dropout", HALF, is_test=1, opset=opset), HALF)
    y, mask = library.run("Dropout", HALF, ratio=0.75, opset=opset, outputs=2)
    assert_matches(y, 2 * mask)
    assert 0.2 < mask.mean() < 0.3  # 16 standard deviations


@pytest.mark.only("jax")
@pytest.mark.parametrize("is_training", [False, True])
def test_dropout_traces_with_an_unknown_mode(library, is_training):
    import jax

    inputs = HALF, np.array(0.5, np.float32), np.array(is_training)
    y = jax.jit(lambda *inputs: aa.ops.Dropout(*inputs, seed=5))(*inputs)
    assert_matches(y, reference("Dropout", *inputs, opset=22, seed=5).astype(np.float32))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("RandomNormal", [], {"shape": [2, -1]}, "sizes of 0 or more"),
        ("RandomNormal", [], {"shape": [2**30, 2**30]}, "limit"),
        ("RandomUniformLike", [np.ones(2, np.int32)], {}, "does not give"),
        ("Multinomial", [HALF], {}, r"\[batch, classes\]"),
        ("Multinomial", [np.ones((2, 0))], {}, "0 classes"),
        ("Dropout", [HALF, 0.5, np.array([True, True])], {}, '"training_mode" has the shape'),
        ("Dropout", [HALF], {"ratio": 1.0, "opset": 6}, '"ratio" is 1'),
    ],
)
def test_refusals(library, op_type, inputs, attributes, message):
    with pytest.raises(aa.Error, match=message):
        library.run(op_type, *inputs, **attributes)
