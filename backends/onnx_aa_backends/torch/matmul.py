"""Products of floats. Integers take the portable way, because CUDA cannot multiply them."""

from __future__ import annotations

import torch

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.einsum import einsum
from onnx_aa.primitives.matmul import can_multiply, linear, matmul
from onnx_aa.tuned.tensors import as_sublists
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch import cuda, onednn


def multiplies_natively(x: Array) -> bool:
    # Few processors multiply float16, and torch's emulation is far slower than float32.
    return bool(x.is_floating_point() and not (x.dtype is torch.float16 and x.is_cpu))


@override(matmul)
def torch_matmul(ctx: Context, a: Array, b: Array, *, bound: int | None = None) -> Array:
    if not multiplies_natively(a) or not can_multiply(a, b):
        return NotImplemented
    if cuda.would_round_sums(a, b):
        return cuda.float32_product(ctx, a, b, None)
    return torch.matmul(a, b)


@override(linear)
def torch_linear(ctx: Context, x: Array, weight: Array, bias: Array | None = None) -> Array:
    if weight.ndim != 2 or not multiplies_natively(x) or not can_multiply(x, weight):
        return NotImplemented
    if bias is not None and bias.shape != weight.shape[1:]:
        return NotImplemented
    if cuda.would_round_sums(x, weight, bias):
        return cuda.float32_product(ctx, x, weight, bias)
    y = onednn.packed_linear(ctx, x, weight, bias, activation=None)
    if y is not NotImplemented:
        return y
    return x @ weight if bias is None else torch.nn.functional.linear(x, weight.T, bias)


@override(einsum)
def torch_einsum(ctx: Context, equation: str, *operands: Array) -> Array:
    # In halves, torch would round the sums that it takes before multiplying.
    is_wide_float = operands[0].dtype in (torch.float32, torch.float64)
    arguments = as_sublists(ctx, equation, operands) if is_wide_float else None
    return NotImplemented if arguments is None else torch.einsum(*arguments)
