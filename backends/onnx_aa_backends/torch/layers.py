"""The Module of `aa.to_torch(layers=True)`. Pickles name its classes, so those must never move."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from functools import reduce
from math import prod
from typing import Any

import torch

from onnx_aa.api.training.function import ModelFunction
from onnx_aa.api.training.layers import Layer, Layout
from onnx_aa.api.training.layers.calls import calling_layers
from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Value
from onnx_aa_backends.torch._private import with_tensors
from onnx_aa_backends.torch.conv_shapes import SoundConvolutions
from onnx_aa_backends.torch.module import (
    STAYS_IN_EVAL,
    OnnxModule,
    refresh_weights,
    refuse_changing_hooks,
    watch_hooks,
)

_PLAIN = (bool, int, float, str)
_BEHAVIOUR = (
    "stride",
    "padding",
    "dilation",
    "groups",
    "output_padding",
    "eps",
    "num_groups",
    "kernel_size",
    "normalized_shape",
)
"""The arguments that a file has as attributes. Saving leaves those as they are."""
_DEFAULTS = {"padding_mode": "zeros", "max_norm": None}


def make_module(
    function: ModelFunction,
    parameters: Mapping[str, torch.Tensor],
    buffers: Mapping[str, torch.Tensor],
    layout: Layout | None = None,
) -> OnnxModule:
    if layout is None:
        return OnnxModule(function, parameters, buffers)
    return LayeredModule(function, parameters, buffers, layout)


class TransposedLinear(torch.nn.Linear):
    """A Linear whose weight is the transpose of `weight_t`, which is another layer's parameter.

    Given a Parameter as its weight, it becomes a plain Linear.
    """

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__("weight_t").T if name == "weight" else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and not isinstance(value, torch.nn.Parameter):
            # `functional_call` swaps a tensor in, and then the old view, which must not stay.
            if vars(self).pop(name, None) is None:
                vars(self)[name] = value
            return
        if name == "weight":
            del self.weight_t
            self.__class__ = torch.nn.Linear  # type: ignore[assignment]
        torch.nn.Linear.__setattr__(self, name, value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = destination.pop(f"{prefix}weight_t").T

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        if f"{prefix}weight" in state:
            state[f"{prefix}weight_t"] = state.pop(f"{prefix}weight").T
        super()._load_from_state_dict(state, prefix, *args)


class LayeredModule(OnnxModule):
    """An ONNX model that calls torch's own layers."""

    _version = 2
    """In a state_dict of version 1, a layer stands for its twins too."""

    def __init__(
        self,
        function: ModelFunction,
        parameters: Mapping[str, torch.Tensor],
        buffers: Mapping[str, torch.Tensor],
        layout: Layout,
    ) -> None:
        super().__init__(function, {}, {})
        self._places, self._twins = layout.places, layout.twins
        self._borrowed = {
            origin.key: (origin.is_stored_transposed, origin.stored_shape)
            for origin in layout.origins
            if origin.key and layout.places.get(origin.key) == origin.path
        }
        """For a weight that the graph shares with a layer: is it transposed, and its shape."""
        self._origins = list(map(tuple, layout.origins))
        self._kinds = {path: (x.kind, x.arguments) for path, x in layout.layers.items()}
        made: dict[int, torch.Tensor] = {}
        for path, layer in layout.layers.items():
            owner, leaf = self._make_owner(path)
            owner._modules[leaf] = self._build(layer, made)
        own = (
            {self._places[key]: x for key, x in group.items() if key not in self._borrowed}
            for group in (parameters, buffers)
        )
        self._hold(*own)
        if self._float_dtype:
            self.to(getattr(torch, self._float_dtype))

    def _build(self, layer: Layer, made: dict[int, torch.Tensor]) -> torch.nn.Module:
        """`made` has the tensors so far, by the `id` of what they were made from."""
        with torch.device("meta"):  # Initialising would take time, and draw random numbers.
            module: torch.nn.Module = getattr(torch.nn, layer.kind)(**layer.arguments)
        if hasattr(module, "bias"):
            module.register_parameter("bias", None)
        if "running_mean" in layer.tensors:
            module.num_batches_tracked = torch.tensor(0, device=self._device)
        for name, tensor in layer.tensors.items():
            if id(tensor) not in made:
                x = self._function.upload(tensor.array).contiguous()
                is_buffer, is_trained = name in module._buffers, tensor.key is not None
                made[id(tensor)] = x if is_buffer else torch.nn.Parameter(x, is_trained)
            setattr(module, name, made[id(tensor)])
        if layer.is_transposed:
            module._parameters["weight_t"] = module._parameters.pop("weight")
            module.__class__ = TransposedLinear
        if layer.stays_in_eval:
            setattr(module.eval(), STAYS_IN_EVAL, True)
        return module

    def _weights(self) -> dict[str, Any]:
        weights = super()._weights()
        for key, (is_transposed, shape) in self._borrowed.items():
            weights[key] = (weights[key].T if is_transposed else weights[key]).reshape(shape)
        return weights

    def _layer(self, path: str) -> Any:
        owner, leaf = self._owner(path)
        if owner._modules.get(leaf) is None:
            raise InvalidArgumentError(
                f'the layer "{path}" has been removed, but the model calls it. Put '
                "`torch.nn.Identity()` in its place."
            )
        return owner._modules[leaf]

    def _holder(self, key: str) -> tuple[Any, str]:
        path = self._places[key]
        layer, _, leaf = path.rpartition(".")
        return (self._layer(layer), leaf) if layer in self._kinds else self._owner(path)

    def _parts(self) -> Iterator[tuple[str, torch.nn.Module]]:
        """The layers, and all modules within them."""
        for path in self._kinds:
            yield from self._layer(path).named_modules(prefix=path)

    def _layer_tensors(self) -> dict[str, torch.Tensor]:
        return {
            f"{path}.{name}": x
            for path, part in self._parts()
            for name, x in [*part._parameters.items(), *part._buffers.items()]
            if x is not None
        }

    def _own_tensors(self) -> list[tuple[str, torch.Tensor]]:
        tensors = super()._own_tensors()
        for path in self._kinds:
            layer = self._layer(path)
            named = [*layer.named_parameters(), *layer.named_buffers()]
            tensors += [(f"{path}:{name}", x) for name, x in named]
        return tensors

    def _layer_parameters(self) -> Iterator[torch.Tensor]:
        """Unlike its other parameters, these are replaced by traced tensors during `_run_on`."""
        return (x for path in self._kinds for x in self._layer(path).parameters())

    def _arguments(self) -> list[torch.Tensor]:
        return [*super()._arguments(), *self._layer_tensors().values()]

    def _run_on(self, arguments: Any, feeds: Mapping[str, Value], seed: Any) -> tuple[Value, ...]:
        count = len(self._function.weights)
        tensors = dict(zip(self._layer_tensors(), arguments[count:], strict=True))
        with with_tensors(self, tensors):
            return super()._run_on(arguments[:count], feeds, seed)

    def _find_device(self, feeds: Mapping[str, Value]) -> torch.device:
        return next((x.device for x in self._layer_parameters()), super()._find_device(feeds))

    def _settings(self) -> tuple[object, ...]:
        parts = (f"{id(part)} {_options(part)}" for _, part in self._parts())
        return *super()._settings(), *parts

    def _run(self, feeds: Mapping[str, Value], seed: Any) -> tuple[Value, ...]:
        layers = {path: self._layer(path) for path in self._kinds}
        dtype = self._float_dtype and getattr(torch, self._float_dtype)
        wide = {name.partition(":")[0] for name in self._out_of_range}

        def call(ctx: Context, path: str, x: torch.Tensor) -> Any:
            for part in layers[path].modules():
                watch_hooks(part)
            is_mixed = path in wide or (dtype and x.is_floating_point() and x.dtype != dtype)
            if "InstanceNorm" in self._kinds[path][0] and prod(x.shape[2:]) == 1:
                # torch refuses one element. Two equal ones have the same mean and variance.
                return call(ctx, path, torch.cat([x, x], -1))[..., :1]
            with SoundConvolutions(ctx) if "Conv" in self._kinds[path][0] else nullcontext():
                y = _call_in_widest_type(layers[path], x) if is_mixed else layers[path](x)
            if not isinstance(y, torch.Tensor):
                raise InvalidArgumentError(
                    f'the layer "{path}" returned a {type(y).__name__}. Have it return one tensor.'
                )
            return y

        if seed is not None and any(
            isinstance(x, torch.nn.Dropout) and x.training for x in layers.values()
        ):
            raise InvalidArgumentError(
                "`seed=` does not reach torch's Dropout layers. Call `torch.manual_seed` instead."
            )
        if self._borrowed and not dtype:  # A layer has its weight as a Cast gave it.
            inputs = (v for v in self._function.model.graph.inputs if v.name in self._borrowed)
            types = {str(v.name): getattr(torch, v.dtype.numpy().name) for v in inputs if v.dtype}
            feeds = {**feeds, **{key: feeds[key].to(type_) for key, type_ in types.items()}}
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in self._layer_parameters())
        with calling_layers(call, trains):
            return super()._run(feeds, seed)

    def stored_form(self) -> tuple[dict[str, Any], Sequence[Any], dict[str, Any]]:
        weights, tensors = super().stored_form()[0], {}
        for path, part in self._parts():
            refuse_changing_hooks(f'the layer "{path}"', part)
        for path, (kind, arguments) in self._kinds.items():
            layer = _merged(self._layer(path))
            if kind != "Dropout" or type(layer) is not torch.nn.Identity:
                _check_kind(path, layer, kind, arguments)
            tensors.update({f"{path}.{name}": x for name, x in _tensors_of(layer).items()})
        return weights, self._origins, tensors

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        if strict and not hasattr(state_dict, "_metadata"):  # It may be of any version.
            state_dict = OrderedDict(state_dict)
            state_dict._metadata = {"": {"version": 1, "has_layers": True}}
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *args: Any) -> None:
        if metadata.get("has_layers") and metadata.get("version") == 1:
            for twin, first in vars(self).get("_twins", {}).items():
                for name in self._layer(twin).state_dict():
                    if (x := state.get(f"{prefix}{first}.{name}")) is not None:
                        state.setdefault(f"{prefix}{twin}.{name}", x)
        self._untie_where_different(state, prefix)
        super()._load_from_state_dict(state, prefix, metadata, *args)

    def _untie_where_different(self, state: Mapping[str, Any], prefix: str) -> None:
        """Untie the parameters for which a state_dict has different values."""
        given: dict[int, torch.Tensor] = {}
        parts = sorted(self._parts(), key=lambda item: isinstance(item[1], TransposedLinear))
        for path, part in parts:
            for held, parameter in list(part._parameters.items()):
                name = (
                    "weight" if isinstance(part, TransposedLinear) and held == "weight_t" else held
                )
                x: Any = state.get(f"{prefix}{path}.{name}")
                if parameter is None or getattr(x, "shape", None) != getattr(part, name).shape:
                    continue
                first = given.setdefault(id(parameter), x := x if name == held else x.T)
                if first is not x and not x.is_meta and not x.to(first).allclose(first, 0, 0, True):
                    copy = getattr(part, name).detach().clone(memory_format=torch.contiguous_format)
                    setattr(part, name, torch.nn.Parameter(copy, parameter.requires_grad))


def _call_in_widest_type(layer: torch.nn.Module, x: torch.Tensor) -> Any:
    """Call a layer of a retyped model, where values and weights that overflow keep their type."""
    tensors = dict([*layer.named_parameters(), *layer.named_buffers()])
    tensors = {name: y for name, y in tensors.items() if y.is_floating_point()}
    dtypes = {y.dtype for y in [x, *tensors.values()] if y.is_floating_point()}
    if len(dtypes) < 2:
        return layer(x)
    dtype = reduce(torch.promote_types, dtypes)
    wide = {name: y.to(dtype) for name, y in tensors.items() if y.dtype != dtype}
    with with_tensors(layer, wide):
        result = layer(x.to(dtype) if x.is_floating_point() else x)
    for name, buffer in layer.named_buffers():
        if name in wide and name.startswith("running_") and layer.training:
            buffer.copy_(wide[name])
    return result


def _options(part: torch.nn.Module) -> list[str]:
    """What its `forward` may branch on, as peft's does on whether an adapter is in use."""
    options = []
    for value in vars(part).values():
        items = value.values() if type(value) is dict else value if type(value) is list else [value]
        options += [f"{item}" for item in items if isinstance(item, _PLAIN)]
    return options


def _merged(layer: Any) -> Any:
    """A layer of peft's as the plain one that equals it. The user's own stays as it is."""
    if not hasattr(layer, "get_base_layer") or not hasattr(layer, "merge"):
        return layer
    if not layer.merged and not layer.disable_adapters:
        (layer := deepcopy(layer)).merge()
    return layer.get_base_layer()


def _tensors_of(layer: Any) -> dict[str, torch.Tensor]:
    """As its next call would use them. A bias that it lacks is zeros."""
    refresh_weights(layer)
    names = ("weight", "bias", "running_mean", "running_var")
    tensors = {name: x for name in names if (x := getattr(layer, name, None)) is not None}
    if hasattr(layer, "bias") and "weight" in tensors:
        width = getattr(layer, "out_features", None) or getattr(layer, "out_channels", None)
        tensors.setdefault("bias", tensors["weight"].new_zeros(width or tensors["weight"].shape))
    return tensors


def _check_kind(path: str, layer: Any, kind: str, arguments: Mapping[str, Any]) -> None:
    expected = _DEFAULTS | {name: arguments[name] for name in _BEHAVIOUR if name in arguments}
    changed = [name for name, value in expected.items() if getattr(layer, name, value) != value]
    if (
        type(layer).forward is not getattr(torch.nn, kind).forward
        or "forward" in vars(layer)
        or changed
    ):
        what = f"has another {changed[0]}" if changed else f"is a {type(layer).__qualname__}"
        raise InvalidArgumentError(
            f'the layer "{path}" {what} now, which its node cannot express. Put a {kind} like the '
            "original in its place, or export the module with `torch.onnx.export`."
        )
