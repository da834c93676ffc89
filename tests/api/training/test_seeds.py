"""`seed=`, and random operators that are never frozen."""

import numpy as np
import pytest
from scipy import stats

import onnx_aa as aa
from onnx_aa.core.seeds import threefry
from tests.api.training.models import NOISY
from tests.support import assert_matches, parse, require_compiler

pytestmark = pytest.mark.x32
ZEROS = np.zeros(4, np.float32)


def on_numpy(seed, x=ZEROS):
    return aa.to_function(NOISY)[0]({}, x, seed=seed)


def test_threefry_gives_its_published_answer():
    words = np.uint32([[0x13198A2E], [0x03707344], [0x243F6A88], [0x85A308D3]]).view(np.int32)
    found = np.concatenate(threefry(words[:2], words[2:])).view(np.uint32)
    assert found.tolist() == [0xC4923A9C, 0x483DF7A0]


def test_draws_have_their_distributions_and_are_independent():
    normal, uniform = on_numpy(0, np.zeros(20000, np.float32))
    assert stats.kstest(normal, "norm").pvalue > 0.01
    assert stats.kstest(uniform, "uniform", (2, 1)).pvalue > 0.01
    assert stats.pearsonr(np.abs(normal), uniform).pvalue > 0.01


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_rounding_never_reaches_the_upper_bound(name):
    fn, _ = aa.to_function(NOISY, float_dtype=name)
    assert float(fn({}, np.zeros(20000, np.float32), seed=0)[1].max()) < 3


def test_a_seed_gives_the_same_numbers_on_every_backend(library):
    fn, _ = aa.to_function(NOISY, library.backend)
    x = library.array(ZEROS)
    assert_matches(fn({}, x, seed=7), on_numpy(7), rtol=0, atol=0)
    draws = [aa.to_numpy(fn({}, x, seed=seed)[0]) for seed in (7, 8, 7 + 2**32, None, None)]
    assert len({draw.tobytes() for draw in draws}) == 5


def test_a_node_with_a_seed_of_its_own_keeps_it():
    model = parse("g () => (y) { y = RandomNormal<shape = [4], seed = 1.0>() }")
    assert_matches(aa.to_function(model)[0]({}, seed=5), aa.Session(model).run())


@pytest.mark.parametrize("seed", [1.5, "one", 2**64, np.arange(3)], ids=repr)
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(aa.InvalidArgumentError, match="is no seed"):
        on_numpy(seed)


@pytest.mark.only("jax")
def test_a_traced_seed_gives_the_numbers_of_a_plain_one(library):
    import jax

    fn, _ = aa.to_function(NOISY, "jax")
    compiled = jax.jit(fn)
    for seed in (7, 8):
        for form in (seed, jax.random.key(seed), jax.random.PRNGKey(seed)):
            assert_matches(compiled({}, ZEROS, seed=form), on_numpy(seed))
    assert_matches(fn({}, ZEROS, seed=jax.random.key(7)), on_numpy(7))


@pytest.mark.only("torch", "jax")
def test_vmap_over_seeds(library):
    require_compiler(library)
    vmap = pytest.importorskip(library.name).vmap
    fn, _ = aa.to_function(NOISY, library.backend, compile=True)
    x, seeds = library.array(ZEROS), library.array(np.int32([7, 8]))
    found = vmap(lambda seed: fn({}, x, seed=seed)[0])(seeds)
    assert_matches(found, np.stack([on_numpy(7)[0], on_numpy(8)[0]]))


@pytest.mark.only("torch", "jax")
def test_a_trace_without_a_seed_is_refused(library):
    fn, _ = aa.to_function(NOISY, library.backend)
    if library.name == "jax":
        from jax import jit as trace
    else:
        from torch.fx.experimental.proxy_tensor import make_fx as trace
    with pytest.raises(aa.InvalidArgumentError, match=r'node "noise".*freeze.*seed='):
        trace(lambda x: fn({}, x))(library.array(ZEROS))


@pytest.mark.only("jax")
def test_gradients_need_no_seed_and_a_compiled_function_follows_one(library):
    import jax

    fn, _ = aa.to_function(NOISY, "jax", compile=True)
    assert_matches(jax.grad(lambda x: fn({}, x)[0].sum())(ZEROS), ZEROS + 1)
    for seed in (7, 8, 7):
        assert_matches(fn({}, ZEROS, seed=seed), on_numpy(seed))


@pytest.mark.only("jax")
def test_each_trip_of_a_traced_loop_draws_anew(library):
    import jax

    model = parse("""g () => (float[3,2] rows) <int64 three = {3}> {
        rows = Loop(three, ) <body = l (int64 i, bool go) => (bool more, float[2] row) {
            more = Identity(go)
            row = RandomNormal<shape = [2]>()
        }>
    }""")
    fn, _ = aa.to_function(model, "jax")
    (rows,) = aa.to_numpy(jax.jit(fn)({}, seed=3))
    assert len(np.unique(rows)) == 6
    assert_matches(fn({}, seed=3), (rows,))


SEEDED_DROPOUT = """g (float[64] x, bool fed) => (y) <float ratio = {0.5}, bool fixed = {1}> {
    y = Dropout<seed = 3>(x, ratio, MODE)
}"""


def test_a_seeded_dropout_follows_the_seed_of_a_call(library):
    fn, _ = aa.to_function(parse(SEEDED_DROPOUT.replace("MODE", "fixed")), library.backend)
    ones = np.ones(64, np.float32)
    masks = [aa.to_numpy(fn({}, ones, seed=seed)[0]).tobytes() for seed in (1, 2, 1)]
    assert masks[0] == masks[2] != masks[1]


@pytest.mark.only("torch")
@pytest.mark.parametrize("layers", [False, True])
@pytest.mark.parametrize("mode", ["fixed", "fed"])
def test_a_modules_seeded_dropout_draws_anew_at_each_step(library, mode, layers):
    import torch
    from torch.utils.checkpoint import checkpoint

    model, masks = parse(SEEDED_DROPOUT.replace("MODE", mode)), []
    module, yes = aa.to_torch(model, layers=layers), torch.tensor(True)
    for _ in range(3):
        x = torch.ones(64, requires_grad=True)
        (y,) = checkpoint(module, x, yes, use_reentrant=False)
        y.sum().backward()
        assert torch.equal(x.grad, y)
        masks.append(tuple(y.tolist()))
    assert len(set(masks)) == 3
    assert masks[0] == tuple(aa.Session(model)(x=np.ones(64, "f4"), fed=np.array(True))["y"])


@pytest.mark.only("torch")
def test_so_it_does_when_compiled(library):
    import torch

    module = aa.to_torch(parse(SEEDED_DROPOUT.replace("MODE", "fixed")))
    fast = torch.compile(module, backend="aot_eager")
    assert len({tuple(fast(torch.ones(64))[0].tolist()) for _ in range(3)}) == 3
    torch.compiler.reset()
