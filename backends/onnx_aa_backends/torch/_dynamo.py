"""Shows the interpreter to Dynamo, the front half of `torch.compile`, as one leaf.

Dynamo writes a call of the leaf into its graph, and the compiler behind it records the operations
that the interpreter performs. Importing this module imports Dynamo, which takes seconds.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from onnx_aa.core.errors import Error
from onnx_aa.core.value_types import Value
from onnx_aa_backends.torch._private import is_fake, is_faking, tree_leaves, tree_map_only
from onnx_aa_backends.torch.modes import MODULES

_outside_dynamo: Callable[[Callable[..., Any]], Any] = torch.compiler.disable
_as_leaf: Callable[[Callable[..., Any]], Any] = torch.compiler.allow_in_graph
_SEES_MODULES = bool(torch.__version__ >= "2.6")
"""An older Dynamo does not notice a new mode or a replaced layer."""


def forward(
    module: Any, inputs: Sequence[Value], named: Mapping[str, Value], seed: Any
) -> tuple[Value, ...]:
    """What Dynamo traces of a module's call."""
    if module._has_inner_hooks() or (not _SEES_MODULES and module._has_state()):
        return tuple(_call(module, inputs, named, seed))
    arguments = (module._arguments(), inputs, named, seed)
    if all(x is None or isinstance(x, torch.Tensor) for x in (*inputs, *named.values(), seed)):
        return tuple(_leaf(id(module), module._settings(), *arguments))
    return tuple(_interpret(module, *arguments))


@_as_leaf
def _leaf(address: int, settings: object, *arguments: Any) -> Any:
    """A graph holds only tensors and constants. Dynamo compiles anew when `settings` changes."""
    if not is_faking():
        return _interpret(MODULES[address], *arguments)
    # Dynamo takes NotImplementedError for a graph break, and leaves the call to the interpreter.
    try:
        with _LiftConstants():
            results = _interpret(MODULES[address], *arguments)
    except Error as error:
        raise NotImplementedError(str(error)) from error
    if not all(map(torch.is_tensor, tree_leaves(results))):
        raise NotImplementedError("a graph returns only tensors, and this model does not.")
    return results


@_outside_dynamo
def _interpret(
    module: Any,
    weights: Sequence[torch.Tensor],
    inputs: Sequence[Value],
    named: Mapping[str, Value],
    seed: Any,
) -> Any:
    return module._run_on(weights, module._function.feeds(inputs, named), seed)


@_outside_dynamo
def _call(module: Any, inputs: Sequence[Value], named: Mapping[str, Value], seed: Any) -> Any:
    return module._run(module._feeds(inputs, named), seed)


class _LiftConstants(TorchFunctionMode):
    """Makes the model's constants a part of the graph. The fake mode refuses real tensors."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if is_faking():  # Not while a constant is being made.
            args, kwargs = tree_map_only(torch.Tensor, _lift, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _lift(x: torch.Tensor) -> Any:
    # A fake tensor is made of a meta one.
    return x if is_fake(x) or x.is_meta else torch.ops.aten.lift_fresh_copy(x)
