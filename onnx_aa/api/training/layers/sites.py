"""The places where a graph calls a layer: their stored tensors, and their paths in the module."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from onnx_aa.core.errors import Error
from onnx_aa.core.value_types import FLOATS, HostArray
from onnx_aa.load.copying import copy_model
from onnx_aa.passes.survey import Survey

_RESHAPES = ("Reshape", "Unsqueeze", "Squeeze")
_COPY = re.compile(r"(onnx::[A-Za-z]+|val|const_fold_opt|permute|transpose)_+\d+|\d+|.+_transposed")
OWNED = re.compile(r"([\w.]+)\.(weight|bias|running_mean|running_var|[wb]_\d+)(_\w+)?")
"""A parameter of torch's or Paddle's, perhaps with what a quantiser has added to its name."""
STEPS = ("Identity", "Cast", "Transpose", "DequantizeLinear", *_RESHAPES)


@dataclass(frozen=True)
class Tensor:
    """A tensor of a layer. Each of its forms is the next one reshaped, or a matrix transposed."""

    array: HostArray
    """As the layer holds it."""
    reader: ir.Node
    index: int
    read_shape: tuple[int, ...]
    """As the node reads it."""
    key: str | None
    """None if the file has it quantised."""
    name: str
    """The exporter's name for it. Of two equal parameters it may store only one, as `key`."""
    alias: str = ""
    """That name, if it stands for another parameter than `key` does."""
    is_read_transposed: bool = False
    is_stored_transposed: bool = False
    operands: tuple[str, ...] = ()
    """For a quantised product: its other operand, with any scale and zero point."""

    @cached_property
    def is_uniform(self) -> bool:
        """Like a fresh bias or gain, which equals others without being tied to them."""
        return bool((self.array == self.array.flat[0]).all())

    @property
    def source(self) -> tuple[str | None, str]:
        """What the uses of one parameter have in common."""
        return self.key, self.alias if self.key else self.name

    @property
    def form(self) -> tuple[object, ...]:
        """The type in which the layer holds the stored tensor, and how it arranges the elements."""
        array = self.array
        is_transposed = self.is_stored_transposed and max(array.shape) < array.size
        return array.dtype, array.ndim, array.shape, is_transposed

    @property
    def is_tied_by_key(self) -> bool:
        """Whether all layers that read its source share it."""
        return self.key is not None and not self.is_uniform

    def is_copy(self) -> bool:
        """Return whether an exporter named it, as it does a parameter that it has transposed."""
        return is_copy(self.name if self.key is None else self.alias or self.key)

    def fingerprint(self) -> tuple[object, ...]:
        """Return a cheap summary, which equal tensors share whatever their strides."""
        array = self.array
        sample = array.flat[:: max(array.size // 61, 1)].tobytes()
        return array.shape, sample, int(array.view(f"u{array.itemsize}").sum(dtype=np.uint64))

    def transposed(self) -> Tensor:
        return replace(
            self,
            array=self.array.T,
            is_read_transposed=not self.is_read_transposed,
            is_stored_transposed=not self.is_stored_transposed,
        )

    def flat(self) -> Tensor:
        return replace(self, array=self.array.reshape(-1))


class Tensors:
    """What is known about the values of a model whose weights have become inputs."""

    def __init__(self, model: ir.Model, survey: Survey, weights: Mapping[str, HostArray]) -> None:
        self.model, self.survey = model, survey
        self._weights = {v: weights[str(v.name)] for v in model.graph.inputs if v.name in weights}

    def op(self, node: ir.Node | None) -> str:
        """The operator of a node that has its usual meaning. Else an empty name."""
        bound = None if node is None else self.survey.bound.get(node)
        is_usual = bound is not None and bound.call.operator.is_built_in
        return node.op_type if node is not None and is_usual else ""

    def producer(self, value: ir.Value | None, *ops: str) -> ir.Node | None:
        """A value's producer, behind any Identity, if that is one of these operators."""
        node = None if value is None else self.original(value).producer()
        return node if self.op(node) in ops else None

    def original(self, value: ir.Value) -> ir.Value:
        while self.op(node := value.producer()) == "Identity" and node and node.inputs[0]:
            value = node.inputs[0]
        return value

    def only_reader(self, value: ir.Value, *ops: str) -> tuple[ir.Node, int] | None:
        """The one use of a value, behind any Identity, if that is by one of these operators."""
        uses = list(value.uses())
        if len(uses) != 1 or value.is_graph_output() or uses[0].node.graph is not value.graph:
            return None
        node, index = uses[0]
        if self.op(node) == "Identity":
            return self.only_reader(node.outputs[0], *ops)
        return (node, index) if self.op(node) in ops else None

    def read(self, node: ir.Node, index: int) -> Tensor | None:
        """A node's input, if that is a stored weight: perhaps moved, converted or dequantised."""
        value = node.inputs[index] if index < len(node.inputs) else None
        if value is None or self.survey.types.get(value) not in FLOATS:
            return None
        if value in self._weights:
            stored, key = self._weights[value], str(value.name)
            return Tensor(stored, node, index, stored.shape, key, key)
        producer = value.producer()
        op = self.op(producer)
        if producer is None or op not in STEPS:
            return None
        inner = None if op == "DequantizeLinear" else self.read(producer, 0)
        if (inner is None and op != "DequantizeLinear") or (array := self.evaluate(value)) is None:
            return None
        if inner is None:
            name = str(producer.inputs[0] and producer.inputs[0].name)
            return Tensor(array, node, index, array.shape, None, name)
        swaps = op == "Transpose" and producer.attributes.get_ints("perm", (1, 0))[0] == 1
        is_vector = max(inner.array.shape, default=1) == array.size
        if (op == "Transpose" and array.ndim != 2) or (op in _RESHAPES and not is_vector):
            return None
        name = str(value.name) if op == "Identity" else inner.name
        alias = name if is_alias(op, producer.name, name) else inner.alias
        is_transposed = inner.is_stored_transposed != swaps
        return Tensor(array, node, index, array.shape, inner.key, name, alias, False, is_transposed)

    def evaluate(self, value: ir.Value | None, depth: int = 4) -> HostArray | None:
        """A value that a few nodes compute from stored tensors alone."""
        if value is None or value in self._weights:
            return None if value is None else self._weights[value]
        if (tensor := self.survey.constant(value)) is not None:
            return self.survey.constants.on_host(tensor)
        node = value.producer()
        if node is None or not depth or self.op(node) not in STEPS:
            return None
        return self.run(node, self.evaluate(node.inputs[0], depth - 1), depth - 1)

    def run(
        self, node: ir.Node, first: HostArray | None, depth: int = 4, zeroed: int = 0
    ) -> HostArray | None:
        """What a node makes of a first input, if its others are stored. One of those may be 0."""
        if first is None:
            return None
        bound = self.survey.bound[node]
        others = {value: self.evaluate(value, depth) for value in filter(None, node.inputs[1:])}
        if any(array is None for array in others.values()):
            return None
        inputs = [first, *(value and others[value] for value in node.inputs[1 : len(bound.roles)])]
        if 0 < zeroed < len(inputs):
            inputs[zeroed] = np.zeros_like(inputs[zeroed])
        try:
            return np.asarray(bound.run(*inputs)[0])
        except (Error, ValueError):  # The node stays, and a run reports it.
            return None

    def shape(self, value: ir.Value) -> ir.Shape | None:
        return self._shapes.get(value.name)

    def rank(self, value: ir.Value) -> int | None:
        return None if (shape := self.shape(value)) is None else len(shape)

    @cached_property
    def _shapes(self) -> dict[str | None, ir.Shape | None]:
        model = copy_model(self.model)
        for node in model.graph.all_nodes():
            # Inference loses a shape that goes through a value. This copy is never run.
            sizes = node.inputs[-1] if node.op_type == "Reshape" else None
            measure = None if sizes is None else sizes.producer()
            if measure is not None and measure.op_type == "Shape" and is_whole_shape(measure):
                node.op_type = "Identity"
                node.attributes.clear()
                node.replace_input_with(0, measure.inputs[0])
                node.resize_inputs(1)
        graph = ShapeInferencePass(check_type=False, strict_mode=False)(model).model.graph
        made = (value for node in graph.all_nodes() for value in node.outputs)
        return {value.name: value.shape for value in [*graph.inputs, *made]}


def is_alias(op_type: str, node_name: str | None, output: str) -> bool:
    """Return whether a node is the Identity by which torch names one of two equal parameters."""
    is_named = OWNED.fullmatch(output) or re.fullmatch(r"Identity_\d+", node_name or "")
    return op_type == "Identity" and bool(is_named)


def is_copy(name: str) -> bool:
    return bool(_COPY.fullmatch(name))


def is_whole_shape(measure: ir.Node) -> bool:
    return not measure.attributes.get_int("start") and "end" not in measure.attributes


@dataclass(eq=False)
class Site:
    kind: str
    """The name of the layer's class in `torch.nn`, whose names the next two use too."""
    arguments: dict[str, Any]
    tensors: dict[str, Tensor]
    node: ir.Node
    """The node whose name tells where the layer was."""
    x: ir.Value
    y: ir.Value
    call: str = "Layer"
    """The operator of `calls` that goes between `x` and `y`, with these attributes."""
    attributes: dict[str, Any] = field(default_factory=dict)
    bias_sum: tuple[ir.Node, int] | None = None
    """A later Add that the layer does itself, and the position of its other operand."""
    quantized_by: ir.Node | None = None
    """The DynamicQuantizeLinear whose results, dequantised, stand for `x`."""
    stays_in_eval: bool = False
    """The layer has a training mode, but was exported for inference."""

    @classmethod
    def at(cls, node: ir.Node, kind: str, tensors: dict[str, Tensor], **arguments: Any) -> Site:
        """For a node that makes its first output of its first input."""
        assert node.inputs[0] is not None
        return cls(kind, arguments, tensors, node, node.inputs[0], node.outputs[0])


def is_per_channel(shape: tuple[int, ...], channels: int, rank: int) -> bool:
    """Whether a tensor broadcasts along axis 1 of one of this rank."""
    return (1,) * (rank - len(shape)) + shape == (1, channels, *(1,) * (rank - 2))


Path: TypeAlias = tuple[str, ...]

_SCOPES = "pkg.torch.onnx.name_scopes"
_OF_TENSORFLOW = re.compile(r"(Stateful)?PartitionedCall(_\d+)?|Tensordot|batchnorm")
_ANONYMOUS = re.compile(r"(val|const_fold_opt)_+\d+|\d+")


def scope_of(node: ir.Node) -> Path:
    """The module that a node ran in, as far as the file tells."""
    if _SCOPES in node.metadata_props:
        *_, scope, operator = "", "", *re.findall(r"'([^']*)'", node.metadata_props[_SCOPES])
        # A layer into which a normalisation was folded has the scope of that.
        is_folded = "batch_norm" in operator and node.op_type != "BatchNormalization"
        return () if is_folded else _parts(scope)
    return _scope_in(node.name or "")


def _scope_in(name: str) -> Path:
    """As in "/encoder/layer/layer.0/dense/MatMul", or "net/dense/Cast/ReadVariableOp:0"."""
    *scopes, last = name.split("/")
    kept: list[str] = []
    for scope in scopes[:-1] if last.startswith("ReadVariableOp") else scopes:
        if kept and scope.startswith(f"{kept[-1]}."):  # An item repeats the name of its list.
            kept.pop()
        if not _OF_TENSORFLOW.fullmatch(scope):
            kept.append(scope)
    return _parts(".".join(kept))


def _parts(path: str) -> Path:
    return tuple(re.sub(r"\W", "_", part) for part in path.split(".") if part)


def paths_of(sites: Sequence[Site]) -> list[Path]:
    """Each site's module. It is empty where nothing names one, and sites may have the same."""
    scopes = [scope_of(site.node) for site in sites]
    named = [_agreeing_owner(site, scope) for site, scope in zip(sites, scopes, strict=True)]
    # A node's name lacks the modules that were never called, such as a ModuleDict.
    prefixes = {
        scope[0]: owner[: owner.index(scope[0])]
        for scope, owner in zip(scopes, named, strict=True)
        if scope and scope[0] in owner
    }
    return [
        owner or (scope and prefixes.get(scope[0], ()) + scope) or _unscoped(site)
        for site, scope, owner in zip(sites, scopes, named, strict=True)
    ]


def owners(site: Site) -> Iterator[Path]:
    """The surest first: a tied weight, or a merged bias of zeros, has another layer's name."""
    bias_first = reversed(site.tensors.values())
    for tensor in sorted(bias_first, key=lambda tensor: tensor.is_uniform):
        if match := OWNED.fullmatch(tensor.name):
            yield _parts(match[1])


def _agreeing_owner(site: Site, scope: Path) -> Path:
    """The module that the tensors are named after, if the node may have run in that."""
    is_exact = _SCOPES in site.node.metadata_props
    for owner in owners(site):
        rest = iter(owner)
        is_within = all(
            any(other in (part, *first_call((part,))) for other in rest) for part in scope
        )
        if owner[: len(scope)] == scope or (is_within and not is_exact):
            return owner
    return ()


def _unscoped(site: Site) -> Path:
    return next(filter(None, (_scope_in(tensor.name) for tensor in site.tensors.values())), ())


def first_call(path: Path) -> Path:
    """torch's first exporter names a module's later calls "dense_1", "dense_2" and so on."""
    return (*path[:-1], re.sub(r"_\d+$", "", path[-1])) if path else path


def weight_path(key: str, reader: ir.Node | None) -> Path:
    """For a weight that is in no layer. One that has lost its name goes to its node's module."""
    is_named = re.fullmatch(r"\w+(\.\w+)*", key) and not _ANONYMOUS.fullmatch(key)
    if is_named or reader is None:
        return _parts(key) or ("weight",)
    while reader.op_type == "Identity" and reader.outputs[0].consumers():
        reader = reader.outputs[0].consumers()[0]
    return (*scope_of(reader), f"{reader.op_type.lower()}_weight")


def distinct(
    layers: Sequence[tuple[Path, str]], weights: Sequence[Path], twins: Sequence[tuple[Path, str]]
) -> list[str]:
    """Return dotted paths for layers, which come with their kinds, then for weights and twins.

    A layer whose module holds anything else becomes a child of that, named after its kind. Twins
    are layers that equal an earlier one. They are named last, since stored keys hang on the others.
    """
    wanted = [*(path for path, _ in layers), *weights]
    counts = Counter(wanted)
    containers = {path[:end] for path in wanted for end in range(len(path))} | {()}
    taken = containers | {path for path in wanted if counts[path] == 1}
    numbers: dict[Path, Iterator[int]] = defaultdict(count)

    def free(path: Path) -> Path:
        numbered = ((*path[:-1], path[-1] + f"_{n}" * bool(n)) for n in numbers[path])
        taken.add(chosen := next(other for other in numbered if other not in taken))
        return chosen

    def keeps(path: Path) -> bool:
        return counts[path] == 1 and path not in containers

    containers |= {path for path, _ in layers if not keeps(path)}
    taken |= containers
    paths = [path if keeps(path) else free((*path, _snake_case(kind))) for path, kind in layers]
    paths += [path if keeps(path) else free(path) for path in weights]
    paths += [free((*p, _snake_case(kind)) if p in containers else p) for p, kind in twins]
    return [".".join(path) for path in paths]


def _snake_case(kind: str) -> str:
    return re.sub(r"(?<=.)([A-Z][a-z])", r"_\1", re.sub(r"\dd$", "", kind)).lower()
