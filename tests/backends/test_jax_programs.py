"""What JAX compiles for an interpreted model is bounded, and the user's own programs stay."""

import gc

import numpy as np
import pytest

from tests.support import assert_matches

pytestmark = pytest.mark.only("jax")

MODEL = "g (float[n, 13] x) => (y) { t = Transpose(x)  y = Relu(t) }"


@pytest.fixture
def count(monkeypatch):
    """Counts the programs in memory, under small bounds."""
    import jax

    monkeypatch.setattr("onnx_aa_backends.jax._programs.KEPT_RUNS", 3)
    monkeypatch.setattr("onnx_aa_backends.jax._programs.KEPT_PROGRAMS", 0)
    return lambda: len(jax.devices()[0].client.live_executables())


def run(session, lengths):
    for length in lengths:
        x = np.ones((length, 13), np.float32)
        assert_matches(session(x=x)["y"], x.T)


def test_session_keeps_the_programs_of_its_latest_shapes_until_it_is_dropped(library, count):
    session = library.session(MODEL)
    run(session, range(101, 104))
    full = count()
    run(session, [*range(104, 110), 101, 102, 103, 101])
    assert count() <= full
    before = count()
    del session
    gc.collect()
    assert count() <= before - 6


def test_users_programs_are_not_compiled_again(library, count):
    import jax

    x, own = library.array(np.ones((111, 13), np.float32)), jax.jit(lambda x: x * 3)
    own(x), x.T
    run(library.session(MODEL), range(111, 118))
    gc.collect()
    before = count()
    own(x), x.T
    assert count() == before
    assert own._cache_size() == 1


def test_traces_of_old_shapes_go_too_but_not_the_users(library, count, monkeypatch):
    import jax
    from onnx_aa_backends.jax._private import traces

    def own(x):
        return x * 3

    def traced():
        return [key[0]() for key in traces.cache_keys()]

    session = library.session(MODEL)
    jax.make_jaxpr(jax.jit(own))(1.0)
    run(session, range(121, 124))
    before = len(traced())
    monkeypatch.setattr("onnx_aa_backends.jax._programs._MOST_TRACES", 0)
    run(session, [124])
    assert len(traced()) < before
    assert own in traced()
