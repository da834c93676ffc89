"""Real models against onnxruntime. JAX has x64 off, as its users do."""

from functools import cache

import pytest

import onnx_aa as aa
from benchmarks.models import MODELS, OTHERS, VARIANTS, relative_error
from tests.oracles import run_onnxruntime

pytestmark = [pytest.mark.models, pytest.mark.x32, pytest.mark.only("numpy", "torch", "jax")]
KNOWN = MODELS | VARIANTS | OTHERS


@cache
def answers(name):
    """onnxruntime's results, node for node.

    Under dynamic quantisation one ulp can flip a step, and one flip changes all that follows.
    onnxruntime's optimised run then differs from its plain one by more than the bound (0.09 on
    these inputs), so either counts as its answer. test_quantized_nodes.py leaves no such room.
    """
    model, levels = KNOWN[name], (False, True) if name == "minilm_int8" else (False,)
    return [run_onnxruntime(model.path(), model.feeds(), optimize=level) for level in levels]


def error(results, expected):
    return max(relative_error(*pair) for pair in zip(results, expected, strict=True))


def check(library, name, **options):
    model = KNOWN[name]
    session = aa.Session(model.path(), library.backend, fallback="error", **options)
    feeds = {key: library.array(feed) for key, feed in model.feeds().items()}
    results = aa.to_numpy(session.run(None, feeds))
    assert min(error(results, expected) for expected in answers(name)) <= model.bound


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
