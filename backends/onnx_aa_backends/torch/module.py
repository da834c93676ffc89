"""The Module that `aa.to_torch` returns. Pickles name its classes, so those must never move."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import getitem
from typing import Any, Self

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from onnx_aa.api.training.function import ModelFunction
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.seeds import Stream
from onnx_aa.core.transfer import to_numpy
from onnx_aa.core.value_types import Value
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch._private import is_faking, is_jit_tracing, tree_leaves
from onnx_aa_backends.torch.modes import MODULES, is_plain_inference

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
        buffers: Mapping[str, torch.Tensor],
    ) -> None:
        super().__init__()
        self._function = function
        self._device: torch.device = function.session().backend.device
        self._first_device: torch.device | None = self._device
        self._float_dtype: str | None = function.options.get("float_dtype")
        self._out_of_range = function.out_of_range
        self._hold(parameters, buffers)

    def forward(self, /, *inputs: Value, seed: Any = None, **named: Value) -> tuple[Value, ...]:
        """Inputs go by position or by name. Without `seed`, torch's generator gives one."""
        if not torch.compiler.is_dynamo_compiling():
            if is_jit_tracing() and torch.onnx.is_in_onnx_export():
                raise InvalidArgumentError(
                    "`torch.onnx.export(dynamo=False)` cannot follow a module of `to_torch`. Write "
                    "it with `aa.save(model, module, path)`, or export with `dynamo=True`."
                )
            return self._run(self._feeds(inputs, named), seed)
        from onnx_aa_backends.torch._dynamo import forward

        return forward(self, inputs, named, seed)

    def extra_repr(self) -> str:
        graph = self._function.model.graph
        inputs = [value.name for value in graph.inputs if value.name not in self._function.weights]
        return f"inputs={inputs}, outputs={[value.name for value in graph.outputs]}"

    def stored_form(self) -> tuple[dict[str, Any], Sequence[Any], dict[str, Any]]:
        """For `aa.save`: the weights by key, where any layers came from, and their tensors."""
        refuse_changing_hooks("the module", self)
        return self._weights(), (), {}

    def register_forward_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        handle = super().register_forward_pre_hook(*args, **kwargs)
        watch_hooks(self)  # `forward` would be too late for the first call.
        return handle

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):  # `aa.save` must know whose layouts these are.
            destination._metadata[prefix[:-1]]["has_layers"] = type(self) is not OnnxModule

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
        """Run with traced tensors in place of `_arguments`."""
        return self._run(dict(zip(self._function.weights, arguments, strict=True), **feeds), seed)

    def _find_device(self, feeds: Mapping[str, Value]) -> torch.device:
        return next((feeds[name].device for name in self._function.weights), self._device)

    def _run(self, feeds: Mapping[str, Value], seed: Any) -> tuple[Value, ...]:
        function, changes = self._function, dict[str, Any]()
        if is_jit_tracing():
            # It names a tensor after the variable of its first use, and compares two calls' names.
            for feed in feeds.values():
                getattr(feed, "shape", None)
        device = self._find_device(feeds)
        if device != self._first_device:
            changes.update(backend="torch", device=device, providers=None)
        if self._float_dtype != function.options.get("float_dtype"):
            changes.update(float_dtype=self._float_dtype)
        stream = Stream(lambda: torch.randint(2**62, (), device=device))
        eval_nodes = frozenset(self._eval_nodes())
        session = function.session(self._out_of_range, eval_nodes, self._reseeds(seed), **changes)
        watch_hooks(self)
        with (stream if seed is None else Stream.of(seed)).in_use():
            outputs, statistics = function.run_with_statistics(session, feeds, eval_nodes)
        for name, statistic in statistics.items():
            with torch.no_grad():
                feeds[name].copy_(statistic)
        return outputs

    def _reseeds(self, seed: Any) -> bool:
        """Return whether Dropout nodes ignore their own seeds, as they do after the first step.

        A step is known by a draw from torch's generator, which a checkpoint's second pass repeats.
        """
        if not self.training or not self._function.modes.has_seeded_dropout:
            return False
        if seed is not None or not is_plain_inference(()):
            return True
        step = int(torch.randint(2**62, (), device="cpu"))
        return bool(step != vars(self).setdefault("_first_step", step))

    def _eval_nodes(self) -> list[int]:
        """A BatchNormalization follows the scope that has its statistics, a Dropout the module."""
        return [
            position
            for position, updates in self._function.modes.updates.items()
            if not (self._holder(updates[0].key)[0] if updates else self).training
        ]

    def _has_inner_hooks(self) -> bool:
        """Return whether a submodule has a hook that a recorded graph would not run."""
        return any(
            has_hooks(part, _WEIGHT_HOOKS if isinstance(part, Scope) else ())
            for part in self.modules()
            if part is not self
        )

    def _has_state(self) -> bool:
        """Return whether a call depends on modes or submodules, besides its tensors."""
        modes = self._function.modes
        return type(self) is not OnnxModule or bool(modes.updates) or modes.has_seeded_dropout

    def _settings(self) -> tuple[object, ...]:
        """All that `_run` depends on, besides its arguments."""
        modes = self.training, *self._eval_nodes()
        return self._device, self._float_dtype, *sorted(self._out_of_range), *modes

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`.to`, `.half` and their like all come here. What `fn` does shows on empty tensors."""
        device = next((x.device for x in [*self.parameters(), *self.buffers()]), self._device)
        probes = [fn(torch.empty(0, dtype=dtype, device=device)) for dtype in _FLOATS[::2]]
        kept = set()
        if probes[0].dtype == probes[1].dtype:
            if probes[0].dtype not in _FLOATS:
                raise InvalidArgumentError(
                    f"a model's floats cannot become {probes[0].dtype}. Choose from {_FLOATS}."
                )
            self._float_dtype = str(probes[0].dtype).removeprefix("torch.")
            kept = self._keep_out_of_range(probes[0].dtype)
        self._device = probes[0].device

        def convert(x: torch.Tensor) -> torch.Tensor:
            return x.to(self._device) if id(x) in kept else fn(x)

        return super()._apply(convert, recurse)  # type: ignore[no-any-return, no-untyped-call]

    def _own_tensors(self) -> list[tuple[str, torch.Tensor]]:
        """Return the parameters and buffers, each with the name of a weight that it goes into."""
        tensors = []
        for key in self._function.weights:
            owner, leaf = self._holder(key)
            if (x := owner._parameters.get(leaf, owner._buffers.get(leaf))) is not None:
                tensors.append((key, x))
            else:  # It is computed from others, as by pruning.
                starts = f"{leaf}_", f"parametrizations.{leaf}.", f"base_layer.{leaf}"
                tensors += [(key, x) for n, x in owner.named_parameters() if n.startswith(starts)]
        return tensors

    def _keep_out_of_range(self, dtype: torch.dtype) -> set[int]:
        """Note the weights that `dtype` cannot hold, and return the `id` of their tensors."""
        tensors = self._own_tensors()
        narrowed = (
            (name, to_numpy(x))
            for name, x in tensors
            if x.is_floating_point()
            and torch.finfo(x.dtype).max > torch.finfo(dtype).max
            and not x.is_meta
        )
        names = self._function.find_out_of_range(narrowed, dtype)
        kept = {
            id(y) for name, x in tensors if name in names for y in (x, x.grad if x.is_leaf else x)
        }
        self._out_of_range = frozenset(name for name, x in tensors if id(x) in kept)
        return kept

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_first_device"]
        state["_misfits"] = state.pop("_out_of_range")
        return state | {"_function": self._function.to_plain()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        made = {"_first_device": None, "_function": ModelFunction.from_plain(state["_function"])}
        state["_out_of_range"] = state.pop("_misfits", frozenset())
        super().__setstate__(state | made)  # type: ignore[no-untyped-call]


class _WatchedHook:
    """A user's forward hook, with whether it has changed a value. None: it has not run yet."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook
        self.has_changed: bool | None = None

    def __call__(self, module: torch.nn.Module, *values: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.hook(module, *values)
        tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
        before = list(map(_version, tensors))
        result = self.hook(module, *values)
        given, returned = ([*map(id, tree_leaves(x))] for x in (values[-1], result))
        is_replaced = result is not None and returned != given
        self.has_changed = self.has_changed or is_replaced or before != list(map(_version, tensors))
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ((self.hook,), 0)  # A pickle has the bare hook.


def _version(x: torch.Tensor) -> object:
    """Return what changes when a tensor is written to. Inference mode keeps no count of that."""
    return (
        _private.count_writes(x)
        if not x.is_inference()
        else x.is_meta or repr(x.double().sum().item())
    )


def watch_hooks(module: torch.nn.Module) -> None:
    """Have a module's forward hooks note whether they change a value, for `aa.save`."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if not isinstance(hook, (_WatchedHook, *_WEIGHT_HOOKS)) and not is_faking():
                hooks[key] = _WatchedHook(hook)


def refuse_changing_hooks(name: str, module: torch.nn.Module) -> None:
    """Raise unless all of a module's forward hooks are known only to observe."""
    for hook in [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]:
        has_changed = hook.has_changed if isinstance(hook, _WatchedHook) else None
        if has_changed is not False and not isinstance(hook, _WEIGHT_HOOKS):
            what = "changes values" if has_changed else "has not been seen to run"
            raise InvalidArgumentError(
                f"{name} has a forward hook that {what}, and a file cannot hold a hook. Remove it"
                f"{'' if has_changed else ', or call the module once if the hook only observes'}."
            )


def has_hooks(module: torch.nn.Module, but: tuple[type, ...] = ()) -> bool:
    # Dynamo guards on an empty dict of hooks only if it is not read as an attribute.
    state = vars(module)
    if any(
        len(state[name]) for name in ("_forward_hooks", "_backward_hooks", "_backward_pre_hooks")
    ):
        return True
    before = state["_forward_pre_hooks"]
    return len(before) > 0 and not all(isinstance(hook, but) for hook in before.values())


def refresh_weights(module: torch.nn.Module) -> None:
    """Run the hooks by which pruning and its like compute a weight before each call."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, _WEIGHT_HOOKS):
            hook(module, ())
