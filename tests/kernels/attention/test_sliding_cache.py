"""GroupQueryAttention with a cache that holds only a window, against onnxruntime."""

import numpy as np
import pytest

from tests.kernels.floats import int32, normal
from tests.oracles import runtime
from tests.support import assert_matches

WINDOW = 3
OPTIONS = {
    "num_heads": 2,
    "kv_num_heads": 1,
    "do_rotary": 1,
    "local_window_size": WINDOW,
    "sliding_window_cache": 1,
    "domain": "com.microsoft",
    "opset": 1,
    "outputs": 3,
}


def resident(tokens, capacity):
    """How many rows hold a token. The rest are unspecified."""
    while tokens > capacity:
        tokens -= capacity - WINDOW + 1
    return tokens


@pytest.mark.parametrize("capacity", [3, 5])
@pytest.mark.parametrize(
    ("totals", "queries"),
    [([2], 2), ([9], 9), ([5], 1), ([6], 1), ([8], 1), ([9], 1), ([13], 7), ([2, 6, 11], 1)],
    ids=str,
)
@pytest.mark.full_on_jax
def test_step_attends_and_evicts(backend, capacity, totals, queries):
    batch, total = len(totals), max(totals)
    inputs = (
        *(normal(batch, queries, 64), None, None, *normal(2, batch, 1, capacity, 16)),
        *(int32(*totals) - 1, np.asarray(total, np.int32), *normal(2, 16, 8)),
        *(None, normal(1, 2, queries, total)),
    )
    y, *caches = backend.run("GroupQueryAttention", *inputs, **OPTIONS)
    expected, *their_caches = runtime("GroupQueryAttention", *inputs, **OPTIONS)
    assert_matches(y, expected, atol=1e-5)
    for ours, theirs in zip(caches, their_caches, strict=True):
        assert ours.shape == theirs.shape
        for item, tokens in enumerate(totals):
            rows = resident(tokens, capacity)
            assert_matches(ours[item, :, :rows], theirs[item, :, :rows], atol=1e-5)
