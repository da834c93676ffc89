"""Transformers models as plain functions of tensors. Importing this loads torch."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache


class FirstOutput(torch.nn.Module):
    """Return only a model's main output: its logits, or else its last hidden state."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, values: torch.Tensor, attention_mask: torch.Tensor | None = None) -> Any:
        options = {} if attention_mask is None else {"attention_mask": attention_mask}
        return self.model(values, **options)[0]


class DecodeStep(torch.nn.Module):
    """Map new tokens and each layer's past key and value to logits and the longer cache."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, input_ids: torch.Tensor, past: list[torch.Tensor]) -> tuple[Any, ...]:
        cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(input_ids, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for keys, values, _ in cache for tensor in (keys, values))


class ByName(torch.nn.Module):
    """Pass a model its inputs by name, and return the named outputs."""

    def __init__(
        self, model: torch.nn.Module, inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        results = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(results[name] for name in self.outputs)
