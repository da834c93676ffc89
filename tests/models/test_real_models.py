"""Real models against onnxruntime. JAX has x64 off, as its users do."""

from functools import cache

import pytest

import onnx_aa as aa
from benchmarks.models import MODELS, OTHERS, VARIANTS, relative_error
from tests.oracles import run_onnxruntime

pytestmark = [pytest.mark.models, pytest.mark.x32, pytest.mark.only("numpy", "torch", "jax")]
KNOWN = MODELS | VARIANTS | OTHERS


@cache
def answer(name):
    """onnxruntime's results, node for node."""
    return run_onnxruntime(KNOWN[name].path(), KNOWN[name].feeds())


def check(library, name, **options):
    """The model meets its bound on its seeded input."""
    model = KNOWN[name]
    session = aa.Session(model.path(), library.backend, fallback="error", **options)
    feeds = {key: library.array(feed) for key, feed in model.feeds().items()}
    results = aa.to_numpy(session.run(None, feeds))
    errors = [relative_error(*pair) for pair in zip(results, answer(name), strict=True)]
    assert max(errors) <= model.bound


@pytest.mark.parametrize(
    "name", [*MODELS, *VARIANTS, *(pytest.param(name, marks=pytest.mark.full) for name in OTHERS)]
)
def test_model_meets_its_bound(library, name):
    check(library, name)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in ("minilm", "silero") else pytest.mark.full) for n in MODELS],
)
def test_model_meets_its_bound_node_for_node_on_portable_primitives(library, name):
    check(library, name, optimize=False, native=False)
