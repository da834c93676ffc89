"""Mathematical functions of one tensor, element by element."""

from __future__ import annotations

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._elementwise import is_integer, through_floats
from onnx_aa.kernels._kernel import Kernel, kernel


def _from_standard(op_type: str, formula: str, *, halves: bool = False) -> None:
    """Register an operator that the array API standard has under the same name."""
    name = op_type.lower()

    @kernel(op_type, halves=halves)
    def function(ctx: Context, x: Array) -> Array:
        return getattr(ctx.xp, name)(x)

    function.__name__, function.__doc__ = name, formula


_from_standard("Abs", "|x|. The lowest signed integer stays as it is.", halves=True)
_from_standard("Ceil", "The smallest whole number that is at least x.", halves=True)
_from_standard("Floor", "The largest whole number that is at most x.", halves=True)
_from_standard("Round", "The nearest whole number. A tie goes to the even one.")
_from_standard("Reciprocal", "1 / x. A zero gives the infinity of its sign.")
_from_standard("Sqrt", "√x, and NaN for x < 0.")
_from_standard("Exp", "e to the power of x.")
_from_standard("Expm1", "exp(x) - 1, which stays accurate near 0.")
_from_standard("Log", "The natural logarithm: -inf at 0, and NaN for x < 0.")
_from_standard("Log1p", "log(1 + x), which stays accurate near 0.")
_from_standard("Sin", "sin(x), for x in radians.")
_from_standard("Cos", "cos(x), for x in radians.")
_from_standard("Tan", "sin(x) / cos(x), for x in radians.")
_from_standard("Asin", "The angle in [-π/2, π/2] whose sine is x, and NaN for |x| > 1.")
_from_standard("Acos", "The angle in [0, π] whose cosine is x, and NaN for |x| > 1.")
_from_standard("Atan", "The angle in [-π/2, π/2] whose tangent is x.")
_from_standard("Sinh", "(exp(x) - exp(-x)) / 2.")
_from_standard("Cosh", "(exp(x) + exp(-x)) / 2.")
_from_standard("Tanh", "(exp(x) - exp(-x)) / (exp(x) + exp(-x)).")
_from_standard("Asinh", "log(x + √(x² + 1)), the inverse of sinh.")
_from_standard("Acosh", "log(x + √(x² - 1)), the inverse of cosh. NaN for x < 1.")
_from_standard("Atanh", "log((1 + x) / (1 - x)) / 2, the inverse of tanh. NaN for |x| > 1.")


@kernel("Neg", halves=True)
def neg(ctx: Context, x: Array) -> Array:
    """-x. The lowest signed integer stays as it is."""
    return -x


@kernel("Sign", halves=True)
def sign(ctx: Context, input: Array) -> Array:
    """1 for x > 0, -1 for x < 0, and 0 for a zero. NaN stays NaN."""
    # Not xp.sign, which array-api-compat writes for torch in a way that vmap cannot run.
    xp = ctx.xp
    y = xp.astype(input > 0, input.dtype) - xp.astype(input < 0, input.dtype)
    return y if is_integer(ctx, input) else xp.where(xp.isnan(input), input, y)


@kernel("Erf", halves=True)
def erf(ctx: Context, input: Array) -> Array:
    """2 / √π times the integral of exp(-t²) from 0 to x. For integers it is truncated."""
    return through_floats(ctx, ctx.primitives.erf, input)


# Div, Atan, Less and Greater as the parts of an atan2 that an exporter has spelt out. With these,
# `atan(y / x)`, turned by π where x < 0, up if y > 0 and else down, is atan2 on the axes and at
# infinity too. They are registered for no operator: the loader gives them to single nodes.


def slope(ctx: Context, a: Array, b: Array) -> Array:
    """a / b, kept finite. 0 / 0 is 0 and ∞ / ∞ is 1, each with the sign of a quotient."""
    xp = ctx.xp
    is_origin, is_corner = (a == 0) & (b == 0), xp.isinf(a) & xp.isinf(b)
    a = xp.where(is_origin | is_corner, xp.astype(is_corner, a.dtype) * _sign(ctx, a), a)
    b = xp.where(is_origin | is_corner, _sign(ctx, b), b)
    largest = float(ctx.output_types[0].max)
    return ctx.primitives.clip(xp.divide(a, b), -largest, largest)


def angle(ctx: Context, input: Array) -> Array:
    """The angle in [-π/2, π/2] of a slope."""
    return ctx.xp.atan(input)


def is_left(ctx: Context, a: Array, b: Array) -> Array:
    """`b` is zero, and -0 counts as less than that."""
    return (a <= b) & ctx.xp.signbit(a)


def is_above(ctx: Context, a: Array, b: Array) -> Array:
    """`b` is zero, and +0 counts as greater than that."""
    return (a >= b) & ~ctx.xp.signbit(a)


def _sign(ctx: Context, x: Array) -> Array:
    return 1 - 2 * ctx.xp.astype(ctx.xp.signbit(x), x.dtype)


ATAN2_PARTS = {
    "Div": Kernel(function=slope, op_type="Div", since=7),
    "Atan": Kernel(function=angle, op_type="Atan", since=7),
    "Less": Kernel(function=is_left, op_type="Less", since=7),
    "Greater": Kernel(function=is_above, op_type="Greater", since=7),
}
