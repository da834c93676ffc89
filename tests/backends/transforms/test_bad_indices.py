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
