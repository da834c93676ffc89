"""`aa.map_batches`, with Dask's own scheduler and on a cluster of two worker processes."""

import os
import shutil
import time
from importlib.resources import files
from itertools import islice

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_aa as aa
from onnx_aa.api import dask as batches
from tests.support import assert_matches, parse

pytestmark = pytest.mark.libraries

DIGITS = files("onnx_aa") / "data" / "digits.onnx"
IMAGES = np.load(files("onnx_aa") / "data" / "digits.npz")["images"]
ROWS = np.arange(21, dtype="f").reshape(7, 3)


@pytest.fixture(scope="module")
def da():
    import dask.array

    return dask.array


@pytest.fixture(scope="module")
def expected():
    return onnxruntime.InferenceSession(str(DIGITS)).run(None, {"images": IMAGES})[0]


def compute(arrays):
    return [array.compute(scheduler="threads") for array in arrays.values()]


def test_uneven_chunks_on_each_backend(library, da, expected):
    images = da.from_array(IMAGES[:12], chunks=((5, 0, 2, 5), 1, 4, 8))
    results = aa.map_batches(
        DIGITS, {"images": images}, backend=library.name, device=library.device
    )
    (lazy,) = results.values()
    assert (list(results), lazy.chunks) == (["probabilities"], ((5, 0, 2, 5), (10,)))
    assert_matches(compute(results), [expected[:12]], atol=1e-5)


def test_nothing_is_computed_until_asked_and_outputs_share_their_runs(da):
    loaded, runs = [], []

    def load(block):
        loaded.append(len(block))
        return block

    def negate(ctx, x):
        runs.append(len(x))
        return -x

    x = da.from_array(ROWS, chunks=(4, 3)).map_blocks(load, meta=ROWS[:0])
    model = parse("g (float[N,3] x) => (float[N,3] a, float[N,3] b) { a = Neg(x)  b = Abs(a) }")
    results = aa.map_batches(model, {"x": x}, kernels={"Neg": negate})
    assert loaded == runs == []
    assert_matches(da.compute(results["a"], results["b"], scheduler="threads"), [-ROWS, ROWS])
    assert sorted(loaded) == sorted(runs) == [3, 4]


def test_feeds_are_aligned_and_others_go_whole(da):
    model = parse(
        """g (float[N,K] a, float[N,K] b, float s) => (float[N,K] y) <float[1] w = {0}> {
            d = Sub(a, b)  m = Mul(d, s)  y = Add(m, w)
        }"""
    )
    feeds = {"a": da.from_array(3 * ROWS, (2, 1)), "b": da.from_array(ROWS, (3, 3)), "s": 2.0}
    results = aa.map_batches(model, feeds, weights={"w": np.ones(1, "f")})
    assert_matches(compute(results), [4 * ROWS + 1])


def test_undeclared_shapes_are_found_by_running(da):
    model = parse(
        "g (float[?,3] x) => (float[?,?] t) { t = Transpose(x)  i = ArgMax<keepdims=0>(t) }"
    )
    results = aa.map_batches(model, {"x": da.from_array(ROWS, (4, 3))}, ["t", "i"], backend="jax")
    assert [(y.shape, y.dtype) for y in results.values()] == [((3, 7), "f"), ((7,), "int64")]
    assert_matches(compute(results), [ROWS.T, np.full(7, 2)])


def test_strings_and_unknown_chunk_sizes(da):
    model = parse("g (string[N] x) => (float[N] y) { y = Cast<to=1>(x) }")
    texts = da.from_array(np.array(["1", "no", "2.5", "4"], object), 2)
    results = aa.map_batches(model, {"x": texts[texts != "no"]})
    assert_matches(compute(results), [np.array([1, 2.5, 4], "f")])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("(float[N,3] x) => (float[1,1] y) { y = ReduceSum(x) }", "has no batch axis"),
        ("(float[N,3] x) => (float[N,N] y) { y = Gemm<transB=1>(x, x) }", "has no batch axis"),
        ("(float[N,3] x) => (float[?,3] y) { y = Concat<axis=0>(x, x) }", "has no batch axis"),
        ("(float[N,3] x) => (seq(float[3]) y) { y = SplitToSequence(x) }", "has no batch axis"),
        ("(float[1,3] x) => (float[1,3] y) { y = Neg(x) }", "first axis is fixed"),
        ("(float[N,4] x) => (float[N,4] y) { y = Neg(x) }", "size 3, not 4"),
        ("(double[N,3] x) => (double[N,3] y) { y = Neg(x) }", "declares tensor.double"),
        ("(float[N,3] z) => (float[N,3] y) { y = Neg(z) }", 'no input "x"'),
    ],
)
def test_unsuitable_model_is_refused_at_once(da, model, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        aa.map_batches(parse(f"g {model}"), {"x": da.from_array(ROWS, (4, 3))})


def test_false_declaration_is_refused_when_a_chunk_runs(da):
    model = parse("g (float[N,3] x) => (float[N,3] y) { y = Concat<axis=0>(x, x) }")
    with pytest.raises(aa.InvalidArgumentError, match="has no batch axis"):
        compute(aa.map_batches(model, {"x": da.from_array(ROWS, (4, 3))}))


def test_bad_feeds_are_refused(da):
    model = parse("g (float[N,3] a, float[N,3] b) => (float[N,3] y) { y = Add(a, b) }")
    with pytest.raises(aa.InvalidArgumentError, match="at least one Dask array"):
        aa.map_batches(model, {"a": ROWS, "b": ROWS})
    with pytest.raises(aa.InvalidArgumentError, match=r"\{'a': 7, 'b': 1\}"):
        aa.map_batches(model, {"a": da.from_array(ROWS), "b": da.from_array(ROWS[:1])})


@pytest.fixture(scope="module")
def client():
    from dask.distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False},
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def slowly(images):
    def wait(block):
        time.sleep(0.05)
        return block

    return images.map_blocks(wait, meta=IMAGES[:0])


def test_each_worker_receives_and_loads_the_model_once(client, da, expected, tmp_path):
    def count():
        def counted(event, function):
            return lambda *args, **kwargs: batches.events.append(event) or function(*args, **kwargs)

        batches.events = []
        batches.Session = counted("load", batches.Session)
        batches.PackedModel.__setstate__ = counted("receive", lambda self, s: vars(self).update(s))

    client.run(count)
    path = tmp_path / "model" / "digits.onnx"
    path.parent.mkdir()
    onnx.save(onnx.load(DIGITS), path, save_as_external_data=True, size_threshold=0)
    feeds = {"images": slowly(da.from_array(IMAGES, (7, 1, 8, 8)))}
    lazy = aa.map_batches(path, feeds)["probabilities"]
    shutil.rmtree(path.parent)  # So no worker can have read the files.

    assert_matches(client.compute(lazy).result(), expected, atol=1e-5)
    assert list(client.run(lambda: batches.events).values()) == [["receive", "load"]] * 2
    assert_matches(client.compute(lazy[:70]).result(), expected[:70], atol=1e-5)
    assert [e.count("load") for e in client.run(lambda: batches.events).values()] == [1, 1]


def test_killing_a_worker_midway_loses_no_rows(client, da, expected):
    import psutil
    from dask.distributed import as_completed, futures_of

    feeds = {"images": slowly(da.from_array(IMAGES, (3, 1, 8, 8)))}
    lazy = client.persist(aa.map_batches(DIGITS, feeds)["probabilities"])
    chunks, workers = futures_of(lazy), client.run(os.getpid)
    finished = as_completed(chunks, loop=client.loop)
    first, *_ = islice(finished, 5)
    (victim,) = client.who_has([first])[first.key]
    assert not all(chunk.done() for chunk in chunks)
    psutil.Process(workers[victim]).kill()  # With it goes a result that was ready.

    assert_matches(client.compute(lazy).result(timeout=300), expected, atol=1e-5)
    assert workers[victim] not in client.run(os.getpid).values()
