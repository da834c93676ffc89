"""Puts a model's nodes in order, and refuses cycles, undefined values and malformed nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

import onnx_ir as ir
from onnx_ir import AttributeType

from onnx_aa.core.errors import InvalidModelError, LimitError
from onnx_aa.core.limits import Limits
from onnx_aa.load import nodes

_OPSETS = range(1, 2**31)


def roots(model: ir.Model) -> list[ir.Graph]:
    """The main graph and the body of each function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def graphs(root: ir.Graph) -> Iterator[tuple[ir.Graph, int]]:
    """A graph and its subgraphs, each with how deeply it is nested."""
    pending = [(root, 0)]
    while pending:
        graph, depth = pending.pop()
        yield graph, depth
        pending += [(body, depth + 1) for node in graph for body in bodies(node)]


def bodies(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == AttributeType.GRAPH and attribute.value is not None:
            yield attribute.value
        elif attribute.type == AttributeType.GRAPHS:
            yield from attribute.value or ()


def check_depth(model: ir.Model, limits: Limits) -> None:
    if any(depth > limits.max_depth for root in roots(model) for _, depth in graphs(root)):
        raise too_deep(limits)


def too_deep(limits: Limits) -> LimitError:
    return LimitError(
        f"its subgraphs and function calls nest more than {limits.max_depth:,} deep, which is the "
        "limit. If that is intended, pass `limits=aa.Limits(max_depth=...)`."
    )


def put_in_order(model: ir.Model) -> None:
    for root in roots(model):
        opsets = {**model.opset_imports, **root.opset_imports}
        for graph, _ in graphs(root):
            for node in graph:
                _check_node(node, opsets, is_in_function=root is not model.graph)
        if early_reads(root):
            _sort(root)
            for reader, value in early_reads(root):
                where = nodes.describe(reader, opsets) if reader else "an output of the graph"
                raise InvalidModelError(
                    f'{where}: it reads "{value.name}", which is undefined: it is no input or '
                    "weight, and no node makes it. Correct the name, or give it in `weights=`."
                )


def early_reads(root: ir.Graph) -> list[tuple[ir.Node | None, ir.Value]]:
    """Each read of a value that is not yet made, with its node, or None for a graph's output."""
    found: list[tuple[ir.Node | None, ir.Value]] = []
    made: set[ir.Value | None] = {None}

    def visit(graph: ir.Graph) -> None:
        made.update(graph.inputs, graph.initializers.values())
        for node in graph:
            if not made.issuperset(node.inputs):
                found.extend((node, v) for v in node.inputs if v is not None and v not in made)
            for body in bodies(node):
                visit(body)
            made.update(node.outputs)
        found.extend((None, value) for value in graph.outputs if value not in made)

    visit(root)
    return found


def _sort(root: ir.Graph) -> None:
    try:
        root.sort()
    except ValueError:
        for graph, _ in graphs(root):
            _refuse_cycle(graph)
        raise


def _refuse_cycle(graph: ir.Graph) -> None:
    sources = {value: nodes.reads(node) for node in graph for value in node.outputs}
    try:
        TopologicalSorter(sources).prepare()
    except CycleError as error:
        raise InvalidModelError(
            f"the graph has a cycle, so no order of its nodes can run: "
            f"{describe_cycle([value.name for value in error.args[1]])}. Use a Loop to repeat work."
        ) from None


def describe_cycle(names: list[str]) -> str:
    quoted = [f'"{name}"' for name in names]
    return " -> ".join(quoted if len(quoted) <= 8 else [*quoted[:6], "...", quoted[-1]])


def _check_node(node: ir.Node, opsets: Mapping[str, int], is_in_function: bool) -> None:
    problem = None
    # protobuf hands over a name that is not UTF-8 as bytes.
    if bytes in map(type, (node.op_type, node.domain, *node.attributes)):
        problem = "a name in it is not UTF-8"
    elif opsets.get(node.domain, 1) not in _OPSETS:
        problem = f"there is no opset {opsets[node.domain]}"
    for name, attribute in node.attributes.items():
        if attribute.is_ref() and not is_in_function:
            problem = f'its attribute "{name}" refers to that of a function, but it is in none'
        elif attribute.value is None and not attribute.is_ref():
            problem = f'its attribute "{name}" has no type or no value'
    if problem:
        raise InvalidModelError(f"{nodes.describe(node, opsets)}: {problem}. Export it again.")
