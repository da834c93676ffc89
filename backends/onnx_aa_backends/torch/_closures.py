"""Turns a subgraph into what torch's control flow takes: a graph with no hidden inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_innermost_proxy_mode
from torch.overrides import TorchFunctionMode

from onnx_aa.core.context import Context
from onnx_aa.core.transfer import device_arrays
from onnx_aa.core.value_types import Array, Value
from onnx_aa.primitives.control_flow import Values
from onnx_aa.tuned.control_flow import repeatable
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch._private import (
    base_of,
    is_fake,
    is_faking,
    materialize_as_graph,
    tree_leaves,
    tree_map_only,
)


class _Watch(TorchFunctionMode):
    """Passes each tensor that goes into an operation through `read`, and notes what comes out."""

    def __init__(self, read: Callable[[Array], Array], made: dict[int, Array]) -> None:
        super().__init__()
        self._read, self._made = read, made

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not is_faking():  # A constant is being made.
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(torch.Tensor, self._read, (args, kwargs))
        results = func(*args, **(kwargs or {}))
        # The base of a view is looked up, and not made.
        if getattr(func, "__self__", None) is not _private.BASE:
            self._made.update((id(y), y) for y in tree_leaves(results) if torch.is_tensor(y))
        return results


class Captures:
    """The tensors that some bodies read from outside. Only running a body tells which they are."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._found: dict[int, Array] = {}

    def try_out(self, body: Callable[..., Values], *inputs: Array) -> Values:
        """The results of a body, which leaves no trace in the graph."""
        made = {id(x): x for x in inputs}

        def read(x: Array) -> Array:
            return x if id(x) in made else self._found.setdefault(id(x), x)

        with disable_proxy_modes_tracing(), _Watch(read, made):
            results: Values = repeatable(body)(*inputs)
        for y in device_arrays(results):
            read(y)
        return results

    def operands(self) -> tuple[Array, ...]:
        """No two may share memory, and none may be a real tensor."""
        found = self._found.values()
        return tuple(x if base_of(x) is None and is_fake(x) else x.clone() for x in found)

    def graph(self, body: Callable[..., Any], inputs: Sequence[Array]) -> Any:
        """A body that has been tried out. `inputs` are its own, and then the `operands`."""
        count = len(inputs) - len(self._found)

        def closed(*arrays: Array) -> Any:
            stand_ins = dict(zip(self._found, arrays[count:], strict=True))
            with _Watch(lambda x: stand_ins.get(id(x), x), {}):
                results = repeatable(body)(*arrays[:count])
                return (
                    self.own(results) if torch.is_tensor(results) else tuple(map(self.own, results))
                )

        # What only tries a call out needs no graph.
        return materialize_as_graph(closed, tuple(inputs)) if get_innermost_proxy_mode() else closed

    def own(self, x: Value) -> Array:
        """Results and carried values must be dense, and share no memory."""
        return self._ctx.to_device(x).clone(memory_format=torch.contiguous_format)
