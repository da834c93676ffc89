"""Feeds like earlier ones go straight to their code, and anything else still goes the long way."""

from unittest.mock import Mock

import numpy as np
import pytest

import onnx_aa as aa
from onnx_aa.runtime import program
from tests.runtime.compiling.models import CHAIN, floats
from tests.support import assert_matches

pytestmark = pytest.mark.only("torch")


@pytest.fixture
def long_way(library, monkeypatch):
    if not library.backend.on_cpu:
        pytest.skip("only a CPU has shortcuts")
    monkeypatch.setattr(program, "execute", execute := Mock(wraps=program.execute))
    return execute


def chain(x):
    return np.exp(-x * x) + x


def test_feeds_of_a_known_kind_take_it_whatever_their_values_and_strides(compiler, long_way):
    session = compiler.session(CHAIN)
    for convert in (np.asarray, compiler.array):
        for seed, step in enumerate((1, 1, 2)):
            x = floats(3 * step, seed=seed)
            assert_matches(session(x=convert(x)[::step])["y"], chain(x[::step]))
    backwards = floats(3)[::-1]
    backwards.flags.writeable = False
    assert_matches(session(x=backwards)["y"], chain(backwards))
    assert (compiler.count, compiler.calls, long_way.call_count) == (1, 7, 2)


def test_other_feeds_are_still_checked(compiler, long_way):
    session, x = compiler.session(CHAIN), floats(3)
    session(x=x)
    for feeds in ({"x": x[None]}, {"x": x.astype(np.complex64)}, {"z": x}, {"x": x, "z": x}):
        with pytest.raises(aa.InvalidArgumentError):
            session(feeds)


def test_gradients_and_new_kernels_still_count(compiler, long_way):
    session, x = compiler.session(CHAIN), floats(3)
    for _ in range(2):
        session(x=compiler.array(x))
    session(x=(leaf := compiler.array(x).requires_grad_()))["y"].sum().backward()
    assert_matches(leaf.grad, 1 - 2 * x * np.exp(-x * x))
    with aa.register_kernel("Exp", lambda ctx, x: x):
        assert_matches(session(x=compiler.array(x))["y"], x - x * x)
    assert_matches(session(x=compiler.array(x))["y"], chain(x))


def test_a_feed_that_decides_a_branch_is_read_each_time(compiler, long_way):
    text = """g (float[2] x, int64 rate) => (y) <int64 high = {16}> {
        is_high = Equal(rate, high)
        y = If(is_high) <
            then_branch = a () => (float[2] first) { first = Neg(x) },
            else_branch = b () => (float[2] second) { second = Exp(x) }
        >
    }"""
    session, x, rate = compiler.session(text), floats(2), np.array(0)
    for rate[()] in (16, 16, 8, 8, 16):
        assert_matches(session(x=x, rate=rate)["y"], -x if rate == 16 else np.exp(x))
    assert (compiler.count, long_way.call_count) == (2, 3)


def test_a_bad_index_is_still_named(compiler, long_way):
    session = compiler.session("g (float[N] x, int64[2] i) => (y) { y = Gather(x, i) }")
    x = floats(3)
    for _ in range(2):
        assert_matches(session(x=x, i=np.array([2, -3]))["y"], x[[2, 0]])
    assert long_way.call_count == 1
    for axis in (x, x[:0]):
        with pytest.raises(aa.InvalidArgumentError, match=r"Gather.*out of range"):
            session(x=axis, i=np.array([3, 3]))
