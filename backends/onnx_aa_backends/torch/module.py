"""The Module that `aa.to_torch` returns. Pickles name its classes, so those must never move."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from onnx_aa.api.training.function import ModelFunction
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.transfer import to_numpy
from onnx_aa.core.value_types import Value
from onnx_aa.primitives.seeds import Stream
from onnx_aa_backends.torch.modes import MODULES

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
STAYS_IN_EVAL = "_exported_for_inference"
"""Marks a layer that the modules around it leave in eval mode."""
_WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)


class Scope(torch.nn.Module):
    """Holds the weights whose names begin alike: "a.b" is the parameter "b" of the scope "a"."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training":  # torch would take it for a weight of that name.
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def __getitem__(self, index: int | str) -> Any:
        """As in the list or dict of modules that it stands for."""
        return self._modules[self._child(index)]

    def __setitem__(self, index: int | str, module: torch.nn.Module) -> None:
        self._modules[self._child(index)] = module

    def __iter__(self) -> Iterator[torch.nn.Module]:
        return self.children()

    def _child(self, index: int | str) -> str:
        if str(index) not in self._modules:
            raise InvalidArgumentError(
                f"there is no item {index!r}. Choose from {[*self._modules]}."
            )
        return str(index)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for child in self.children():
            if hasattr(child, STAYS_IN_EVAL):
                child.eval()
        return self


class OnnxModule(Scope):
    """An ONNX model."""

    _out_of_range: frozenset[str]
    """The weights that keep their type, because `_float_dtype` cannot hold their values."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        MODULES[id(module)] = module
        return module

    def __init__(
        self,
        function: ModelFunction,
        parameters: Mapping[str, torch.Tensor],
        statistics: Mapping[str, torch.Tensor],
    ) -> None:
        super().__init__()
        self._function = function
        self._device: torch.device = function.session().backend.device
        self._first_device: torch.device | None = self._device
        self._float_dtype: str | None = function.options.get("float_dtype")
        self._out_of_range = function.out_of_range
        self._hold(parameters, statistics)

    def forward(self, /, *inputs: Value, seed: Any = None, **named: Value) -> tuple[Value, ...]:
        """Inputs go by position or by name. Without `seed`, torch's generator gives one."""
        if not torch.compiler.is_dynamo_compiling():
            return self._run(self._feeds(inputs, named), seed)
        from onnx_aa_backends.torch._dynamo import forward

        return forward(self, inputs, named, seed)

    def extra_repr(self) -> str:
        graph = self._function.model.graph
        inputs = [value.name for value in graph.inputs if value.name not in self._function.weights]
        return f"inputs={inputs}, outputs={[value.name for value in graph.outputs]}"

    def stored_form(self) -> tuple[dict[str, Any], Sequence[Any], dict[str, Any]]:
        """For `aa.save`: the weights by key, where any layers came from, and their tensors."""
        return self._weights(), (), {}

    def _hold(
        self, parameters: Mapping[str, torch.Tensor], buffers: Mapping[str, torch.Tensor]
    ) -> None:
        # Not through `register_parameter`, which refuses such names as "training" and "type".
        for path, tensor in parameters.items():
            owner, leaf = self._make_owner(path)
            owner._parameters[leaf] = torch.nn.Parameter(tensor)
        for path, tensor in buffers.items():
            owner, leaf = self._make_owner(path)
            owner._buffers[leaf] = tensor

    def _make_owner(self, path: str) -> tuple[Any, str]:
        *parts, leaf = path.split(".")
        owner: Any = self
        for part in parts:
            if part not in owner._modules:
                owner._modules[part] = Scope()
            owner = owner._modules[part]
        return owner, leaf

    def _owner(self, path: str) -> tuple[Any, str]:
        """The scope that holds something, and its name there. Nothing ever calls a scope."""
        *parts, leaf = path.split(".")
        owner: Any = self
        for depth, part in enumerate(parts, 1):
            owner = owner._modules.get(part)
            if not isinstance(owner, Scope) or has_hooks(owner, _WEIGHT_HOOKS):
                what = "has a hook" if isinstance(owner, Scope) else "has been replaced"
                raise InvalidArgumentError(
                    f'"{".".join(parts[:depth])}" {what}, but it only holds weights, and is never '
                    "called. Hook or replace the layers of `aa.to_torch(model, layers=True)`."
                )
        return owner, leaf

    def _holder(self, key: str) -> tuple[Any, str]:
        """The module that has one of the function's weights, and its name there."""
        return self._owner(key)

    def _feeds(self, inputs: Sequence[Value], named: Mapping[str, Value]) -> dict[str, Value]:
        return self._weights() | self._function.feeds(inputs, named)

    def _weights(self) -> dict[str, Any]:
        weights = {}
        for name in self._function.weights:
            owner, leaf = self._holder(name)
            weight = owner._parameters.get(leaf, owner._buffers.get(leaf))
            if weight is None:  # Pruning, parametrizations and DataParallel leave an attribute.
                refresh_weights(owner)
                weight = getattr(owner, leaf)
            weights[name] = weight
        return weights

    def _arguments(self) -> list[torch.Tensor]:
        """The tensors of its own that a graph of Dynamo's must take."""
        return list(self._weights().values())

    def _run_on(self, arguments: Any, feeds: Mapping[str, Value], seed: Any) -> tuple[Value, ...]:
        """Run with stand-ins for `_arguments`."""
        return self._run(dict(zip(self._function.weights, arguments, strict=True), **feeds), seed)

    def _find_device(self, feeds: Mapping[str, Value]) -> torch.device:
        return next((feeds[name].device for name in self._function.weights), self._device)

    def _run(self, feeds: Mapping[str, Value], seed: Any) -> tuple[Value, ...]:
        function, changes = self._function, dict[str, Any]()
        device = self._find_device(feeds)
        if device != self._first_device:
            changes.update(backend="torch", device=device, providers=None)
        if self._float_dtype != function.options.get("float_dtype"):
            changes.update(float_dtype=self._float_dtype)
        stream = Stream(lambda: torch.randint(2**62, (), device=device))
        eval_nodes = frozenset(self._eval_nodes())
        session = function.session(self._out_of_range, eval_nodes, **changes)
        with (stream if seed is None else Stream.of(seed)).in_use():
            outputs, statistics = function.run_with_statistics(session, feeds, eval_nodes)
        for name, statistic in statistics.items():
            with torch.no_grad():
                feeds[name].copy_(statistic)
        return outputs

    def _eval_nodes(self) -> list[int]:
        """A BatchNormalization follows the scope that has its statistics, a Dropout the module."""
        return [
            position
            for position, updates in self._function.modes.updates.items()
            if not (self._holder(updates[0].key)[0] if updates else self).training
        ]

    def _has_state(self) -> bool:
        """Return whether a call depends on modes or submodules, besides its tensors."""
        return type(self) is not OnnxModule or bool(self._function.modes.updates)

    def _settings(self) -> tuple[object, ...]:
        """All that `_run` depends on, besides its arguments."""
        return self._device, self._float_dtype, *sorted(self._out_of_range), *self._eval_nodes()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`.to`, `.half` and their like all come here. What `fn` does shows on empty tensors."""
        device = next((x.device for x in [*self.parameters(), *self.buffers()]), self._device)
        probes = [fn(torch.empty(0, dtype=dtype, device=device)) for dtype in _FLOATS[::2]]
        if is_retyping := probes[0].dtype == probes[1].dtype:
            if probes[0].dtype not in _FLOATS:
                raise InvalidArgumentError(
                    f"a model's floats cannot become {probes[0].dtype}. Choose from {_FLOATS}."
                )
            self._float_dtype = str(probes[0].dtype).removeprefix("torch.")
            self._out_of_range = self._find_out_of_range(probes[0].dtype)
        self._device = probes[0].device
        weights = [x for name, x in self._weights().items() if name in self._out_of_range]
        kept = [*weights, *(x.grad for x in weights if x.is_leaf)] if is_retyping else []

        def convert(x: torch.Tensor) -> torch.Tensor:
            return x.to(self._device) if any(x is other for other in kept) else fn(x)

        return super()._apply(convert, recurse)  # type: ignore[no-any-return, no-untyped-call]

    def _find_out_of_range(self, dtype: torch.dtype) -> frozenset[str]:
        narrowed = (
            (name, to_numpy(x))
            for name, x in self._weights().items()
            if torch.finfo(x.dtype).max > torch.finfo(dtype).max and not x.is_meta
        )
        return self._function.find_out_of_range(narrowed, dtype)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_first_device"]
        state["_misfits"] = state.pop("_out_of_range")
        return state | {"_function": self._function.to_plain()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        made = {"_first_device": None, "_function": ModelFunction.from_plain(state["_function"])}
        state["_out_of_range"] = state.pop("_misfits", frozenset())
        super().__setstate__(state | made)  # type: ignore[no-untyped-call]


def has_hooks(module: torch.nn.Module, but: tuple[type, ...] = ()) -> bool:
    if module._forward_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    before = module._forward_pre_hooks
    return bool(before) and not all(isinstance(hook, but) for hook in before.values())


def refresh_weights(module: torch.nn.Module) -> None:
    """Run the hooks by which pruning and its like compute a weight before each call."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, _WEIGHT_HOOKS):
            hook(module, ())
