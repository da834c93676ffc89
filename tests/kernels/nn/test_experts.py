"""MoE and QMoE, in the forms that generated cases leave out."""

import numpy as np
import pytest
from scipy.special import expit, softmax

import onnx_aa as aa
from onnx_aa.kernels.nn import mixture_of_experts
from tests.backends.transforms.libraries import vmap
from tests.kernels.floats import normal
from tests.oracles import runtime
from tests.support import assert_matches

MICROSOFT = {"domain": "com.microsoft", "opset": 1}
X, ROUTES = normal(5, 8), normal(5, 4, seed=1)
GATE, UP, DOWN = normal(4, 6, 8) / 3, normal(4, 6, 8, seed=2) / 3, normal(4, 8, 6) / 3
JOINED = np.concatenate([GATE, UP], axis=1)
ALTERNATING = np.stack([GATE, UP], axis=2).reshape(4, 12, 8)
SWIGLU = {"activation_type": "swiglu", "k": 2, **MICROSOFT}


@pytest.mark.parametrize(
    ("first", "third", "options"),
    [
        (ALTERNATING, None, {"swiglu_fusion": 1}),
        (JOINED, None, {"swiglu_fusion": 2}),
        (GATE, UP, {}),
        (GATE, UP, {"activation_type": "silu"}),
    ],
    ids=["alternating", "joined", "separate", "mixtral"],
)
@pytest.mark.full_on_jax
def test_every_layout_of_a_gated_expert(backend, first, third, options):
    gate, up = (np.einsum("eoi,ti->teo", weights, X) for weights in (GATE, UP))
    results = np.einsum("eoi,tei->teo", DOWN, gate * expit(gate) * up)
    shares = softmax(ROUTES, axis=1) * (np.sort(ROUTES)[:, -2:-1] <= ROUTES)
    y = backend.run("MoE", X, ROUTES, first, None, DOWN, None, third, **SWIGLU | options)
    assert_matches(y, np.einsum("te,teo->to", shares, results), atol=1e-5)


@pytest.mark.parametrize("routes", [ROUTES[:1], ROUTES, ROUTES * 0], ids=["few", "many", "tied"])
@pytest.mark.only("torch", "jax")
@pytest.mark.full_on_jax
def test_choices_that_cannot_be_read_give_the_same(library, routes):
    def run(x, routes):
        return library.call("MoE", x, routes, ALTERNATING, None, DOWN, swiglu_fusion=1, **SWIGLU)

    x = X[: len(routes)]
    expected = runtime("MoE", x, routes, ALTERNATING, None, DOWN, swiglu_fusion=1, **SWIGLU)
    y = vmap(library, run)(library.array(x[None]), library.array(routes[None]))
    assert_matches(y, expected[None], atol=1e-5)


def test_only_the_chosen_experts_are_unpacked(monkeypatch):
    unpacked, split = [], mixture_of_experts.split_fields

    def spy(ctx, words, bits):
        unpacked.append(words.shape)
        return split(ctx, words, bits)

    monkeypatch.setattr(mixture_of_experts, "split_fields", spy)
    weights, scales = np.zeros((16, 8, 4), np.uint8), np.ones((16, 8), np.float32)
    routes = np.tile(normal(1, 16), (5, 1))
    aa.dispatch("QMoE", X, routes, weights, scales, None, weights, scales, k=2, **MICROSOFT)
    assert unpacked == [(8, 4)] * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": 5}, "Choose from 1 to 4"),
        ({"swiglu_fusion": 0}, "Choose 0 with fc3"),
        ({"activation_type": "relu"}, r"which is \[4, 6, 8\] here"),
        ({"use_sparse_mixer": 1}, '"use_sparse_mixer" is not supported'),
    ],
)
def test_bad_arguments_are_explained(changes, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        aa.dispatch("MoE", X, ROUTES, JOINED, None, DOWN, **SWIGLU | {"swiglu_fusion": 2} | changes)
