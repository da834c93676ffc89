"""Copies a model, writing out the calls of its functions on the way. Tensors are shared.

onnx_ir's own clone needs the nodes in order. Its inliner refuses a function with other opsets than
the model's, and takes quadratic time to name the values of many calls.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx_ir as ir
from onnx_ir import AttributeType

from onnx_aa.core.errors import InvalidModelError
from onnx_aa.core.memory import OWNER
from onnx_aa.dispatch.registry import canonical_domain, newest_opset
from onnx_aa.load import nodes, structure

Functions: TypeAlias = Mapping[ir.OperatorIdentifier, ir.Function]


def copy_model(model: ir.Model, inlined: Functions | None = None) -> ir.Model:
    inlined = inlined or {}
    copier = _Copier(model, inlined)
    graph = copier.graph(model.graph, _Scope())
    graph.opset_imports.update(copier.opsets)
    kept = [
        ir.Function(
            canonical_domain(function.domain),
            function.name,
            function.overload,
            graph=_Copier(model, {}).graph(function.graph, _Scope()),
            attributes=list(function.attributes.values()),
        )
        for identifier, function in model.functions.items()
        if identifier not in inlined
    ]
    copy = ir.Model(
        graph,
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        domain=model.domain,
        model_version=model.model_version,
        doc_string=model.doc_string,
        functions=kept,
        metadata_props=dict(model.metadata_props),
    )
    copy.meta[OWNER] = model.meta.get(OWNER)
    return copy


def copy_part(
    model: ir.Model,
    inputs: Sequence[ir.Value],
    part: Sequence[ir.Node],
    output: ir.Value,
    prefix: str,
) -> ir.Graph:
    """Some nodes as a subgraph, which captures whatever else they read."""
    view = ir.GraphView([], [], nodes=part, name=prefix)
    read = (value for node in part for value in nodes.reads(node))
    made = {value for node in part for value in node.outputs}
    scope = _Scope({value: value for value in [*read, output] if value not in made}, prefix)
    graph = _Copier(model, {}).graph(view, scope)  # type: ignore[arg-type]
    result = ir.Value(name=f"{prefix}result")
    graph.append(ir.Node("", "Identity", [scope.copies[output]], outputs=[result], name=""))
    graph.outputs.append(result)
    graph.inputs.extend(ir.Value(name=f"{prefix}input {i}") for i in range(len(inputs)))
    given = dict(zip((scope.copies.get(v, v) for v in inputs), graph.inputs, strict=True))
    for node in graph.all_nodes():
        for index, value in enumerate(node.inputs):
            if value is not None and value in given:
                node.replace_input_with(index, given[value])
    return graph


@dataclass(frozen=True)
class _Scope:
    """The main graph, or one call of a function, with all their subgraphs."""

    copies: dict[ir.Value, ir.Value | None] = field(default_factory=dict)
    prefix: str = ""
    arguments: Mapping[str, ir.Attr] | None = None
    """The attributes of the call."""
    opsets: Mapping[str, int] = field(default_factory=dict)
    """The function's own imports."""


class _Copier:
    def __init__(self, model: ir.Model, inlined: Functions) -> None:
        self._inlined = inlined
        self.opsets = _canonical(model.opset_imports)
        for function in inlined.values():
            self.opsets = {**function.opset_imports, **self.opsets}
        self._taken = _value_names(model.graph) if inlined else set()
        self._clashes: Counter[str] = Counter()

    def graph(self, graph: ir.Graph, scope: _Scope) -> ir.Graph:
        return ir.Graph(
            inputs=[self._own_value(value, scope) for value in graph.inputs],
            initializers=[self._own_value(value, scope) for value in graph.initializers.values()],
            nodes=list(self._nodes(graph, scope)),
            outputs=[self._own_value(value, scope) for value in graph.outputs],
            name=graph.name,
            doc_string=graph.doc_string,
            opset_imports=_canonical(graph.opset_imports),
            metadata_props=dict(graph.metadata_props),
        )

    def _nodes(self, graph: ir.Graph, scope: _Scope) -> Iterator[ir.Node]:
        for node in graph:
            if node.op_identifier() in self._inlined:
                yield from self._call(node, scope)
                continue
            opset = scope.opsets.get(node.domain)
            yield ir.Node(
                node.domain,
                node.op_type,
                [self._value(value, scope) for value in node.inputs],
                self._attributes(node, scope),
                overload=node.overload,
                outputs=[self._own_value(value, scope) for value in node.outputs],
                version=None if opset == self.opsets.get(node.domain) else opset,
                name=scope.prefix + node.name if node.name else "",
                doc_string=node.doc_string,
                metadata_props=dict(node.metadata_props),
            )

    def _call(self, node: ir.Node, scope: _Scope) -> Iterator[ir.Node]:
        function = self._inlined[node.op_identifier()]
        defaults = [a for a in function.attributes.values() if a.value is not None]
        arguments = {a.name: a for a in [*defaults, *self._attributes(node, scope)]}
        _check_call(node, function, arguments)
        copies: dict[ir.Value, ir.Value | None] = dict.fromkeys(function.inputs)
        copies.update(zip(copies, [self._value(v, scope) for v in node.inputs], strict=False))
        handed_on = []
        for inner, outer in zip(function.outputs, node.outputs, strict=False):
            if outer.name and inner in copies:  # It is an input, or another output too.
                handed_on.append((copies[inner], self._own_value(outer, scope)))
            elif outer.name:
                copies[inner] = self._own_value(outer, scope)
        prefix = f"{scope.prefix}{nodes.node_name(node) or node.op_type}/"
        yield from self._nodes(
            function.graph, _Scope(copies, prefix, arguments, function.opset_imports)
        )
        for source, target in handed_on:
            self.opsets.setdefault("", newest_opset(""))
            yield ir.Node("", "Identity", [source], outputs=[target], name="")

    def _attributes(self, node: ir.Node, scope: _Scope) -> list[ir.Attr]:
        attributes = []
        for name, attribute in node.attributes.items():
            kind, value = attribute.type, attribute.value
            if attribute.is_ref() and scope.arguments is not None:
                # An attribute that refers to one which the call leaves out is left out too.
                if (argument := scope.arguments.get(attribute.ref_attr_name or "")) is not None:
                    attributes.append(ir.Attr(name, argument.type, argument.value))
            elif kind == AttributeType.GRAPH and value is not None:
                attributes.append(ir.AttrGraph(name, self.graph(value, scope)))
            elif kind == AttributeType.GRAPHS and value is not None:
                attributes.append(ir.AttrGraphs(name, [self.graph(g, scope) for g in value]))
            else:
                attributes.append(attribute)
        return attributes

    def _value(self, value: ir.Value | None, scope: _Scope) -> ir.Value | None:
        """None is an input that is left out, here or by the function's caller."""
        if value is None or value in scope.copies:
            return None if value is None else scope.copies[value]
        copy = scope.copies[value] = ir.Value(
            name=self._free_name(scope.prefix + value.name)
            if scope.prefix and value.name
            else value.name,
            type=value.type and _copy_type(value.type),
            shape=None if value.shape is None else value.shape.copy(),
            doc_string=value.doc_string,
            const_value=value.const_value if value.is_initializer() else None,
            metadata_props=dict(value.metadata_props),
        )
        if value.is_graph_input() or value.is_graph_output():
            copy.meta.update(value.meta)
        return copy

    def _own_value(self, value: ir.Value, scope: _Scope) -> ir.Value:
        copy = self._value(value, scope)
        assert copy is not None, "only an input of a function can be left out"
        return copy

    def _free_name(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._clashes[wanted] += 1
            name = f"{wanted}_{self._clashes[wanted] + 1}"
        self._taken.add(name)
        return name


def _copy_type(type_: ir.TypeProtocol) -> ir.TypeProtocol:
    """Setting a value's dtype changes its type in place, so a copy must not share it."""
    if isinstance(type_, ir.SequenceType | ir.OptionalType):
        return type(type_)(_copy_type(type_.elem_type))
    return ir.TensorType(type_.dtype) if isinstance(type_, ir.TensorType) else type_


def _canonical(opsets: Mapping[str, int]) -> dict[str, int]:
    ascending = sorted(opsets, key=opsets.__getitem__)
    return {canonical_domain(domain): opsets[domain] for domain in ascending}


def _value_names(root: ir.Graph) -> set[str | None]:
    names: set[str | None] = set()
    for graph, _ in structure.graphs(root):
        names.update(graph.initializers, (value.name for value in graph.inputs))
        names.update(value.name for node in graph for value in node.outputs)
    return names


def _check_call(node: ir.Node, function: ir.Function, arguments: Mapping[str, ir.Attr]) -> None:
    where = f'function "{function.name}", node "{nodes.node_name(node)}"'
    if len(node.inputs) > len(function.inputs) or len(node.outputs) > len(function.outputs):
        raise InvalidModelError(
            f"{where}: the call has {len(node.inputs)} inputs and {len(node.outputs)} outputs, but "
            f"the function has {len(function.inputs)} and {len(function.outputs)}. Make them agree."
        )
    for name, argument in arguments.items():
        if argument.type in (AttributeType.GRAPH, AttributeType.GRAPHS):
            raise InvalidModelError(
                f'{where}: its attribute "{name}" is a graph, and onnx_aa passes no graph to a '
                "function. Write the graph into the function's body."
            )
