"""A long sum of floats is right along any axis, however its terms lie in memory."""

import numpy as np
import pytest

import onnx_aa as aa
from tests.support import assert_matches, require_compiler

LENGTH = 300_007
X = np.tile(np.float32([[0.1, 0.7, 227.3], [0.3, 0.9, 226.1]]), (LENGTH // 2 + 1, 1))[:LENGTH]
"""Added one by one, each of these columns is off by more than 1e-4."""
ONES, ZEROS = np.ones(3, np.float32), np.zeros(3, np.float32)


def standardized(x, epsilon=1e-5):
    return (x - x.mean(0)) / np.sqrt(x.var(0) + epsilon)


def log_softmax(x):
    return x - np.log(np.exp(x).sum(0))


ALONG_FIRST_AXIS = {
    "ReduceSum(x, first)": lambda x: x.sum(0, keepdims=True),
    "ReduceMean(x, first)": lambda x: x.mean(0, keepdims=True),
    "ReduceL1(x, first)": lambda x: x.sum(0, keepdims=True),
    "ReduceL2(x, first)": lambda x: np.linalg.norm(x, axis=0, keepdims=True),
    "ReduceLogSumExp(x, first)": lambda x: np.log(np.exp(x).sum(0, keepdims=True)),
    "CumSum(x, zero)": lambda x: x.cumsum(0),
    "CumSum <exclusive = 1, reverse = 1> (x, zero)": lambda x: x[::-1].cumsum(0)[::-1] - x,
    'Einsum <equation = "ij->j"> (x)': lambda x: x.sum(0),
    'Einsum <equation = "ij,ij->j"> (x, x)': lambda x: (x * x).sum(0),
    'Einsum <equation = "ij,ik->jk"> (x, x)': lambda x: x.T @ x,
    "Softmax <axis = 0> (x)": lambda x: np.exp(log_softmax(x)),
    "LogSoftmax <axis = 0> (x)": log_softmax,
    "LpNormalization <axis = 0> (x)": lambda x: x / np.linalg.norm(x, axis=0),
    "MeanVarianceNormalization <axes = [0]> (x)": lambda x: standardized(x, 0),
    "Softmax(rows)": lambda x: np.exp(log_softmax(x)).T,
    "LayerNormalization(rows, one)": lambda x: standardized(x).T,
    "RMSNormalization(rows, one)": lambda x: (x / np.sqrt((x * x).mean(0) + 1e-5)).T,
    "InstanceNormalization(image, ones, zeros)": lambda x: standardized(x).T[None],
    "GlobalAveragePool(image)": lambda x: x.mean(0)[None, :, None],
    "GlobalLpPool(image)": lambda x: np.linalg.norm(x, axis=0)[None, :, None],
}


def check_all(backend, x, **options):
    names = [f"y{i}" for i in range(len(ALONG_FIRST_AXIS))]
    nodes = "\n".join(map("{} = {}".format, names, ALONG_FIRST_AXIS))
    model = f"""<ir_version: 10, opset_import: ["" : 23]>
        g (float[N, 3] x) => ({", ".join(names)})
        <int64[1] first = {{0}}, int64 zero = {{0}}, float[1] one = {{1}},
         float[3] ones = {{1, 1, 1}}, float[3] zeros = {{0, 0, 0}}>
        {{ rows = Transpose(x) image = Unsqueeze(rows, first) {nodes} }}"""
    found = backend.run_model(model, {"x": x}, **options)
    for y, (node, function) in zip(found, ALONG_FIRST_AXIS.items(), strict=True):
        expected = function(x.astype(np.float64))
        # An error of 1e-6 in the mean of the last column is 4e-4 of its deviation.
        is_centered = node.startswith(("Mean", "Layer", "Instance"))
        atol = 5e-4 if is_centered else 1e-8
        np.testing.assert_allclose(y, expected, rtol=1e-5, atol=atol, err_msg=node)


@pytest.mark.full_on_jax
def test_operators_sum_long_outer_axes(backend):
    check_all(backend, X)


@pytest.mark.only("numpy")
def test_operators_sum_a_feed_in_fortran_order(backend):
    check_all(backend, np.asfortranarray(X))


@pytest.mark.full
@pytest.mark.only("torch", "jax")
def test_compiled_operators_sum_long_outer_axes(library):
    require_compiler(library)
    check_all(library, X[:20_011], compile=True)


def test_mean_colour_of_a_large_photograph(library):
    x = np.broadcast_to(np.float32(227), (1, 1080, 1920, 3))
    for image in (x, np.ascontiguousarray(x)):
        assert_matches(library.run("ReduceMean", image, [1, 2], keepdims=0), x[:, 0, 0])


def test_batch_statistics_of_a_long_batch(library):
    inputs = (X, ONES, ZEROS, ZEROS, ZEROS)
    _, mean, var = library.run(
        "BatchNormalization", *inputs, training_mode=1, momentum=0.0, outputs=3
    )
    wide = X.astype(np.float64)
    assert_matches([mean, var], [np.float32(wide.mean(0)), np.float32(wide.var(0))])


@pytest.mark.parametrize("name", ["sum", "mean", "var", "std"])
def test_a_kernel_of_your_own_gets_the_same_sums(library, name):
    def reduce(ctx, x):
        return getattr(ctx.xp, name)(x, axis=0)

    with aa.register_kernel("Reduce", reduce, domain="my.ops", signature="X: T -> Y: T"):
        y = library.run("Reduce", X, domain="my.ops")
    assert_matches(y, np.float32(getattr(np, name)(X.astype(np.float64), axis=0)))


@pytest.mark.only("numpy", "strict")
@pytest.mark.parametrize("size", [64, 128, 129, 191, 192, 4097, 8193, 8320])
def test_every_term_is_counted_once(library, size):
    xp = library.backend.xp
    values = np.random.default_rng(size).integers(-9, 9, (2, size, 3)).astype(np.float32)
    x = library.array(values)
    for axis in (1, -2, (1, 0), (1, 2), None):
        for keepdims in (False, True):
            y = xp.asarray(xp.sum(x, axis=axis, keepdims=keepdims))
            assert_matches(y, values.sum(axis, keepdims=keepdims), rtol=0, atol=0)
    for initial in (False, True):
        expected = np.cumulative_sum(values, axis=1, include_initial=initial)
        assert_matches(xp.cumulative_sum(x, axis=-2, include_initial=initial), expected, 0, 0)


@pytest.mark.parametrize(
    ("node", "left", "right"),
    [
        ("MatMul(x, w)", (), ()),
        ("MatMul(x, w)", (2, 1), (3,)),
        ("MatMul(x, w)", (3,), ()),
        ("Gemm(x, w)", (2,), (3,)),
    ],
)
def test_long_thin_product_does_not_drift(library, node, left, right):
    depth = 2**20 + 7
    x, w = np.full((*left, depth), 0.7, np.float32), np.full((depth, *right), 0.9, np.float32)
    session = library.session(f"g (x) => (y) {{ y = {node} }}", weights={"w": w})
    expected = np.full((*left, *right), 0.63 * depth, np.float32)
    assert_matches(session({"x": library.array(x)})["y"], expected)
