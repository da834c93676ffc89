"""Makes a model for a session from what an evaluator is given, and kernels from its `new_ops`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper

from onnx_aa.api.onnxruntime.values import moved_to
from onnx_aa.api.session import backend_of_feeds
from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.context import Context
from onnx_aa.core.errors import NoKernelError
from onnx_aa.core.libraries import library_of
from onnx_aa.core.value_types import NUMPY_DTYPES, Value
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.fallback import Fallbacks, check_gradients
from onnx_aa.dispatch.operator import expand_function_body
from onnx_aa.dispatch.signature import from_ir_attribute

NewOps: TypeAlias = Mapping[tuple[str, str], Any]
"""`OpRun` classes by domain and name."""
_OWN = "onnx_aa.new_ops"
"""The domain of the nodes that stand for those of `new_ops`."""


class _NotImplementedError(NoKernelError, NotImplementedError):
    """onnx.reference's callers catch the latter."""


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes at any depth. Each may be changed before its subgraphs are visited."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from all_nodes(attribute.g.node)


def check_operators(
    nodes: Iterable[NodeProto],
    opsets: Mapping[str, int],
    functions: Sequence[FunctionProto],
    new_ops: NewOps,
) -> None:
    """Raise for the first operator that nothing runs."""
    known = {*new_ops, *[(function.domain, function.name) for function in functions]}
    for node in all_nodes(nodes):
        if (node.domain, node.op_type) not in known:
            domain = registry.canonical_domain(node.domain)
            try:
                registry.resolve(
                    node.op_type, domain, opsets.get(domain) or registry.newest_opset(domain)
                )
            except NoKernelError as error:
                raise _NotImplementedError(str(error), error.op_type, error.domain) from None


def to_model(
    scope: GraphProto | FunctionProto | NodeProto,
    opsets: Mapping[str, int],
    functions: Sequence[FunctionProto],
    new_ops: NewOps,
    is_none: Mapping[str, bool],
    attributes: Mapping[str, Any],
    evaluator: type,
) -> tuple[ModelProto, registry.Kernels]:
    """A model without outputs, whose inputs are the feeds that it reads. `is_none` names them."""
    imports = [helper.make_opsetid(*item) for item in {**opsets, _OWN: 1}.items()]
    model = ModelProto(ir_version=onnx.IR_VERSION, opset_import=imports)
    model.functions.extend({(f.domain, f.name, f.overload): f for f in functions}.values())
    graph = model.graph
    graph.node.extend([scope] if isinstance(scope, NodeProto) else scope.node)
    declared = {}
    if isinstance(scope, GraphProto):
        graph.initializer.extend(x for x in scope.initializer if x.name not in is_none)
        sparse = scope.sparse_initializer
        graph.sparse_initializer.extend(x for x in sparse if x.values.name not in is_none)
        declared = {x.name: x for x in scope.input if not x.type.HasField("tensor_type")}
    defaults = {a.name: a for a in getattr(scope, "attribute_proto", ())}
    for node in all_nodes(graph.node):
        _link_attributes(node, attributes, defaults)
        # None stands for an omitted input, unless that is declared as an optional.
        node.input[:] = ["" if is_none.get(x) and x not in declared else x for x in node.input]

    kernels: dict[str, Callable[..., Value]] = {}
    for owner in (model, *model.functions) if new_ops else ():
        versions = {opset.domain: opset.version for opset in owner.opset_import}
        owner.opset_import.add(domain=_OWN, version=1)
        for node in all_nodes(graph.node if owner is model else owner.node):
            if (node.domain, node.op_type) in new_ops:
                name = f"{node.op_type}_{len(kernels)}"
                kernels[name] = _take_over(node, name, versions, functions, new_ops, evaluator)

    read = {name for node in all_nodes(graph.node) for name in node.input}
    read.update(x.name for n in all_nodes(graph.node) for a in n.attribute for x in a.g.output)
    read -= {"", *(name for node in graph.node for name in node.output)}
    graph.input.extend(declared.get(x, onnx.ValueInfoProto(name=x)) for x in is_none if x in read)
    return model, kernels


def _link_attributes(
    node: NodeProto, given: Mapping[str, Any], defaults: Mapping[str, onnx.AttributeProto]
) -> None:
    """Give values to the attributes that refer to a function's. One without any is left out."""
    for attribute in [a for a in node.attribute if a.ref_attr_name]:
        name, source = attribute.name, attribute.ref_attr_name
        if (value := given.get(source)) is not None:
            type_ = ir.AttributeType(attribute.type) if attribute.type else None
            attribute.CopyFrom(ir.to_proto(ir.convenience.convert_attribute(name, value, type_)))
        elif source in defaults:
            attribute.CopyFrom(defaults[source])
            attribute.name = name
        else:
            node.attribute.remove(attribute)


def _take_over(
    node: NodeProto,
    name: str,
    opsets: Mapping[str, int],
    functions: Sequence[FunctionProto],
    new_ops: NewOps,
    evaluator: type,
) -> Callable[..., Value]:
    """Make the node one that no schema describes, and return its kernel, which calls its class."""
    from onnx.reference.op_run import OpRun, OpRunExpand

    original, class_ = (
        NodeProto.FromString(node.SerializeToString()),
        new_ops[node.domain, node.op_type],
    )
    links = {a.ref_attr_name: a.type for a in node.attribute if a.ref_attr_name}
    captured = [x for a in node.attribute for x in OpRun.implicit_inputs(a.g) if x]
    node.domain, node.op_type = _OWN, name
    node.input.extend(captured)
    del node.attribute[:]
    node.attribute.extend(
        onnx.AttributeProto(name=n, ref_attr_name=n, type=t) for n, t in links.items()
    )
    parameters = {"opsets": opsets, "new_ops": new_ops, "verbose": 0, "log": lambda *_: None}
    parameters |= {"evaluator_cls": evaluator, "existing_functions": dict(enumerate(functions))}

    def expand(ctx: Context, *inputs: Any, **linked: Any) -> Value:
        inputs = _as_declared(ctx, inputs)
        operator = registry.resolve(original.op_type, original.domain, opsets[original.domain])
        own = {a.name: ir.serde.deserialize_attribute(a) for a in original.attribute}
        values = {
            n: linked.get(str(a.ref_attr_name)) if a.is_ref() else from_ir_attribute(a)
            for n, a in own.items()
        }
        types = [x if x is None else transfer.type_of(x) for x in inputs]
        given = {name: value for name, value in values.items() if value is not None}
        shapes = [getattr(x, "shape", None) for x in inputs]
        graph = expand_function_body(operator, types, given, len(original.output), shapes)
        feeds = {value.name: x for value, x in zip(graph.inputs, inputs, strict=True)}
        return tuple(evaluator(graph, new_ops=list(new_ops.values())).run(None, feeds))

    def run(ctx: Context, *inputs: Any, **linked: Any) -> Value:
        if not (backend := backend_of_feeds(inputs)).is_host:
            check_gradients(backend, inputs, reason)
            fallbacks.report([reason])
        inputs = _as_declared(ctx, transfer.to_numpy(list(inputs)))
        options: dict[str, Any] = {"linked_attributes": linked} if links else {}
        if instance.need_context():
            options["context"] = dict(zip([*original.input, *captured], inputs, strict=False))
        padded = [*inputs, *[None] * len(original.input)]
        return tuple(
            moved(backend, y) for y in instance.run(*padded[: len(original.input)], **options)
        )

    if issubclass(class_, OpRunExpand):
        return expand
    instance, fallbacks = class_(original, parameters), Fallbacks("warn")
    reason = f"{class_.__name__} of `new_ops` takes only NumPy arrays"
    return run


def _as_declared(ctx: Context, inputs: Sequence[Value]) -> tuple[Value, ...]:
    """A kernel's inputs in their own types. It gets halves and smaller types as wider ones."""

    def narrowed(x: Value, type_: ir.DataType) -> Value:
        if isinstance(x, np.ndarray | np.generic):
            return np.asarray(x, NUMPY_DTYPES[type_])
        return ctx.xp.astype(x, ctx.dtype(type_), copy=False) if library_of(x) else x

    return tuple(map(narrowed, inputs, ctx.input_types))


def moved(backend: Backend, x: Value) -> Value:
    """A NumPy array, or a list of them, as a user of the backend's library would have it."""
    if isinstance(x, list):
        return [moved(backend, item) for item in x]
    return moved_to(backend, x) if isinstance(x, np.ndarray) else x
