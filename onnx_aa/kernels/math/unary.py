"""Mathematical functions of one tensor, element by element."""

from __future__ import annotations

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._elementwise import is_integer, through_floats
from onnx_aa.kernels._kernel import kernel


def _from_standard(op_type: str, *, halves: bool = False) -> None:
    """Register an operator that the array API standard has under the same name."""
    name = op_type.lower()

    @kernel(op_type, halves=halves)
    def function(ctx: Context, x: Array) -> Array:
        return getattr(ctx.xp, name)(x)


for _op_type in ("Abs", "Ceil", "Floor"):
    _from_standard(_op_type, halves=True)

for _op_type in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Tanh", "Asinh", "Acosh", "Atanh"):
    _from_standard(_op_type)

for _op_type in ("Round", "Reciprocal", "Sqrt", "Exp", "Expm1", "Log", "Log1p"):
    _from_standard(_op_type)


@kernel("Sinh")
def sinh(ctx: Context, input: Array) -> Array:
    return _hyperbolic(ctx, input, is_odd=True)


@kernel("Cosh")
def cosh(ctx: Context, input: Array) -> Array:
    return _hyperbolic(ctx, input, is_odd=False)


def _hyperbolic(ctx: Context, x: Array, *, is_odd: bool) -> Array:
    """Far from zero both are exp(|x|) / 2, and libraries overflow where exp(|x|) does."""
    xp = ctx.xp
    is_far = xp.abs(x) > 20.0
    near = (xp.sinh if is_odd else xp.cosh)(xp.where(is_far, 0.0, x))
    root = xp.exp(xp.abs(x) * 0.5)
    # A compiler that sees a constant factor may apply it last, which is too late.
    half = xp.where(x < 0, root * -0.5, root * 0.5) if is_odd else xp.where(is_far, root * 0.5, 0.0)
    return xp.where(is_far, half * root, near)


@kernel("Neg", halves=True)
def neg(ctx: Context, x: Array) -> Array:
    return -x


@kernel("Sign", halves=True)
def sign(ctx: Context, input: Array) -> Array:
    # Not xp.sign, which array-api-compat writes for torch in a way that vmap cannot run.
    xp = ctx.xp
    y = xp.astype(input > 0, input.dtype) - xp.astype(input < 0, input.dtype)
    return y if is_integer(ctx, input) else xp.where(xp.isnan(input), input, y)


@kernel("Erf", halves=True)
def erf(ctx: Context, input: Array) -> Array:
    return through_floats(ctx, ctx.primitives.erf, input)
