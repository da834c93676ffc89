"""The cache of bound eager calls."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import onnx_aa as aa
from tests.support import assert_matches


def stats(context):
    found = context.cache_stats()
    return found.entries, found.hits, found.misses


def test_same_operator_attributes_dtypes_and_shapes_is_a_hit(library):
    context = aa.EagerContext()
    x = np.float32([-1, 2])
    context.dispatch("LeakyRelu", library.array(x), alpha=0.5)
    y = context.dispatch("LeakyRelu", library.array(x * 4), alpha=0.5)
    assert_matches(y, np.float32([-2, 8]))
    assert stats(context) == (1, 1, 1)
    context.dispatch("LeakyRelu", library.array(x[:1]), alpha=0.5)
    context.dispatch("LeakyRelu", library.array(x.astype(np.float64)), alpha=0.5)
    context.dispatch("LeakyRelu", library.array(x), alpha=0.25)
    assert stats(context) == (4, 1, 4)


def test_host_parameter_is_read_afresh_on_a_hit(library):
    context = aa.EagerContext()
    x = library.array(np.zeros(6, dtype=np.float32))
    for shape in ([2, 3], [3, 2]):
        assert context.dispatch("Reshape", x, shape).shape == tuple(shape)
        assert context.dispatch("Reshape", x, library.array(np.int64(shape))).shape == tuple(shape)
    assert stats(context) == (2, 2, 2)


def test_attribute_values_that_python_calls_equal_are_told_apart(library):
    seen = []

    def remember(ctx, x, flag):
        seen.append(repr(flag))
        return x

    context, x = aa.EagerContext(), library.array(np.float32([1]))
    flags = [1, 1.0, True, 0.0, -0.0, (1,), (1.0,), (True,)]
    with aa.register_kernel("Remember", remember, domain="test", signature="X: T -> Y: T"):
        for flag in flags:
            context.dispatch("Remember", x, flag=flag, domain="test")
        assert stats(context) == (len(flags), 0, len(flags))
    assert seen == list(map(repr, flags))


def test_sign_of_a_zero_attribute_reaches_the_result(library):
    with aa.use(library.backend):
        zeros = [aa.dispatch("Constant", value_float=zero) for zero in (0.0, -0.0)]
    assert np.signbit(aa.to_numpy(zeros)).tolist() == [False, True]


def test_least_recently_used_of_4096_entries_goes_first(library):
    context = aa.EagerContext()
    x = library.array(np.float32([1]))

    def call(number):
        context.dispatch("LeakyRelu", x, alpha=float(number))

    for number in [*range(4096), 0, 4096]:
        call(number)
    assert stats(context) == (4096, 1, 4097)
    call(0)
    assert stats(context) == (4096, 2, 4097)
    call(1)
    assert stats(context) == (4096, 2, 4098)


def test_threads_share_a_context_that_keeps_evicting(library):
    context = aa.EagerContext(max_entries=3)
    x = library.array(np.float32([-1, 1]))

    def work(number):
        return aa.to_numpy(context.dispatch("LeakyRelu", x, alpha=float(number % 7)))[0]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(800))) == [-(number % 7) for number in range(800)]
    entries, hits, misses = stats(context)
    assert (entries, hits + misses) == (3, 800)
