"""Some nodes of a model with the contents of their values, even where we cannot run them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.api.session import Session
from onnx_aa.core import transfer
from onnx_aa.core.errors import Error
from onnx_aa.core.libraries import host
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import (
    NUMPY_DTYPES,
    UNKNOWN,
    Type,
    Value,
    declared_type,
    element_type,
)
from onnx_aa.load import nodes
from onnx_aa.research.comparison.excerpt import Excerpt


@dataclass
class Specimen:
    source: ir.Model
    limits: Limits
    contents: dict[ir.Value, Value]
    constants: set[ir.Value]
    """The weights, and what is computed from weights alone."""
    stuck: set[ir.Node] = field(default_factory=set)
    """The nodes that we could not run. Their results are made up, or missing."""

    def type_of(self, value: ir.Value) -> Type:
        declared = declared_type(value)
        is_known = element_type(declared) != UNKNOWN
        return declared if is_known else transfer.type_of(self.contents[value])

    def constant(self, value: ir.Value) -> object | None:
        return self.contents[value] if value in self.constants else None

    def run(self, part: Sequence[ir.Node]) -> None:
        """Compute what some nodes give, each by itself, so that none can stop the others."""
        start = lru_cache(partial(Session, backend=host(), optimize=False, limits=self.limits))
        for node in part:
            made = [value for value in node.outputs if value.name]
            for value in made:
                self.contents.pop(value, None)
            if (inputs := self.inputs_of([node])) is None:
                self.stuck.add(node)
                continue
            excerpt = Excerpt(self.source, self, [node], inputs, {})
            try:
                alone = excerpt.generic
                results = start(alone.serialized).run(None, alone.feeds(inputs))
            except Error:
                self.stuck.add(node)
                self.contents.update(_made_up(excerpt, made, self.limits))
                continue
            self.contents.update(zip(made, results, strict=True))
            if self.constants.issuperset(inputs):
                tensors = (v for v in made if isinstance(self.contents[v], np.ndarray))
                self.constants.update(tensors)

    def inputs_of(self, part: Sequence[ir.Node]) -> dict[ir.Value, Value] | None:
        """What some nodes read from outside. None if part of that is not to be had."""
        made = {value for node in part for value in node.outputs}
        read = [value for node in part for value in nodes.reads(node) if value not in made]
        is_whole = all(value in self.contents for value in read)
        return {value: self.contents[value] for value in read} if is_whole else None

    def as_model(self, part: Sequence[ir.Node]) -> tuple[onnx.ModelProto, dict[str, Value]] | None:
        """Some nodes as a model, with its feeds. It returns whatever none of them reads."""
        if not part or (inputs := self.inputs_of(part)) is None:
            return None
        read = {value for node in part for value in nodes.reads(node)}
        ends = [value for node in part for value in _ends(node, read)]
        known = {v: self.contents[v] for v in ends if v.producer() not in self.stuck}
        runnable = Excerpt(self.source, self, part, inputs, known).faithful()
        graph = runnable.model.graph
        declared = {info.name: info for info in graph.output if known}
        outputs = [declared.get(str(value.name)) or _without_sizes(value) for value in ends]
        del graph.output[:]
        graph.output.extend(outputs)
        return runnable.model, runnable.feeds(inputs)


def _ends(node: ir.Node, read: Collection[ir.Value]) -> list[ir.Value]:
    named = [value for value in node.outputs if value.name]
    wanted = [value for value in named if value.uses() or value.is_graph_output()] or named
    return [value for value in wanted if value not in read or value.is_graph_output()]


def _without_sizes(value: ir.Value) -> onnx.ValueInfoProto:
    info = ir.serde.serialize_value(value)
    for dimension in info.type.tensor_type.shape.dim:
        dimension.Clear()
    return info


def _made_up(
    excerpt: Excerpt, made: Sequence[ir.Value], limits: Limits
) -> Mapping[ir.Value, Value]:
    """Seeded tensors, as ONNX infers them, or else as declared, or else like the first input."""
    inferred: dict[str | None, ir.Value] = {}
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        outputs = onnx.shape_inference.infer_shapes(excerpt.faithful().model).graph.output
        inferred = {i.name: ir.serde.deserialize_value_info_proto(i, None) for i in outputs}
    like = next((x for x in excerpt.inputs.values() if isinstance(x, np.ndarray)), np.float32(0))
    contents = {}
    for value in made:
        hints = [inferred.get(value.name, value), value]
        types = (declared_type(hint) for hint in hints)
        type_ = next((t for t in types if t != UNKNOWN), transfer.type_of(np.asarray(like)))
        sizes = next((hint.shape for hint in hints if hint.shape is not None), like.shape)
        shape = [
            size if isinstance(size, int) and size >= 0 else dict(enumerate(like.shape)).get(i, 1)
            for i, size in enumerate(sizes)
        ]
        fits = np.prod(shape, dtype=float) * 8 <= limits.max_tensor_bytes
        if isinstance(type_, DataType) and type_ != DataType.STRING and fits:
            draws = np.random.default_rng(0).standard_normal(shape)
            numbers = draws if type_.is_floating_point() else draws > 0
            contents[value] = np.asarray(numbers).astype(NUMPY_DTYPES[type_])
    return contents
