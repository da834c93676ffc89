"""What a recorded graph needs before Inductor gets it: passes, options and decompositions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import log, prod
from operator import attrgetter, neg, sub
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from onnx_aa.core.symbols import is_at_least, is_symbol

aten = torch.ops.aten

OPTIONS = {
    "emulate_precision_casts": True,  # Otherwise a Cast to a half and back may round nothing.
    # The rewrites have fused what is safe. Inductor's patterns hand ReLU to oneDNN, which turns NaN
    # into 0, and fail on attention in halves.
    "pattern_matcher": False,
    "size_asserts": False,  # A packed weight has no strides.
    "assert_indirect_indexing": False,  # `prepare` clamps every index.
}
_INDEXED_ALONG_AXIS = {
    aten.index_select,
    aten.gather,
    aten.index_add,
    aten.index_copy,
    aten.index_fill,
    aten.index_reduce,
    aten.scatter,
    aten.scatter_add,
    aten.scatter_reduce,
}
"""These take a tensor, an axis and indices first."""
_LOOK_UPS = (aten.index.Tensor, aten.index_select.default, aten.gather.default)


def options_for(graph: Graph) -> dict[str, Any]:
    """Vector code does look-ups lane by lane. With AVX2, a forest is faster without it."""
    look_ups = sum(node.target in _LOOK_UPS for node in graph.nodes)
    is_forest = look_ups >= max(16, len(graph.nodes) / 8)
    is_scalar = is_forest and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return OPTIONS | {"cpp.simdlen": 1} if is_scalar else OPTIONS


def prepare(module: GraphModule) -> None:
    first_reads: dict[int, Node] = {}
    for node in list(module.graph.nodes):
        if node.op == "get_attr":  # Each read of a constant would be an argument of its own.
            first = first_reads.setdefault(id(attrgetter(node.target)(module)), node)
            node.replace_all_uses_with(first)
        elif node.target is aten.pow.Tensor_Tensor:
            _inline_exponent(module, node)
        elif node.op == "call_function":
            _clamp_indices(module.graph, node)
    module.graph.eliminate_dead_code()
    module.recompile()


def _inline_exponent(module: GraphModule, node: Node) -> None:
    """Inductor turns a power into products only if the exponent is a Python number."""
    x, operand = node.args
    if not (isinstance(x, Node) and isinstance(operand, Node) and operand.op == "get_attr"):
        return
    value, other = attrgetter(str(operand.target))(module), x.meta["val"]
    is_scalar = value.numel() == 1 and value.ndim <= other.ndim
    if is_scalar and value.dtype == other.dtype and value.dtype in (torch.float32, torch.float64):
        node.target = aten.pow.Tensor_Scalar
        node.update_arg(1, value.item())


def _clamp_indices(graph: Graph, node: Node) -> None:
    """Inductor's own bounds check throws from its worker threads, which aborts the process."""
    operation = getattr(node.target, "overloadpacket", None)
    if operation not in (*_INDEXED_ALONG_AXIS, aten.index, aten.index_put, aten.embedding):
        return
    arguments: tuple[Any, ...] = node.args
    sizes = arguments[0].meta["val"].shape or (1,)

    def clamped(indices: Node | None, axis: int, wraps: bool = False) -> Node | None:
        if indices is None or indices.meta["val"].dtype == torch.bool:
            return indices
        size = sizes[axis]

        def add(value: Any, function: Any, *operands: Any) -> Node:
            with graph.inserting_before(node):
                added = graph.call_function(function, operands)
            added.meta["val"] = value
            return added

        first, last = -size if wraps else 0, size - 1
        if is_symbol(size):
            length = add(size, aten.sym_size.int, arguments[0], axis % len(sizes))
            first, last = add(first, neg, length) if wraps else 0, add(last, sub, length, 1)
        return add(indices.meta["val"], aten.clamp.default, indices, first, last)

    if operation in _INDEXED_ALONG_AXIS:
        node.update_arg(2, clamped(arguments[2], arguments[1]))
    elif operation is aten.embedding:
        node.update_arg(1, clamped(arguments[1], 0))
    else:
        node.update_arg(1, [clamped(x, axis, wraps=True) for axis, x in enumerate(arguments[1])])


# What to record in place of operations that Inductor's code for a CPU gets wrong or slow. Each
# returns NotImplemented for the calls that it leaves alone.

_LARGE = 2.0**28
"""From here on, x² ± 1 rounds to x² even in float64."""
_WIDE = 128


def _remainder(a: Tensor, b: Tensor) -> Any:
    """Inductor takes `a - floor(a / b) * b`, which is far off once the quotient is large."""
    if not a.is_floating_point():
        return NotImplemented
    rest = torch.fmod(a, b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _expm1(x: Tensor) -> Tensor:
    """Inductor subtracts 1 from the exponential, which leaves nothing of a small argument."""
    return torch.tanh(x / 2) * (torch.exp(x) + 1)


def _atanh(x: Tensor) -> Tensor:
    """Likewise, Inductor's loses a small argument."""
    return (torch.log1p(x) - torch.log1p(-x)) / 2


def _acosh(x: Tensor) -> Tensor:
    """Inductor's overflows where the square of its argument does."""
    near = torch.log1p(x - 1 + torch.sqrt(x - 1) * torch.sqrt(x + 1))
    return torch.where(x > _LARGE, torch.log(x) + log(2), near)


def _bmm(a: Tensor, b: Tensor) -> Any:
    """For one row, Inductor's own loop goes down the columns, which is slow in a wide matrix."""
    if not (a.is_cpu and is_at_least(1, a.shape[1]) and is_at_least(b.stride(1), _WIDE)):
        return NotImplemented
    return torch.baddbmm(a.new_empty(a.shape[0], a.shape[1], b.shape[2]), a, b, beta=0)


def drifts(x: Tensor, axes: Sequence[int]) -> bool:
    """Whether adding term by term, in each lane of a vector, may lose over 2e-6 of a sum."""
    is_row = sorted(axis % x.ndim for axis in axes) == list(range(x.ndim - len(axes), x.ndim))
    most = 2**12 if is_row and x.stride(-1) == 1 else 2**8
    return not is_at_least(most, prod(x.shape[axis] for axis in axes))


def _in_float64(
    reduce: Callable[..., Tensor],
    x: Tensor,
    axes: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    """Inductor adds thousands of terms one after another."""
    is_single = x.dtype is torch.float32 and dtype in (None, torch.float32)
    if not (x.is_cpu and is_single and x.ndim and drifts(x, axes or range(x.ndim))):
        return NotImplemented
    return reduce(x.double(), axes, keepdim).float()


def _in_int32(reduce: Callable[..., Tensor], x: Tensor, *arguments: Any, **rest: Any) -> Any:
    """Over bytes, Inductor also takes in the lanes of a vector that it has not filled."""
    if x.dtype not in (torch.int8, torch.uint8):
        return NotImplemented
    y = reduce(x.to(torch.int32), *arguments, **rest)
    return y.to(x.dtype) if y.dtype is torch.int32 else y  # Indices are int64.


_EXTREMES = (aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.argmin)

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.remainder.Tensor: _remainder,
    aten.isnan.default: lambda x: x != x,  # Inductor's own tests one element at a time.
    aten.bmm.default: _bmm,
    aten.expm1.default: _expm1,
    aten.atanh.default: _atanh,
    aten.acosh.default: _acosh,
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), partial(_in_float64, torch.sum)),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), partial(_in_float64, torch.mean)),
    **{reduce.default: partial(_in_int32, reduce.default) for reduce in _EXTREMES},
}
