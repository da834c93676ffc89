"""Attention under torch's transforms, for which some of its own functions lack a rule."""

import numpy as np
import pytest

from tests.kernels.floats import normal
from tests.support import assert_matches

pytestmark = pytest.mark.only("torch")
SEEN = np.array([[True, False, True], [False, False, False], [True, True, True]])


def self_attention(library):
    return lambda x: library.call("Attention", x, x, x, SEEN)


def test_two_derivatives_are_right_beside_a_query_that_sees_nothing(backend):
    import torch

    x = backend.array(normal(1, 1, 3, 2, dtype=np.float64)).requires_grad_()
    assert torch.autograd.gradcheck(self_attention(backend), x)
    assert torch.autograd.gradgradcheck(self_attention(backend), x)


@pytest.mark.filterwarnings("error")
def test_vmap_needs_no_loop(library):
    import torch

    x, function = library.array(normal(2, 1, 1, 3, 2)), self_attention(library)
    assert_matches(torch.vmap(function)(x), function(x[:, 0])[:, None].numpy(force=True))


def test_linear_attention_under_vmap(library):
    import torch

    def function(x):
        options = {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear"}
        return library.call("LinearAttention", x, x, x, **options)[0]

    x = library.array(normal(2, 1, 3, 2))
    assert_matches(torch.vmap(function)(x), function(x[:, 0])[:, None].numpy(force=True))
