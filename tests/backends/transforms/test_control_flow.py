"""If, Loop, Scan and the recurrent layers inside the caller's trace."""

import gc
import weakref

import numpy as np
import pytest

import onnx_aa as aa
from onnx_aa import ops
from tests.backends.transforms.libraries import record, vmap
from tests.support import assert_matches

jax_only = pytest.mark.only("jax")
X = np.float32([1, 2])
TRUE = np.array(True)

BRANCH = """g (bool c, float[2] x) => (y) {
    [choose] y = If(c) <
        then_branch = a () => (p) { p = Mul(x, x) }, else_branch = b () => (q) { q = %s }> }"""
ROWS = """g (int64 n, float[2] x) => (y, rows) {
    [repeat] y, rows = Loop(n, "", x) <body = b (int64 i, bool c, v) => (d, w, v) {
        d = %s  step = Cast<to = 1>(i)  w = Add(v, step) }> }"""
DOUBLING = """g (int64 n, float[2] x, float bound) => (y) {
    [repeat] y = Loop(%s, "", x) <body = b (int64 i, bool c, v) => (d, w) {
        w = Add(v, v)  total = ReduceSum<keepdims = 0>(w)  d = Less(total, bound) }> }"""
CUMULATIVE = """g (float[2] x, float[N, 2] xs) => (y, ys) {
    y, ys = Scan(x, xs) <num_scan_inputs = 1, body = b (s, row) => (t, u) {
        t = Mul(s, row)  u = Identity(t) }> }"""


def function_of(library, model, *names, options=None, **fixed):
    """The model as a function of the named inputs. The others are NumPy arrays."""
    session = library.session(model, **options or {})
    fixed = {name: np.asarray(value) for name, value in fixed.items()}
    return lambda *arrays: session.run(None, {**fixed, **dict(zip(names, arrays, strict=True))})


def traced(library, function, *arrays):
    arrays = [library.array(np.asarray(array)) for array in arrays]
    return record(library, function, arrays)(*arrays)


def jaxpr_lines(function, *arrays):
    import jax

    return str(jax.make_jaxpr(function)(*arrays)).count("\n")


def jit_grad(function, *arrays):
    import jax

    return jax.jit(jax.grad(lambda *given: function(*given)[0].sum()))(*arrays)


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize(("condition", "expected"), [(True, X * X), (False, np.tile(X, 2))])
def test_condition_on_the_host_is_decided_there(backend, condition, expected):
    function = function_of(backend, BRANCH % "Concat<axis = 0>(x, x)", "x", c=condition)
    assert_matches(traced(backend, function, X), [expected])


@pytest.mark.only("torch", "jax")
def test_known_trip_count_traces(backend):
    function = function_of(backend, ROWS % "Identity(c)", "x", n=3)
    assert_matches(traced(backend, function, X), [X + 3, np.stack([X, X, X + 1])])


@pytest.mark.only("torch", "jax")
def test_condition_from_the_trip_number_ends_the_scan_outputs(library):
    model = (ROWS % "Less(i, one)").replace("rows) {", "rows) <int64 one = {1}> {")
    function = function_of(library, model, "x", n=1000)
    assert_matches(traced(library, function, X), [X + 1, np.stack([X, X])])


@pytest.mark.only("torch", "jax")
def test_python_body_may_hand_its_condition_on(library):
    def function(x):
        return ops.Loop(3, True, x, body=lambda trip, going, v: (going, v + v, v))

    assert_matches(traced(library, function, X), [X * 8, np.stack([X, X * 2, X * 4])])


@pytest.mark.only("torch", "jax")
def test_scan_is_batched(backend):
    function = function_of(backend, CUMULATIVE, "x", "xs")
    xs = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    results = vmap(backend, function)(backend.array(np.ones((2, 2), "f")), backend.array(xs))
    assert_matches(results, [xs.prod(1), xs.cumprod(1)])


@pytest.mark.only("torch")
@pytest.mark.parametrize("transform", ["make_fx", "vmap"])
def test_torch_refuses_a_traced_condition(library, transform):
    function = function_of(library, BRANCH % "Neg(x)", "c", "x")
    c, x = library.array(np.array([True, False])), library.array(np.stack([X, X]))
    with pytest.raises(aa.InvalidArgumentError, match=r'If .*"choose": the condition .* tracing'):
        vmap(library, function)(c, x) if transform == "vmap" else traced(library, function, TRUE, X)


@jax_only
def test_traced_condition_takes_either_branch(library):
    function = function_of(library, BRANCH % "Constant<value_floats = [7.0, 8.0]>()", "x", "c")
    compiled = record(library, function, [X, TRUE])
    assert_matches(compiled(X, TRUE), [X * X])
    assert_matches(compiled(X, ~TRUE), [X + 6])
    assert_matches(jit_grad(function, X, TRUE), 2 * X)
    batched = vmap(library, function)(np.stack([X, X]), library.array(np.array([True, False])))
    assert_matches(batched, [np.stack([X * X, X + 6])])


@jax_only
def test_shape_that_both_branches_give_stays_on_the_host(library):
    model = """g (bool c, float[2] x) => (y) {
        z, shape = If(c) <then_branch = a () => (p, s) { p = Neg(x)  s = Shape(p) },
                          else_branch = b () => (q, t) { q = Abs(x)  t = Shape(q) }>
        y = Reshape(z, shape) }"""
    assert_matches(traced(library, function_of(library, model, "c", "x"), TRUE, X), [-X])


@jax_only
def test_branches_of_unequal_shape_are_refused(library):
    function = function_of(library, BRANCH % "Concat<axis = 0>(x, x)", "c", "x")
    with pytest.raises(aa.InvalidArgumentError, match=r'"choose": .*float32\[2\].*float32\[4\]'):
        traced(library, function, TRUE, X)


@jax_only
@pytest.mark.parametrize(
    ("model", "fixed"), [(ROWS % "Identity(c)", {}), (DOUBLING % "n", {"bound": np.float32(20)})]
)
def test_trace_of_a_loop_does_not_grow_with_its_trips(library, model, fixed):
    sizes = {jaxpr_lines(function_of(library, model, "x", n=n, **fixed), X) for n in (300, 900)}
    assert len(sizes) == 1


@jax_only
@pytest.mark.parametrize(("op_type", "gates"), [("Scan", 0), ("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_trace_of_a_scan_does_not_grow_with_its_length(library, op_type, gates):
    def function(xs):
        if op_type == "Scan":
            return function_of(library, CUMULATIVE, "xs", x=X)(xs)
        weights = np.ones((1, 2 * gates, 2), dtype=np.float32)
        return library.call(op_type, xs[:, None], weights, weights)

    assert len({jaxpr_lines(function, np.ones((steps, 2), "f")) for steps in (300, 900)}) == 1


@jax_only
@pytest.mark.parametrize("trips", [0, 2, 50])
def test_known_trip_count_with_a_computed_condition(library, trips):
    function = function_of(library, DOUBLING % "n", "x", "bound", n=trips)
    factor = 2 ** min(trips, 3)  # The sum is 24 after the third trip.
    assert_matches(traced(library, function, X, np.float32(20)), [X * factor])
    assert_matches(jit_grad(function, X, np.float32(20)), np.float32([factor, factor]))


@jax_only
@pytest.mark.x32
@pytest.mark.parametrize(("trips", "n"), [('""', 0), ("n", 2**63 - 1)])
def test_each_item_of_a_batch_loops_until_its_own_end(library, trips, n):
    import jax

    function = function_of(library, DOUBLING % trips, "x", n=n, bound=np.float32(20))
    batch, expected = library.array(np.stack([X, X * 3])), [np.stack([X * 8, X * 12])]
    assert_matches(jax.vmap(function)(batch), expected)
    assert_matches(jax.jit(jax.vmap(function))(batch), expected)


@jax_only
def test_grad_alone_knows_the_condition(library):
    import jax

    function = function_of(library, DOUBLING % '""', "x", n=0, bound=np.float32(20))
    assert_matches(jax.grad(lambda x: function(x)[0].sum())(X), np.float32([8, 8]))


@jax_only
def test_traced_trip_count(library):
    function = function_of(library, DOUBLING % "n", "n", "x", bound=np.float32(20))
    compiled = record(library, function, [2, X])
    for trips, factor in [(-1, 1), (2, 4), (9, 8)]:
        assert_matches(compiled(np.int64(trips), X), [X * factor])


@jax_only
def test_compiled_loop_stops_at_the_limit_and_an_exported_one_at_its_end(library):
    import jax

    options = {"limits": aa.Limits(max_loop_trips=3)}
    function = jax.jit(function_of(library, DOUBLING % '""', "x", "bound", n=0, options=options))
    exported = jax.export.export(function)(X, np.float32(0))
    assert_matches(function(X, np.float32(20)), [X * 8])
    assert_matches(exported.call(X, np.float32(20)), [X * 8])
    assert_matches(exported.call(X, np.float32(40)), [X * 16])
    with pytest.raises(Exception, match="has not ended after 3 trips"):
        jax.block_until_ready(function(X, np.float32(40)))


@jax_only
def test_endless_loop_is_refused_while_tracing(library):
    def function(x):
        return ops.Loop(None, True, x, body=lambda trip, going, v: (going, v + v))

    with pytest.raises(aa.LimitError, match="has not ended"):
        traced(library, function, X)


@jax_only
def test_scan_outputs_of_unknown_length_are_refused(library):
    function = function_of(library, ROWS % "Identity(c)", "n", "x")
    with pytest.raises(aa.InvalidArgumentError, match=r'"repeat": the length of its scan outputs'):
        traced(library, function, 3, X)


@jax_only
def test_growing_state_unrolls_if_the_trip_count_is_known(library):
    model = """g (int64 n, float[2] x) => (y) {
        [grow] y = Loop(n, "", x) <body = b (int64 i, bool c, v) => (c, w) {
            w = Concat<axis = 0>(v, x) }> }"""
    assert_matches(traced(library, function_of(library, model, "x", n=3), X), [np.tile(X, 4)])
    with pytest.raises(aa.InvalidArgumentError, match=r'"grow": .* from float32\[2\] to float32'):
        traced(library, function_of(library, model, "n", "x"), 3, X)


@jax_only
def test_state_that_settles_after_one_trip_is_rolled(library):
    def looping(trips):
        return lambda x: ops.Loop(trips, True, x[0] * 0, body=lambda i, c, v: (c, v + x, v + x))

    assert_matches(traced(library, looping(3), X), [3 * X, np.stack([X, 2 * X, 3 * X])])
    assert jaxpr_lines(looping(300), X) == jaxpr_lines(looping(900), X)


@jax_only
def test_host_parameters_that_vary_by_trip_unroll(library):
    model = """g (float[2] x) => (y, rows) <int64 n = {2}, int64[1] one = {1}, int64[1] o = {0}> {
        size, rows = Loop(n, "", o) <body = b (int64 i, bool c, start) => (c, end, row) {
            end = Add(start, one)  row = Slice(x, start, end) }>
        y = Reshape(rows, size) }"""
    assert_matches(traced(library, function_of(library, model, "x"), X), [X, X[:, None]])


@jax_only
def test_host_counter_moves_to_the_device_once_the_condition_is_traced(library):
    model = """g (int64 n, float[2] x) => (count, y) <int64 zero = {0}, int64 one = {1}> {
        count, y = Loop("", "", zero, x) <body = b (int64 i, bool c, k, v) => (d, l, w) {
            l = Add(k, one)  w = Add(v, v)  d = Less(l, n) }> }"""
    results = traced(library, function_of(library, model, "n", "x"), 4, X)
    assert_matches(results, [np.int64(4), X * 16])


@jax_only
def test_each_trip_draws_its_own_random_numbers(library):
    model = """g (float[2] x) => (rows) <int64 n = {4}> {
        rows = Loop(n, "") <body = b (int64 i, bool c) => (c, row) {
            noise = RandomNormal<shape = [2], seed = 1.0>()  row = Add(x, noise) }> }"""
    (rows,) = traced(library, function_of(library, model, "x"), X)
    assert len(np.unique(rows)) == 8


@jax_only
def test_recurrent_layer_compiles_once_and_is_freed_with_its_session(library, caplog):
    import jax

    model = """g (float[5, 1, 2] x, float[1, 2, 2] w) => (y) {
        y = RNN<activations = ["Relu"], clip = 9.0>(x, w, w) }"""
    feeds = {"x": np.ones((5, 1, 2), "f"), "w": np.eye(2, dtype="f")[None]}
    session = library.session(model)
    session.run(None, feeds)
    with jax.log_compiles():
        (y,) = session.run(None, feeds)
    assert not caplog.records
    assert_matches(y[:, 0, 0, 0], np.float32([1, 2, 3, 4, 5]))

    contexts = [weakref.ref(x) for x in gc.get_objects() if type(x).__name__ == "Context"]
    gc.collect()
    alive = sum(context() is not None for context in contexts)
    del session
    gc.collect()
    assert sum(context() is not None for context in contexts) < alive
