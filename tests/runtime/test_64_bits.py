"""With x64 off, JAX narrows 64-bit types. A model must still compute the right values."""

import numpy as np
import pytest

import onnx_aa as aa
from onnx_aa import ops
from tests.support import assert_matches, parse

pytestmark = [pytest.mark.only("jax"), pytest.mark.x32, pytest.mark.filterwarnings("error")]

X = np.array([5001, 30522])
HASH = "g (int64[N] x) => (y) <int64 k = {1000003}, int64 n = {1000}> { h = Mul(x, k) y = %s }"
SINCE = "g (double[N] x) => (y) <double start = {1700000000}> { y = Sub(x, start) }"
LOOKUP = """g (float[5] w, int64[N] x) => (y) <int64 k = {1000003}, int64 n = {5}> {
    h = Mul(x, k)  i = Mod(h, n)  rows = Gather(w, i)  top = ArgMax(w)  best = Gather(w, top)
    p = Mul(rows, best)  y = ReduceSum <keepdims = 0> (p) }"""


@pytest.fixture
def jax(library):
    return pytest.importorskip("jax")


def transforms(jax):
    def mapped(f):
        return lambda *xs: jax.vmap(f)(*(x[None] for x in xs))[0]

    return {
        "plain": lambda f: f,
        "jit": jax.jit,
        "vmap": mapped,
        "vmap of jit": lambda f: mapped(jax.jit(f)),
        "export": lambda f: lambda *xs: jax.export.export(jax.jit(f))(*xs).call(*xs),
    }


every_transform = pytest.mark.parametrize("how", ["plain", "jit", "vmap", "vmap of jit", "export"])


def function_of(model, **options):
    session = aa.Session(parse(model), "jax", **options)
    names = [info.name for info in session.get_inputs()]
    return lambda *inputs: session(dict(zip(names, inputs, strict=True)))["y"]


@every_transform
def test_integer_between_nodes_does_not_wrap(jax, how):
    y = transforms(jax)[how](function_of(HASH % "Mod(h, n)"))(jax.numpy.asarray(X))
    assert_matches(y, np.int32(X * 1000003 % 1000))


@pytest.mark.parametrize("how", ["plain", "jit"])
@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("h = Add(x, x)", 4e9),
        ("d = Neg(x) h = Sub(d, x)", -4e9),
        ("h = Pow(x, two)", 4e18),
        ("d = Concat <axis = 0> (x, x) h = ReduceSum(d)", 4e9),
        ("d = Concat <axis = 0> (x, x) h = ReduceMean(d)", 2e9),
        ("d = Concat <axis = 0> (x, x) h = MatMul(d, d)", 8e18),
        ('h = ScatterElements <reduction = "add"> (x, zero, x)', 4e9),
        ("f = Cast <to = 1> (x) d = Add(f, f) h = Cast <to = 7> (d)", 4e9),
        ('u = Cast <to = 13> (x) s = Cast <to = 13> (two) h = BitShift <direction = "LEFT"> (u, s)',
         8e9),
        ('h = Loop(two, "", x) <body = b (int64 i, bool c, v) => (c, w) { w = Add(v, v) }>', 8e9),
    ],
)  # fmt: skip
def test_each_way_to_grow(jax, how, nodes, expected):
    model = f"""g (int64[1] x) => (y) <int64 two = {{2}}, int64[1] zero = {{0}}> {{
        {nodes}  y = Cast <to = 1> (h) }}"""
    y = transforms(jax)[how](function_of(model))(jax.numpy.asarray([2 * 10**9]))
    assert y.item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"optimize": False, "native": False}])
def test_doubles_keep_their_precision(jax, options):
    y = function_of(SINCE, **options)(np.array([1.7e9 + 5, 1.7e9 + 30]))
    assert_matches(y, np.float32([5, 30]), rtol=0, atol=0)


@every_transform
def test_doubles_between_nodes_keep_their_precision(jax, how):
    model = """g (float[N] x) => (y) <double start = {1700000000}> {
        d = Cast <to = 11> (x)  late = Add(d, start)  y = Sub(late, start) }"""
    x = jax.numpy.asarray([5.0, 30.0])
    assert_matches(transforms(jax)[how](function_of(model))(x), np.float32([5, 30]), atol=0)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.int64(-(2**31)), np.int32),
        (np.int64(2**31), np.int64),
        (np.uint64(2**32), np.uint64),
        (np.float64(0.1), np.float32),
        (np.float64(np.inf), np.float32),
        (np.float64(1.7e9 + 5), np.float64),
        (np.float64(1e300), np.float64),
        (np.float64(1e-300), np.float64),
    ],
)
def test_result_is_narrowed_only_if_it_fits(jax, value, dtype):
    identity = function_of("g (x) => (y) { y = Identity(x) }")
    y = identity(np.array([value]))
    assert_matches(y, np.array([value], dtype), rtol=0, atol=0)
    assert_matches(identity(y), np.array([value], dtype), rtol=0, atol=0)


def test_result_that_does_not_fit_is_refused_in_a_trace(jax):
    function = jax.jit(function_of(HASH % "Identity(h)"))
    assert_matches(function(np.int32([2])), np.int32([2000006]))
    with pytest.raises(Exception, match=r'output "y" does not fit.*jax_enable_x64'):
        jax.block_until_ready(function(np.int32(X)))
    with pytest.raises(aa.InvalidArgumentError, match=r'output "y".*jax_enable_x64'):
        jax.export.export(function)(np.int32(X))


def test_gradients_pass_through_64_bit_work(jax):
    jnp, function = jax.numpy, function_of(LOOKUP)
    w, x = jnp.arange(5.0), jnp.asarray(X)

    def plain(w):
        return (w[X * 1000003 % 5] * w[4]).sum()

    expected = np.asarray(jax.grad(plain)(w))
    for gradient in (
        jax.grad(function),
        jax.jit(jax.grad(function)),
        jax.grad(jax.jit(function)),
        jax.jacfwd(function),
        lambda w, x: jax.vmap(jax.grad(function), (None, 0))(w, x[None])[0],
    ):
        assert_matches(gradient(w, x), expected)
    assert_matches(jax.jit(jax.hessian(function))(w, x), np.asarray(jax.hessian(plain)(w)))


def test_gradient_of_doubles_is_computed_in_doubles(jax):
    model = """g (float[1] x) => (y) <double[1,1] a = {1700000005}, double[1,1] b = {1700000000}> {
        d = Cast <to = 11> (x)  p = MatMul(d, a)  q = MatMul(d, b)  y = Sub(p, q) }"""
    gradient = jax.grad(lambda x: function_of(model)(x).sum())
    for function in (gradient, jax.jit(gradient)):
        assert_matches(function(np.float32([1])), np.float32([5]))


def test_loop_with_a_counter_has_a_gradient_without_jit(jax):
    model = """g (float x) => (y) <float end = {10}, int64 one = {1}, bool yes = {1}> {
        y, n = Loop("", yes, x, one) <body = b (int64 i, bool c, v, k) => (more, w, next) {
            w = Add(v, v)  next = Add(k, one)  more = Less(w, end) }> }"""
    session = aa.Session(parse(model.replace("=> (y)", "=> (y, n)")), "jax")
    assert jax.grad(lambda x: session({"x": x})["y"])(np.float32(1)) == 16


def test_eager_calls_and_traces_keep_64_bits(jax):
    large = ops.Cast(jax.numpy.asarray([2.0**40]), to=7)
    assert_matches(ops.Div(large, 2**20), np.int32([2**20]))
    trace = aa.trace(parse(HASH % "Mod(h, n)"), {"x": X}, "jax")
    assert_matches([trace["h"], trace["y"]], [X * 1000003, np.int32(X * 1000003 % 1000)])


def test_inference_session_gives_doubles_unrounded(jax):
    session = aa.InferenceSession(parse(SINCE).SerializeToString(), providers=["jax"])
    assert_matches(session.run(None, {"x": np.array([0.1])}), [np.array([0.1 - 1.7e9])], rtol=0)


def test_model_that_only_looks_integers_up_stays_in_32_bits(jax):
    function = function_of("g (float[5] w, int64[N] x) => (y) { y = Gather(w, x) }")
    assert "i64" not in str(jax.make_jaxpr(function)(np.ones(5, np.float32), np.int32([1])))
