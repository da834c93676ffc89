"""`aa.ReferenceEvaluator`: the interface of onnx.reference, over a session."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto
from onnx.model_container import ModelContainer

from onnx_aa.api.reference.models import all_nodes, check_operators, to_model
from onnx_aa.api.reference.single_node import run_single_node
from onnx_aa.api.session import Session
from onnx_aa.core import transfer
from onnx_aa.core.errors import InvalidArgumentError, InvalidValueError
from onnx_aa.core.libraries import library_of
from onnx_aa.core.memory import LruCache
from onnx_aa.core.value_types import NUMPY_DTYPES, Value, element_type
from onnx_aa.dispatch.signature import freeze

_MAX_SESSIONS = 8
_NEWEST = defaultdict(lambda: 1, dict.fromkeys(["", "ai.onnx"], onnx.defs.onnx_opset_version()))
_NEWEST["ai.onnx.ml"] = onnx.defs.onnx_ml_opset_version()


class ReferenceEvaluator:
    """Stands in for `onnx.reference.ReferenceEvaluator`, and computes in its feeds' library.

    The nodes run as they are written. As there, a feed need not have its declared type or shape.

    Args:
        proto: A path, bytes or a ModelContainer; or a model, graph, function or node, as a proto
            or from onnx_ir.
        opsets: By domain, for a graph or a node. A node has the newest by default.
        functions: FunctionProtos, or evaluators of them, that the nodes may call.
        verbose: From 2 on, a run prints its nodes, and from 3 on their results.
        new_ops: `OpRun` classes, each of which runs the nodes of its name and `op_domain`.
        check_shape_annotations: Hold the values of the outermost graph to their declarations.
    """

    def __init__(
        self,
        proto: Any,
        opsets: Mapping[str, int] | None = None,
        functions: Sequence[FunctionProto | ReferenceEvaluator] | None = None,
        verbose: int = 0,
        new_ops: Sequence[Any] | None = None,
        check_shape_annotations: bool = False,
    ) -> None:
        self.verbose, self._checks = verbose, check_shape_annotations
        self._weights: dict[str, Any] = {}
        if not isinstance(proto, NodeProto | ModelProto | GraphProto | FunctionProto):
            opsets = opsets or (proto.opset_imports if isinstance(proto, ir.Graph) else None)
            proto, self._weights = _to_proto(proto)
        self.proto_ = proto
        if isinstance(proto, ModelProto | FunctionProto):
            if opsets is not None:
                raise ValueError("opsets must be None for a model or function, which has its own.")
            opsets = {opset.domain: opset.version for opset in proto.opset_import}
        elif isinstance(proto, NodeProto):
            opsets = opsets or {proto.domain: _NEWEST[proto.domain]}
        elif opsets is None:
            raise TypeError('a graph has no opsets. Give them, as in `opsets={"": 21}`.')
        self.opsets = dict(opsets)

        self._scope = proto.graph if isinstance(proto, ModelProto) else proto
        self._nodes = [proto] if isinstance(proto, NodeProto) else self._scope.node
        self._functions = list(proto.functions) if isinstance(proto, ModelProto) else []
        self._new_ops = {(op.op_domain, op.__name__): op for op in reversed(new_ops or ())}
        for function in functions or ():
            if isinstance(function, FunctionProto):
                self._functions.append(function)
            else:
                self._functions += [*getattr(function, "_functions", ()), function.proto_]
                self._new_ops = getattr(function, "_new_ops", {}) | self._new_ops
        check_operators(self._nodes, self.opsets, self._functions, self._new_ops)

    @property
    def input_names(self) -> list[str]:
        return [getattr(value, "name", value) for value in self._scope.input]

    @property
    def output_names(self) -> list[str]:
        return [getattr(value, "name", value) for value in self._scope.output]

    @property
    def input_types(self) -> list[TypeProto] | None:
        """None for a function or node, like `output_types`."""
        return [x.type for x in self._scope.input] if isinstance(self._scope, GraphProto) else None

    @property
    def output_types(self) -> list[TypeProto] | None:
        return [y.type for y in self._scope.output] if isinstance(self._scope, GraphProto) else None

    @property
    def has_linked_attribute(self) -> bool:
        """Whether a node, at any depth, refers to an attribute of a function."""
        return any(a.ref_attr_name for node in all_nodes(self._nodes) for a in node.attribute)

    def get_result_types(self, name: str, exc: bool = True) -> TypeProto | None:
        """A value's declared type. Without one, it raises, or with `exc=False` gives None."""
        if exc and name not in self._declared:
            raise RuntimeError(f'"{name}" has no declared type. Run shape inference first.')
        return self._declared.get(name)

    def __str__(self) -> str:
        inputs, outputs = ", ".join(self.input_names), ", ".join(self.output_names)
        return f"{type(self).__name__}({inputs}) -> {outputs}"

    def run(
        self,
        output_names: Sequence[str] | None,
        feed_inputs: Mapping[str, Value],
        attributes: Mapping[str, Any] | None = None,
        intermediate: bool = False,
        check_shape_annotations: bool | None = None,
    ) -> Any:
        """A list of the named values, or of the outputs. With `intermediate`, all values by name.

        `attributes` are those of a function. Feeds that no node reads are ignored.
        """
        names = self.output_names if output_names is None else list(output_names)
        checks = self._checks if check_shape_annotations is None else check_shape_annotations
        if not (intermediate or checks or self.verbose > 1):
            return self._compute(names, feed_inputs, attributes)

        if checks:  # A feed that breaks its declaration may also break a node.
            _check_annotations(feed_inputs, self._declared)
        weights = [x.name for x in getattr(self._scope, "initializer", ())]
        made = [name for node in self._nodes for name in node.output if name]
        wanted = [n for n in dict.fromkeys([*weights, *made, *names]) if n and n not in feed_inputs]
        results = {"": None, **feed_inputs}
        results.update(zip(wanted, self._compute(wanted, feed_inputs, attributes), strict=True))
        if self.verbose > 1:
            self._print(results, weights, feed_inputs)
        if checks:
            _check_annotations(results, self._declared)
        return results if intermediate else [results[name] for name in names]

    @cached_property
    def _declared(self) -> dict[str, TypeProto]:
        scope = self._scope
        ends = [*scope.input, *scope.output] if isinstance(scope, GraphProto) else []
        return {info.name: info.type for info in [*getattr(scope, "value_info", ()), *ends]}

    @cached_property
    def _sessions(self) -> LruCache[tuple[Session, set[str]]]:
        return LruCache(_MAX_SESSIONS)

    def _compute(
        self, names: list[str], feeds: Mapping[str, Value], attributes: Mapping[str, Any] | None
    ) -> list[Value]:
        try:
            if type(feeds) is not dict and not isinstance(feeds, Mapping):
                raise InvalidArgumentError(f"the feeds are a {type(feeds).__name__}. Give a dict.")
            found = None
            if len(self._nodes) == 1 and not (self._functions or self._new_ops or self._weights):
                found = run_single_node(self._nodes[0], self._scope, self.opsets, feeds, names)
            return found or self._run_session(names, feeds, attributes)
        except InvalidArgumentError as error:
            if type(error) is InvalidArgumentError:
                raise InvalidValueError(*error.args) from error  # Callers catch ValueError.
            raise

    def _run_session(
        self, names: list[str], feeds: Mapping[str, Value], attributes: Mapping[str, Any] | None
    ) -> list[Value]:
        """There is one for each set of feeds' names and of attributes."""
        is_none = {name: feed is None for name, feed in feeds.items()}
        key: Hashable = tuple(is_none.items()), freeze(attributes)
        if (known := self._sessions.find(key)) is None:
            parts = self._scope, self.opsets, self._functions, self._new_ops
            model, kernels = to_model(*parts, is_none, attributes or {}, type(self))
            weights = {name: x for name, x in self._weights.items() if name not in feeds}
            session = Session(model, weights=weights, optimize=False, kernels=kernels)
            known = self._sessions.put(key, (session, {x.name for x in model.graph.input}))
        session, inputs = known
        wanted = [name for name in names if name and name not in feeds]
        found = session.run(wanted, {name: feeds[name] for name in inputs}) if wanted else []
        results = {"": None, **feeds, **dict(zip(wanted, found, strict=True))}
        return [results[name] for name in names]

    def _print(self, results: Mapping[str, Value], weights: list[str], feeds: Any) -> None:
        def show(mark: str, names: Any) -> None:
            for name in filter(None, names) if self.verbose > 2 else ():
                print(f" +{mark} {name}: {_describe(results[name], self.verbose > 3)}")

        show("C", weights)
        show("I", feeds)
        for node in self._nodes:
            print(f"{node.op_type}({', '.join(node.input)}) -> {', '.join(node.output)}")
            show("", node.output)


def onnxscript_evaluator() -> Any:
    """For `onnxscript.evaluator.default_as`: runs scripts on the arrays of any library."""
    from onnx_aa.api.reference.script import Evaluator

    return Evaluator()


def _to_proto(source: Any) -> tuple[Any, dict[str, Any]]:
    """A proto, and the arrays of the weights that it only refers to."""
    if isinstance(source, str | os.PathLike):
        return onnx.load(source), {}
    if isinstance(source, bytes):
        return onnx.load_model_from_string(source), {}
    if isinstance(source, ModelContainer):
        external = (x for x in source.model_proto.graph.initializer if x.external_data)
        places = {x.name: e.value for x in external for e in x.external_data if e.key == "location"}
        return source.model_proto, {name: source[place] for name, place in places.items()}
    if not isinstance(source, ir.Model | ir.Graph | ir.Function | ir.Node):
        raise TypeError(
            f"a {type(source).__name__} is no model, graph, function or node. Give one."
        )
    graph = source.graph if isinstance(source, ir.Model) else source
    tensors = {name: x.const_value for name, x in getattr(graph, "initializers", {}).items()}
    return ir.to_proto(source), {
        name: x.numpy() for name, x in tensors.items() if isinstance(x, ir.ExternalTensor)
    }


def _check_annotations(results: Mapping[str, Value], declared: Mapping[str, TypeProto]) -> None:
    from onnx.reference.shape_annotation_checker import SymbolBindings, check_value_against_type

    bindings = SymbolBindings()
    for name, x in results.items():
        if library_of(x):
            dtype = NUMPY_DTYPES[element_type(transfer.type_of(x))]
            like = SimpleNamespace(shape=tuple(x.shape), dtype=dtype)
            check_value_against_type(declared.get(name), like, bindings, name)


def _describe(value: Value, shows_elements: bool) -> str:
    if isinstance(value, list):
        return ", ".join(_describe(item, shows_elements) for item in value)
    if not library_of(value):
        return str(value)
    x = np.asarray(transfer.to_numpy(value))
    if shows_elements:
        first = x.ravel()[:5].tolist()
        return f"{x.dtype}:{x.shape}:{','.join(map(str, first)) + '...' if x.size > 5 else first}"
    return f"{x.dtype}:{x.shape} " + (f"in [{x.min()}, {x.max()}]" if x.size else "(empty)")
