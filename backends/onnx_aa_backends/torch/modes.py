"""Whether torch is doing more than computing: recording, transforming or differentiating."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_innermost_proxy_mode

MODULES: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""Every module of `to_torch` by its `id`, which is how a graph that Dynamo records names it."""
_FAKE = torch._C._TorchDispatchModeKey.FAKE


def is_faking() -> bool:
    """Whether operations give tensors that have shapes but no values."""
    return torch._C._get_dispatch_mode(_FAKE) is not None


def is_recording() -> bool:
    """Whether operations go into a graph, or are being tried out for one."""
    return is_faking() or get_innermost_proxy_mode() is not None


def is_forward_mode() -> bool:
    """Whether tensors may carry tangents, as under `torch.func.jvp` or `forward_ad`."""
    return forward_ad._current_level >= 0


def is_plain_inference(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether only the values of a result matter, so that an opaque function may compute them."""
    is_transformed = (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch._C._is_any_autocast_enabled()
        or torch.is_autocast_enabled("cpu")
        or is_forward_mode()
    )
    wants_gradients = torch.is_grad_enabled()
    return not is_transformed and not any(
        x is not None and (x.is_meta or (wants_gradients and x.requires_grad)) for x in tensors
    )


def is_recorded_on_cpu(x: torch.Tensor) -> bool:
    """Whether a tensor stands in for one of a graph that Inductor may hand to oneDNN."""
    return is_faking() and x.is_cpu
