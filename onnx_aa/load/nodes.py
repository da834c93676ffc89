"""Small questions about nodes, which lowering and the rewrites both ask."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from onnx_aa.core.errors import Error, InvalidModelError
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.operator import Operator, qualified_name
from onnx_aa.kernels._kernel import FUSED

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
    return {n: a.value for n, a in node.attributes.items() if a.type == ir.AttributeType.GRAPH}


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
