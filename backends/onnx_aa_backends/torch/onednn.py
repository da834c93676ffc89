"""Layers through oneDNN on a CPU, with each constant weight packed once.

These operators are private to torch and have no derivatives, so they serve inference alone, in the
interpreter and in compiled code. Convolutions take and give channels-last tensors, which keeps a
network in that layout.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple, Unpack

import torch

from onnx_aa.core.backend import Recipe
from onnx_aa.core.context import Context
from onnx_aa.core.libraries import get_backend
from onnx_aa.core.limits import Limits
from onnx_aa.core.memory import release_pages
from onnx_aa.core.run import current_run
from onnx_aa.core.symbols import has_symbols, is_at_least, is_zero
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.fused import fused_conv, fused_linear
from onnx_aa.primitives.windows import Placement, Windows
from onnx_aa_backends._overrides import override
from onnx_aa_backends._prepacking import is_constant, note_constant, prepacked
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch._private import base_or_self, mkldnn
from onnx_aa_backends.torch.activations import gelu_may_have_overflowed
from onnx_aa_backends.torch.conv_shapes import is_sound, may_miss_input
from onnx_aa_backends.torch.modes import is_compiled, is_inference

HAS_ONEDNN: bool = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
_LEAST_PRODUCTS = 2**19
"""A call costs 15 µs or more, which is the time of about this many multiplications."""
_MOST_TO_PACK = 2**24
"""A larger weight that lies as [out, in], as a tied embedding does, gains too little for a copy."""
_SHORTEST_ROW = 64
_POST_OPERATIONS = {"gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh"), "silu": ("swish", "")}
"""oneDNN's ReLU is left out, because it turns NaN into 0."""


@override(fused_linear)
def packed_linear(
    ctx: Context,
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None = None,
    *,
    activation: str | None,
) -> Array:
    is_row = is_compiled() and x.dtype is torch.float32 and is_at_least(len(weight), x.numel())
    if is_row and len(weight) >= _SHORTEST_ROW and _suits(x, weight, bias, residual):
        return _finish(ctx, _row_product(ctx, x, weight, bias), residual, activation)
    if is_at_least(_LEAST_PRODUCTS - 1, x.numel() * weight.shape[1]):
        return NotImplemented
    if not _suits(x, weight, bias, residual):
        return NotImplemented
    if weight.numel() > _MOST_TO_PACK and weight.T.is_contiguous():
        packed = weight.T
    else:
        packed = packed_once(_pack_linear, weight)
    name, algorithm, rest = _post_operation(activation, residual)
    rows = x.reshape(-1, x.shape[-1])
    y = mkldnn._linear_pointwise.default(rows, packed, _dense(bias), name, [], algorithm)
    if (name, algorithm) == _POST_OPERATIONS["gelu"] and gelu_may_have_overflowed(ctx, y):
        return NotImplemented
    return _finish(ctx, y.view(*x.shape[:-1], -1), residual, rest)


def _pack_linear(weight: Array) -> Array:
    packed = mkldnn._reorder_linear_weight(weight.T)
    release(weight)
    return packed


def _row_product(ctx: Context, x: Array, weight: Array, bias: Array | None) -> Array:
    """One row waits for memory. Inductor's own loop reads the weight in order."""
    by_output = weight.T if weight.T.is_contiguous() else packed_once(_by_output, weight)
    y = (ctx.primitives.store(x)[..., None, :] * by_output).sum(-1)
    return y if bias is None else y + bias


def _by_output(weight: Array) -> Array:
    turned = weight.T.contiguous()
    release(weight)
    return turned


@override(fused_conv)
def packed_conv(
    ctx: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    residual: Array | None = None,
    *,
    activation: str | None,
    group: int,
    **placement: Unpack[Placement],
) -> Array:
    if not (_suits_windows(x, w, placement["pads"]) and _suits(x, w, bias, residual)):
        return NotImplemented
    windows = Windows(w.shape[2:], **placement)
    if may_miss_input(x.shape[2:], windows) or not is_sound(x, w, windows):
        return NotImplemented
    padding, steps, gaps = _for_two_axes(windows)
    image, options = _as_image(x), (padding, steps, gaps, group)
    if x.ndim == 3 and group == 1 and _is_short(x, w, windows):
        y = _short_signal_conv(ctx, x, w, bias, windows)
        return _finish(ctx, y, residual, activation)
    if not has_symbols(x.shape):
        packed = packed_once(_pack_conv, w, options, given=(image.shape,))
    elif windows.is_pointwise and group == 1:  # A product's packed layout suits every size.
        y = ctx.primitives.linear(x.movedim(1, -1), w.flatten(1).T, bias)
        return _finish(ctx, y.movedim(-1, 1), residual, activation)
    elif has_one_layout(x) and w[0].numel() > 1:
        packed = packed_once(_channels_last, w)
    else:
        return NotImplemented
    name, algorithm, rest = _post_operation(activation, residual)
    convolve = mkldnn._convolution_pointwise.default
    y = convolve(image, packed, _dense(bias), *options, name, [], algorithm)
    if (name, algorithm) == _POST_OPERATIONS["gelu"] and gelu_may_have_overflowed(ctx, y):
        return NotImplemented
    return _finish(ctx, y if x.ndim == 4 else y.squeeze(2), residual, rest)


def _pack_conv(w: Array, options: Sequence[Any], image: Sequence[int]) -> Array:
    return mkldnn._reorder_convolution_weight(_as_image(w), *options, image)


def _pack_conv_transpose(w: Array, options: Sequence[Any], image: Sequence[int]) -> Array:
    return mkldnn._reorder_convolution_transpose_weight(_as_image(w), *options, image)


def _channels_last(w: Array) -> Array:
    return _as_image(w).clone(memory_format=torch.channels_last)


def _is_short(x: Array, w: Array, windows: Windows) -> bool:
    (count,) = windows.counts(x.shape[2:]) if is_compiled() else [x.shape[2] + sum(windows.pads[0])]
    return is_at_least(len(w), x.shape[0] * count) and not is_zero(count)


def _short_signal_conv(
    ctx: Context, x: Array, w: Array, bias: Array | None, windows: Windows
) -> Array:
    """One product with the weight as it lies, for windows that take less room than the weight.

    Signals mostly change in length from run to run, so a packed copy would seldom serve twice.
    """
    (span,), (stride,), (gap,), (pads,) = windows.spans, *windows[1:]
    padded = torch.constant_pad_nd(x, pads) if any(pads) else x
    rows = padded.unfold(2, span, stride)[..., ::gap].transpose(1, 2).flatten(2)
    if is_compiled():
        return ctx.primitives.linear(rows.contiguous(), w.flatten(1).T, bias).mT
    return mkldnn._linear_pointwise.default(rows, w.flatten(1), _dense(bias), "none", [], "").mT


def packed_conv_transpose(
    x: Array, w: Array, bias: Array | None, windows: Windows, group: int
) -> Array:
    if group != 1 or not _suits_windows(x, w, windows.pads) or not _suits(x, w, bias):
        return NotImplemented
    padding, *steps = _for_two_axes(windows)
    image, options = _as_image(x), (padding, (0, 0), *steps, group)
    if is_compiled():  # torch cannot trace the packed form.
        filters = packed_once(_channels_last, w)
        y = torch.conv_transpose2d(image, filters, bias, steps[0], padding, 0, 1, steps[1])
        return y if x.ndim == 4 else y.squeeze(2)
    packed = packed_once(_pack_conv_transpose, w, options, given=(image.shape,))
    convolve = mkldnn._convolution_transpose_pointwise.default
    y = convolve(image, packed, _dense(bias), *options, "none", [], "")
    return y if x.ndim == 4 else y.squeeze(2)


@cache
def has_avx() -> bool:
    """Without it, torch multiplies small integers in a plain loop."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@cache
def _has_operators() -> bool:
    names = ["_linear_pointwise", "_convolution_pointwise", "_convolution_transpose_pointwise"]
    return HAS_ONEDNN and all(hasattr(mkldnn, name) for name in names)


def _suits(x: Array, weight: Array, *others: Array | None) -> bool:
    tensors = (x, weight, *others)
    return (
        is_whole_constant(weight)
        and all(t is None or (t.is_cpu and t.dtype is x.dtype) for t in tensors)
        and _has_operators()
        and (x.dtype is torch.float32 or (x.dtype is torch.bfloat16 and _private.has_bfloat16()))
        and _private.is_onednn_enabled()
        and is_inference(tensors)
    )


def _suits_windows(x: Array, w: Array, pads: Sequence[tuple[int, int]]) -> bool:
    if x.ndim not in (3, 4) or 0 in x.shape or not is_even(pads):
        return False
    if x.ndim == 3 and is_compiled():  # There a short signal becomes a product, however small.
        return True
    products = x.numel() // x.shape[1] * w.numel()
    return w.shape[1] == 1 or not is_at_least(_LEAST_PRODUCTS - 1, products)


def has_one_layout(x: Array) -> bool:
    """Whether an image with its channels last cannot pass for one with its channels first.

    For symbolic sizes, Inductor would take oneDNN's result to have them first too.
    """
    return bool(x.shape[1] > 1 and prod(x.shape[2:]) > 1)


def is_even(pads: Sequence[tuple[int, int]]) -> bool:
    """torch's convolutions take one amount for both ends of an axis, and no negative one."""
    return all(not has_symbols((before, after)) and before == after >= 0 for before, after in pads)


def is_whole_constant(weight: Array) -> bool:
    """Slices of a constant are not packed: there could be any number, and each would be kept."""
    base = base_or_self(weight)
    return is_constant(base) and (base is weight or base.numel() == weight.numel())


class _View(NamedTuple):
    """A view of a constant, as a key. A trace has only a fake tensor for it, with the real base."""

    base: Array
    geometry: tuple[Any, ...]


def packed_once(pack: Callable[..., Any], *arguments: Any, given: tuple[Any, ...] = ()) -> Any:
    """`pack(*arguments, *given)`, kept while the first argument lives and `given` stays equal.

    Tensors among the arguments are whole constants. The layout that oneDNN wants can depend on the
    input's shape. Handed another packed layout, it converts on every call, up to 200 times more
    slowly than it convolves.
    """
    views = [
        _View(base_or_self(x), (x.shape, x.stride(), x.storage_offset()))
        if isinstance(x, torch.Tensor)
        else x
        for x in arguments
    ]
    packed = _packed(pack, views, given)
    if (recording := current_run().recording) is not None:
        for index, x in enumerate(_private.tree_leaves(packed)):
            if isinstance(x, torch.Tensor):
                recording.recipes[id(x)] = Recipe(x, _packed_part, (index, pack, views, given))
    return packed


def _packed(pack: Callable[..., Any], views: Sequence[Any], given: tuple[Any, ...]) -> Any:
    def pack_for_any_mode() -> Any:
        with _private.without_dispatch_modes(), torch.inference_mode(False):
            real = [x.base.as_strided(*x.geometry) if type(x) is _View else x for x in views]
            return pack(*real, *given)

    (base, geometry), *rest = views
    return prepacked(base, (pack, geometry, *rest), pack_for_any_mode, given)


def _packed_part(index: int, pack: Callable[..., Any], views: Any, given: Any) -> Array:
    """Stored code gets its packed weights from this."""
    note_constant(views[0].base)
    return _private.tree_leaves(_packed(pack, views, given))[index]


def release(*weights: Array | None) -> None:
    """Give back the pages of weights that are now held in another form."""
    for weight in weights:
        if weight is not None:
            release_pages(weight.data_ptr(), weight.nbytes)


@cache
def packing_context() -> Context:
    """For the formulas that unpack a weight. Stored code packs outside any node."""
    return Context(get_backend("torch", "cpu"), Limits())


def _as_image(x: Array) -> Array:
    return x if x.ndim == 4 else x.unsqueeze(2)


def _for_two_axes(windows: Windows) -> tuple[tuple[int, ...], ...]:
    """Padding, strides and dilations for two axes. A signal is an image of height 1."""
    _, strides, dilations, pads = windows
    return (0, *(pad for pad, _ in pads))[-2:], (1, *strides)[-2:], (1, *dilations)[-2:]


def _dense(bias: Array | None) -> Array | None:
    return None if bias is None else bias.contiguous()


def _post_operation(activation: str | None, residual: Array | None) -> tuple[str, str, str | None]:
    """The name and algorithm of what oneDNN applies, and the activation that is left to us."""
    if residual is None and activation in _POST_OPERATIONS:
        return *_POST_OPERATIONS[activation], None
    return "none", "", activation


def _finish(ctx: Context, y: Array, residual: Array | None, activation: str | None) -> Array:
    if is_compiled():
        return ctx.primitives.activate(y if residual is None else y + residual, activation)
    if residual is not None:
        y.add_(residual)  # `y` is new, and still in the cache.
    if activation == "relu6":
        return y.clamp_(0, 6)
    return y.relu_() if activation == "relu" else ctx.primitives.activate(y, activation)
