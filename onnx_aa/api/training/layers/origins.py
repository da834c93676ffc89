"""Where a layer's tensors came from, and how they go back into the model's proto."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import count
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from onnx_aa.api.training.layers.sites import Tensor
from onnx_aa.core import transfer
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import HostArray, element_type


class Origin(NamedTuple):
    """One use of a layer's tensor. Pickles hold these as tuples, so fields may only be added."""

    path: str
    shape: tuple[int, ...]
    key: str | None
    stored_shape: tuple[int, ...]
    is_stored_transposed: bool
    reader: tuple[str, str]
    """The operator and first output of the node."""
    position: int
    type: int
    read_shape: tuple[int, ...]
    is_read_transposed: bool
    operands: tuple[str, ...]
    digest: str
    """Of a tensor that has no key, to tell whether it has changed."""


def origin_of(tensor: Tensor, weights: Mapping[str, HostArray]) -> Origin:
    """Without its path."""
    return Origin(
        "",
        tensor.array.shape,
        tensor.key,
        () if tensor.key is None else weights[tensor.key].shape,
        tensor.is_stored_transposed,
        (tensor.reader.op_type, str(tensor.reader.outputs[0].name)),
        tensor.index,
        int(element_type(transfer.type_of(tensor.array))),
        tensor.read_shape,
        tensor.is_read_transposed,
        tensor.operands,
        _digest(tensor.array) if tensor.key is None else "",
    )


def _digest(array: HostArray) -> str:
    return sha256(np.ascontiguousarray(array, np.float32).data).hexdigest()


class Writer:
    """Finds a place in a proto for each tensor. Most go where they came from.

    One gets a new initializer if it has changed while the file has it quantised, has another shape
    now, or differs from one with which the file has it merged.
    """

    def __init__(self, proto: onnx.ModelProto, weights: Mapping[str, HostArray]) -> None:
        self.weights = dict(weights)
        """What to write, by key."""
        self.added: dict[str, onnx.TensorProto] = {}
        self._proto = proto
        self._read_before = _names_read(proto.graph)
        self._names = {*self._read_before, *(tensor.name for tensor in proto.graph.initializer)}

    def place(self, origins: Sequence[Origin], tensors: Mapping[str, HostArray]) -> None:
        for path in tensors.keys() - {origin.path for origin in origins}:
            if tensors[path].any():
                raise InvalidArgumentError(
                    f'the model has no place for "{path}". Make that layer with `bias=False`.'
                )
        for path in {origin.path for origin in origins} - tensors.keys():
            raise InvalidArgumentError(f'the model needs "{path}", which is gone. Put it back.')
        moved = [origin for origin in origins if not self._stays(origin, tensors[origin.path])]
        # A bias comes before its weight, whose node may be replaced.
        for origin in sorted(moved, key=lambda origin: -origin.position):
            self._move(origin, tensors[origin.path])
        if any(origin.shape != tensors[origin.path].shape for origin in moved):
            self._forget_sizes()

    def remove_unread(self) -> None:
        """Drop what only the moved tensors' nodes read."""
        graph = self._proto.graph
        declared = {info.name for info in graph.input}
        while self.added and (dead := self._read_before - _names_read(graph) - declared):
            self._read_before -= dead
            read = _names_read(graph)
            for index, node in reversed(list(enumerate(graph.node))):
                if not dead.isdisjoint(node.output) and read.isdisjoint(node.output):
                    del graph.node[index]
            for items in (graph.initializer, graph.value_info):
                for index in reversed([i for i, item in enumerate(items) if item.name in dead]):
                    del items[index]

    def _stays(self, origin: Origin, array: HostArray) -> bool:
        if array.shape != origin.shape:
            return False
        if origin.key is None:
            return _digest(array) == origin.digest
        stored = (array.T if origin.is_stored_transposed else array).reshape(origin.stored_shape)
        first = self.weights.setdefault(origin.key, stored)
        return first is stored or np.array_equal(first, stored)

    def _move(self, origin: Origin, array: HostArray) -> None:
        graph, index = self._find(origin)
        node, name = graph.node[index], self._free_name(origin.path)
        if array.ndim == 1:  # Its one axis may have others of size 1 around it.
            axis = origin.read_shape.index(origin.shape[0])
            array = array.reshape(*origin.read_shape[:axis], -1, *origin.read_shape[axis + 1 :])
        self.weights[name] = array = array.T if origin.is_read_transposed else array
        main = self._proto.graph
        self.added[name] = main.initializer.add(name=name, data_type=origin.type, dims=array.shape)
        if self._proto.ir_version < 4:
            main.input.append(helper.make_tensor_value_info(name, origin.type, array.shape))
        if not origin.operands:
            node.input[origin.position] = name
            return
        replacements = self._float_product(node, origin.operands, name)
        del graph.node[index]
        for replacement in reversed(replacements):
            graph.node.insert(index, replacement)

    def _float_product(
        self, node: onnx.NodeProto, operands: Sequence[str], weight: str
    ) -> list[onnx.NodeProto]:
        x, y, biases = operands[0], node.output[0], list(filter(None, node.input[5:]))
        steps = []
        if len(operands) > 1:
            x = self._free_name(f"{x}/dequantized")
            steps.append(helper.make_node("DequantizeLinear", operands, [x]))
        product = self._free_name(f"{y}/product") if biases else y
        steps.append(helper.make_node("MatMul", [x, weight], [product], node.name))
        return [*steps, *(helper.make_node("Add", [product, bias], [y]) for bias in biases)]

    def _find(self, origin: Origin) -> tuple[onnx.GraphProto, int]:
        found = [
            (graph, index)
            for graph in _graphs(self._proto.graph)
            for index, node in enumerate(graph.node)
            if (node.op_type, *node.output[:1]) == origin.reader
        ]
        if len(found) != 1:
            raise InvalidArgumentError(
                f'"{origin.path}" needs a new place in the model, which has no single '
                f'{origin.reader[0]} node that makes "{origin.reader[1]}". Give the model that the '
                "module was made from; if it has functions, inline them with `onnx.inliner` first."
            )
        return found[0]

    def _free_name(self, wanted: str) -> str:
        names = (wanted + f"_{n}" * bool(n) for n in count())
        self._names.add(name := next(name for name in names if name not in self._names))
        return name

    def _forget_sizes(self) -> None:
        for graph in _graphs(self._proto.graph):
            del graph.value_info[:]
            for dim in (dim for info in graph.output for dim in info.type.tensor_type.shape.dim):
                dim.ClearField("dim_value")


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from _graphs(attribute.g)


def _names_read(root: onnx.GraphProto) -> set[str]:
    graphs = list(_graphs(root))
    inputs = {name for graph in graphs for node in graph.node for name in node.input if name}
    return inputs | {info.name for graph in graphs for info in graph.output}
