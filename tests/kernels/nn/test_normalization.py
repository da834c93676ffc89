"""Normalisation, and onnxruntime's fusions of it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

import onnx_aa as aa
from tests.kernels.floats import assert_agrees, assert_microsoft_agrees, int32, normal
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse

X = normal(2, 4, 3)
SCALE, BIAS, MEAN = (normal(4, seed=seed) for seed in range(3))
VAR = np.abs(normal(4, seed=3))


def standardized(x, axes):
    axes = tuple(axes)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


@given(st.data(), st.lists(st.integers(1, 3), min_size=1, max_size=3), st.booleans())
def test_layer_and_rms_normalization_broadcast_their_scale(backend, data, shape, is_double):
    dtype = np.float64 if is_double else np.float32
    axis, first = (data.draw(st.integers(-len(shape), len(shape) - 1)) for _ in range(2))
    x = normal(*shape, dtype=dtype)
    scale, bias = (normal(*shape[first:], seed=seed, dtype=dtype) for seed in (1, 2))
    axes = tuple(range(axis % x.ndim, x.ndim))
    y = backend.run("LayerNormalization", x, scale, bias, axis=axis)
    assert_matches(y, standardized(x, axes) * scale + bias, atol=1e-4)
    y = backend.run("RMSNormalization", x, scale, axis=axis)
    assert_matches(y, x / np.sqrt((x * x).mean(axes, keepdims=True) + 1e-5) * scale)


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 2, 0)])
def test_empty_inputs_give_empty_outputs(backend, shape):
    x, two = normal(*shape), normal(2)
    assert_matches(backend.run("LayerNormalization", x, normal(shape[-1])), x)
    assert_matches(backend.run("RMSNormalization", x, normal(shape[-1])), x)
    assert_matches(backend.run("InstanceNormalization", x, two, two), x)
    assert_matches(backend.run("LpNormalization", x), x)


def test_float16_statistics_do_not_overflow(backend):
    x = np.array([[[-60000, 60000]]], np.float16)
    one, zero, signs = np.ones(1, np.float16), np.zeros(1, np.float16), np.sign(x)
    assert_matches(backend.run("RMSNormalization", x, np.ones(2, np.float16)), signs)
    assert_matches(backend.run("InstanceNormalization", x, one, zero), signs)
    assert_matches(backend.run("GroupNormalization", x, one, zero, num_groups=1), signs)
    assert_matches(backend.run("MeanVarianceNormalization", x, axes=[2]), signs)


def test_a_large_mean_does_not_swamp_the_variance(backend):
    x, signs = np.float32([[9999, 10001]]), np.float32([[-1, 1]])
    y = backend.run("LayerNormalization", x, np.ones(2, np.float32), epsilon=0.0)
    assert_matches(y, signs)
    assert_matches(backend.run("MeanVarianceNormalization", x, axes=[1], opset=13), signs)


def test_result_types_follow_the_scale_and_the_stash_type(backend):
    x, scale = X.astype(np.float16), normal(3)
    wide = x.astype(np.float32)
    expected = wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + 1e-5) * scale
    assert_matches(backend.run("RMSNormalization", x, scale), expected)
    _, mean = backend.run("LayerNormalization", x, scale.astype(np.float16), outputs=2)
    assert_matches(mean, wide.mean(-1, keepdims=True))
    y = backend.run("RMSNormalization", wide, scale, stash_type=TensorProto.DOUBLE)
    assert_matches(y, expected)


def test_group_normalization_scales_groups_before_opset_21_and_channels_since(backend):
    y = standardized(X.reshape(2, 2, 6), [2]).reshape(X.shape)
    old = backend.run("GroupNormalization", X, SCALE[:2], BIAS[:2], num_groups=2, opset=18)
    assert_matches(old, y * SCALE[[0, 0, 1, 1], None] + BIAS[[0, 0, 1, 1], None])
    new = backend.run("GroupNormalization", X, SCALE, BIAS, num_groups=2, opset=21)
    assert_matches(new, y * SCALE[:, None] + BIAS[:, None])


@pytest.mark.parametrize(
    ("opset", "testing", "training", "outputs"),
    [(6, {"is_test": 1}, {}, 5), (9, {}, {}, 5), (15, {}, {"training_mode": 1}, 3)],
)
def test_each_batch_normalization_has_its_own_switch(library, opset, testing, training, outputs):
    inputs = (X, SCALE, BIAS, MEAN, VAR)
    y = library.run("BatchNormalization", *inputs, opset=opset, **testing)
    assert_matches(y, ((X.mT - MEAN) / np.sqrt(VAR + 1e-5) * SCALE + BIAS).mT)
    mean, var = X.mean((0, 2)), X.var((0, 2))
    y = standardized(X, [0, 2]) * SCALE[:, None] + BIAS[:, None]
    expected = [y, 0.9 * MEAN + 0.1 * mean, 0.9 * VAR + 0.1 * var, mean, var]
    results = library.run("BatchNormalization", *inputs, opset=opset, outputs=outputs, **training)
    assert_matches(results, expected[:outputs])


def test_batch_normalization_of_each_element_and_of_a_vector(library):
    each = [np.abs(normal(4, 3, seed=seed)) for seed in range(4)]
    assert_agrees(library, "BatchNormalization", X, *each, spatial=0, opset=7)
    y = library.run("BatchNormalization", SCALE, *np.float32([[2], [1], [0.5], [4]]), epsilon=0.0)
    assert_matches(y, SCALE + 0.5)


def test_batch_normalization_keeps_the_type_of_its_statistics(library):
    inputs = (X, SCALE, BIAS, MEAN.astype(np.float64), VAR.astype(np.float64))
    y, mean = library.run("BatchNormalization", *inputs, training_mode=1, outputs=2)
    assert y.dtype == np.float32
    assert_matches(mean, 0.9 * inputs[3] + 0.1 * X.mean((0, 2)))


@pytest.mark.parametrize("p", [1, 2])
def test_lp_normalization_leaves_zeros_as_they_are(library, p):
    assert_agrees(library, "LpNormalization", np.float32([[0, -3], [0, 4]]), p=p, axis=0, opset=1)


def test_mean_variance_normalization_adds_epsilon_to_the_deviation(library):
    y = library.run("MeanVarianceNormalization", X, axes=[], epsilon=0.5)
    assert_matches(y, (X - X.mean()) / (X.std() + 0.5))
    ones = np.ones_like(X)
    assert_matches(library.run("MeanVarianceNormalization", ones, axes=[-1]), 0 * ones)


def test_simplified_layer_normalization(backend):
    inputs = (X, normal(4, 3))
    assert_agrees(backend, "SimplifiedLayerNormalization", *inputs, axis=1, outputs=2, opset=21)


@pytest.mark.parametrize("skip", [(2, 4, 3), (4, 3)])
@pytest.mark.parametrize(
    ("op_type", "vectors"),
    [
        ("SkipLayerNormalization", 1),
        ("SkipLayerNormalization", 3),
        ("SkipSimplifiedLayerNormalization", 2),
    ],
)
def test_skip_normalization(backend, op_type, vectors, skip):
    inputs = (X, normal(*skip, seed=1), *(normal(3, seed=seed) for seed in range(vectors)))
    assert_microsoft_agrees(backend, op_type, *inputs, epsilon=0.25, outputs=4)


def test_skip_normalization_may_omit_its_statistics(library):
    model = parse("""skip (float[2, 4, 3] x, float[3] gamma) => (float[2,4,3] y, float[2,4,3] sum) {
        y, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization (x, x, gamma)
    }""")
    feeds = {"x": X, "gamma": normal(3)}
    assert_matches(library.run_model(model, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("has_options", [True, False])
def test_embed_layer_normalization(backend, has_options):
    ids, segments = int32([4, 0, 2], [1, 1, 3]), int32([0, 0, 1], [0, 1, 1])
    options = (segments, normal(2, 4), int32([1, 1, 0], [1, 1, 1]), int32([3, 2, 0]))
    segments, table, mask, places = options if has_options else (None,) * 4
    inputs = (ids, segments, normal(5, 4), normal(4, 4), table, SCALE, BIAS, mask, places)
    assert_microsoft_agrees(backend, "EmbedLayerNormalization", *inputs, outputs=3)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "message"),
    [
        ("LayerNormalization", (X, normal(3)), {"axis": 3}, "axis 3 is out of range"),
        ("LayerNormalization", (normal(2, 1), SCALE), {}, "does not broadcast"),
        ("RMSNormalization", (X, normal(3)), {"stash_type": 6}, "stash_type is int32"),
        ("GroupNormalization", (X, SCALE, BIAS), {"num_groups": 3}, "there are 4 channels"),
        ("InstanceNormalization", (X, normal(1), BIAS), {}, r"Give it the shape \[4\]"),
        ("BatchNormalization", (X, SCALE, BIAS, normal(1), VAR), {}, '"input_mean" has'),
        ("LpNormalization", (X,), {"p": 3}, "p is 3"),
    ],
)
def test_refusals(library, op_type, inputs, options, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run(op_type, *inputs, **options)
