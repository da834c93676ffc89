"""A result that fits its type is right, however large or small the steps toward it are."""

import math
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from onnx.numpy_helper import from_array
from scipy import special

import onnx_aa as aa
from tests.kernels.elementwise_inputs import HALVES, gradient, require
from tests.support import assert_matches, parse, require_compiler

WIDE_FLOATS = [np.float32, pytest.param(np.float64, marks=pytest.mark.full_on_jax)]


def softplus(x):
    return np.logaddexp(x, 0)


def tanh_gelu(x):
    return x * special.expit(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


ELEMENTWISE = {
    **{name: getattr(np, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("Asin", "Acos", "Atan")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("Asinh", "Acosh", "Atanh")},
    **{name: getattr(np, name.lower()) for name in ("Exp", "Expm1", "Log", "Log1p", "Sqrt")},
    **{name: getattr(np, name.lower()) for name in ("Reciprocal", "Round", "Floor", "Ceil")},
    "Erf": special.erf,
    "Sigmoid": special.expit,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Celu <alpha = 2.0>": lambda x: np.where(x < 0, 2 * np.expm1(x / 2), x),
    "Selu <alpha = 2.0, gamma = 0.5>": lambda x: np.where(x < 0, np.expm1(x), x / 2),
    "LeakyRelu <alpha = 0.25>": lambda x: np.where(x < 0, x / 4, x),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Swish": lambda x: x * special.expit(x),
    "com.microsoft.QuickGelu <alpha = 1.75>": lambda x: x * special.expit(1.75 * x),
    "Gelu": lambda x: x * special.ndtr(x),
    'Gelu <approximate = "tanh">': tanh_gelu,
    "com.microsoft.FastGelu": tanh_gelu,
}


def unit_rows(x):
    """Rows scaled to a peak of 1, and their peaks, so that float64 can judge float64."""
    peak = np.maximum(abs(x).max(1, keepdims=True), np.finfo(np.float64).tiny)
    return x / peak, peak


def norm(x, p):
    rows, peak = unit_rows(x)
    return np.linalg.norm(rows, p, axis=1, keepdims=True) * peak


def mean(x):
    return (x / x.shape[1]).sum(1, keepdims=True)


def log_sum(x):
    rows, peak = unit_rows(x)
    return np.log(rows.sum(1, keepdims=True)) + np.log(peak)


def normalized(x, p):
    rows = unit_rows(x)[0]
    return np.nan_to_num(rows / norm(rows, p))


def standardized(x, epsilon, center=True, inside=True):
    rows, peak = unit_rows(x)
    rows = rows - center * mean(rows)
    deviation = np.sqrt(mean(rows**2))
    floor = (np.sqrt(epsilon) if inside else epsilon) / peak
    return rows / (np.hypot(deviation, floor) if inside else deviation + floor)


EPSILON, TINY_EPSILON = np.float32([1e-5, 1e-9]).tolist()
BY_ROWS = {
    "ReduceSum(x, last)": lambda x: mean(x) * x.shape[1],
    "ReduceMean(x, last)": mean,
    "ReduceL1(x, last)": lambda x: norm(x, 1),
    "ReduceL2(x, last)": lambda x: norm(x, 2),
    "ReduceLogSum(x, last)": log_sum,
    "ReduceLogSumExp(x, last)": lambda x: np.logaddexp.reduce(x, 1, keepdims=True),
    "Mean(x, x, x)": lambda x: x,
    "Sum(x, x, negated)": lambda x: x,
    "GlobalAveragePool(image)": lambda x: mean(x)[:, None],
    "GlobalLpPool(image)": lambda x: norm(x, 2)[:, None],
    "GlobalLpPool <p = 40> (image)": lambda x: norm(x, 40)[:, None],
    "LpNormalization <p = 1> (x)": lambda x: normalized(x, 1),
    "LpNormalization(x)": lambda x: normalized(x, 2),
    "LayerNormalization(x, ones)": lambda x: standardized(x, EPSILON),
    "LayerNormalization <epsilon = 0.0> (x, ones)": lambda x: standardized(x, 0),
    "RMSNormalization(x, ones)": lambda x: standardized(x, EPSILON, center=False),
    "InstanceNormalization(image, one, zero)": lambda x: standardized(x, EPSILON)[:, None],
    "MeanVarianceNormalization <axes = [1]> (x)": lambda x: standardized(
        x, TINY_EPSILON, inside=False
    ),
}


PRELUDE = """last = Constant <value_ints = [1]> ()
    image = Unsqueeze(x, last) zero = Sub(one, one) negated = Neg(x)"""


def sizes(dtype):
    """From the least normal number to the largest, and where exponentials and squares overflow."""
    info = np.finfo(dtype)
    spread = 2.0 ** np.linspace(info.minexp + 8, info.maxexp - 2, 61)
    edges = [math.log(info.max) + step for step in (-0.3, 0.3, 0.6, 0.8)]
    edges += [math.sqrt(info.max) * factor for factor in (0.9, 1.1)]
    common = [0, 1e-3, 0.01, 0.1, 0.3, 0.99, 1, 1.001, 2, 5, 10, 19, 21, 50]
    return np.array([*spread, *edges, *common, info.max * 0.6, info.max], dtype)


def run_nodes(runner, nodes, feeds, prelude="", **options):
    names = [f"y{i}" for i in range(len(nodes))]
    model = f"""<ir_version: 10, opset_import: ["" : 29, "com.microsoft" : 1]>
        g ({", ".join(feeds)}) => ({", ".join(names)})
        {{ {prelude} {" ".join(map("{} = {}".format, names, nodes))} }}"""
    return runner.run_model(model, feeds, **options)


def faults(x, found, functions, rtol, slack=lambda node, x: 0):
    """For each node that is wrong: some arguments, with our results and the true ones."""
    wrong = {}
    for y, (node, function) in zip(found, functions.items(), strict=True):
        with np.errstate(all="ignore"):
            true = function(x.astype(np.float64)).astype(x.dtype)
            # XLA flushes subnormal numbers, even where they are factors of a normal result.
            atol = float(ml_dtypes.finfo(x.dtype).smallest_normal) * 1e3 + slack(node, x)
            is_right = np.isclose(y, true, rtol=rtol, atol=atol, equal_nan=True)
        assert (y.dtype, y.shape) == (true.dtype, true.shape), node
        if not is_right.all():
            at = np.broadcast_to(x[..., : y.shape[-1]].reshape(y.shape), y.shape)
            columns = (at[~is_right], y[~is_right], true[~is_right])
            wrong[node] = [
                "{:.7g}: {:.8g}, not {:.8g}".format(*(v[i] for v in columns)) for i in (0, -1)
            ]
    return wrong


def check_elementwise(runner, dtype, **options):
    values = np.append(sizes(dtype), dtype(np.inf))
    x = np.resize(np.concatenate([values, -values, [dtype(np.nan)]]), 4099)  # Past the fast paths.
    found = run_nodes(runner, [f"{name}(x)" for name in ELEMENTWISE], {"x": x}, **options)
    eps = np.finfo(dtype).eps

    def slack(node, x):
        # Fused GELUs take 1 + erf or 1 + tanh, and so are only as exact as x is.
        is_sum = "Gelu" in node and "Quick" not in node
        return eps * 2 * np.minimum(abs(np.nan_to_num(x)), 6) if is_sum else 0

    assert not (wrong := faults(x, found, ELEMENTWISE, 40 * eps, slack)), str(wrong)


def check_rows(runner, dtype, **options):
    patterns = np.array([[1, 0.5, 0.75, 0.25], [1, 1, -1, -0.5], [1, -1, -1, -1], [0.5, 0, 0, 0]])
    x = (sizes(dtype)[:, None, None] * patterns).reshape(-1, 4).astype(dtype)
    feeds = {"x": x, "ones": np.ones(4, dtype), "one": np.ones(1, dtype)}
    found = run_nodes(runner, list(BY_ROWS), feeds, PRELUDE, **options)
    eps = np.finfo(dtype).eps
    wrong = faults(x, found, BY_ROWS, 40 * eps, lambda node, x: 4 * eps * ("Log" in node))
    assert not wrong, str(wrong)


@pytest.mark.parametrize("dtype", WIDE_FLOATS)
@pytest.mark.parametrize("check", [check_elementwise, check_rows])
def test_results_at_every_magnitude(backend, check, dtype):
    check(backend, dtype)


@pytest.mark.full_on_jax
def test_rows_on_a_device_that_reads_one_flag_at_the_end(backend):
    backend.backend = replace(backend.backend, on_cpu=False)
    check_rows(backend, np.float32, limits=aa.Limits(check_indices=False))


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize(
    ("check", "dtype"),
    [
        (check_elementwise, np.float32),
        pytest.param(check_elementwise, np.float64, marks=pytest.mark.full),
        pytest.param(check_rows, np.float32, marks=pytest.mark.full),
        pytest.param(check_rows, np.float64, marks=pytest.mark.full),
    ],
)
def test_compiled_results_at_every_magnitude(library, check, dtype):
    require_compiler(library)
    check(library, dtype, compile=True)


@pytest.mark.only("torch")
@pytest.mark.parametrize("layer", ["Identity(x)", "MatMul(x, matrix)", "Conv(x, filters)"])
def test_gelu_mends_what_onednn_overflows(library, monkeypatch, layer):
    import torch
    from onnx_aa_backends.torch import onednn

    def halving_last(x):  # As oneDNN does with AVX-512.
        return x * (1 + torch.erf(x * 0.5**0.5)) * 0.5

    def with_that_gelu(operator):
        def default(*arguments):
            *inputs, name, scalars, _ = arguments
            y = operator.default(*inputs, "none", scalars, "")
            return halving_last(y) if name == "gelu" else y

        return SimpleNamespace(default=default)

    monkeypatch.setattr(torch.nn.functional, "gelu", halving_last)
    for name in ("_linear_pointwise", "_convolution_pointwise"):
        if hasattr(onednn.mkldnn, name):
            monkeypatch.setattr(onednn.mkldnn, name, with_that_gelu(getattr(onednn.mkldnn, name)))
    model, identity = parse(f"g (x) => (y) {{ z = {layer} y = Gelu(z) }}"), np.eye(32, dtype="f")
    weights = {"matrix": identity, "filters": identity[..., None, None]}
    model.graph.initializer.extend(from_array(w, name) for name, w in weights.items())
    x = np.full((1, 32, 32, 32), 20, np.float32)
    x[0, 0, 0, 0] = 3e38
    assert_matches(library.run_model(model, {"x": x}), [x])


def steps_off(y, true):
    """The largest error in units of the last place, among results well within float32's range."""
    info = ml_dtypes.finfo(y.dtype)
    with np.errstate(all="ignore"):
        counts = (abs(true) > 1e-33) & (abs(true) < float(info.max))
        size = np.maximum(abs(true), float(info.smallest_normal))
        errors = abs(y.astype(np.float64) - true) / 2 ** (np.floor(np.log2(size)) - info.nmant)
    return errors[counts].max()


@pytest.mark.full_on_jax
@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_gives_a_result_within_one_step(backend, dtype):
    require(backend, dtype)
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    functions = {f"{name}(x)": function for name, function in ELEMENTWISE.items()}
    functions["com.microsoft.BiasGelu(x, zeros)"] = ELEMENTWISE["Gelu"]
    functions["Mul(x, share)"] = ELEMENTWISE["Swish"]  # It is fused, and so rounded once.
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        x, wide = x[abs(wide) > 1e-37], wide[abs(wide) > 1e-37]
        found = run_nodes(
            backend, list(functions)[:-1], {"x": x, "zeros": np.zeros_like(x)}, optimize=False
        )
        found += run_nodes(backend, ["Mul(x, share)"], {"x": x}, "share = Sigmoid(x)")
        errors = {
            n: steps_off(y, f(wide)) for y, (n, f) in zip(found, functions.items(), strict=True)
        }
    wrong = {node: error for node, error in errors.items() if not error <= 1}
    assert not wrong, str(wrong)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("axis", [0, pytest.param(1, marks=pytest.mark.full_on_jax)])
def test_softmax_of_halves_is_within_one_step(backend, dtype, axis):
    require(backend, dtype)
    x = (3 * np.random.default_rng(0).standard_normal((8, 1000))).astype(dtype)
    true = special.log_softmax(x.astype(np.float64), axis)
    assert steps_off(backend.run("Softmax", x, axis=axis), np.exp(true)) <= 1
    assert steps_off(backend.run("LogSoftmax", x, axis=axis), true) <= 1


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_of_halves_is_rounded_once(backend, axis):
    require(backend, np.float16)
    x = np.random.default_rng(0).standard_normal((60, 50)).astype(np.float16)
    nearest = special.softmax(x.astype(np.float64), axis).astype(np.float16)
    assert np.mean(backend.run("Softmax", x, axis=axis) != nearest) < 0.01


@pytest.mark.full_on_jax
def test_the_checking_of_indices_does_not_change_floats(library):
    x = np.random.default_rng(0).standard_normal((6, 4)).astype(np.float32)
    feeds = {"x": x, "ones": np.ones(4, np.float32), "one": np.ones(1, np.float32)}
    checked, unchecked = (
        run_nodes(library, list(BY_ROWS), feeds, PRELUDE, limits=aa.Limits(check_indices=check))
        for check in (True, False)
    )
    assert_matches(checked, unchecked, rtol=0, atol=0)


@pytest.mark.only("torch", "jax")
def test_a_compiled_run_that_overflows_is_repeated_with_the_same_draws(library):
    require_compiler(library)
    model = """g (float[2, 2] x) => (mean, noise) {
        mean = ReduceMean(x)  noise = RandomUniformLike <seed = 1.0> (x) }"""
    x = np.full((2, 2), 3e38, np.float32)
    _, noise = library.run_model(model, {"x": x / 8})
    assert_matches(library.run_model(model, {"x": x}, compile=True), [x[:1, :1], noise])


@pytest.mark.only("torch")
def test_an_exported_program_is_the_plain_formula(library):
    import torch

    model = parse("""g (float[2, 2] x) => (y) <float[2] w = {1, 2}> {
        t = LayerNormalization(x, w)  y = ReduceSum(t) }""")
    program = torch.export.export(aa.to_torch(model).eval(), (torch.ones(2, 2),))
    names = [node.name for node in program.graph.nodes if node.op == "call_function"]
    assert names == ["layer_norm", "sum_1"]


def test_products_survive_factors_that_overflow_on_the_way(library):
    big, small = 2.0**100, 2.0**-100
    rows = [[big, big, -small, small], [small, small, big, 3 * big], [big, big, big, 0]]
    x = np.float32([*rows, [1, 2, 3, 4], [big, big, 1, -1], [np.inf, 0, 1, 1]])
    expected = np.float32([-1, 3, 0, 24, -np.inf, np.nan])
    assert_matches(library.run("ReduceProd", x, [1], keepdims=0), expected)


def test_flat_rows_of_large_values_normalise_to_zero(backend):
    x = np.full((1, 4), 2.0**127, np.float32)
    y, mean, inverse = backend.run("LayerNormalization", x, np.ones(4, np.float32), outputs=3)
    assert_matches([y, mean, inverse], [0 * x, x[:, :1], np.float32([[1e-5**-0.5]])])
    assert_matches(backend.run("MeanVarianceNormalization", x, axes=[1]), 0 * x)


@pytest.mark.parametrize("reads_values", [True, False])
def test_an_infinity_leaves_zeros_beside_it_in_rms_normalization(backend, reads_values):
    feeds = {"x": np.float32([[np.inf, 1]]), "ones": np.ones(2, np.float32)}
    limits = aa.Limits(check_indices=reads_values)
    found = run_nodes(backend, ["RMSNormalization(x, ones)"], feeds, limits=limits)
    assert_matches(found, [np.float32([[np.nan, 0]])])


def test_other_statistics_of_large_values(library):
    x = np.float32([[3e30, -4e30], [3e-30, 4e-30]])
    y = library.run("Normalizer", x, norm="L2", domain="ai.onnx.ml")
    assert_matches(y, np.float32([[0.6, -0.8], [0.6, 0.8]]))
    one, zero = np.float32([1]), np.float32([0])
    inputs = (x[:1].T, one, zero, zero, one)
    y, _, _ = library.run("BatchNormalization", *inputs, training_mode=1, outputs=3)
    assert_matches(y, np.float32([[1], [-1]]))
    scores = np.full((4, 1), -3e38, np.float32)
    loss = library.run("NegativeLogLikelihoodLoss", scores, np.zeros(4, np.int64))
    assert_matches(loss, np.float32(3e38))


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize("size", [1e-25, 1, 5e37])
def test_gradients_of_norms_at_any_magnitude(backend, size):
    if backend.name == "jax" and size != 1:
        pytest.skip("`jax.grad` traces, and a traced program is the plain formula")
    x = np.float32([[3, -4, 0]]) * np.float32(size)
    assert_matches(gradient(backend, "ReduceL2", x), np.float32([[0.6, -0.8, 0]]))
    assert_matches(gradient(backend, "ReduceMean", abs(x)), np.full_like(x, 1 / 3))
    weights = np.array([0, 0, min(size, 1e30)])
    expected = np.float32([weights / size / 5])
    y = gradient(backend, "LpNormalization", x, weights=weights)
    assert_matches(y, expected, atol=0)
    y = gradient(backend, "RMSNormalization", x, np.ones(3, np.float32), weights=weights)
    assert_matches(y, np.float32([weights / math.sqrt(25 / 3 * size**2 + 1e-5)]), atol=0)


def check_integers(runner, dtype, shape):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    x = random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    x[0], x[1], x[2] = limits.max, limits.min, limits.max - x[2] % 3
    totals = x.astype(object).sum(1)
    means = [abs(total) // shape[1] * (-1 if total < 0 else 1) for total in totals]
    assert_matches(runner.run("ReduceMean", x.T, [0], keepdims=0), np.array(means, dtype))

    x[3:] //= math.isqrt(shape[1]) + 1
    x[3:6] = 0
    x[3, 0], x[4, :2] = limits.max - 1, [limits.max // 5 * 3, limits.max // 5 * 4]
    x[5, :2] = x[4, :2] - np.array([1, 0], dtype)
    norms = [min(math.isqrt(total), limits.max) for total in (x.astype(object) ** 2).sum(1)]
    assert_matches(runner.run("ReduceL2", x, [1], keepdims=0), np.array(norms, dtype))


@pytest.mark.full_on_jax
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_integer_means_and_norms_are_exact(library, dtype):
    check_integers(library, dtype, (200, 3))


@pytest.mark.x32
@pytest.mark.only("jax", "strict")
@pytest.mark.parametrize("dtype", [np.int32, pytest.param(np.uint32, marks=pytest.mark.full)])
@pytest.mark.parametrize("shape", [pytest.param((200, 3), marks=pytest.mark.full), (8, 70_001)])
def test_integer_means_and_norms_need_no_64_bits(library, dtype, shape):
    if library.name == "strict":
        library.backend = aa.get_backend("strict", "no_x64")
    check_integers(library, dtype, shape)


@pytest.mark.parametrize("level", [12345.678, 1.1e10])
@pytest.mark.parametrize("op_type", ["LayerNormalization", "InstanceNormalization"])
def test_flat_row_is_normalised_to_zero_however_its_mean_rounds(backend, op_type, level):
    x, size = np.full((1, 2, 100), level, np.float32), 100 if op_type.startswith("Layer") else 2
    y = backend.run(op_type, x, np.ones(size, np.float32), np.zeros(size, np.float32))
    assert_matches(y, np.zeros_like(x))


def test_average_pool_and_lrn_survive_sums_that_overflow(backend):
    x = np.float32([[[3e38, 3e38, 1e-30, 3e-30]]])
    y = backend.run("AveragePool", x, kernel_shape=[2], strides=[2])
    assert_matches(y, np.float32([[[3e38, 2e-30]]]), atol=0)
    x = np.float64([[[1e20, 2]]])
    expected = np.float32(x / (1 + 1e-4 / 3 * x * x) ** 0.75)
    assert_matches(backend.run("LRN", np.float32(x), size=3), expected, atol=0)
