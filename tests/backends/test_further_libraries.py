"""Dask, MLX and ndonnx, each when `--backend` names it."""

import numpy as np
import pytest

import onnx_aa as aa
from benchmarks.models import MODELS, relative_error
from tests.oracles import run_onnxruntime
from tests.support import FURTHER_LIBRARIES, assert_matches, parse

LOOKUP = "g (float[3] x, int64[N] i) => (float[N] y) { y = Gather(x, i) }"


def check(name, results):
    model = MODELS[name]
    expected = run_onnxruntime(model.path(), model.feeds())
    assert max(map(relative_error, results, expected)) <= model.bound


@pytest.mark.models
@pytest.mark.only(*FURTHER_LIBRARIES)
@pytest.mark.parametrize("name", ["minilm", "resnet50", "silero"])
def test_a_real_model_follows_its_feeds(library, name):
    feeds = {key: library.array(x) for key, x in MODELS[name].feeds().items()}
    results = aa.Session(MODELS[name].path(), fallback="error").run(None, feeds)
    assert {type(y) for y in results} == {type(x) for x in feeds.values()}
    check(name, aa.to_numpy(results))


@pytest.mark.models
@pytest.mark.only("dask")
def test_dask_computes_nothing_until_it_is_asked(library):
    import dask
    import dask.array as da

    feeds = {key: da.from_array(x, (1, 50)) for key, x in MODELS["minilm"].feeds().items()}
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("it computed")):
        results = aa.Session(MODELS["minilm"].path()).run(None, feeds)
    check("minilm", dask.compute(*results))


@pytest.mark.only("dask")
def test_dask_refuses_a_bad_index_when_it_computes(library):
    import dask.array as da

    session, x = aa.Session(parse(LOOKUP)), da.from_array(np.float32([1, 2, 3]), 2)
    assert_matches(session(x=x, i=da.from_array([2, -3, 1], 2))["y"], np.float32([3, 1, 2]))
    y = session(x=x, i=da.from_array([0, 3], 1))["y"]
    with pytest.raises(aa.InvalidArgumentError, match="out of range"):
        y.compute()


@pytest.mark.models
@pytest.mark.only("ndonnx")
def test_ndonnx_builds_a_model_from_lazy_arrays(library):
    import ndonnx as ndx

    feeds = MODELS["minilm"].feeds()
    arguments = {key: ndx.argument(shape=x.shape, dtype=ndx.int64) for key, x in feeds.items()}
    built = ndx.build(arguments, aa.Session(MODELS["minilm"].path())(arguments))
    check("minilm", run_onnxruntime(built, feeds))


@pytest.mark.only("mlx")
def test_mlx_differentiates_and_its_results_are_the_users_own(library):
    import mlx.core as mx

    text = "g (float[2] x) => (float[2] y, float[2] w) <float[2] w = {3, 4}> { y = Mul(x, w) }"
    session, x = aa.Session(parse(text)), mx.ones(2)
    session(x=x)["w"][0] = 0
    assert_matches(mx.grad(lambda x: session(x=x)["y"].sum())(x), np.float32([3, 4]))
