"""Where a layer's tensors came from, and how they go back into the model's proto."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import count
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from onnx_aa.api.training.layers.sites import STEPS, Tensor, is_alias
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

    One moves to an initializer of its own if it has changed while the file has it quantised, has
    another shape now, or differs from one with which the file has it merged, even one outside a
    cut. The proto may be that of an earlier save, in which it has moved already.
    """

    def __init__(
        self,
        proto: onnx.ModelProto,
        weights: Mapping[str, HostArray],
        read: Callable[[str], HostArray | None],
    ) -> None:
        self._read = read
        self.weights = dict(weights)
        """What to write, by key."""
        self.added: dict[str, onnx.TensorProto] = {}
        self._proto = proto
        self._initializers = {tensor.name: tensor for tensor in proto.graph.initializer}
        self._reads = _names_read(proto.graph)
        self._producers: dict[str, list[onnx.NodeProto]] = {}
        self._consumers: dict[str, list[onnx.NodeProto]] = {}
        for node in (node for graph in _graphs(proto.graph) for node in graph.node if node.output):
            self._producers.setdefault(node.output[0], []).append(node)
            for name in node.input:
                self._consumers.setdefault(name, []).append(node)
        self._names = {*self._reads, *self._initializers, *self._producers}
        self._keys: set[str] = set()
        self._inserted: dict[str, list[onnx.NodeProto]] = {}
        """The new nodes that go before the producer of a value."""

    def place(self, origins: Sequence[Origin], tensors: Mapping[str, HostArray]) -> None:
        for path in tensors.keys() - {origin.path for origin in origins}:
            if tensors[path].any():
                raise InvalidArgumentError(
                    f'the model has no place for "{path}". Make that layer with `bias=False`.'
                )
        for path in {origin.path for origin in origins} - tensors.keys():
            raise InvalidArgumentError(f'the model needs "{path}", which is gone. Put it back.')
        self._keys = {*self.weights, *(origin.key for origin in origins if origin.key)}
        self._names |= self._keys
        self._keep_for_others(origins)
        moved = [origin for origin in origins if not self._stays(origin, tensors[origin.path])]
        # A bias comes before its weight, whose node may be replaced.
        for origin in sorted(moved, key=lambda origin: -origin.position):
            self._move(origin, tensors[origin.path])
        for graph in _graphs(self._proto.graph) if self._inserted else ():
            for index, node in reversed(list(enumerate(graph.node))):
                for new in reversed(self._inserted.get(next(iter(node.output), ""), [])):
                    graph.node.insert(index, new)
        if any(origin.shape != tensors[origin.path].shape for origin in moved):
            self._clear_shapes()

    def remove_unread(self) -> None:
        """Drop what only the moved tensors' nodes read."""
        graph = self._proto.graph
        before = self._reads.keys() - {info.name for info in graph.input}
        while self.added and (dead := before - (read := _names_read(graph).keys())):
            before -= dead
            for index, node in reversed(list(enumerate(graph.node))):
                if not dead.isdisjoint(node.output) and read.isdisjoint(node.output):
                    del graph.node[index]
            for items in (graph.initializer, graph.value_info):
                for index in reversed([i for i, item in enumerate(items) if item.name in dead]):
                    del items[index]

    def _keep_for_others(self, origins: Sequence[Origin]) -> None:
        """Keep the stored value of a tensor that also stands for a parameter outside a cut."""
        readers: dict[str, set[tuple[str, str]]] = {}
        for origin in origins:
            if origin.key and origin.key not in self.weights and self._reader(origin):
                readers.setdefault(origin.key, set()).add(origin.reader)
        for key, own in readers.items():
            aliases = dict(self._final_readers(key, ""))
            others = {aliases[reader] for reader in aliases.keys() - own}
            if others and (stored := self._read(key)) is not None:
                is_tied = others <= {aliases.get(reader) for reader in own}
                if not is_tied or (stored == stored.flat[0]).all():
                    self.weights[key] = stored

    def _final_readers(self, name: str, alias: str) -> Iterator[tuple[tuple[str, str], str]]:
        """Return the nodes that compute with a value, each with its alias there, if any."""
        for node in self._consumers.get(name, ()):
            op_type, output = node.op_type, node.output[0]
            if op_type in STEPS:
                inner = output if is_alias(op_type, node.name, output) else alias
                yield from self._final_readers(output, inner)
            else:
                yield (op_type, output), alias

    def _stays(self, origin: Origin, array: HostArray) -> bool:
        if array.shape != origin.shape or self._moved_to(origin):
            return False
        if origin.key is None:
            return _digest(array) == origin.digest
        stored = (array.T if origin.is_stored_transposed else array).reshape(origin.stored_shape)
        first = self.weights.setdefault(origin.key, stored)
        return first is stored or np.array_equal(first, stored)

    def _reader(self, origin: Origin) -> tuple[onnx.NodeProto, int] | None:
        """Return the node that reads a tensor in this proto, and the position of that input."""
        op_type, output = origin.reader
        found = self._producers.get(output, [])
        if len(same := [node for node in found if node.op_type == op_type]) == 1:
            return same[0], origin.position
        if len(found) != 1 or not (origin.operands or op_type == "MatMulNBits"):
            return None
        # A quantised product has become a MatMul, and any bias an Add after it.
        if found[0].op_type == "Add" and origin.operands:
            found = self._producers.get(found[0].input[0], [])
        return (found[0], 1) if found and found[0].op_type in ("MatMul", "Add") else None

    def _moved_to(self, origin: Origin) -> onnx.TensorProto | None:
        """Return the initializer that an earlier save has given a tensor."""
        node, position = self._reader(origin) or (None, 0)
        if node is None or (origin.operands and node.op_type != "MatMul"):
            return None
        name = "".join(node.input[position : position + 1])
        is_key = f"/{origin.key}".endswith(f"/{name}") and origin.key  # It may have a scope.
        return None if is_key else self._initializers.get(name)

    def _move(self, origin: Origin, array: HostArray) -> None:
        if (reader := self._reader(origin)) is None:
            raise InvalidArgumentError(
                f'"{origin.path}" needs a new place in the model, which has no single '
                f'{origin.reader[0]} node that makes "{origin.reader[1]}". Give the model that the '
                "module was made from; if it has functions, inline them with `onnx.inliner` first."
            )
        if array.ndim == 1:  # Its one axis may have others of size 1 around it.
            axis = origin.read_shape.index(origin.shape[0])
            array = array.reshape(*origin.read_shape[:axis], -1, *origin.read_shape[axis + 1 :])
        array = array.T if origin.is_read_transposed else array
        (node, position), main, tensor = reader, self._proto.graph, self._moved_to(origin)
        if tensor is None or tensor.name in self._keys or self._reads[tensor.name] > 1:
            tensor = main.initializer.add(name=self._free_name(origin.path), data_type=origin.type)
        tensor.dims[:] = array.shape
        self.weights[tensor.name], self.added[tensor.name] = array, tensor
        info = helper.make_tensor_value_info(tensor.name, tensor.data_type, array.shape)
        if self._proto.ir_version < 4:
            declared = next((old for old in main.input if old.name == tensor.name), None)
            (declared or main.input.add()).CopyFrom(info)
        if origin.operands and node.op_type != "MatMul":
            self._make_float_product(node, origin.operands, tensor.name)
        else:
            node.input[position] = tensor.name

    def _make_float_product(
        self, node: onnx.NodeProto, operands: Sequence[str], weight: str
    ) -> None:
        x, y, biases = operands[0], node.output[0], list(filter(None, node.input[5:]))
        steps = []
        if len(operands) > 1:
            x = self._free_name(f"{x}/dequantized")
            steps.append(helper.make_node("DequantizeLinear", operands, [x]))
        product = self._free_name(f"{y}/product") if biases else y
        steps.append(helper.make_node("MatMul", [x, weight], [product], node.name))
        steps += [helper.make_node("Add", [product, bias], [y]) for bias in biases]
        node.CopyFrom(steps.pop())
        self._inserted[y] = steps

    def _free_name(self, wanted: str) -> str:
        names = (wanted + f"_{n}" * bool(n) for n in count())
        self._names.add(name := next(name for name in names if name not in self._names))
        return name

    def _clear_shapes(self) -> None:
        for graph in _graphs(self._proto.graph):
            del graph.value_info[:]
            for dim in (dim for info in graph.output for dim in info.type.tensor_type.shape.dim):
                dim.ClearField("dim_value")


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from _graphs(attribute.g)


def _names_read(root: onnx.GraphProto) -> Counter[str]:
    graphs = list(_graphs(root))
    inputs = (name for graph in graphs for node in graph.node for name in node.input if name)
    return Counter([*inputs, *(info.name for graph in graphs for info in graph.output)])
