"""Selection without sorting the whole axis."""

from __future__ import annotations

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.indexing import top_k
from onnx_aa_backends._overrides import override


@override(top_k)
def numpy_top_k(ctx: Context, x: Array, k: int, *, largest: bool) -> Array:
    size = x.shape[-1]
    if not 0 < 2 * k <= size:
        return NotImplemented
    position = size - k if largest else k - 1
    limit = np.partition(x, position)[..., position, None]
    # Written so that NaN counts as the largest.
    is_chosen = ~(x < limit) if largest else x <= limit
    if (np.count_nonzero(is_chosen, axis=-1) != k).any():  # A tie reaches past the k-th element.
        return NotImplemented
    chosen = (np.flatnonzero(is_chosen) % size).reshape(*x.shape[:-1], k)
    order = top_k(ctx, np.take_along_axis(x, chosen, -1), k, largest=largest)
    return np.take_along_axis(chosen, order, -1)
