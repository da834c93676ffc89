"""The operators that graph rewrites put in place of several nodes, and onnxruntime's FusedGemm.

A rewrite rarely knows ranks and shapes, so each kernel checks that its inputs are the ones that its
primitive takes. If it raises one of our errors, the nodes that it stands for run in its place: they
give the general result, or the error in the user's own terms.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Unpack

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._checks import check_broadcasts, check_choice
from onnx_aa.kernels._kernel import FUSED, F, contrib, kernel
from onnx_aa.kernels.math.matmul import gemm_7
from onnx_aa.kernels.nn._windows import Ints, WindowAttributes, conv_windows
from onnx_aa.kernels.nn.activations import GEMM_ACTIVATIONS
from onnx_aa.primitives.matmul import may_drift, upcast


def _fused(op_type: str, signature: str, halves: bool = True) -> Callable[[F], F]:
    return kernel(op_type, domain=FUSED, signature=signature, halves=halves)


def _require(fits: object) -> None:
    if not fits:
        raise InvalidArgumentError("its inputs do not fit the fused kernel.")


def _has_shape(x: Array | None, *shapes: tuple[int, ...]) -> bool:
    return x is None or x.shape in shapes


@_fused("Activation", "X: T -> Y: T")
def activate(ctx: Context, x: Array, *, activation: str, rank: int = 0) -> Array:
    """The named activation of x.

    Here and below, `rank` is that of the pattern's constants, which broadcast `x` to it.
    """
    _require(x.ndim >= rank)
    return ctx.primitives.activate(x, activation)


@_fused("WholePower", "X: T -> Y: T", halves=False)
def whole_power(ctx: Context, x: Array, *, exponent: int, rank: int = 0) -> Array:
    """x ** 2, x ** 3 or x ** 4, by multiplying."""
    _require(x.ndim >= rank)
    square = x * x
    return square if exponent == 2 else square * (x if exponent == 3 else square)


@_fused("LayerNorm", "X: T, scale?: T, bias?: T -> Y: T")
def layer_norm(
    ctx: Context,
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    axes: Ints,
    epsilon: float,
    rank: int = 0,
) -> Array:
    """(x - mean(x)) / sqrt(variance(x) + epsilon) * scale + bias, over the last axes."""
    axis = _first_of_last_axes(x, axes, rank, scale, bias)
    return ctx.primitives.layer_norm(x, scale, bias, axis=axis, epsilon=epsilon)


@_fused("RMSNorm", "X: T, scale?: T, bias?: T -> Y: T")
def rms_norm(
    ctx: Context,
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    axes: Ints,
    epsilon: float,
    rank: int = 0,
) -> Array:
    """x / sqrt(mean(x ** 2) + epsilon) * scale + bias, over the last axes."""
    axis = _first_of_last_axes(x, axes, rank, scale, bias)
    if bias is None:
        return ctx.primitives.rms_norm(x, scale, axis=axis, epsilon=epsilon)
    y = ctx.primitives.rms_norm(upcast(ctx, x), scale, axis=axis, epsilon=epsilon)
    return y + upcast(ctx, bias)


def _first_of_last_axes(x: Array, axes: Ints, rank: int, *parameters: Array | None) -> int:
    first = x.ndim - len(axes)
    counted = sorted(axis + x.ndim if axis < 0 else axis for axis in axes)
    _require(x.ndim >= rank and first >= 0 and counted == list(range(first, x.ndim)))
    for parameter in parameters:
        check_broadcasts("weight", parameter, x.shape)
    return int(first)


@_fused("Linear", "X: T, weight: T, bias?: T, residual?: T -> Y: T")
def linear(
    ctx: Context,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str | None = None,
    transposed: bool = False,
    matrix_only: bool = False,
    rank: int = 0,
) -> Array:
    """activation(x @ weight + bias + residual)."""
    _require(weight.ndim == 2 and (x.ndim == 2 if matrix_only else x.ndim) and x.ndim >= rank)
    weight = ctx.xp.matrix_transpose(weight) if transposed else weight
    depth, width = weight.shape
    if residual is None and not _has_shape(bias, (width,)):  # A feed may be either.
        bias, residual = None, bias
    _require(x.shape[-1] == depth and _has_shape(bias, (width,)))
    _require(_has_shape(residual, (*x.shape[:-1], width)) and not may_drift(ctx, x, weight))
    return ctx.primitives.fused_linear(x, weight, bias, residual, activation=activation)


@_fused("Conv", "X: T, W: T, B?: T, residual?: T -> Y: T")
def conv(
    ctx: Context,
    x: Array,
    w: Array,
    b: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str | None = None,
    rank: int = 0,
    group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Array:
    """activation(Conv(x, w, b) + residual)."""
    x, windows = conv_windows(ctx, x, w, b, group, **window)
    _require(x.ndim >= rank)
    if residual is not None:
        _require(residual.shape == (x.shape[0], w.shape[0], *windows.counts(x.shape[2:])))
    return ctx.primitives.fused_conv(
        x, w, b, residual, activation=activation, group=group, **windows.placement
    )


@contrib("FusedGemm", "A: T, B: T, C?: T -> Y: T", {"T": FLOATS})
def fused_gemm(
    ctx: Context,
    a: Array,
    b: Array,
    c: Array | None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transa: bool = False,
    transb: bool = False,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Array:
    """activation(alpha * A' @ B' + beta * C): onnxruntime's fusion of Gemm and what follows it."""
    y = gemm_7(ctx, a, b, c, alpha, beta, transa, transb)
    if not activation:
        return y
    check_choice("activation", activation, sorted(GEMM_ACTIVATIONS))
    function, defaults = GEMM_ACTIVATIONS[activation]
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    values = {
        name: usual if given[name] is None else given[name] for name, usual in defaults.items()
    }
    return function(ctx, y, **values)
