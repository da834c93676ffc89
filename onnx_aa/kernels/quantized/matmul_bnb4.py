"""MatMulBnb4: floats times weights in the two 4-bit codes of bitsandbytes."""

from __future__ import annotations

from itertools import product

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._kernel import MICROSOFT, kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.kernels.quantized.matmul_nbits import NARROW_FLOATS, check_blocks, check_sizes

_FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3))
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_CODES = {0: _FP4, 1: _NF4}
"""By `quant_type`: what each code stands for, as a share of its block's largest magnitude."""


@kernel(
    "MatMulBnb4",
    domain=MICROSOFT,
    signature="A: T, B: uint8, absmax: T -> Y: T",
    constraints={"T": NARROW_FLOATS},
)
def matmul_bnb4(
    ctx: Context,
    a: Array,
    b: Array,
    absmax: Array,
    k: int,
    n: int,
    block_size: int,
    quant_type: int,
    transb: bool = True,
    training_mode: bool = False,  # It only chooses among onnxruntime's CUDA kernels.
) -> Array:
    check_sizes(k, n)
    check_shape("A", a, (*a.shape[:-1], k if transb else n))
    ctx.reserve((*a.shape[:-1], n if transb else k), a.dtype)
    return ctx.primitives.matmul(
        a, unpack_weight(ctx, b, absmax, k, n, block_size, quant_type, transb)
    )


def unpack_weight(
    ctx: Context,
    b: Array,
    absmax: Array,
    k: int,
    n: int,
    block_size: int,
    quant_type: int,
    transb: bool = True,
) -> Array:
    """The right operand of the product, as floats."""
    check_choice("quant_type", quant_type, _CODES)
    check_blocks(block_size)
    xp, count = ctx.xp, n * k
    size, blocks = -(-count // 2), -(-count // block_size)
    check_shape("B", b, (size,), (size, 1))
    check_shape("absmax", absmax, (blocks,))
    ctx.reserve((blocks, block_size), absmax.dtype)

    # Blocks run across the rows of the [N, K] weight. A byte holds two codes, the higher first.
    codes = _CODES[quant_type]
    pairs = ctx.once(codes, lambda: ctx.asarray(list(product(codes, repeat=2))))
    b = ctx.primitives.pad(xp.reshape(b, (size,)), [(0, blocks * block_size // 2 - size)])
    shares = xp.reshape(ctx.primitives.take(pairs, b, axis=0), (blocks, block_size))
    weight = xp.reshape(xp.reshape(shares * absmax[:, None], (-1,))[:count], (n, k))
    return xp.matrix_transpose(weight) if transb else weight
