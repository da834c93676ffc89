"""Cuts a recorded graph where it repeats, and has Inductor compile each distinct block once."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from onnx_aa.core.symbols import is_zero
from onnx_aa.core.value_types import Array
from onnx_aa_backends.torch import _private, inductor

SHORTEST_BLOCK, LEAST_REPEATED = 32, 256
"""In operations. With fewer, another call costs more than compiling them again does."""
_LAYER = re.compile(r"mm\b|_mm_|linear|conv(?!ert)")
"""A block without a product may take less time than a call."""


class _Call(NamedTuple):
    function: Callable[[list[Array]], Sequence[Array]]
    inputs: Sequence[int]
    frees: Sequence[int]


@dataclass(frozen=True)
class Program:
    """Calls on numbered values: the arguments, the constants, and each call's results in turn."""

    constants: Sequence[Array]
    calls: Sequence[_Call]

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]:
        values = [*arrays, *self.constants]
        if len(self.calls) == 1:
            return self.calls[0].function(values)
        for function, inputs, frees in self.calls:
            results = function([values[index] for index in inputs])
            values += [y.contiguous() for y in results]
            for index in frees:
                values[index] = None
        return values[len(values) - len(results) :]


def compile_blocks(module: GraphModule, mode: Any) -> Program:
    """The graph's code. Its inputs are dense, and are fake tensors of `mode`."""
    nodes = list(module.graph.nodes)
    arguments = [node for node in nodes if node.op == "placeholder"]
    constants = {n: attrgetter(n.target)(module) for n in nodes if n.op == "get_attr"}
    work = [node for node in nodes if node.op == "call_function" and not _is_size(node)]
    parts = [work[start:stop] for start, stop in pairwise([0, *_cuts(work), len(work)])]
    # Inductor reads each symbol from an input's shape.
    sized = {str(n): x for x in arguments for n in x.meta["val"].shape if type(n) is not int}
    numbers = {node: index for index, node in enumerate([*arguments, *constants])}
    compiled: dict[str, Any] = {}
    functions, reads = [], []
    for part in parts:
        own = set(part)
        outputs = [n for n in part if not own.issuperset(n.users)]
        given = [*numbers] if len(parts) == 1 else sized.values()
        block, inputs = _extract(part, given, nodes[-1].args[0] if part is parts[-1] else outputs)
        with mode:
            fakes = [_like(constants.get(n, n.meta["val"]), n in constants) for n in inputs]
        key = block.code + str([(x.shape, x.stride(), x.dtype, x.device) for x in fakes])
        if key not in compiled:
            compiled[key] = _private.inductor_compile(
                block, fakes, inductor.options_for(block.graph)
            )
        functions.append(compiled[key])
        reads.append([numbers[node] for node in inputs])
        numbers |= {node: index for index, node in enumerate(outputs, len(numbers))}
    last = {index: call for call, inputs in enumerate(reads) for index in inputs}
    frees = [[i for i in inputs if last[i] == call] for call, inputs in enumerate(reads)]
    return Program(list(constants.values()), list(map(_Call, functions, reads, frees)))


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int)


def _like(x: Array, has_own_layout: bool) -> Array:
    """To Inductor, a weight that is packed for oneDNN is a dense one."""
    if has_own_layout and not x.is_mkldnn:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    return torch.empty(x.shape, dtype=x.dtype, device=x.device)


def _extract(part: Sequence[Node], given: Any, outputs: Any) -> tuple[GraphModule, list[Node]]:
    """A graph of these nodes, and its inputs, which start with `given`. It works sizes out anew."""
    graph, inputs, copies = Graph(), list[Node](), dict[Node, Node]()

    def copy(node: Node) -> Node:
        arguments = map_arg(node.args, read), map_arg(node.kwargs, read)
        return graph.call_function(node.target, *arguments)  # type: ignore[arg-type]

    def read(node: Node) -> Node:
        if node not in copies and _is_size(node):
            copies[node] = copy(node)
        elif node not in copies:
            with graph.inserting_after(copies[inputs[-1]] if inputs else None):
                copies[node] = graph.placeholder(f"input_{len(inputs)}")
            inputs.append(node)
        return copies[node]

    for node in given:
        read(node)
    for node in part:
        copies[node] = copy(node)
    graph.output(list(map(read, outputs)))
    return GraphModule({}, graph), inputs


def _cuts(work: Sequence[Node]) -> Sequence[int]:
    """Where the repeats of the longest repeating run start, and where the last one ends.

    Only speed depends on this: two blocks share code if their whole graphs are equal.
    """
    if any(map(_private.writes_in_place, work)):  # The view that it writes may be another block's.
        return ()
    kinds: dict[str, int] = {}
    texts = (f"{node.target} {getattr(node.meta.get('val'), 'shape', '')}" for node in work)
    tokens = np.array([kinds.setdefault(text, len(kinds)) for text in texts])
    length = start = period = 0
    for shift in range(SHORTEST_BLOCK, len(work) // 3 + 1):
        breaks = np.flatnonzero(np.concatenate([[True], tokens[shift:] != tokens[:-shift], [True]]))
        runs = np.diff(breaks) - 1
        if runs.max() > max(length, 2 * shift):
            length, start, period = int(runs.max()), int(breaks[runs.argmax()]), shift
    has_layer = any(_LAYER.search(str(node.target)) for node in work[start : start + period])
    if length < LEAST_REPEATED or not has_layer:
        return ()
    # A cut is best where the fewest values cross it.
    places, crossing = {node: i for i, node in enumerate(work)}, np.zeros(len(work) + 1)
    for node, place in places.items():
        end = max((places.get(user, 0) for user in node.users), default=0)
        crossing[place + 1 : end + 1] += 1 if _may_cross(node.meta.get("val")) else np.inf
    first = start + int(crossing[start + period : start + 2 * period].argmin())
    cuts = range(first, start + length + period + 1, period)
    return [cut for cut in cuts if 0 < cut < len(work) and crossing[cut] < np.inf]


def _may_cross(x: Any) -> bool:
    """Not a tuple, nor an image with its channels last, which would be copied."""
    return torch.is_tensor(x) and not (x.ndim == 4 and is_zero(x.stride(1) - 1))
