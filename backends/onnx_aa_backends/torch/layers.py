"""The Module of `aa.to_torch(layers=True)`. Pickles name its class, so that must never move."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import torch
from torch.nn.utils.stateless import _reparametrize_module

from onnx_aa.api.training.function import ModelFunction
from onnx_aa.api.training.layers.calls import calling_layers
from onnx_aa.api.training.layers.layout import Layer, Layout
from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Value
from onnx_aa_backends.torch.conv_shapes import SoundConvolutions
from onnx_aa_backends.torch.modes import is_faking
from onnx_aa_backends.torch.module import STAYS_IN_EVAL, OnnxModule, has_hooks, refresh_weights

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
    statistics: Mapping[str, torch.Tensor],
    layout: Layout | None = None,
) -> OnnxModule:
    if layout is None:
        return OnnxModule(function, parameters, statistics)
    return LayeredModule(function, parameters, statistics, layout)


class LayeredModule(OnnxModule):
    """An ONNX model that calls torch's own layers."""

    def __init__(
        self,
        function: ModelFunction,
        parameters: Mapping[str, torch.Tensor],
        statistics: Mapping[str, torch.Tensor],
        layout: Layout,
    ) -> None:
        super().__init__(function, {}, {})
        self._places, self._borrowed = layout.places, layout.borrowed
        self._origins = list(map(tuple, layout.origins))
        self._kinds = {path: (x.kind, x.arguments) for path, x in layout.layers.items()}
        made: dict[int, torch.Tensor] = {}
        for path, layer in layout.layers.items():
            owner, leaf = self._make_owner(path)
            owner._modules[leaf] = self._build(layer, made)
        own = (
            {self._places[key]: x for key, x in group.items() if key not in self._borrowed}
            for group in (parameters, statistics)
        )
        self._hold(*own)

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

    def _layer_parameters(self) -> Iterator[torch.Tensor]:
        """Unlike its other parameters, these have their stand-ins during `_run_on`."""
        return (x for path in self._kinds for x in self._layer(path).parameters())

    def _arguments(self) -> list[torch.Tensor]:
        return [*super()._arguments(), *self._layer_tensors().values()]

    def _run_on(self, arguments: Any, feeds: Mapping[str, Value], seed: Any) -> tuple[Value, ...]:
        if is_faking() and any(has_hooks(part) for _, part in self._parts()):
            raise InvalidArgumentError("a layer has hooks, which a recorded graph would not run.")
        count = len(self._function.weights)
        tensors = dict(zip(self._layer_tensors(), arguments[count:], strict=True))
        with _reparametrize_module(self, tensors):
            return super()._run_on(arguments[:count], feeds, seed)

    def _find_device(self, feeds: Mapping[str, Value]) -> torch.device:
        return next((x.device for x in self._layer_parameters()), super()._find_device(feeds))

    def _settings(self) -> tuple[object, ...]:
        parts = (f"{id(part)} {_options(part)}" for _, part in self._parts())
        return *super()._settings(), *parts

    def _run(self, feeds: Mapping[str, Value], seed: Any) -> tuple[Value, ...]:
        layers = {path: self._layer(path) for path in self._kinds}
        dtype = self._float_dtype and getattr(torch, self._float_dtype)

        def call(ctx: Context, path: str, x: torch.Tensor) -> Any:
            # Retyping leaves a value in float32 where a half may not hold it.
            with SoundConvolutions(ctx) if "Conv" in self._kinds[path][0] else nullcontext():
                y = layers[path](x.to(dtype) if dtype and x.is_floating_point() else x)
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
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in self._layer_parameters())
        with calling_layers(call, trains):
            return super()._run(feeds, seed)

    def stored_form(self) -> tuple[dict[str, Any], Sequence[Any], dict[str, Any]]:
        weights = {key: x for key, x in self._weights().items() if key not in self._borrowed}
        tensors = {}
        for path, (kind, arguments) in self._kinds.items():
            layer = _merged(self._layer(path))
            if kind != "Dropout":
                _check_kind(path, layer, kind, arguments)
                tensors.update({f"{path}.{name}": x for name, x in _tensors_of(layer).items()})
        return weights, self._origins, tensors

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):  # So that `aa.save` does not take it for the file's.
            destination._metadata[prefix[:-1]]["has_layers"] = True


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
