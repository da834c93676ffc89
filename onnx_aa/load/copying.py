"""Copies a model, inlines its functions, and gives each Gradient node a subgraph.

Tensors are shared. onnx_ir's own clone needs the nodes in order. Its inliner refuses a function
with other opsets than the model's, and takes quadratic time to name the values of many calls.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple, TypeAlias

import onnx_ir as ir
from onnx_ir import AttributeType

from onnx_aa.core.errors import InvalidModelError, LimitError
from onnx_aa.core.limits import Limits
from onnx_aa.core.memory import OWNER
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.registry import canonical_domain, newest_opset
from onnx_aa.load import nodes

Functions: TypeAlias = Mapping[ir.OperatorIdentifier, ir.Function]

_HEADER: tuple[str, ...] = ("ir_version", "model_version", "domain", "doc_string")
_HEADER += ("producer_name", "producer_version")
_GRADIENT = ("ai.onnx.preview.training", "Gradient", "")
_COUNTLESS = 10**18
"""Counting stops here, since a count can double with every function."""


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
    copy = ir.Model(graph, functions=kept, **{name: getattr(model, name) for name in _HEADER})
    copy.metadata_props.update(model.metadata_props)
    copy.meta[OWNER] = model.meta.get(OWNER)
    return copy


def _copy_part(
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
        self.opsets = nodes.canonical_opsets(model.opset_imports.items())
        for function in inlined.values():
            self.opsets = {**function.opset_imports, **self.opsets}
        self._taken = nodes.value_names(model.graph) if inlined else set()
        self._clashes: Counter[str] = Counter()

    def graph(self, graph: ir.Graph, scope: _Scope) -> ir.Graph:
        return ir.Graph(
            inputs=[self._own_value(value, scope) for value in graph.inputs],
            initializers=[self._own_value(value, scope) for value in graph.initializers.values()],
            nodes=list(self._nodes(graph, scope)),
            outputs=[self._own_value(value, scope) for value in graph.outputs],
            name=graph.name,
            doc_string=graph.doc_string,
            opset_imports=nodes.canonical_opsets(graph.opset_imports.items()),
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
        name = value.name
        copy = scope.copies[value] = ir.Value(
            name=self._free_name(scope.prefix + name) if scope.prefix and name else name,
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
    callees = {identifier: _callees(f.graph, functions) for identifier, f in functions.items()}
    problem = "the function {} is recursive, which ONNX forbids"
    for identifier in nodes.topological_order(callees, itemgetter(1), problem):
        sizes[identifier] = _measure(functions[identifier].graph, sizes)
    size = _measure(model.graph, sizes)
    if size.nodes > limits.max_nodes:
        count = f"{'over ' * (size.nodes == _COUNTLESS)}{size.nodes:,}"
        raise LimitError(
            f"the model has {count} nodes once its functions are expanded, and the limit is "
            f"{limits.max_nodes:,}. If that is intended, pass `limits=aa.Limits(max_nodes=...)`."
        )
    if size.depth > limits.max_depth:
        raise nodes.too_deep(limits)
    return copy_model(model, functions) if functions else model


def _callees(root: ir.Graph, functions: Functions) -> list[ir.OperatorIdentifier]:
    called = (node.op_identifier() for graph, _ in nodes.graphs(root) for node in graph)
    return [identifier for identifier in called if identifier in functions]


def _measure(root: ir.Graph, sizes: Mapping[ir.OperatorIdentifier, _Size]) -> _Size:
    count = deepest = 0
    for graph, depth in nodes.graphs(root):
        deepest = max(deepest, depth)
        for node in graph:
            callee = sizes.get(node.op_identifier())
            # Even a call of an empty function is work to expand.
            count += max(callee.nodes, 1) if callee else 1
            if callee:
                deepest = max(deepest, depth + 1 + callee.depth)
    return _Size(min(count, _COUNTLESS), deepest)


def attach_gradient_bodies(model: ir.Model, limits: Limits) -> None:
    """Give each Gradient node the part of the graph that it differentiates, as a subgraph."""
    sizes: dict[ir.Node, int] = {}
    for root in nodes.roots(model):
        for graph, _ in reversed(list(nodes.graphs(root))):
            for node in graph:
                _attach(model, limits, sizes, root, node)
    if sizes:
        nodes.sort_and_check(model)


def _attach(
    model: ir.Model, limits: Limits, sizes: dict[ir.Node, int], root: ir.Graph, node: ir.Node
) -> None:
    """`sizes` has the number of nodes in each body so far, and 0 for one that is begun."""
    graph = node.graph
    if graph is None or node.op_identifier() != _GRADIENT or "body" in node.attributes:
        return
    where = f'Gradient, node "{nodes.node_name(node)}"'
    if node in sizes:
        raise InvalidModelError(f'{where}: its "y" depends on its own results. Name another.')
    sizes[node] = 0
    *sources, y = _named_values(node, graph, root, where)
    live, part = {y}, []
    for other in reversed(graph):
        if other.op_type != "Constant" and live.intersection(other.outputs).difference(sources):
            _attach(model, limits, sizes, root, other)  # A gradient of a gradient.
            part.append(other)
            live.update(nodes.reads(other))
    body = _copy_part(model, sources, part[::-1], y, f"{nodes.node_name(node)}/")
    node.attributes["body"], sizes[node] = ir.AttrGraph("body", body), _measure(body, {}).nodes
    if sum(sizes.values()) > limits.max_nodes:
        raise LimitError(
            f"{where}: the model's gradients take more than {limits.max_nodes:,} nodes, which "
            "is the limit. If that is intended, pass `limits=aa.Limits(max_nodes=...)`."
        )


def _named_values(node: ir.Node, graph: ir.Graph, root: ir.Graph, where: str) -> list[ir.Value]:
    """Those of "xs" and "zs", and last that of "y"."""
    xs, zs = (node.attributes.get_strings(name, ()) for name in ("xs", "zs"))
    if not xs or len(xs) + len(zs) != len(node.inputs):
        raise InvalidModelError(
            f'{where}: it has {len(node.inputs)} inputs, but "xs" and "zs" name {[*xs, *zs]}. Give '
            'one input for each name, and at least one name in "xs".'
        )
    known = nodes.named_values(root) | {str(value.name): value for value in nodes.captures(graph)}
    known |= nodes.named_values(graph)
    names = [*xs, *zs, node.attributes.get_string("y", "")]
    for name in names:
        if name not in known:
            raise InvalidModelError(
                f'{where}: "xs", "zs" or "y" names "{name}", which is no value of its graph. '
                "Correct the name."
            )
    return [known[name] for name in names]
