"""The array API for JAX, mended where XLA rounds or drops NaN, and its symbolic sizes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from onnx_aa.core.backend import Symbols
from onnx_aa.core.namespaces import amended, keeping_nan
from onnx_aa.core.symbols import cannot_stay_symbolic
from onnx_aa.core.value_types import Array
from onnx_aa_backends.jax._private import checkify, define_checkify, shape_assertion
from onnx_aa_backends.jax.gradients import (
    absolute,
    clip,
    elementwise_primitive,
    nonzero_tangents,
    tangent_of,
)


def divide(x: Array, y: Array, /) -> Array:
    is_real = jnp.issubdtype(jnp.result_type(x, y), jnp.floating)
    return _compiled_quotient(x, y) if is_real else jnp.divide(x, y)


def _aligned(a: Array, b: Array) -> tuple[Array, Array]:
    """Both with one shape, dtype and sharding."""
    return jnp.where(True, a, b), jnp.where(False, a, b)


@jax.custom_jvp
def _quotient(x: Array, y: Array) -> Array:
    return _divide.bind(*_aligned(x, y))


@partial(_quotient.defjvp, symbolic_zeros=True)
def _quotient_and_tangent(operands: Any, tangents: Any) -> tuple[Array, Array]:
    """An operand that stands still is left out, since it would add 0 / 0."""
    return _quotient(*operands), tangent_of(operator.truediv, operands, nonzero_tangents(tangents))


_compiled_quotient = jax.jit(_quotient, inline=True)


def _opaque(x: Array, y: Array) -> list[Array]:
    """The operands, behind a selection that XLA can fuse, but cannot see through.

    Else it multiplies by the reciprocal of a constant or broadcast divisor, so that 41 / 41 is less
    than 1, and merges the division with a root, a power or another division before it.
    """
    positions = sum(lax.broadcasted_iota(np.int32, x.shape, axis) for axis in range(x.ndim))
    is_never = positions == lax.optimization_barrier(np.int32(-1))  # type: ignore[no-untyped-call]
    return [jnp.where(is_never, 1, x), jnp.where(is_never, 1, y)]


def _lower(ctx: Any, *operands: Any, through_float64: bool = False) -> Any:
    x, y = mlir.lower_fun(_opaque)(ctx.replace(avals_out=ctx.avals_in), *operands)
    if not through_float64:
        return [stablehlo.divide(x, y)]
    wide = ir.RankedTensorType.get(x.type.shape, ir.F64Type.get())
    quotient = stablehlo.divide(stablehlo.convert(wide, x), stablehlo.convert(wide, y))
    return [stablehlo.convert(x.type, quotient)]


def _checkify(first: Any, error: Any, enabled: Any, x: Array, y: Array) -> Any:
    return checkify.error_checks[lax.div_p](*first, error, enabled, x, y)[0], _divide.bind(x, y)


# Only a primitive's lowering sees the shape that `vmap` gives, and knows the platform.
_divide = elementwise_primitive("rounded_div", _lower, _aligned)
define_checkify(_divide, _checkify)
# XLA's float32 division for CUDA is `div.full`, which is off by up to 2 ULP.
mlir.register_lowering(_divide, partial(_lower, through_float64=True), platform="cuda")


def _in_groups(join: Any, arrays: Sequence[Array], /, *, axis: int | None = 0) -> Array:
    """`concat` or `stack`, 128 arrays at a time. JAX compiles a long list in quadratic time."""
    if len(arrays) <= 128:
        return join(arrays, axis=axis)
    parts = [join(arrays[start : start + 128], axis=axis) for start in range(0, len(arrays), 128)]
    return _in_groups(jnp.concat, parts, axis=axis)


_jit_reduction = partial(jax.jit, static_argnames=("axis", "keepdims"), inline=True)

xp = amended(
    jnp,
    concat=partial(_in_groups, jnp.concat),
    stack=partial(_in_groups, jnp.stack),
    # On a CPU, XLA drops NaN from large reductions.
    max=_jit_reduction(partial(keeping_nan, jnp, jnp.max)),
    min=_jit_reduction(partial(keeping_nan, jnp, jnp.min)),
    abs=absolute,
    clip=clip,
    divide=divide,
    reciprocal=partial(divide, 1.0),
)


def _is_natural(size: Any) -> bool:
    try:
        return bool(size >= 0)
    except jax.errors.InconclusiveDimensionOperation:
        return False


_MOST_CASES = 24


def _either(choose: Any, a: Any, b: Any) -> Any:
    """JAX reasons about each `min` and `max` in a size by cases, which takes exponential time."""
    text = f"{a} {b}"
    if text.count("min(") + text.count("max(") > _MOST_CASES:
        raise cannot_stay_symbolic(f"{text:.60}...", "where so many comparisons decide it")
    return choose(a, b)


def _expect_natural(size: Any, problem: str) -> None:
    shape_assertion(jnp.asarray(size) >= 0, error_message=problem.replace("{", "("))


SYMBOLS = Symbols(
    simplify=lambda size: size,
    is_natural=_is_natural,
    maximum=partial(_either, jax.core.max_dim),
    minimum=partial(_either, jax.core.min_dim),
    expect_natural=_expect_natural,
    to_array=lambda size, dtype, device: jnp.asarray(size).astype(dtype),
)
