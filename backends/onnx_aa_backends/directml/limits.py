"""torch's native calls, for the arguments that DirectML accepts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.resampling import Method, Stretch, resize
from onnx_aa.primitives.windows import Windows, conv, conv_transpose, max_pool
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch.resampling import torch_resize
from onnx_aa_backends.torch.windows import torch_conv, torch_conv_transpose, torch_max_pool

_IMAGE_RANK = 4


@override(conv)
def directml_conv(ctx: Context, x: Array, *arrays: Array, **options: Any) -> Array:
    return torch_conv(ctx, x, *arrays, **options) if x.ndim == _IMAGE_RANK else NotImplemented


@override(conv_transpose)
def directml_conv_transpose(ctx: Context, x: Array, *arrays: Array, **options: Any) -> Array:
    is_image = x.ndim == _IMAGE_RANK
    return torch_conv_transpose(ctx, x, *arrays, **options) if is_image else NotImplemented


@override(max_pool)
def directml_max_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    return torch_max_pool(ctx, x, windows=windows) if x.ndim <= _IMAGE_RANK else NotImplemented


@override(resize)
def directml_resize(
    ctx: Context, x: Array, stretches: Mapping[int, Stretch], method: Method
) -> Array:
    return torch_resize(ctx, x, stretches, method) if x.ndim == _IMAGE_RANK else NotImplemented
