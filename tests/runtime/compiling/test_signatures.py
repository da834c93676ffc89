"""What is compiled for which feeds, and what is kept."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnx_aa as aa
from onnx_aa.runtime.compiling import versions
from tests.runtime.compiling.models import CHAIN, LAYER, floats
from tests.support import assert_matches, parse

pytestmark = pytest.mark.only("torch", "jax")


def test_a_signature_is_compiled_once_and_its_values_are_not_frozen(compiler):
    session = compiler.session(LAYER)
    for seed in range(3):
        compiler.check(session, LAYER, x=floats(2, 3, seed=seed))
    assert (compiler.count, compiler.calls) == (1, 3)


def test_numpy_feeds_are_not_frozen(compiler):
    session = compiler.session(CHAIN)
    for x in (floats(2), floats(2, seed=1)):
        assert_matches(session.run(None, {"x": x}), [np.exp(-x * x) + x])
    assert compiler.count == 1


def test_a_strided_feed_and_one_fed_twice_share_the_code(compiler):
    text = "g (float[3] a, float[3] b) => (float[3] y) { y = Sub(a, b) }"
    session, x = compiler.session(text), floats(6)
    same = compiler.array(x[:3])
    assert_matches(session.run(None, {"a": same, "b": same}), [x[:3] * 0])
    strided = compiler.array(x)[::2]
    assert_matches(session.run(None, {"a": strided, "b": same}), [x[::2] - x[:3]])
    assert compiler.count == 1


def test_a_feed_that_decides_a_shape_is_part_of_the_signature(compiler):
    text = """g (float[12] x, int64[1] rows) => (float[R, C] y, int64[2] shape) {
        a = Neg(x)
        size = Shape(a)
        columns = Div(size, rows)
        shape = Concat<axis = 0>(rows, columns)
        b = Reshape(a, shape)
        y = Transpose(b)
    }"""
    session = compiler.session(text)
    for rows in (2, 3, 2):
        compiler.check(session, text, x=floats(12, seed=rows), rows=np.array([rows]))
    assert compiler.count == 2


def test_only_what_a_shape_takes_from_a_feed_is_in_the_signature(compiler):
    text = """g (float[4] x, int64[4] mask) => (float[N] y) <int64[1] zero = {0}> {
        length = ReduceSum(mask)
        a = Slice(x, zero, length)
        y = Neg(a)
    }"""
    session = compiler.session(text)
    for mask in ([1, 1, 0, 0], [0, 1, 0, 1]):
        compiler.check(session, text, x=floats(4), mask=np.array(mask))
    assert compiler.count == 1


@pytest.mark.filterwarnings("error::onnx_aa.FallbackWarning")
def test_changing_sizes_share_their_code(compiler):
    session = compiler.session(CHAIN)
    for size in [*range(5, 17)] * 2:
        compiler.check(session, CHAIN, x=floats(size))
    assert (compiler.count, compiler.calls) == ({"torch": 2, "jax": 3}[compiler.name], 24)


@pytest.mark.filterwarnings("error::onnx_aa.FallbackWarning")
def test_sizes_pass_from_one_stretch_to_the_next_as_symbols(compiler):
    text = """g (float[N] x) => (float[?, ?] y, int64[1] size) <int64[1] one = {1}> {
        size = Shape(x)
        a = Neg(x)  b = Relu(a)  c = Mul(b, b)  d = Add(c, b)
        found = NonZero(d)
        count = Shape<start = 1>(found)
        shape = Concat<axis = 0>(size, one)
        e = Reshape(x, shape)  f = Cast<to = 1>(found)  g = Mul(e, f)  h = Neg(g)
        y = Tanh(h)
    }"""
    session = compiler.session(text)
    for size in range(9, 17):
        x = np.abs(floats(size, seed=size))
        x[: 5 + size % 3] *= -1
        compiler.check(session, text, x=x)
    assert compiler.count <= 8  # Of 16 signatures.


@pytest.mark.only("jax")
def test_a_value_that_keeps_changing_is_compiled_for_when_it_comes_again(compiler, monkeypatch):
    monkeypatch.setattr(versions, "MAX_SIGNATURES", 2)
    text = "g (float[4] x, float[1] scales) => (y) { y = Resize(x, , scales) }"
    session = compiler.session(text)
    with pytest.warns(aa.FallbackWarning, match="Resize.*keeps changing"):
        for scale in (2, 3, 4, 5, 5):
            compiler.check(session, text, x=floats(4), scales=np.float32([scale]))
    assert (compiler.count, compiler.calls) == (3, 3)


@pytest.mark.only("jax")
def test_a_size_that_settles_is_no_longer_padded(compiler):
    session = compiler.session(CHAIN)
    for size in [5, 6, *[7] * 15]:
        compiler.check(session, CHAIN, x=floats(size))
    assert compiler.count == 3
    compiler.check(session, CHAIN, x=floats(7))
    assert compiler.count == 4


@pytest.mark.only("jax")
def test_what_cannot_be_padded_is_compiled_for_each_size_with_one_warning(compiler):
    text = "g (float[N] x) => (y, i) <int64[1] k = {2}> { y, i = TopK<largest = 0>(x, k) }"
    session = compiler.session(text)
    with pytest.warns(aa.FallbackWarning, match="compiles for each new size.*sort") as caught:
        for size in range(5, 10):
            compiler.check(session, text, x=floats(size))
    assert (len(caught), compiler.count, compiler.calls) == (1, 5, 5)


@pytest.mark.filterwarnings("ignore::onnx_aa.FallbackWarning")
def test_the_oldest_code_is_freed(compiler, monkeypatch):
    monkeypatch.setattr(versions, "MAX_SIGNATURES", 2)
    text = "g (float[] x) => (y) { y = Neg(x) }"
    session = compiler.session(text)
    for rank in (1, 2, 3, 3):
        compiler.check(session, text, x=floats(*[2] * rank))
    gc.collect()
    assert [code() is not None for code in compiler.code] == [False, True, True]


@pytest.mark.x32  # Other threads would not be in this one's x64 scope.
def test_threads_share_one_compilation(compiler):
    session, feeds = compiler.session(CHAIN), [floats(2, seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: session({"x": x})["y"], feeds)
        for x, y in zip(feeds, results, strict=True):
            assert_matches(y, np.exp(-x * x) + x)
    assert (compiler.count, compiler.calls) == (1, 16)


@pytest.mark.only("torch")
def test_a_size_at_which_a_result_is_empty_follows_code_for_many_sizes(compiler):
    text = """g (float[N, 2] x) => (float[M, 2] y) <int64[1] first = {0}> {
        channels = Transpose(x)
        batch = Unsqueeze(channels, first)
        pooled = AveragePool<kernel_shape = [4], strides = [2]>(batch)
        item = Squeeze(pooled, first)
        y = Transpose(item)
    }"""
    session, plain = compiler.session(text), aa.Session(parse(text))
    for x in (floats(length, 2) for length in (10, 12, 2)):
        assert_matches(session(x=x)["y"], plain(x=x)["y"])


@pytest.mark.only("jax")
def test_a_size_that_many_comparisons_decide_is_left_to_the_interpreter(compiler):
    text = """g (float[N] x) => (float[M] y)
    <int64[1] zero = {0}, int64[1] five = {5}, int64[1] nine = {9}, float share = {0.7}> {
        n = Shape(x)
        is_nine = Equal(n, nine)
        m = Where(is_nine, five, n)
        is_short = Less(m, nine)
        start = Where(is_short, zero, m)
        length = Cast<to = 1>(n)
        part = Mul(length, share)
        whole = Ceil(part)
        end = Cast<to = 7>(whole)
        y = Slice(x, start, end)
    }"""
    session = compiler.session(text)
    for size in (10, 12, 11, 6):
        compiler.check(session, text, x=floats(size))
    assert compiler.count == 2


@pytest.mark.only("jax")
@pytest.mark.filterwarnings("error::onnx_aa.FallbackWarning")
def test_a_scan_checks_its_true_trips_and_not_those_on_padding(compiler):
    text = """g (int32[N] ids) => (float y, float[N] items)
    <float zero = {0}, float[3] table = {1, 2, 3}, int32 first = {10}> {
        rows = Sub(ids, first)
        y, items = Scan(zero, rows) <num_scan_inputs = 1,
            body = step (float sum, int32 row) => (float new, float item) {
                item = Gather(table, row)
                new = Add(sum, item)
            }>
    }"""
    session = compiler.session(text)
    for size in (5, 6, 7, 9):
        compiler.check(session, text, ids=np.full(size, 11, np.int32))
    assert compiler.count == 3
    with pytest.raises(aa.InvalidArgumentError, match="out of range"):
        aa.to_numpy(session(ids=np.int32([11] * 7 + [14])))
