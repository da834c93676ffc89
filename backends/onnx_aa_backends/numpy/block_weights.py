"""Products with weights of a few bits, which stay that small."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.memory import release_pages
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.quantization import block_linear
from onnx_aa_backends._overrides import override
from onnx_aa_backends._tiles import Tiles
from onnx_aa_backends.numpy.constants import is_constant, made_once


@override(block_linear)
def numpy_block_linear(
    ctx: Context,
    x: Array,
    codes: Array,
    scales: Array,
    zero_points: Array | None,
    bias: Array | None,
    *,
    bits: int,
    may_round: bool,
) -> Array:
    if not (x.size and codes.size) or x.dtype != np.float32:
        return NotImplemented

    def pack() -> Tiles:
        tiles = Tiles.of(ctx, codes, scales, zero_points, bits)
        for table in (codes, scales):
            release_pages(table.ctypes.data, table.nbytes)
        return tiles

    if not (is_constant(codes) and is_constant(scales)):
        return NotImplemented
    if zero_points is not None and not is_constant(zero_points):
        return NotImplemented
    given: Any = (id(scales), id(zero_points), bits)
    # The tables are kept with it, so that their ids stay theirs.
    tiles, *_ = made_once(codes, "tiles", lambda: (pack(), scales, zero_points), given)
    return tiles.linear(ctx, x, bias)
