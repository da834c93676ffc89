"""Forms that save a CUDA device launches. Each is compared with its definition before it is used.

Their examples are of the dtype of the call's first argument.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial
from logging import getLogger
from math import inf
from typing import Any

import torch
from torch.backends import cuda
from torch.nn import functional

from onnx_aa.core.context import Context
from onnx_aa.core.libraries import get_backend
from onnx_aa.core.limits import Limits
from onnx_aa.core.overrides import Function, unless_declined
from onnx_aa.core.run import running
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.attention import as_bias, attention
from onnx_aa.primitives.fused import quantized_linear
from onnx_aa.primitives.matmul import linear
from onnx_aa.primitives.normalization import rms_norm
from onnx_aa.primitives.quantization import block_linear, dynamic_quantize, zero_points_of
from onnx_aa.tuned.ranges import SAFE_SUM
from onnx_aa_backends._prepacking import note_constant
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch.gradients import may_differentiate
from onnx_aa_backends.torch.modes import is_compiled, is_inference, is_plain_inference
from onnx_aa_backends.torch.onednn import is_whole_constant, packed_once, packing_context

_Examples = Callable[[torch.dtype], list[tuple[Any, ...]]]


def checked(
    definition: Function, tolerance: float, examples: _Examples, **keywords: Any
) -> Callable[[Function], Function]:
    """Have a form decline on a device where it fails, or differs on the examples' arguments."""

    def decorate(form: Function) -> Function:
        trial = (partial(form, **keywords), partial(definition, **keywords), examples, tolerance)

        def run(ctx: Context, x: Array, *args: Any, **kwargs: Any) -> Any:
            is_sound = _agrees(*trial, ctx.device, x.dtype)
            return form(ctx, x, *args, **kwargs) if is_sound else NotImplemented

        return run

    return decorate


@cache
def _agrees(
    form: Function, definition: Function, examples: _Examples, tolerance: float, *where: Any
) -> bool:
    (device, dtype), host = where, Context(get_backend("torch", "cpu").definitions, Limits())
    plainly = running(flags=None, latest=None, recording=None)
    with host.untraced(), plainly, torch.no_grad(), _private.without_autocast(), host.device:
        try:
            ctx = Context(get_backend("torch", device), Limits())
            for arguments in examples(dtype):
                moved = [x if x is None else note_constant(x.to(device)) for x in arguments]
                found = _private.tree_map_only(torch.Tensor, torch.Tensor.cpu, form(ctx, *moved))
                expected = definition(host, *arguments)
                scale = _private.tree_leaves(expected)[0].abs().max().item()
                torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * scale)
        except Exception:  # An older torch or GPU lacks the kernel, and says so in many ways.
            getLogger(__name__).info("%s declines %s on %s", form, dtype, device, exc_info=True)
            return False
    return True


def _noise(dtype: torch.dtype, *shape: int) -> Array:
    """Seeded numbers: a whole integer type's, or from -1 to 1."""
    numbers = torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return (2 * numbers - 1 if dtype.is_floating_point else (256 * numbers).int()).to(dtype)


def _attention_examples(dtype: torch.dtype) -> list[tuple[Any, ...]]:
    heads = [_noise(dtype, 2, 3, length, 32) for length in (5, 21)]
    return [(*heads, heads[1].flip(2), mask) for mask in (None, 4 * _noise(dtype, 2, 1, 5, 21))]


@checked(attention, 0.02, _attention_examples, scale=0.5, is_causal=False)
def attention_without_cudnn(
    ctx: Context, q: Array, k: Array, v: Array, mask: Array | None, **options: Any
) -> Array:
    """For halves, torch may prefer cuDNN, which builds a plan for each new length of a cache."""
    bias = None if mask is None else ctx.shared(_aligned, mask, q.dtype).expand(*q.shape[:3], -1)
    problem = cuda.SDPAParams(q, k, v, bias, 0.0, options["is_causal"], False)
    if not q.shape[3] % 8 and cuda.can_use_flash_attention(problem):
        return _private.flash_attention(q, k, v, **options)[0]
    if not cuda.can_use_efficient_attention(problem):
        return NotImplemented
    is_trained = any(x is not None and may_differentiate(x) for x in (q, k, v, bias))
    return _private.efficient_attention(q, k, v, bias, is_trained, **options)[0]


def _aligned(ctx: Context, mask: Array, dtype: torch.dtype) -> Array:
    """An additive mask whose rows start at multiples of 8 elements."""
    bias, keys = as_bias(ctx, mask, mask.new_empty(0, dtype=dtype)), mask.shape[-1]
    return functional.pad(bias.contiguous(), (0, 8 - keys % 8))[..., :keys]


def would_round_sums(x: Array, *others: Array | None) -> bool:
    """Whether cuBLAS may add up parts of a product as halves, and `float32_product` can serve."""
    if not x.is_cuda or x.element_size() != 2:
        return False
    name = "fp16" if x.dtype is torch.float16 else "bf16"
    # `out_dtype` has no gradient, and Inductor is known to take it from torch 2.11 on.
    serves = is_plain_inference([x, *others]) or (is_compiled() and torch.__version__ >= "2.11")
    return serves and getattr(cuda.matmul, f"allow_{name}_reduced_precision_reduction")


def _product_examples(dtype: torch.dtype) -> list[tuple[Any, ...]]:
    x, bias = _noise(dtype, 2, 3, 40), _noise(dtype, 8)
    return [(x, _noise(dtype, 40, 8), bias), (x, _noise(dtype, 2, 40, 8), None)]


@checked(linear, 0.02, _product_examples)
def float32_product(ctx: Context, a: Array, b: Array, bias: Array | None) -> Array:
    """`a @ b + bias` for halves. With a result of float32, the partial sums are that too."""
    if min(a.ndim, b.ndim) < 2 or 0 in (*a.shape, *b.shape):
        return NotImplemented
    if b.ndim == 2:
        batch, y = a.shape[:-2], torch.mm(a.flatten(0, -2), b, out_dtype=torch.float32)
    else:
        batch = ctx.xp.broadcast_arrays(a[..., 0, 0], b[..., 0, 0])[0].shape
        left, right = (x.expand(*batch, -1, -1).flatten(0, -3) for x in (a, b))
        y = torch.bmm(left, right, out_dtype=torch.float32)
    y = y.view(*batch, a.shape[-2], b.shape[-1])
    if bias is None or is_compiled():
        return (y if bias is None else y + bias).to(a.dtype)
    return torch.add(y, bias, out=a.new_empty(y.shape))


@checked(rms_norm, 0.01, lambda t: [(999 * _noise(t, 3, 40), _noise(t, 40))], axis=-1, epsilon=1e-5)
def _rms_norm(ctx: Context, x: Array, scale: Array | None, *, axis: int, epsilon: float) -> Array:
    shape = x.shape[axis:]
    is_fused = scale is None or (scale.shape, scale.dtype) == (shape, x.dtype)
    if not (is_fused and x.numel() and epsilon > SAFE_SUM) or is_compiled():
        return NotImplemented
    if x.dtype is not torch.float16 and not ctx.assume(torch.linalg.vector_norm(x), high=2.0**62):
        return NotImplemented
    return functional.rms_norm(x, list(shape), scale, epsilon)


_WHOLE = 1.5 * 2**23
"""float32 holds only whole numbers near this, so adding it rounds to even."""


@checked(dynamic_quantize, 0, lambda t: [(_noise(t, 9, 999) + 0.3,), (torch.arange(511).to(t),)])
def _dynamic_quantize(ctx: Context, x: Array) -> Any:
    if x.dtype is not torch.float32 or not x.numel() or is_compiled():
        return NotImplemented
    # 255 is a tensor because CUDA would multiply by the reciprocal of a number.
    numbers, ends = (255, _WHOLE, [-inf, 0], [0, inf]), x.new_empty(2)
    levels, whole, *limits = ctx.once(_WHOLE, lambda: [ctx.asarray(n, x.dtype) for n in numbers])
    low, high = torch.aminmax(x, out=(ends[0], ends[1]))
    ends.clamp_(*limits)  # The range includes 0.
    scale = (high - low) / levels
    if not ctx.assume(scale, SAFE_SUM):
        return NotImplemented
    first = torch.addcdiv(whole, low, scale)
    y = torch.addcdiv(whole, x, scale).sub_(first).clamp_(max=255)
    return y.to(torch.uint8), scale, (whole - first).to(torch.uint8)


def _byte_examples(dtype: torch.dtype) -> list[tuple[Any, ...]]:
    rest = _noise(torch.int8, 40, 24), torch.tensor(7, dtype=dtype), None
    floats = _noise(torch.float32, 24), _noise(torch.float32, 24)
    return [(_noise(dtype, 1, rows, 40), *rest, *floats) for rows in (1, 19)]


@checked(quantized_linear, 1e-6, _byte_examples)
def _quantized_linear(
    ctx: Context, a: Array, b: Array, zero: Array | None, b_zero: Array | None, *floats: Any
) -> Array:
    """cuBLAS multiplies int8, in more than 16 rows, at a depth and width that 8 divides."""
    (depth, width), (scale, bias) = b.shape, floats
    is_constant = all(x is None or is_whole_constant(x) for x in (b, b_zero))
    if depth % 8 or width % 8 or 0 in (*a.shape, width) or not is_constant:
        return NotImplemented
    if (packed := packed_once(_pack_bytes, b, b_zero)) is None:
        return NotImplemented
    rows = ctx.shared(_signed, a).reshape(-1, depth)
    count = rows.shape[0]
    rows = rows if count > 16 else functional.pad(rows, (0, 0, 0, 32 - count))
    sums = _private.int8_product(rows.contiguous(), packed[0].T)[:count]
    if zero is not None or a.dtype is torch.uint8:
        offset = ctx.shared(_signed, a.new_zeros(()) if zero is None else zero)
        sums = torch.addcmul(sums, offset, packed[1], value=-1)
    y = sums.view(*a.shape[:-1], width) * scale
    return y if bias is None else y + bias


def _signed(ctx: Context, x: Array) -> Array:
    return x.view(torch.int8) ^ -128 if x.dtype is torch.uint8 else x


def _pack_bytes(b: Array, zero_point: Array | None) -> tuple[Array, Array] | None:
    """The weight less its zero point as [out, in] int8, if that fits, and each output's sum."""
    weight = (b.int() if zero_point is None else b.int() - zero_point).T
    if not weight.equal(weight.clamp(-128, 127)):
        return None
    return weight.to(torch.int8).contiguous(), weight.sum(1, dtype=torch.int32)


def _block_examples(dtype: torch.dtype) -> list[tuple[Any, ...]]:
    x, codes, scales = _noise(dtype, 3, 192), _noise(torch.uint8, 16, 6, 16), _noise(dtype, 16, 6)
    return [(x, codes, scales, _noise(torch.uint8, 16, 3), _noise(dtype, 16))]


@checked(block_linear, 0.03, _block_examples, bits=4, may_round=True)
def _block_linear(ctx: Context, x: Array, *tables: Any, bits: int, may_round: bool) -> Array:
    """The kernel multiplies in bfloat16, and reads the whole weight for every 16 rows."""
    (*weights, bias), (width, blocks, length), depth = tables, tables[0].shape, x.shape[-1]
    is_regular = length in (16, 32, 64, 128) and depth == 2 * length * blocks and not width % 16
    if not (bits == 4 and may_round and is_regular and width and 0 < x.numel() <= 128 * depth):
        return NotImplemented
    if not all(w is None or is_whole_constant(w) for w in weights):
        return NotImplemented
    weight, steps = packed_once(_pack_4_bits, *weights)
    rows = x.reshape(-1, depth).bfloat16().contiguous()
    y = _private.cuda_int4_product(rows, weight, 2 * length, steps).view(*x.shape[:-1], width)
    return y.to(x.dtype) if bias is None else y + bias


def _pack_4_bits(codes: Array, scales: Array, zero_points: Array | None) -> tuple[Array, Array]:
    """torch wants a byte's first code in its high half, for `(code - 8) * scale + shift`."""
    swapped = (codes << 4 | codes >> 4).flatten(1).contiguous()
    tiles = next(count for count in (8, 4, 2) if not swapped.shape[1] % (8 * count))
    shifts = (8 - zero_points_of(packing_context(), zero_points, scales, 4)) * scales
    steps = torch.stack([scales.T, shifts.T], -1).bfloat16().contiguous()
    return _private.cuda_pack_int4(swapped, tiles), steps


_FOR_INFERENCE = {
    "rms_norm": _rms_norm,
    "dynamic_quantize": _dynamic_quantize,
    "quantized_linear": _quantized_linear,
    "block_linear": _block_linear,
}


def with_cuda_forms(overrides: Mapping[str, Function]) -> dict[str, Function]:
    """The overrides of all devices, which take what CUDA's own forms decline."""

    def in_inference(form: Function, ctx: Context, *args: Any, **kwargs: Any) -> Any:
        return form(ctx, *args, **kwargs) if is_inference(args) else NotImplemented

    return {**overrides} | {
        name: unless_declined(partial(in_inference, form), overrides[name])
        for name, form in _FOR_INFERENCE.items()
    }
