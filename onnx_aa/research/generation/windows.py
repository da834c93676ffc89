"""Recipes for convolutions and pools."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import numpy as np

from onnx_aa.core.value_types import HostArray
from onnx_aa.kernels._kernel import MICROSOFT
from onnx_aa.research.generation.draw import Draw, has_nan, recipe


@dataclass
class _Window:
    """Each field has a number for each spatial axis."""

    image: HostArray
    kernel: HostArray
    strides: HostArray
    span: HostArray
    padding: HostArray
    """Of both ends together."""

    @property
    def counts(self) -> HostArray:
        return np.asarray((self.image + self.padding - self.span) // self.strides + 1)


def _window(d: Draw, rank: int | None = None) -> _Window:
    """Set the attributes of a window that fits its image, with pads smaller than the kernel."""
    rank = rank or d.pick(1, 2, 2, 3)
    kernel = d.rng.randint(1, 4 - (rank == 3), rank)
    d.maybe(strides=d.integers(rank, 1, 3))
    if d.chance(0.4):
        d.set(dilations=d.integers(rank, 1, 2))
    strides, dilations = (np.array(d.get(name) or [1] * rank) for name in ("strides", "dilations"))
    span = (kernel - 1) * dilations + 1
    if d.has("auto_pad") and d.chance(0.35):
        d.set(auto_pad=d.pick("VALID", "SAME_UPPER", "SAME_LOWER"))
        is_same = d.get("auto_pad") != "VALID"
        d.mark("SAME padding where the stride exceeds the window", is_same and any(strides > span))
    else:
        d.maybe(pads=d.rng.randint(0, np.tile(kernel, 2)).tolist())
    d.set(kernel_shape=kernel.tolist())
    padding = np.reshape(d.get("pads") or [0] * 2 * rank, (2, rank)).sum(axis=0)
    return _Window(span + d.rng.randint(0, 4, rank), kernel, strides, span, padding)


def convolution_shapes(d: Draw) -> tuple[list[int], list[int]]:
    window = _window(d)
    d.maybe(group=d.integer(1, 3))
    groups, (inputs, outputs) = d.get("group") or 1, d.integers(2, 1, 2)
    if d.chance():
        del d.attributes["kernel_shape"]
    image = [min(d.size(), 2), groups * inputs, *window.image.tolist()]
    return image, [groups * outputs, inputs, *window.kernel.tolist()]


@recipe("Conv")
@recipe("FusedConv", domain=MICROSOFT)
def conv(d: Draw) -> None:
    image, weights = convolution_shapes(d)
    d.tensors(-1, 1, X=image, W=weights, B=weights[:1])
    d.set(activation=d.pick("Relu", "Tanh", "Sigmoid"))


@recipe("ConvTranspose")
def conv_transpose(d: Draw) -> None:
    window = _window(d)
    d.maybe(group=d.integer(1, 3))
    groups, (inputs, outputs) = d.get("group"), d.integers(2, 1, 2)
    image = [min(d.size(), 2), groups * inputs, *np.maximum(window.image - 2, window.kernel)]
    weights = [groups * inputs, outputs, *window.kernel]
    d.tensors(-1, 1, X=image, W=weights, B=[groups * outputs])
    is_same = d.get("auto_pad").startswith("SAME")
    if not is_same:
        d.maybe(output_padding=d.rng.randint(0, window.strides).tolist())
    d.mark("the side of the odd pad before opset 11", is_same and d.version < 11)


@recipe("DeformConv")
def deform_conv(d: Draw) -> None:
    window = _window(d, 2)
    d.maybe(group=d.integer(1, 2), offset_group=d.integer(1, 2))
    batch, taps = d.integer(1, 2), d.get("offset_group") * prod(window.kernel)
    d.tensors(-1, 1, X=[batch, 2, *window.image], W=[2, 2 // d.get("group"), *window.kernel], B=[2])
    d.tensors(-1, 1, offset=[batch, 2 * taps, *window.counts], mask=[batch, taps, *window.counts])
    d.slack = 4


@recipe("CausalConvWithState")
def causal_conv(d: Draw) -> None:
    batch, channels, taps = d.integers(3, 1, 3)
    d.maybe(dilation=d.integer(1, 2), activation=d.pick("none", "silu", "swish"))
    history = (taps - 1) * (d.get("dilation") or 1)
    d.tensors(input=[batch, channels, d.size()], weight=[channels, 1, taps], bias=[channels])
    d.tensors(past_state=[batch, channels, history])


@recipe("MaxPool", exact=True)
@recipe("AveragePool LpPool")
def pool(d: Draw) -> None:
    window = _window(d)
    is_max = d.op_type == "MaxPool"
    if d.get("auto_pad") in ("NOTSET", "VALID") and d.chance(0.1):
        window.image = np.maximum(window.span - window.padding - window.strides + 1, 1)
    d.mark("a window longer than the input", any(window.image + window.padding < window.span))
    x = d.tensor(0, [min(d.size(), 2), d.integer(1, 2), *window.image], special=is_max)
    d.flags("count_include_pad storage_order")
    d.maybe(p=d.integer(1, 3))
    d.some_outputs()
    if d.get("auto_pad") == "NOTSET":
        d.flags("ceil_mode")
    overhangs = d.get("ceil_mode") and any(
        (window.image + window.padding - window.span) % window.strides
    )
    d.mark("NaN in a maximum or minimum", has_nan(x))
    d.mark("whether the overhang counts as padding", overhangs and d.get("count_include_pad"))
    d.mark("a last window that starts in the padding", overhangs and d.version < 22)
    if d.outputs == 2:
        d.mark("the index of a tie", np.unique(x).size < x.size)
        d.mark("column major order in 3-D", d.get("storage_order") and x.ndim == 5)


@recipe("GlobalMaxPool", exact=True)
@recipe("GlobalAveragePool GlobalLpPool")
def global_pool(d: Draw) -> None:
    d.tensor(0, [d.size(), *d.shape(2, 4, empty=False)])
    d.maybe(p=d.integer(1, 3))


@recipe("MaxUnpool", exact=True)
def max_unpool(d: Draw) -> None:
    rank = d.integer(1, 3)
    kernel, pooled = d.rng.randint(1, 3, rank), d.rng.randint(1, 3, rank)
    strides = kernel + d.integer(0, 1)
    x = d.tensor(0, [*d.integers(2, 1, 2), *pooled])
    unpooled = [*x.shape[:2], *((pooled - 1) * strides + kernel)]
    d.set(kernel_shape=kernel.tolist(), strides=strides.tolist())
    d.set(I=d.rng.permutation(prod(unpooled))[: x.size].reshape(x.shape))
    d.maybe(output_shape=unpooled)


@recipe("Col2Im")
def col2im(d: Draw) -> None:
    window = _window(d, d.integer(2, 3))
    rows = d.integer(1, 2) * prod(window.kernel)
    x = d.tensor(0, [d.integer(1, 2), rows, prod(window.counts)])
    d.set(image_shape=window.image, block_shape=window.kernel)
    d.mark("the sum of bools or strings", x.dtype.kind in "bO")
