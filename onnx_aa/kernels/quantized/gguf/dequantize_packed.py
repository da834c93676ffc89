"""DequantizePacked."""

from __future__ import annotations

from math import prod

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._kernel import kernel, type_from
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.kernels.quantized.gguf._blocks import FORMATS, Blocks


@kernel("DequantizePacked", since=29, output_types=type_from("output_dtype"))
def dequantize_packed(
    ctx: Context, x: Array, format: str, shape: tuple[int, ...], output_dtype: DataType
) -> Array:
    if format not in FORMATS:
        raise InvalidArgumentError(
            f'"format" is "{format}". Choose from: {", ".join(sorted(FORMATS))}.'
        )
    elements, size, decode = FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise InvalidArgumentError(
            f'"shape" is {list(shape)}, and a block of {format} has {elements} elements. Give '
            f"sizes of 0 or more, the last a multiple of {elements}."
        )
    count = prod(shape) // elements
    check_shape("x", x, (count * size,))
    ctx.reserve(shape, ctx.dtype(output_dtype))
    return ctx.xp.reshape(decode(Blocks(ctx, ctx.xp.reshape(x, (count, size)))), shape)
