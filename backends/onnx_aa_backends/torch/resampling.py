"""The forms of Resize and GridSample that torch's own functions compute alike."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.resampling import Method, Stretch, grid_sample, resize
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch._private import is_forward_mode

_HALF_PIXEL = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")


@override(resize)
def torch_resize(ctx: Context, x: Array, stretches: Mapping[int, Stretch], method: Method) -> Array:
    is_image = x.ndim == 4 and stretches.keys() == {2, 3} and x.is_floating_point()
    if not is_image or not all(_is_like_torch(stretch, method) for stretch in stretches.values()):
        return NotImplemented
    size = (stretches[2].resized, stretches[3].resized)
    if method.mode == "nearest":
        return torch.nn.functional.interpolate(x, size)
    align_corners = method.transformation == "align_corners"
    return torch.nn.functional.interpolate(x, size, mode="bilinear", align_corners=align_corners)


def _is_like_torch(stretch: Stretch, method: Method) -> bool:
    # torch derives the scale from the sizes.
    if stretch.is_symbolic:
        if not (isinstance(stretch.scale[0], float) and stretch.scale[0].is_integer()):
            return False
    elif stretch.resized * stretch.scale[1] != stretch.length * stretch.scale[0]:
        return False
    if method.mode == "nearest":
        # It finds indices in float32, which is exact for these factors.
        repeats = (method.transformation, method.nearest_mode) == ("asymmetric", "floor") or (
            method.transformation in _HALF_PIXEL and method.nearest_mode.startswith("round")
        )
        return repeats and stretch.factor in (2, 4, 8)
    # Shrinking is faster from tables. Growing also leaves antialiasing without effect.
    is_known = method.transformation in (*_HALF_PIXEL, "align_corners")
    return is_known and method.mode == "linear" and stretch.factor > 1


@override(grid_sample)
def torch_grid_sample(
    ctx: Context, x: Array, grid: Array, *, mode: str, padding_mode: str, align_corners: bool
) -> Array:
    # torch breaks the ties of "nearest" differently in a mirrored image.
    has_mode = x.ndim in {"linear": (4, 5), "cubic": (4,), "nearest": ()}[mode]
    if not has_mode or x.is_complex():
        return NotImplemented
    if is_forward_mode():  # torch's own has no forward derivative.
        return NotImplemented
    return torch.nn.functional.grid_sample(x, grid, f"bi{mode}", padding_mode, align_corners)
