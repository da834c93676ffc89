"""Real models with `compile=True`, and decoding with a growing key-value cache."""

from functools import cache

import pytest

from benchmarks import engines
from benchmarks.decoding import MODEL, decode
from benchmarks.models import MODELS
from tests.models.test_real_models import check

pytestmark = [pytest.mark.models, pytest.mark.x32]
QUICK_ON_TORCH = ("distilgpt2", "silero")


@pytest.mark.only("jax")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.full if n == "piper" else []) for n in MODELS]
)
def test_model_meets_its_bound_on_jax(library, name):
    check(library, name, compile=True)


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK_ON_TORCH else pytest.mark.full) for n in MODELS]
)
def test_model_meets_its_bound_on_torch(library, name):
    check(library, name, compile=True)


@cache
def expected_tokens():
    return decode(engines.start(engines.BASELINE, MODEL.path()), MODEL.feeds())


def check_decoding(library, **options):
    session = library.session(MODEL.path(), fallback="error", **options)
    array_class = type(library.array(next(iter(MODEL.feeds().values()))))

    def run(feeds):
        results = session.run(None, feeds)
        assert all(isinstance(y, array_class) for y in results)
        return results

    assert decode(engines.Engine(run, library.array), MODEL.feeds()) == expected_tokens()


@pytest.mark.only("numpy", "torch")
def test_greedy_tokens_are_onnxruntimes(library):
    check_decoding(library)


@pytest.mark.only("torch", "jax")
@pytest.mark.full
@pytest.mark.filterwarnings("error::onnx_aa.FallbackWarning")
def test_a_growing_cache_stays_compiled_and_keeps_the_tokens(library):
    check_decoding(library, compile=True)
