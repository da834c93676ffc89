"""GridSample, and AffineGrid, which makes grids for it."""

from __future__ import annotations

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.kernels.vision._interpolation import from_inexact, to_inexact
from onnx_aa.primitives.resize import real_dtype

_MODES_16 = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}


@kernel("GridSample", since=16)
def grid_sample_16(
    ctx: Context, x: Array, grid: Array, mode: str, padding_mode: str, align_corners: bool
) -> Array:
    """Before opset 20 the modes are named for images. torch exports volumes with them too."""
    check_choice("mode", mode, _MODES_16)
    return grid_sample_20(ctx, x, grid, _MODES_16[mode], padding_mode, align_corners)


@kernel("GridSample", since=20)
def grid_sample_20(
    ctx: Context, x: Array, grid: Array, mode: str, padding_mode: str, align_corners: bool
) -> Array:
    xp, rank, type_ = ctx.xp, x.ndim - 2, ctx.input_types[0]
    check_choice("mode", mode, ("linear", "nearest", "cubic"))
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    if rank < 1:
        check_shape("X", x, ["N", "C", "D1", "..."])
    check_shape("grid", grid, [x.shape[0], *(f"D{i + 1}_out" for i in range(rank)), rank])
    shape = (*x.shape[:2], *grid.shape[1:-1])
    if 0 in shape:
        return xp.zeros(shape, dtype=x.dtype, device=ctx.device)
    if 0 in x.shape:
        raise InvalidArgumentError(
            f'"X" has the shape {list(x.shape)}, so there is nothing to sample. Give each spatial '
            "axis at least one element."
        )
    ctx.reserve(shape, x.dtype)

    grid = _near_the_image(ctx, grid, padding_mode)
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    if mode == "nearest":
        return ctx.primitives.grid_sample(x, grid, **options)
    x = to_inexact(ctx, x, type_, mode)
    y = ctx.primitives.grid_sample(x, xp.astype(grid, real_dtype(ctx, x), copy=False), **options)
    return from_inexact(ctx, y, type_, truncate=True)


def _near_the_image(ctx: Context, grid: Array, padding_mode: str) -> Array:
    """Positions that sample the same values, and are small enough to become indices."""
    xp = ctx.xp
    if padding_mode == "reflection":  # The mirrored images repeat every 4 units.
        grid = xp.where(xp.isfinite(grid), grid, -1.0)
        return grid - 4 * xp.round(grid / 4)
    return xp.clip(xp.where(xp.isnan(grid), -1.0, grid), -8.0, 8.0)


@kernel("AffineGrid", since=20)
def affine_grid(ctx: Context, theta: Array, size: tuple[int, ...], align_corners: bool) -> Array:
    if len(size) not in (4, 5) or min(size) < 0:
        raise InvalidArgumentError(
            f'"size" is {list(size)}. Give [N, C, H, W] or [N, C, D, H, W], none of them negative.'
        )
    batch, _, *lengths = size
    rank = len(lengths)
    check_shape("theta", theta, [batch, rank, rank + 1])
    ctx.reserve([batch or 1, *(length or 1 for length in lengths), rank], theta.dtype)

    theta = ctx.xp.reshape(theta, (batch, *[1] * rank, rank, rank + 1))
    grid = theta[..., rank]
    for column, length in enumerate(reversed(lengths)):
        positions = _pixel_centres(length, align_corners).reshape(length, *[1] * (column + 1))
        grid = grid + theta[..., column] * ctx.asarray(positions, theta.dtype)
    return grid


def _pixel_centres(length: int, align_corners: bool) -> HostArray:
    if not align_corners:
        return (2 * np.arange(length) + 1) / length - 1
    # A lone pixel is both corners at once. torch, whose operator this is, puts it between them.
    return np.linspace(-1, 1, length) if length != 1 else np.zeros(1)
