"""Selection without sorting the whole axis."""

from __future__ import annotations

import torch

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.indexing import top_k
from onnx_aa_backends._overrides import override


@override(top_k)
def torch_top_k(ctx: Context, x: Array, k: int, *, largest: bool) -> Array:
    if not x.is_cpu or ctx.is_traced(x) or k >= x.shape[-1]:
        return NotImplemented
    # torch breaks ties as it likes. One more element shows whether any tie bears on the result.
    values, indices = torch.topk(x, k + 1, largest=largest)
    earlier, later = values[..., :-1], values[..., 1:]
    is_strict = earlier > later if largest else earlier < later
    return indices[..., :k] if is_strict.all() else NotImplemented
