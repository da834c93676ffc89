"""Operators of ONNX's first opsets that never became standard, and that onnxruntime still runs."""

from __future__ import annotations

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels._shape_checks import check_rank, check_shape
from onnx_aa.kernels.nn.activations import softplus
from onnx_aa.kernels.nn.normalization import mean_variance_normalization
from onnx_aa.kernels.tensor.slicing import slice_

_IMAGES = ("N", "C", "H", "W")


@kernel("Affine", signature="X: T -> Y: T", constraints={"T": FLOATS})
def affine(ctx: Context, x: Array, alpha: float = 1.0, beta: float = 0.0) -> Array:
    """alpha * x + beta."""
    return alpha * x + beta


@kernel("Scale", signature="input: T -> output: T", constraints={"T": FLOATS})
def scale_(ctx: Context, input: Array, scale: float = 1.0) -> Array:
    """scale * x."""
    return scale * input


@kernel("ScaledTanh", signature="input: T -> output: T", constraints={"T": FLOATS})
def scaled_tanh(ctx: Context, input: Array, alpha: float, beta: float) -> Array:
    """alpha * tanh(beta * x)."""
    return alpha * ctx.xp.tanh(beta * input)


@kernel("ParametricSoftplus", signature="X: T -> Y: T", constraints={"T": FLOATS})
def parametric_softplus(ctx: Context, x: Array, alpha: float, beta: float) -> Array:
    """alpha * log(1 + exp(beta * x))."""
    return alpha * softplus(ctx, beta * x)


@kernel("ImageScaler", signature="input: T -> output: T", constraints={"T": FLOATS})
def image_scaler(
    ctx: Context, input: Array, scale: float = 1.0, bias: Array | None = None
) -> Array:
    """y[n, c, h, w] = scale * x[n, c, h, w] + bias[c]."""
    check_shape("input", input, _IMAGES)
    check_shape("bias", bias, input.shape[1:2])
    if bias is None:
        return scale * input
    return scale * input + ctx.xp.astype(bias, input.dtype)[:, None, None]


@kernel("Crop", signature="input: T -> output: T", constraints={"T": FLOATS}, halves=True)
def crop(ctx: Context, input: Array, border: tuple[int, ...], scale: tuple[int, ...] = ()) -> Array:
    """Remove the border [left, top, right, bottom] from each image.

    `scale` gives the result's [height, width] in place of the right and bottom.
    """
    check_shape("input", input, _IMAGES)
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise InvalidArgumentError(
            f'"border" is {list(border)} and "scale" is {list(scale)}. Give [left, top, right, '
            "bottom], and either [height, width] or no scale, none of them negative."
        )
    (left, top, right, bottom), (height, width) = border, input.shape[2:]
    rows, columns = scale or (height - top - bottom, width - left - right)
    if not (0 <= rows <= height - top and 0 <= columns <= width - left):
        raise InvalidArgumentError(
            f"the border {list(border)} and the scale {list(scale)} do not fit into an image of "
            f"{height} by {width}. Make them smaller."
        )
    return slice_(ctx, input, (top, left), (top + rows, left + columns), (2, 3))


@kernel(
    "DynamicSlice",
    signature="data: T, starts: Tind, ends: Tind, axes?: Tind -> output: T",
    constraints={"Tind": (DataType.INT32, DataType.INT64)},
    halves=True,
)
def dynamic_slice(
    ctx: Context,
    data: Array,
    starts: tuple[int, ...],
    ends: tuple[int, ...],
    axes: tuple[int, ...] = (),
) -> Array:
    """data[starts[i]:ends[i]] along each axes[i], as in Slice."""
    return slice_(ctx, data, starts, ends, axes)


@kernel("MeanVarianceNormalization", signature="input: T -> output: T", constraints={"T": FLOATS})
def mean_variance_normalization_1(
    ctx: Context, input: Array, across_channels: bool = False, normalize_variance: bool = True
) -> Array:
    """(x - mean) / deviation, for each channel or else `across_channels`.

    Before opset 9 there is no `axes`, and without `normalize_variance` it is x - mean.
    """
    check_rank("input", input, 2)
    axes = tuple(axis for axis in range(input.ndim) if across_channels or axis != 1)
    if normalize_variance:
        return mean_variance_normalization(ctx, input, axes)
    return input - ctx.primitives.mean(input, axes)
