"""torch's own maximum and minimum keep NaN, so they need no second pass."""

from __future__ import annotations

from typing import Any

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.reductions import extreme, plain_extreme
from onnx_aa_backends._overrides import override


@override(extreme)
def torch_extreme(ctx: Context, x: Array, **options: Any) -> Array:
    return plain_extreme(ctx, x, **options)
