"""Names the tensors that a model stores, and makes the weights of the wanted part its inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import AttributeType

from onnx_aa import load
from onnx_aa.api.training.modes import STATISTICS, origin, trains
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.limits import Limits
from onnx_aa.core.memory import TensorOwner
from onnx_aa.core.value_types import FLOATS, HostArray, tensor_to_numpy, to_ir_type
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.operator import did_you_mean
from onnx_aa.dispatch.parameters import Role
from onnx_aa.dispatch.registry import canonical_domain
from onnx_aa.load import ModelSource, nodes
from onnx_aa.passes.float_uses import final_reads
from onnx_aa.passes.sizes import FloatSizes
from onnx_aa.passes.survey import Survey, survey_types

_MASK_RANGE = (-65504.0, 1e9)
"""A tensor that reaches these bounds, as a mask does, is not trained. Stored keys hang on them."""
_MAX_EPSILON = 1e-2
_REARRANGING = {"Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_REARRANGING |= {"Transpose", "Expand", "Tile", "Slice", "Split"}
_FOLDABLE = {"Concat", "Gather", "Neg", "Reciprocal", "Add", "Sub", "Mul", "Div"}
_COMPARING = {"Min", "Max", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_SETTINGS = {("Clip", 1), ("Clip", 2), ("Pad", 2), ("Dropout", 1)}
_SINGULAR_AT_ZERO = {("Sqrt", 0), ("Log", 0), ("Reciprocal", 0), ("Div", 1)}
_ADDING = {"Add", "Sub", "Sum", "Where"}
_STATES = {(op, index) for op in ("RNN", "GRU", "LSTM", "DynamicQuantizeLSTM") for index in (5, 6)}


@dataclass(frozen=True)
class Split:
    model: ir.Model
    """Its inputs are the user's, and then the weights."""
    parameters: dict[str, HostArray]
    statistics: dict[str, HostArray]
    constants: dict[str, HostArray]
    """Exponents, bounds and their like. Nothing trains them, but a checkpoint may give them."""

    def weights(self) -> dict[str, HostArray]:
        return self.parameters | self.statistics | self.constants


def split_weights(
    source: ModelSource,
    inputs: Names,
    outputs: Names,
    options: Mapping[str, Any],
    with_statistics: bool,
) -> Split:
    """`options` are those of `Session`. Statistics that never change may stay in the model."""
    kernels: registry.Kernels = options.get("kernels") or {}
    limits = options.get("limits") or Limits()
    given = load.read(source, limits, options.get("weights"))
    tensors = tensors_by_key(given)
    model = load.finish(given, source, kernels, limits)
    TensorOwner(model)
    graph = model.graph
    survey = survey_types(model, kernels, limits)
    cut(graph, inputs, outputs, survey)
    sizes = FloatSizes(graph, survey_types(model, kernels, limits) if inputs else survey)

    # The calls of a function all have the very tensor that the function stores.
    values: dict[int, list[ir.Value]] = {}
    for value in (v for body, _ in nodes.graphs(graph) for v in nodes.named_values(body).values()):
        if value.const_value is not None and is_used(value):
            values.setdefault(id(value.const_value), []).append(value)
    split, learns = Split(model, {}, {}, {}), partial(trains, opsets=model.opset_imports)
    taken = []
    for key, tensor in tensors.items():
        sharing = values.pop(id(tensor), [])
        if not sharing or not _is_weight(tensor, sharing, sizes):
            continue
        array = tensor_to_numpy(tensor)
        if not any(map(_is_statistic, sharing)):
            group = split.constants if _is_constant(array, sharing) else split.parameters
        elif with_statistics or any(_is_statistic(value, learns) for value in sharing):
            group = split.statistics
        else:
            continue
        group[key] = array
        taken.append((key, tensor, sharing))
    replaced = {value for *_, sharing in taken for value in sharing}
    fed = [_make_input(graph, *weight) for weight in taken]
    graph.inputs[:] = [*(value for value in graph.inputs if value not in replaced), *fed]
    remove_unused(graph)
    load.record_versions(graph)
    return split


def _is_weight(tensor: ir.TensorProtocol, values: Sequence[ir.Value], sizes: FloatSizes) -> bool:
    if tensor.dtype not in FLOATS or not len(tensor.shape) or not tensor.size:
        return False
    roles = {sizes.role(node, index) for value in values for node, index in value.uses()}
    if Role.HOST in roles or not sizes.values.isdisjoint(values):
        return False
    array, (low, high) = tensor_to_numpy(tensor), _MASK_RANGE
    with np.errstate(invalid="ignore"):
        is_extreme = float(array.min()) <= low or float(array.max()) >= high
    return not is_extreme or any(map(_is_statistic, values))


def _is_constant(array: HostArray, values: Sequence[ir.Value]) -> bool:
    """Return whether a tensor is an exponent, a bound, an epsilon or a zero initial state."""
    first = float(array.flat[0])
    is_uniform = bool((array == array.flat[0]).all())

    def is_its_bound(other: ir.Value) -> bool:
        if (tensor := origin(other).const_value) is None:
            return False
        is_one_number = np.unique(tensor_to_numpy(tensor)).size == 1
        return tensor.size < array.size or (is_one_number and not is_uniform)

    def is_setting(node: ir.Node, index: int) -> bool:
        if node.op_type in _COMPARING:  # Unless it is a weight that a stored number bounds.
            return not all(map(is_its_bound, _others(node, index)))
        if is_uniform and first == 0 and _is_state(node, index):
            return True
        return (node.op_type, index) in _SETTINGS

    def reads_past(passes: Callable[[ir.Node, int], bool]) -> list[tuple[ir.Node, int]]:
        return [read for value in values for read in final_reads(value, passes)]

    def guards_zero(term: ir.Node) -> bool:
        # A single number is hardly a bias, so it may be further from what it guards.
        between = ("Add", "Sum", "Mul", "Abs") if array.size == 1 else ()
        later = final_reads(term.outputs[0], lambda n, i: n.op_type in between or _passes_on(n, i))
        return any(_is_singular_at_zero(*read) for read in later)

    chosen = reads_past(lambda node, index: node.op_type == "Where" or _passes_on(node, index))
    if any((node.op_type, index) == ("Pow", 1) for node, index in chosen):
        return True
    if is_uniform and 0 < abs(first) <= _MAX_EPSILON:
        terms = reads_past(lambda n, i: n.op_type not in _ADDING and _passes_on(n, i))
        if any(node.op_type in _ADDING and guards_zero(node) for node, _ in terms):
            return True
    reads = reads_past(_passes_on)
    # Exporters store equal numbers once, so such a tensor may have other uses too.
    return bool(reads) and (any if is_uniform else all)(is_setting(*read) for read in reads)


def _is_singular_at_zero(node: ir.Node, index: int) -> bool:
    if node.op_type == "Pow" and index == 0 and node.inputs[1] is not None:
        exponent = origin(node.inputs[1]).const_value
        return exponent is None or bool((tensor_to_numpy(exponent) < 1).any())
    return (node.op_type, index) in _SINGULAR_AT_ZERO


def _passes_on(node: ir.Node, index: int) -> bool:
    """Return whether a node only rearranges an input, or combines it with stored tensors."""
    is_folded = node.op_type in _FOLDABLE and all(map(_is_stored, _others(node, index)))
    return is_folded or node.op_type in _REARRANGING


def _others(node: ir.Node, index: int) -> list[ir.Value]:
    return [value for at, value in enumerate(node.inputs) if value is not None and at != index]


def _is_stored(value: ir.Value) -> bool:
    return origin(value).const_value is not None


def _is_state(node: ir.Node, index: int) -> bool:
    if node.op_type == "Scan":
        return index < len(node.inputs) - node.attributes.get_int("num_scan_inputs", 0)
    return node.op_type == "Loop" or (node.op_type, index) in _STATES


def _is_statistic(value: ir.Value, counts: Callable[[ir.Node], bool] = lambda node: True) -> bool:
    return any(
        (node.op_type == "BatchNormalization" and index in STATISTICS and counts(node))
        or (node.op_type in ("Identity", "Cast") and _is_statistic(node.outputs[0], counts))
        for node, index in value.uses()
    )


def _make_input(
    graph: ir.Graph, key: str, tensor: ir.TensorProtocol, values: Sequence[ir.Value]
) -> ir.Value:
    """Return a new input, which takes over the uses of the values that hold a tensor."""
    fed = ir.Value(name=key, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()))
    for value in values:
        owner = value.graph
        assert isinstance(owner, ir.Graph)
        if value.is_graph_input() and owner is not graph:
            owner.inputs.remove(value)
        replacement = fed
        if value.is_graph_output() and (owner is not graph or value.name != key):
            # A subgraph cannot return a value of an enclosing graph as it is.
            replacement = ir.Value(name=f"{value.name}/output", type=value.type)
            copy = ir.Node("", "Identity", [fed], outputs=[replacement], name="")
            owner.insert_before(owner[0], copy) if len(owner) else owner.append(copy)
        value.replace_all_uses_with(replacement, replace_graph_outputs=True)
    return fed


Names = str | Sequence[str] | None


def cut(graph: ir.Graph, inputs: Names, outputs: Names, survey: Survey) -> None:
    """Change a graph in place. `survey` knows its types."""
    values = nodes.named_values(graph)
    if outputs is not None:
        graph.outputs[:] = _find(values, outputs, "outputs")
    given = [value for value in graph.inputs if not value.is_initializer()]
    if inputs is not None:
        chosen = [_as_input(graph, value, survey) for value in _find(values, inputs, "inputs")]
        graph.inputs[:] = chosen
    remove_unused(graph)
    missing = [v.name for v in given if not v.is_graph_input() and is_used(v)]
    if missing:
        raise InvalidArgumentError(
            f"inputs={inputs!r} are not enough: the outputs also depend on {missing}. Add those to "
            "`inputs`, or choose other `outputs`."
        )


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def remove_unused(graph: ir.Graph) -> None:
    for node in reversed(list(graph)):
        is_needed = any(map(is_used, node.outputs))
        for body in nodes.subgraphs(node).values():
            if not is_needed:
                body.outputs.clear()
            remove_unused(body)
        if not is_needed:
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not is_used(value) and not value.is_graph_input():
            del graph.initializers[name]


def _find(values: dict[str, ir.Value], names: str | Sequence[str], option: str) -> list[ir.Value]:
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in values:
            raise InvalidArgumentError(
                f'{option}= names "{name}", which is no value of the main graph.'
                f"{did_you_mean(str(name), list(values))} Name an input, weight or node output."
            )
    if len(set(names)) < len(names) or (option == "outputs" and not names):
        raise InvalidArgumentError(f"{option}={names!r}: name each value that you want, once.")
    return [values[name] for name in names]


def _as_input(graph: ir.Graph, value: ir.Value, survey: Survey) -> ir.Value:
    if value.producer() is None and not value.is_initializer():
        return value
    type_ = value.const_value.dtype if value.const_value else survey.types.get(value)
    # No shape: what exporters note about inner values is often only true of their example.
    fed = ir.Value(name=value.name, type=to_ir_type(type_))
    value.replace_all_uses_with(fed, replace_graph_outputs=True)
    value.name = f"{value.name} before the cut"
    return fed


T = TypeVar("T")
Stored: TypeAlias = tuple[str, str, T]
"""A scope, a name within it, and what is stored there. The main graph's scope is empty."""
Holder: TypeAlias = onnx.TensorProto | onnx.AttributeProto | tuple[onnx.GraphProto, str]
"""An initializer, an attribute, or a graph with the name of a sparse initializer."""


def tensors_by_key(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    """For a model that still has its functions. Lists of floats in Constants become tensors."""
    graph = model.graph
    entries = list(_stored_in(graph, "", model))
    for function in model.functions.values():
        scope = _function_scope(function)
        entries += _stored_in(function.graph, scope, model)
        defaults = (a for a in function.attributes.values() if a.type == AttributeType.TENSOR)
        entries += [(scope, a.name, a.value) for a in defaults if a.value is not None]
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    return _by_key(entries, {value.name for value in values})


def holders_by_key(model: onnx.ModelProto) -> dict[str, Holder]:
    """The same keys, in a proto."""
    graph = model.graph
    functions = {(canonical_domain(f.domain), f.name, f.overload) for f in model.functions}
    entries = list(_stored_in_proto(graph, "", functions))
    for function in model.functions:
        scope = _function_scope(function)
        entries += _stored_in_proto(function, scope, functions)
        entries += [(scope, a.name, a) for a in function.attribute_proto if _holds_tensor(a)]
    names = {*(info.name for info in graph.input), *(n for node in graph.node for n in node.output)}
    return _by_key(entries, names)


def _by_key(entries: Sequence[Stored[T]], main_names: Collection[str | None]) -> dict[str, T]:
    """A name gets its scope in front only if another scope has it too."""
    counts = Counter(name for _, name, _ in entries)

    def key(scope: str, name: str) -> str:
        return scope + name if counts[name] > 1 or name in main_names else name

    return {key(scope, name): stored for scope, name, stored in entries}


def _function_scope(function: Any) -> str:
    parts = (function.domain, function.name, function.overload)
    return "".join(f"{part}/" for part in parts if part)


def _stored_in(graph: ir.Graph, scope: str, model: ir.Model) -> Iterator[Stored[ir.TensorProtocol]]:
    yield from ((scope, n, v.const_value) for n, v in graph.initializers.items() if v.const_value)
    for node in graph:
        output = next((value.name for value in node.outputs if value.name), "")
        is_constant = node.op_identifier() == ("", "Constant", "")
        for name, attribute in list(node.attributes.items()):
            if attribute.value is None:
                continue
            if is_constant and attribute.type == AttributeType.FLOATS:
                del node.attributes[name]
                tensor = ir.Tensor(np.array(attribute.value, np.float32))
                node.attributes["value"] = attribute = ir.AttrTensor("value", tensor)
            if attribute.type == AttributeType.GRAPH:
                yield from _stored_in(attribute.value, f"{scope}{output}/{name}/", model)
            elif attribute.type == AttributeType.TENSOR and is_constant:
                yield scope, output, attribute.value
            elif attribute.type == AttributeType.TENSOR and node.op_identifier() in model.functions:
                yield scope, f"{output}/{name}", attribute.value


def _stored_in_proto(
    graph: onnx.GraphProto | onnx.FunctionProto,
    scope: str,
    functions: Collection[ir.OperatorIdentifier],
) -> Iterator[Stored[Holder]]:
    if isinstance(graph, onnx.GraphProto):
        yield from ((scope, tensor.name, tensor) for tensor in graph.initializer)
        sparse = (tensor.values.name for tensor in graph.sparse_initializer)
        yield from ((scope, name, (graph, name)) for name in sparse)
    for node in graph.node:
        output = next(filter(None, node.output), "")
        identifier = canonical_domain(node.domain), node.op_type, node.overload
        is_constant = identifier == ("", "Constant", "")
        for attribute in node.attribute:
            if attribute.HasField("g"):
                inner = f"{scope}{output}/{attribute.name}/"
                yield from _stored_in_proto(attribute.g, inner, functions)
            elif is_constant and (_holds_tensor(attribute) or attribute.floats):
                yield scope, output, attribute
            elif identifier in functions and _holds_tensor(attribute):
                yield scope, f"{output}/{attribute.name}", attribute


def _holds_tensor(attribute: onnx.AttributeProto) -> bool:
    return any(map(attribute.HasField, ("t", "sparse_tensor")))
