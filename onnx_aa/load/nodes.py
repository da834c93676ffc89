"""Walks over a model's graphs and nodes, describes them, and sorts them topologically."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple, TypeVar

import onnx_ir as ir
from onnx_ir import AttributeType

from onnx_aa.core.errors import Error, InvalidModelError, LimitError
from onnx_aa.core.limits import Limits
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.operator import Operator, qualified_name
from onnx_aa.kernels._kernel import FUSED

_T = TypeVar("_T")
_OPSETS = range(1, 2**31)
OWN_KERNEL = "kernel"
"""In a node's `meta`: what runs it in place of its operator's built-in kernel."""
UNMIXED = "unmixed"
"""In a node's `meta`: its float32 stands for a half, so `autocast` must leave it alone."""


class Fusion(NamedTuple):
    """What a node that a rewrite made stands for."""

    named_after: ir.Node
    spell_out: Callable[[], ir.Graph]
    """The user's nodes, as a graph that takes the inputs that the fused node is given."""


def fusion_of(node: ir.Node) -> Fusion | None:
    return node.meta.get(FUSED) if node.domain == FUSED else None


def canonical_opsets(imports: Iterable[tuple[str, int]]) -> dict[str, int]:
    """The opset of each domain. Of two imports of one domain, ONNX takes the higher."""
    return {registry.canonical_domain(d): v for d, v in sorted(imports, key=lambda pair: pair[1])}


def opset_of(node: ir.Node, opsets: Mapping[str, int]) -> int | None:
    """A node from a function has a `version` if the function imports another than the model."""
    return node.version or opsets.get(node.domain)


def operator_of(node: ir.Node, opsets: Mapping[str, int], kernels: registry.Kernels) -> Operator:
    opset = opset_of(node, opsets)
    kernels = {} if fusion_of(node) else kernels  # A user's "Conv" stands for any domain's.
    try:
        operator = registry.resolve(
            node.op_type, node.domain, opset or registry.newest_opset(node.domain), kernels
        )
        if opset is None and operator.schema is not None:
            raise InvalidModelError(
                f'the model imports no opset of "{node.domain or "ai.onnx"}", so the operator\'s '
                "version is unknown. Add one to its `opset_import`."
            )
    except Error as error:
        error.locate(describe(node, opsets))
        raise
    own, pair = node.meta.get(OWN_KERNEL), ("Div", "Atan")
    if own and own.op_type in pair and any(registry.is_replaced("", op, kernels) for op in pair):
        return operator  # In an atan2, these two have the right gradient only together.
    return replace(operator, kernel=own) if own and operator.is_built_in else operator


def node_name(node: ir.Node) -> str:
    """The node's name; one that has none goes by its first output."""
    return node.name or next((value.name for value in node.outputs if value.name), "")


def describe(node: ir.Node, opsets: Mapping[str, int]) -> str:
    """How messages name a node: `Reshape (opset 21), node "flatten"`."""
    if fusion := fusion_of(node):
        node = fusion.named_after
    version = opset_of(node, opsets)
    opset = "" if version is None else f" (opset {version})"
    return f'{qualified_name(node.domain, node.op_type)}{opset}, node "{node_name(node)}"'


def subgraphs(node: ir.Node) -> dict[str, ir.Graph]:
    return {n: a.value for n, a in node.attributes.items() if a.type == AttributeType.GRAPH}


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """The nodes at any depth, each after those whose results it reads."""
    for node in graph:
        for body in subgraphs(node).values():
            yield from all_nodes(body)
        yield node


def captures(graph: ir.Graph) -> list[ir.Value]:
    """The values of enclosing graphs that a subgraph reads, at any depth."""
    read = [*(value for node in graph for value in reads(node)), *graph.outputs]
    own = {*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)}
    return [value for value in dict.fromkeys(read) if value not in own]


def reads(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and whatever its subgraphs capture."""
    captured = (value for graph in subgraphs(node).values() for value in captures(graph))
    return [*(value for value in node.inputs if value is not None), *captured]


def wanted_outputs(node: ir.Node) -> int:
    """The number of outputs, less those at the end that are left out by an empty name."""
    return max((i + 1 for i, value in enumerate(node.outputs) if value.name), default=0)


def roots(model: ir.Model) -> list[ir.Graph]:
    """The main graph and the body of each function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def named_values(graph: ir.Graph) -> dict[str, ir.Value]:
    """The values that a graph defines, by name, without those of its subgraphs."""
    made = (value for node in graph for value in node.outputs)
    values = [*graph.outputs, *graph.inputs, *graph.initializers.values(), *made]
    return {value.name: value for value in values if value.name}


def value_names(root: ir.Graph) -> set[str]:
    """The names of the values at any depth."""
    return {name for graph, _ in graphs(root) for name in named_values(graph)}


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


def sort_and_check(model: ir.Model) -> None:
    for root in roots(model):
        opsets = {**model.opset_imports, **root.opset_imports}
        for graph, _ in graphs(root):
            for node in graph:
                _check_node(node, opsets, is_in_function=root is not model.graph)
        if early_reads(root):
            _sort(root)
            for reader, value in early_reads(root):
                where = describe(reader, opsets) if reader else "an output of the graph"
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
    except ValueError:  # onnx_ir does not say where the cycle is.
        for graph, _ in graphs(root):
            sources = {value: reads(node) for node in graph for value in node.outputs}
            problem = "the graph has a cycle, so no order of its nodes can run"
            topological_order(sources, lambda value: value.name, problem)
        raise


def topological_order(
    sources: Mapping[_T, Iterable[_T]], name_of: Callable[[_T], str | None], problem: str
) -> list[_T]:
    """Each item after its sources. A cycle is refused as `problem`, where {} is its first name."""
    try:
        return list(TopologicalSorter(sources).static_order())
    except CycleError as error:
        names = [f'"{name_of(item)}"' for item in error.args[1]]
    cycle = " -> ".join(names if len(names) <= 8 else [*names[:6], "...", names[-1]])
    raise InvalidModelError(f"{problem.format(names[0])}: {cycle}. Use a Loop to repeat work.")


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
        raise InvalidModelError(f"{describe(node, opsets)}: {problem}. Export it again.")
