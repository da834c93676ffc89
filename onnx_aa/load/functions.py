"""Counts what a model's functions expand to and, if that is within the limits, inlines them."""

from __future__ import annotations

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import onnx_ir as ir

from onnx_aa.core.errors import InvalidModelError, LimitError
from onnx_aa.core.limits import Limits
from onnx_aa.dispatch import registry
from onnx_aa.load import structure
from onnx_aa.load.copying import Functions, copy_model

_COUNTLESS = 10**18
"""Counting stops here, since a count can double with every function."""


class _Size(NamedTuple):
    nodes: int
    depth: int


def inline(model: ir.Model, kernels: registry.Kernels, limits: Limits) -> ir.Model:
    """The model without calls, but for those of functions that a user's kernel replaces."""
    functions = {
        identifier: function
        for identifier, function in model.functions.items()
        if not registry.is_replaced(function.domain, function.name, kernels)
    }
    sizes: dict[ir.OperatorIdentifier, _Size] = {}
    for identifier in _callees_first(functions):
        sizes[identifier] = _measure(functions[identifier].graph, sizes)
    size = _measure(model.graph, sizes)
    if size.nodes > limits.max_nodes:
        count = f"{'over ' * (size.nodes == _COUNTLESS)}{size.nodes:,}"
        raise LimitError(
            f"the model has {count} nodes once its functions are expanded, and the limit is "
            f"{limits.max_nodes:,}. If that is intended, pass `limits=aa.Limits(max_nodes=...)`."
        )
    if size.depth > limits.max_depth:
        raise structure.too_deep(limits)
    return copy_model(model, functions) if functions else model


def _callees_first(functions: Functions) -> list[ir.OperatorIdentifier]:
    def callees(function: ir.Function) -> list[ir.OperatorIdentifier]:
        nodes = (node for graph, _ in structure.graphs(function.graph) for node in graph)
        return [node.op_identifier() for node in nodes if node.op_identifier() in functions]

    calls = {identifier: callees(function) for identifier, function in functions.items()}
    try:
        return list(TopologicalSorter(calls).static_order())
    except CycleError as error:
        names = [name for _, name, _ in reversed(error.args[1])]
        raise InvalidModelError(
            f'the function "{names[0]}" is recursive, which ONNX forbids: '
            f"{structure.describe_cycle(names)}. Use a Loop to repeat work."
        ) from None


def _measure(root: ir.Graph, sizes: Mapping[ir.OperatorIdentifier, _Size]) -> _Size:
    count = deepest = 0
    for graph, depth in structure.graphs(root):
        deepest = max(deepest, depth)
        for node in graph:
            callee = sizes.get(node.op_identifier())
            # Even a call of an empty function is work to expand.
            count += max(callee.nodes, 1) if callee else 1
            if callee:
                deepest = max(deepest, depth + 1 + callee.depth)
    return _Size(min(count, _COUNTLESS), deepest)
