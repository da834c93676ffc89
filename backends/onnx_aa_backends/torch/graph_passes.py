"""What a recorded graph needs before Inductor gets it."""

from __future__ import annotations

from math import prod
from operator import attrgetter, neg, sub
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from onnx_aa.core.symbols import is_symbol
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch._private import mkldnn

aten = torch.ops.aten

_WITH_NUMBER: dict[Any, Any] = {
    aten.add.Tensor: aten.add.Tensor,
    aten.sub.Tensor: aten.sub.Tensor,
    aten.mul.Tensor: aten.mul.Tensor,
    aten.div.Tensor: aten.div.Tensor,
    aten.pow.Tensor_Tensor: aten.pow.Tensor_Scalar,
}
"""For each operation on two tensors, its form whose second operand is a Python number."""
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


def prepare(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        if node.target in _WITH_NUMBER:
            _inline_scalar(module, node)
        elif node.op == "call_function":
            _clamp_indices(module.graph, node)
    module.graph.eliminate_dead_code()
    module.recompile()


def inductor_options(module: GraphModule) -> dict[str, Any]:
    return {
        "freezing": not any(map(_is_double_convolution, module.graph.nodes)),
        "joint_custom_post_pass": _keep_from_filters,
        "post_grad_custom_pre_pass": _multiply_in_onednn,
        "emulate_precision_casts": True,  # Otherwise a Cast to a half and back may round nothing.
    }


def _is_double_convolution(node: Node) -> bool:
    """Freezing would pack its weight for oneDNN, which has no float64."""
    return node.target is aten.convolution.default and node.meta["val"].dtype is torch.float64


def _inline_scalar(module: GraphModule, node: Node) -> None:
    """Inductor turns powers into products, and finds its patterns, only with Python numbers."""
    x, operand = node.args[:2]
    if not (isinstance(x, Node) and isinstance(operand, Node) and operand.op == "get_attr"):
        return
    value, other = attrgetter(str(operand.target))(module), x.meta["val"]
    is_scalar = value.numel() == 1 and value.ndim <= other.ndim
    if is_scalar and value.dtype == other.dtype and value.dtype in (torch.float32, torch.float64):
        node.target = _WITH_NUMBER[node.target]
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
        with graph.inserting_before(node):
            size = sizes[axis]
            first, last = -size if wraps else 0, size - 1
            if is_symbol(size):
                size = graph.call_function(aten.sym_size.int, (arguments[0], axis % len(sizes)))
                first = graph.call_function(neg, (size,)) if wraps else 0
                last = graph.call_function(sub, (size, 1))
            return graph.call_function(aten.clamp.default, (indices, first, last))

    if operation in _INDEXED_ALONG_AXIS:
        node.update_arg(2, clamped(arguments[2], arguments[1]))
    elif operation is aten.embedding:
        node.update_arg(1, clamped(arguments[1], 0))
    else:
        node.update_arg(1, [clamped(x, axis, wraps=True) for axis, x in enumerate(arguments[1])])


def _keep_from_filters(graph: Graph) -> None:
    """Stop freezing from folding a scale or shift into the convolution before it.

    It gives all such Python numbers the value of the last one, and scales a transposed
    convolution's filters along the wrong axis. Two negations hide the pattern and cost nothing.
    """
    for node in list(graph.nodes):
        if node.target not in _WITH_NUMBER or not isinstance(y := node.args[0], Node):
            continue
        if y.target is not aten.convolution.default:
            continue
        other, shape = node.args[1], y.meta["val"].shape
        if isinstance(other, Node) and other.meta["val"].shape == shape and prod(shape[2:]) > 1:
            continue  # A residual, which oneDNN adds well.
        with graph.inserting_before(node):
            for _ in range(2):
                negated = graph.call_function(aten.neg.default, (node.args[0],))
                negated.meta["val"] = torch.empty_like(y.meta["val"])
                node.update_arg(0, negated)


def _multiply_in_onednn(graph: Graph) -> None:
    """Freezing packs float32 weights for MKL, which is up to three times slower on AMD's CPUs."""
    module = graph.owning_module
    assert module is not None
    for node in list(graph.nodes):
        if not str(node.target).startswith("mkl._mkl_linear"):
            continue
        x, packed, weight, bias, rows = node.args
        with _private.without_dispatch_modes():
            dense = attrgetter(weight.target)(module).contiguous()
            setattr(module, packed.target, mkldnn._reorder_linear_weight(dense, rows))
        packed.meta["val"] = node.meta["val"].fake_mode.from_tensor(getattr(module, packed.target))
        node.target, node.args = mkldnn._linear_pointwise.default, (x, packed, bias, "none", [], "")
        if not weight.users:
            graph.erase_node(weight)
