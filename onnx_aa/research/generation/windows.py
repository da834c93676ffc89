"""Recipes for convolutions, pools, resizing, sampling, regions and signals."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.value_types import FLOATS, HALVES, HostArray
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


def _window(d: Draw, rank: int | None = None, overpads: bool = False) -> _Window:
    """Set the attributes of a window that fits its padded image.

    Only with `overpads` may a window hold nothing but padding.
    """
    rank = rank or d.pick(1, 2, 2, 2, 3)
    # Square windows of 1 and 3 have kernels of their own in every runtime.
    side = d.pick(1, 3, 3, 5 if rank < 3 else 2)
    kernel = np.full(rank, side) if d.chance() else d.rng.randint(1, 5 - rank // 2, rank)
    d.maybe(strides=d.pick(d.integers(rank, 1, 4), [2] * rank))
    if d.chance(0.4):
        d.set(dilations=d.integers(rank, 1, 3 - rank // 3))
    strides, dilations = (np.array(d.get(name) or [1] * rank) for name in ("strides", "dilations"))
    span = (kernel - 1) * dilations + 1
    if d.has("auto_pad") and d.chance(0.35):
        d.set(auto_pad=d.pick("VALID", "SAME_UPPER", "SAME_LOWER"))
        is_same = d.get("auto_pad") != "VALID"
        d.mark("SAME padding where the stride exceeds the window", is_same and any(strides > span))
    elif d.chance(0.8):
        d.set(pads=d.rng.randint(0, np.tile(span + 2 if overpads else kernel, 2)).tolist())
    d.set(kernel_shape=kernel.tolist())
    pads = np.reshape(d.get("pads") or [0] * 2 * rank, (2, rank))
    padding = pads.sum(axis=0)
    least = np.maximum(span - padding, dilations)
    image = np.array([*d.integers(rank - 1, 1, 6), d.size(1, 6)])
    image = np.where(image > 6, np.maximum(image, span), least + image - 1)
    window = _Window(image, kernel, strides, span, padding)
    is_odd = any((span - (image - 1) % strides - 1) % 2)
    d.cover(single=1 in window.counts, skips=any(strides > span), overpads=np.any(pads >= span))
    d.cover(odd_padding=d.get("auto_pad") if is_odd else None, uneven=any(pads[0] != pads[1]))
    d.cover(kernel=min(kernel.max(), 4), pads_exceed_image=np.any(pads > image))
    return window


def _channels(d: Draw) -> tuple[int, int, int]:
    """The number of groups, and of the inputs and the outputs of each."""
    if d.chance(0.25):  # Depthwise.
        groups, inputs, outputs = d.size(2), 1, d.integer(1, 2)
    else:
        groups, (inputs, outputs) = d.pick(1, 1, 2, 3), d.sizes(2)
    d.set(group=groups if groups > 1 else d.pick(1, None))
    d.cover(group=min(groups, 2), depthwise=inputs == 1)
    return groups, inputs, outputs


def convolution_shapes(d: Draw) -> tuple[list[int], list[int]]:
    window = _window(d, overpads=d.chance(0.4))
    groups, inputs, outputs = _channels(d)
    if d.chance():
        del d.attributes["kernel_shape"]
    image = [min(d.size(0, 2), 2), groups * inputs, *window.image.tolist()]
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
    groups, inputs, outputs = _channels(d)
    image = [min(d.size(0, 2), 2), groups * inputs, *np.maximum(window.image - 2, window.kernel)]
    weights = [groups * inputs, outputs, *window.kernel]
    d.tensors(-1, 1, X=image, W=weights, B=[groups * outputs])
    is_same = d.get("auto_pad").startswith("SAME")
    if not is_same:
        d.maybe(output_padding=d.rng.randint(0, window.strides).tolist())
    if d.get("auto_pad") == "NOTSET" and not d.get("pads") and d.version >= 11:
        whole = (np.array(image[2:]) - 1) * window.strides + window.span
        whole += d.get("output_padding") or 0
        d.maybe(output_shape=np.maximum(whole - d.integers(len(whole), 0, 3), 1).tolist())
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
    batch, channels, taps = d.integer(1, 3), d.size(1, 3), d.integer(1, 4)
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
    channels = d.size(1, 2)
    x = d.tensor(0, [min(d.size(0, 2), 2), channels, *window.image], special=is_max)
    d.flags("count_include_pad storage_order")
    d.maybe(p=d.integer(1, 3))
    d.some_outputs()
    if d.get("auto_pad") == "NOTSET":
        d.flags("ceil_mode")
    overhangs = d.get("ceil_mode") and any(
        (window.image + window.padding - window.span) % window.strides
    )
    last = (window.counts * window.strides).tolist()
    starts_outside = any(last >= window.image + (d.get("pads") or [0] * len(last))[: len(last)])
    d.cover(overhang=("dropped" if starts_outside else "kept") if overhangs else None)
    d.mark("NaN in a maximum or minimum", has_nan(x))
    d.mark("whether the overhang counts as padding", overhangs and d.get("count_include_pad"))
    d.mark("a last window that starts in the padding", overhangs and d.version < 22)
    if d.outputs == 2:
        if x.dtype.itemsize >= 4:
            x.flat[:] = d.rng.permutation(x.size) - x.size // 2
        d.mark("the index of a tie", np.unique(x).size < x.size)
        d.mark("column major order in 3-D", d.get("storage_order") and x.ndim == 5)


@recipe("GlobalMaxPool", exact=True)
@recipe("GlobalAveragePool GlobalLpPool")
def global_pool(d: Draw) -> None:
    shape = d.shape(2, 4, empty=False)
    x = d.tensor(0, [min(d.size(), 3), *shape])
    d.mark("NaN in a maximum or minimum", has_nan(x))
    d.maybe(p=d.integer(1, 3))


@recipe("MaxUnpool", exact=True)
def max_unpool(d: Draw) -> None:
    rank = d.integer(1, 3)
    kernel, pooled = d.rng.randint(1, 3, rank), np.array(d.shape(rank, rank, empty=False))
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


_COORDINATES = {
    **dict.fromkeys(("half_pixel", "pytorch_half_pixel", "align_corners"), range(99)),
    **dict.fromkeys(("asymmetric", "tf_crop_and_resize"), range(99)),
    "tf_half_pixel_for_nn": range(13),
    "half_pixel_symmetric": range(19, 99),
}
"""With the versions that have them."""
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@recipe("Resize")
def resize(d: Draw) -> None:
    """The scales are powers of two, or the mode is smooth, so that no rounding picks a pixel."""
    if d.chance(0.6):  # Only floats can be interpolated.
        d.prefer(*(type_ for type_ in d.focus.types if type_ in FLOATS), DataType.FLOAT)
    type_ = d.type(0)
    modes = ["nearest", "linear", "cubic"][: 2 + (d.version > 10)]
    mode = d.pick(*modes) if type_ in FLOATS or d.chance(0.2) else "nearest"
    mode = "nearest" if type_ == DataType.STRING else mode
    lengths = np.minimum(d.sizes(2, 2, 6), 67)  # Further out, float32 blurs a position.
    options = (0.25, 0.5, 1, 2, 4) if mode == "nearest" else (0.25, 0.5, 0.75, 1, 1.5, 2, 2.5)
    scales = np.array([1.0, 1, *(d.pick(*(s for s in options if s * n >= 1)) for n in lengths)])
    known = [name for name, versions in _COORDINATES.items() if d.version in versions]
    d.set(coordinate_transformation_mode=d.pick(None, *known))
    coordinates = d.get("coordinate_transformation_mode")
    if coordinates == "pytorch_half_pixel":  # It differs from half_pixel for a single element.
        scales[2], lengths[0] = 0.25, 4
    elif coordinates == "half_pixel_symmetric":  # And this one where a length is rounded.
        scales[2], lengths[0] = 1.5, lengths[0] | 1
    elif mode == "nearest":  # Positions halfway between two pixels.
        scales[2] = 2 if coordinates in ("asymmetric", None) else 0.5
        lengths += -lengths % 4
    x = d.tensor(0, [d.integer(1, 2), d.size(1, 2), *lengths])
    sizes = (scales * x.shape).astype(int)
    is_crop, is_whole = coordinates == "tf_crop_and_resize", all(sizes == scales * x.shape)
    axes = d.sample([2, 3], 2) if d.has("axes") and d.chance(0.4) else None
    kept = axes or slice(None)
    d.set(mode=mode, axes=axes)
    d.maybe(roi=[])
    if is_crop:
        roi = np.array([[0, 0, 0.125, -0.28125], [1, 1, d.pick(0.75, 1.15625), 0.875]])
        d.set(roi=roi[:, kept].ravel())
        d.maybe(extrapolation_value=3.0)
    if d.has("sizes") and (is_crop or d.chance()):
        d.set(sizes=sizes[kept], scales=[] if d.version == 11 else None)
        if axes and not is_crop:
            d.set(keep_aspect_ratio_policy=d.pick("stretch", "not_larger", "not_smaller"))
    else:
        d.set(scales=scales[kept])
    is_scaled = d.get("sizes") is None or d.get("keep_aspect_ratio_policy") not in (None, "stretch")
    if mode == "nearest":
        d.maybe(nearest_mode=d.pick(*_ROUNDINGS))
        is_rounded = coordinates == "align_corners" or is_crop or not is_whole
        d.mark("a position that rounding moves past a pixel", is_rounded)
        d.cover(tie=d.get("nearest_mode") if coordinates != "pytorch_half_pixel" else None)
    else:
        d.flags("antialias")
    if mode == "cubic":
        d.maybe(cubic_coeff_a=-0.5, exclude_outside=1)
    d.cover(single=1 in sizes[2:], shrinks=min(scales) < 1, whole=is_whole)
    is_cornered = coordinates in ("align_corners", "pytorch_half_pixel") and is_scaled
    d.mark("whether a resized length is rounded", is_cornered and not is_whole)
    d.mark("a crop to the input's own size", is_crop and any(sizes[2:] == lengths))
    d.mark("a scale that leaves the size", any((sizes == x.shape) & (scales != 1)))
    d.mark("a single pixel between the corners", coordinates == "align_corners" and 1 in sizes[2:])
    d.mark("interpolating what is not a float", mode != "nearest" and type_ not in FLOATS)
    d.mark("the coordinates before opset 11", d.version == 10 and not _repeats(mode, scales))
    d.precision = DataType.FLOAT


def _repeats(mode: str, scales: object) -> bool:
    """Whether each pixel is just repeated, as it is under any reading of the coordinates."""
    return mode == "nearest" and not np.any(np.mod(np.asarray(scales), 1))


@recipe("Upsample")
def upsample(d: Draw) -> None:
    x = d.tensor(0, d.shape(4, 4, empty=False))
    is_smooth = x.dtype.kind == "f" and d.chance(0.3)
    mode = ("bilinear" if d.version == 1 else "linear") if is_smooth else "nearest"
    height, width = (d.pick(1.0, 1.5, 2.0, 3.0, 4.0) for _ in range(2))
    d.set(mode=mode, scales=[1.0, 1.0, height, width], height_scale=height, width_scale=width)
    d.mark("the coordinates before opset 11", not _repeats(mode, [height, width]))


@recipe("GridSample")
@recipe("GridSample", domain=MICROSOFT)
def grid_sample(d: Draw) -> None:
    rank = d.pick(2, 2, 3) if d.version >= 20 else 2
    mode = d.pick(*["nearest", "linear", "cubic"][: 5 - rank])
    points = [*d.integers(rank - 1, 1, 3), d.size(1)]
    x = d.tensor(0, [d.integer(1, 2), d.size(1, 2), *d.integers(rank, 2, 5)], -5, 5)
    mode = "nearest" if x.dtype == object else mode
    d.tensor(1, [x.shape[0], *points, rank], *d.pick((-1.5, 1.5), (-4, 4)))
    d.set(mode=mode if d.version >= 20 or mode == "nearest" else f"bi{mode}")
    d.maybe(padding_mode=d.pick("zeros", "border", "reflection"), align_corners=d.integer(0, 1))
    d.mark("interpolating what is not a float", mode != "nearest" and d.type(0) not in FLOATS)
    is_coarse = {d.type(0), d.type(1)} & HALVES
    d.mark("a position that rounding moves past a pixel", mode == "nearest" and is_coarse)
    d.mark("where cubic taps are clamped", mode == "cubic" and d.get("padding_mode") != "zeros")
    d.slack = 4


@recipe("AffineGrid")
def affine_grid(d: Draw) -> None:
    rank, batch = d.integer(2, 3), d.integer(1, 2)
    d.tensor(0, [batch, rank, rank + 1])
    sizes = d.shape(rank, rank, empty=False)
    d.maybe(size=[batch, 1, *sizes], align_corners=d.integer(0, 1))
    d.mark("a single pixel between the corners", d.get("align_corners") and 1 in sizes)
    d.precision = DataType.FLOAT


@recipe("RoiAlign MaxRoiPool")
def regions(d: Draw) -> None:
    batch, count = d.integer(1, 2), d.integer(1, 3)
    d.tensor(0, [batch, d.size(1, 2), 8, 9])
    starts = d.rng.randint(0, 4, (count, 2))
    boxes = np.hstack([starts, starts + d.rng.randint(2, 5, (count, 2))])
    images = d.integers(count, 0, batch - 1)
    if d.op_type == "MaxRoiPool":
        d.set(rois=np.column_stack([images, boxes]), pooled_shape=d.integers(2, 1, 2))
        return
    # Some regions reach outside the image, and some are smaller than a pixel.
    d.set(rois=(boxes - 0.25 * (boxes > 0)) * d.pick(1, 1, 2, 0.125), batch_indices=images)
    d.maybe(output_height=2, output_width=d.integer(1, 3), sampling_ratio=d.integer(0, 2))
    d.maybe(mode=d.pick("avg", "avg", "max"), spatial_scale=0.5)
    d.maybe(coordinate_transformation_mode=d.pick("half_pixel", "output_half_pixel"))
    d.mark("what RoiAlign takes the maximum of", d.get("mode") == "max")
    d.slack = 4


@recipe("NonMaxSuppression", exact=True)
def non_max_suppression(d: Draw) -> None:
    """The corners are whole, so that some overlaps equal the threshold exactly."""
    batch, classes, count = *d.integers(2, 1, 2), min(d.size(1, 9), 70)
    d.flags("center_point_box")
    first, extent = d.rng.randint(0, 3, (batch, count, 2)), d.rng.randint(1, 4, (batch, count, 2))
    flips = d.rng.choice([-1, 1], extent.shape)
    second = extent if d.get("center_point_box") else first + extent * flips
    d.set(boxes=np.concatenate([first, second], axis=-1))
    d.set(scores=d.rng.uniform(-0.5, 1, (batch, classes, count)))
    d.set(max_output_boxes_per_class=[d.pick(0, 2, count, count)])
    d.maybe(iou_threshold=[d.pick(0.25, 0.5)], score_threshold=[0.3])


@recipe("DFT")
def dft(d: Draw) -> None:
    shape = d.shape(2, 3, empty=False)
    d.maybe(axis=d.integer(1, len(shape) - 1), dft_length=d.size(1, 6))
    form, d.slack = d.pick("forward", "inverse", "onesided"), max(1, max(shape) / 8)
    d.set(**{form: 1})
    d.tensor(0, [*shape, 1 if form == "onesided" else d.integer(1, 2)])


@recipe("STFT")
def stft(d: Draw) -> None:
    length = min(d.size(2, 5), 67)
    d.slack = max(1, length / 8)
    d.flags("onesided")
    parts = 1 if d.get("onesided") else d.integer(1, 2)
    d.tensor(0, [d.integer(1, 2), length + d.integer(0, 6), parts])
    d.tensors(window=[length])
    d.set(frame_step=d.integer(1, 3), frame_length=length)


@recipe("BlackmanWindow HammingWindow HannWindow MelWeightMatrix")
def table(d: Draw) -> None:
    d.maybe(size=d.size(2, 9), periodic=d.integer(0, 1), output_datatype=d.output_type())
    d.set(num_mel_bins=d.integer(1, 4), dft_length=d.pick(16, 32), sample_rate=8000)
    d.set(lower_edge_hertz=d.pick(16, 128), upper_edge_hertz=d.pick(2048, 3584))
    d.mark("rounding to an integer type", DataType(d.get("output_datatype")).is_integer())
    d.precision = DataType.FLOAT


@recipe("ImageDecoder", exact=True)
def image_decoder(d: Draw) -> None:
    height, width = d.sizes(2)
    portable_pixmap = f"P6\n{width} {height}\n255\n".encode() + d.rng.bytes(height * width * 3)
    d.set(encoded_stream=list(portable_pixmap))
    d.maybe(pixel_format=d.pick("RGB", "BGR", "Grayscale"))
    d.mark("the weights of the colours in grey", d.get("pixel_format") == "Grayscale")
