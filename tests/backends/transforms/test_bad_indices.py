"""An index out of range is an error in traced code too, when that code runs."""

import numpy as np
import pytest

import onnx_aa as aa
from tests.support import assert_matches, require_compiler

pytestmark = pytest.mark.only("torch", "jax")

TABLE = np.arange(5, dtype=np.float32)
MODELS = {
    "Gather": "y = Gather(table, ids)",
    "ScatterElements": "f = Cast <to = 1> (ids)  y = ScatterElements(table, ids, f)",
    "ArrayFeatureExtractor": "y = ai.onnx.ml.ArrayFeatureExtractor(table, ids)",
    "Scan": "y = Scan <num_scan_inputs = 1, body = b (id) => (r) { r = Gather(table, id) }> (ids)",
}


def function_of(library, nodes, **options):
    session = library.session(f"g (float[5] table, int64[3] ids) => (y) {{ {nodes} }}", **options)
    table = library.array(TABLE)
    return lambda ids: session({"table": table, "ids": ids})["y"]


def mapped(library, function):
    vmap = pytest.importorskip(library.name).vmap
    return lambda ids: vmap(function)(ids[None])[0]


def traced(library, function):
    if library.name == "jax":
        return pytest.importorskip("jax").jit(function)
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function)(library.array(np.array([0, 0, 0])))


@pytest.mark.parametrize("transform", [mapped, traced])
@pytest.mark.parametrize("name", MODELS)
def test_bad_index_under_a_transform(library, name, transform):
    plain = function_of(library, MODELS[name])
    function, good = transform(library, plain), library.array(np.array([1, 4, 2]))
    assert_matches(function(good), aa.to_numpy(plain(good)))
    with pytest.raises(Exception, match="out of range"):
        aa.to_numpy(function(library.array(np.array([1, 7, 2]))))


@pytest.mark.parametrize("name", ["ArrayFeatureExtractor", "Scan"])
def test_bad_index_in_a_compiled_session_names_its_node(library, name):
    require_compiler(library)
    function = function_of(library, MODELS[name], compile=True)
    with pytest.raises(aa.InvalidArgumentError, match=r'node "[yr]".* 7.* out of range'):
        function(library.array(np.array([1, 7, 2])))


@pytest.mark.only("jax")
@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("""y = If(fits) <then_branch = a () => (t) { t = Gather(table, id) },
                else_branch = b () => (e) { e = Constant <value_float = -1.0> () }>""", [3, -1]),
        ("""n, y = Loop("", fits, id, zero) <body = b (i, c, at, sum) => (more, next, total) {
                t = Gather(table, at)  total = Add(sum, t)
                next = Add(at, one)  more = Less(next, five) }>""", [7, 0]),
    ],
)  # fmt: skip
def test_index_that_a_condition_guards_is_no_error_under_vmap(library, nodes, expected):
    import jax

    session = library.session(f"""g (float[5] table, int64 id) => (y)
        <int64 five = {{5}}, int64 one = {{1}}, float zero = {{0}}>
        {{ fits = Less(id, five)  {nodes} }}""")
    function = jax.vmap(lambda id_: session({"table": TABLE, "id": id_})["y"])
    assert_matches(jax.jit(function)(np.array([3, 9])), np.float32(expected))


@pytest.mark.only("jax")
@pytest.mark.parametrize("name", MODELS)
def test_bad_index_spoils_the_result_if_the_callback_cannot_raise(library, name, monkeypatch):
    import jax

    monkeypatch.setattr(jax, "pure_callback", lambda function, like, x: x & False)
    function = jax.jit(jax.vmap(function_of(library, MODELS[name])))
    good, bad = aa.to_numpy(function(np.array([[1, 4, 2], [1, 7, 2]])))
    assert np.isfinite(good).all()
    assert np.isnan(bad).any()


@pytest.mark.only("jax")
@pytest.mark.x32
@pytest.mark.parametrize(
    "nodes", [*MODELS.values(), "n = Mul(ids, ids)  m = Div(n, ids)  y = Gather(table, m)"]
)
def test_checkify_returns_a_bad_index(library, nodes):
    import jax
    from jax.experimental import checkify

    plain, good = function_of(library, nodes), np.int32([1, 4, 2])
    function = jax.jit(checkify.checkify(plain))
    error, y = function(good)
    assert error.get() is None
    assert_matches(y, aa.to_numpy(plain(good)))
    error, y = function(np.int32([1, 7, 2]))
    assert "out of range" in error.get()
    assert np.isnan(y).any()


@pytest.mark.only("jax")
def test_bad_index_spoils_the_gradient_of_an_eager_call(library):
    import jax
    from jax.experimental import checkify

    gradient = checkify.checkify(jax.jit(jax.grad(aa.ops.Gather)))
    assert_matches(gradient(TABLE, np.int32(1))[1], np.float32([0, 1, 0, 0, 0]))
    assert not np.isfinite(gradient(TABLE, np.int32(7))[1]).all()
