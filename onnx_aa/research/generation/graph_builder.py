"""A random graph under construction.

It has no rules for shapes. Each node is run as it is added, at several sizes of the free
dimensions, and a block with a node that fails at any of them is taken back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_aa.api.session import Session
from onnx_aa.core.errors import Error
from onnx_aa.core.libraries import host
from onnx_aa.core.value_types import HostArray

Dimension: TypeAlias = int | str

_SIZES = ({"N": 3, "L": 5}, {"N": 1, "L": 1}, {"N": 7, "L": 11})
_LARGEST, _MOST_ELEMENTS = 1000, 200_000
ROWS = 4
"""Integer inputs are below this, so that they can index a table."""


class UnfitError(Exception):
    """A block does not fit the values that it has picked, or the opset."""


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    contents: Sequence[HostArray]
    """For each of `_SIZES`."""

    @property
    def shape(self) -> list[int | None]:
        """None for a size that depends on a free dimension."""
        sizes = zip(*(x.shape for x in self.contents), strict=True)
        return [each[0] if len(set(each)) == 1 else None for each in sizes]

    @property
    def rank(self) -> int:
        return self.contents[0].ndim

    def size(self, axis: int) -> int:
        """The size of an axis, which must be fixed."""
        if not -self.rank <= axis < self.rank or (size := self.shape[axis]) is None:
            raise UnfitError
        return size

    def info(self, shape: Sequence[Dimension | None] | None = None) -> onnx.ValueInfoProto:
        type_ = helper.np_dtype_to_tensor_dtype(self.contents[0].dtype)
        return helper.make_tensor_value_info(self.name, type_, shape or self.shape)


def draw_feed(rng: np.random.RandomState, dtype: Any, shape: Sequence[int]) -> HostArray:
    if np.dtype(dtype).kind == "f":
        return np.asarray(rng.standard_normal(shape), dtype)
    return np.asarray(rng.randint(2 if dtype == np.bool_ else ROWS, size=shape), dtype)


class Builder:
    def __init__(self, rng: np.random.RandomState, opset: int) -> None:
        self.rng, self.opset = rng, opset
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.results: list[Tensor] = []
        """What the nodes give."""
        self.floats: list[Tensor] = []
        """What a block may start from: any float that depends on an input."""
        self.is_near_miss = False
        self._known: dict[str, Tensor] = {}

    def chance(self, probability: float = 0.5) -> bool:
        return bool(self.rng.random_sample() < probability)

    def pick(self, *options: Any) -> Any:
        if not options:
            raise UnfitError
        return options[self.rng.randint(len(options))]

    def some(self, names: str) -> str:
        return str(self.pick(*names.split()))

    def near(self, usual: Any, *others: Any) -> Any:
        """What a pattern has here or, in a near miss, perhaps something else."""
        return self.pick(*others) if self.is_near_miss and self.chance(0.4) else usual

    def width(self) -> int:
        return int(self.pick(1, 2, 3, 4, 4, 5, 8, 8, 16, 17, 32))

    def axis(self, x: Tensor) -> int:
        return int(self.pick(*range(-x.rank, x.rank)))

    def earlier(self, *ranks: int) -> Tensor:
        """A float of one of these ranks, or of any. Mostly it is the latest."""
        fitting = [x for x in self.floats if x.rank in ranks or not ranks]
        return fitting[int(self.pick(*range(len(fitting))[-1 if self.chance(0.65) else 0 :]))]

    def like(self, x: Tensor) -> Tensor:
        """An earlier value of the shape of `x`, or a constant that broadcasts to it."""
        shapes = [each.shape for each in x.contents]
        twins = [y for y in self.floats if [each.shape for each in y.contents] == shapes]
        if twins and self.chance():
            return twins[self.rng.randint(len(twins))]
        kept = x.shape[self.rng.randint(x.rank + 1) :]
        return self.weight(*(size if size and self.chance(0.7) else 1 for size in kept))

    def input(self, shape: Sequence[Dimension], dtype: Any = np.float32) -> Tensor:
        shapes = [[sizes[d] if isinstance(d, str) else d for d in shape] for sizes in _SIZES]
        x = self._new("x", [draw_feed(self.rng, dtype, each) for each in shapes])
        self.inputs.append(x.info(shape))
        return x

    def weight(self, *shape: int, terms: int = 1) -> Tensor:
        """A constant, or sometimes a feed. A sum of `terms` products with it stays near 1."""
        if terms <= 8 and self.chance(0.08):
            return self.input(shape)
        return self.constant(self.rng.standard_normal(shape) / terms**0.5)

    def constant(self, value: Any) -> Tensor:
        x = np.asarray(value)
        x = x.astype(np.float32) if x.dtype == np.float64 else x
        for weight in self.weights if self.chance() else ():
            twin = self._known[weight.name]
            if twin.contents[0].dtype == x.dtype and np.array_equal(twin.contents[0], x):
                return twin
        result = self._new("c", [x] * len(_SIZES))
        proto = numpy_helper.from_array(x, result.name)
        if self.chance(0.1):
            self.nodes.append(helper.make_node("Constant", [], [result.name], value=proto))
        else:
            self.weights.append(proto)
        return result

    def __call__(self, op: str, *inputs: Any, **arguments: Any) -> Tensor:
        return self.many(1, op, *inputs, **arguments)[0]

    def many(self, count: int, op: str, *inputs: Any, **arguments: Any) -> list[Tensor]:
        """Add a node. An argument by name is an input or an attribute, as the opset has it."""
        if not onnx.defs.has(op, self.opset):
            raise UnfitError
        formals = [formal.name for formal in onnx.defs.get_schema(op, self.opset).inputs]
        given = dict(enumerate(inputs))
        given |= {i: arguments.pop(name) for i, name in enumerate(formals) if name in arguments}
        read = {i: self._tensor(x).name for i, x in given.items() if x is not None}
        names = [read.get(i, "") for i in range(max(read) + 1)]
        made = [f"v{len(self._known) + i}" for i in range(count)]
        node = helper.make_node(op, names, made, f"{op}_{len(self._known)}", **arguments)
        results = [self._new("v", contents) for contents in self._run(node)]
        self.nodes.append(node)
        self.results += results
        is_live = any(not name.startswith("c") for name in _reads(node) & self._known.keys())
        for x in results if is_live else ():
            if x.contents[0].dtype == np.float32 and max(map(_largest, x.contents)) < _LARGEST:
                self.floats.append(x)
        return results

    def subgraph(
        self, inputs: Sequence[Sequence[HostArray]], body: Callable[..., Sequence[Tensor]]
    ) -> onnx.GraphProto:
        """A graph whose inputs have these contents, and which may capture any value."""
        formals = [self._new("v", contents) for contents in inputs]
        start = len(self.nodes), len(self.results), len(self.floats)
        outputs = [self("Identity", y) if y in formals else y for y in body(*formals)]
        nodes = self.nodes[start[0] :]
        del self.nodes[start[0] :], self.results[start[1] :], self.floats[start[2] :]
        takes, gives = ([x.info() for x in values] for values in (formals, outputs))
        return helper.make_graph(nodes, f"body{len(self._known)}", takes, gives)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Take back what is added inside, if it does not fit."""
        lists: list[list[Any]] = [self.nodes, self.inputs, self.weights, self.results, self.floats]
        lengths = list(map(len, lists))
        try:
            yield
        except (UnfitError, Error):
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]

    def model(self, name: str, extra_outputs: Sequence[Tensor]) -> onnx.ModelProto:
        """Its outputs are also all results that no node reads."""
        read = set().union(*map(_reads, self.nodes))
        outputs = [y.info() for y in self.results if y.name not in read or y in extra_outputs]
        inputs = [x for x in self.inputs if x.name in read]
        weights = [weight for weight in self.weights if weight.name in read]
        return self._model(helper.make_graph(self.nodes, name, inputs, outputs, weights))

    def _model(self, graph: onnx.GraphProto) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="onnx_aa")

    def _tensor(self, x: Any) -> Tensor:
        return x if isinstance(x, Tensor) else self.constant(x)

    def _new(self, prefix: str, contents: Sequence[HostArray]) -> Tensor:
        name = f"{prefix}{len(self._known)}"
        return self._known.setdefault(name, Tensor(name, contents))

    def _run(self, node: onnx.NodeProto) -> list[Sequence[HostArray]]:
        read = [self._known[name] for name in sorted(_reads(node))]
        outputs = list(map(helper.make_empty_tensor_value_info, node.output))
        graph = helper.make_graph([node], "node", [x.info() for x in read], outputs)
        session = Session(self._model(graph), host().definitions, optimize=False)
        runs = [
            session.run(None, {x.name: x.contents[i] for x in read}) for i in range(len(_SIZES))
        ]
        results: list[Sequence[HostArray]] = list(zip(*runs, strict=True))
        for contents in results:
            is_sound = all(0 < x.size < _MOST_ELEMENTS and not np.isnan(x).any() for x in contents)
            if not is_sound or len({x.ndim for x in contents}) > 1:
                raise UnfitError
        return results


def _largest(x: HostArray) -> float:
    return float(np.abs(x).max())


def _reads(node: onnx.NodeProto) -> set[str]:
    """The names of a node's inputs, and of what its subgraphs capture."""
    names = set(node.input) - {""}
    for graph in (attribute.g for attribute in node.attribute):
        own = {x.name for x in graph.input}.union(*(inner.output for inner in graph.node))
        names |= set().union(*map(_reads, graph.node)) - own
    return names
