"""What the rules for gradients ask of JAX. Each is a custom derivative, free until it is used."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from onnx_aa.core.value_types import Array
from onnx_aa_backends.jax.tracing import is_tracer

Function = Callable[..., Array]


@jax.custom_jvp
def straight_through(exact: Array, smooth: Array) -> Array:
    """Unless a gradient is taken, XLA drops all that `smooth` is computed from."""
    return exact


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[1]))


@jax.custom_jvp
def _abs(x: Array) -> Array:
    return jnp.abs(x)


_abs.defjvps(lambda move, y, x: move * jnp.sign(x))


def absolute(x: Array, /) -> Array:
    """`abs` with torch's slope of 0 at zero. JAX's own has 1."""
    is_real = is_tracer(x) and jnp.issubdtype(x.dtype, jnp.floating)
    return _abs(x) if is_real else jnp.abs(x)


def clip(x: Array, /, min: Array = None, max: Array = None) -> Array:
    """`clip` with torch's slope of 1 at a bound. JAX's own has a half."""

    def surrogate(y: Array, x: Array, low: Array, high: Array) -> Array:
        x = x if low is None else jnp.where(x < low, low, x)
        return x if high is None else jnp.where(x > high, high, x)

    y = jnp.clip(x, min, max)
    is_real = jnp.issubdtype(y.dtype, jnp.floating)
    return differentiate_as(surrogate, y, (x, min, max)) if is_real else y


def differentiate_as(surrogate: Function, y: Array, arrays: Sequence[Array]) -> Array:
    def tangent(y: Array, inputs: Sequence[Array], moves: dict[int, Array]) -> Array:
        smooth = partial(surrogate, jax.lax.stop_gradient(y))
        return tangent_of(smooth, inputs, moves).astype(y.dtype)

    return _with_tangent(tangent, y, arrays)


def guard_gradient(function: Function, arrays: Sequence[Array], is_steep: Function | None) -> Array:
    def tangent(y: Array, inputs: Sequence[Array], moves: dict[int, Array]) -> Array:
        is_finite = jnp.isfinite(y)
        is_smooth = is_finite if is_steep is None else is_finite & ~is_steep(*inputs)
        total = jnp.where(is_smooth, _masked_tangent(function, inputs, moves, is_smooth), 0)
        if _is_known_to_hold(is_finite):
            return total
        masked = [_mask_gradient(~is_finite, x) for x in inputs]
        for index, move in moves.items():
            slope = guard_gradient(partial(_slope, function, index), masked, None)
            total += jnp.where(is_finite, 0, _times_slope(move, slope, y))
        return total

    return _with_tangent(tangent, function(*arrays), arrays)


def _with_tangent(tangent: Function, y: Array, arrays: Sequence[Array]) -> Array:
    """`y`, with the tangent `tangent(y, arrays, moves)` in place of its own."""
    traced = {index: x for index, x in enumerate(arrays) if is_tracer(x)}
    known = [None if index in traced else x for index, x in enumerate(arrays)]

    @jax.custom_jvp
    def attach(y: Array, given: dict[int, Array]) -> Array:
        return y

    def derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
        moves = {i: t for i, t in tangents[1].items() if not isinstance(t, SymbolicZero)}
        y = attach(*primals)  # For the next derivative.
        return y, tangent(y, replaced(known, primals[1]), moves)

    attach.defjvp(derivative, symbolic_zeros=True)
    return attach(y, traced) if traced else y


def _is_known_to_hold(condition: Array) -> bool:
    """Where looking stalls no device, it is far quicker than guarding what needs no guard."""
    if is_tracer(condition):
        return False
    return all(device.platform == "cpu" for device in condition.devices()) and bool(condition.all())


def nonzero_tangents(tangents: Sequence[Array]) -> dict[int, Array]:
    """The tangents that are not known to be 0, by position."""
    return {index: t for index, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}


def tangent_of(function: Function, inputs: Sequence[Array], moves: dict[int, Array]) -> Array:
    varied = {index: inputs[index] for index in moves}
    return jax.jvp(lambda varied: function(*replaced(inputs, varied)), [varied], [moves])[1]


def _masked_tangent(
    function: Function, inputs: Sequence[Array], moves: dict[int, Array], passes: Array
) -> Array:
    def masked(*given: Array) -> Array:
        return function(
            *replaced(given, {index: _mask_gradient(passes, given[index]) for index in moves})
        )

    return tangent_of(masked, inputs, moves)


def _slope(function: Function, index: int, *inputs: Array) -> Array:
    return tangent_of(function, inputs, {index: jnp.ones_like(inputs[index])})


def _times_slope(move: Array, slope: Array, y: Array) -> Array:
    """The product, with the shape of `y`, in which a move or a gradient of 0 gives 0."""
    move = move.astype(y.dtype) * jnp.ones_like(slope)
    product = _scale.bind(move, slope * jnp.ones_like(move))
    reduced = tuple(axis for axis, size in enumerate(y.shape) if size != product.shape[axis])
    return product.sum(reduced, keepdims=True)


def _mask_gradient(passes: Array, x: Array) -> Array:
    return jnp.where(passes, x, jax.lax.stop_gradient(x))


def replaced(arrays: Sequence[Array], replacements: dict[int, Array]) -> list[Array]:
    """The arrays, with others at some positions."""
    return [replacements.get(index, x) for index, x in enumerate(arrays)]


def _scaled(factor: Array, slope: Array) -> Array:
    return jnp.where(factor == 0, 0, factor * slope)


def elementwise_primitive(name: str, lowering: Function, align: Function) -> Any:
    """A primitive of two operands and a result of one shape, which `align(a, b)` gives them."""
    primitive: Any = Primitive(name)

    def batch(arrays: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int]:
        pairs = zip(arrays, axes, strict=True)
        a, b = (x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs)
        return primitive.bind(*align(a, b)), 0

    primitive.def_impl(jax.disable_jit(False)(jax.jit(primitive.bind)))
    primitive.def_abstract_eval(lambda a, b: a)
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, lowering)
    return primitive


# JAX transposes only what it knows to be linear, so `_scaled` must be a primitive.
_lower_scaled = mlir.lower_fun(_scaled, multiple_results=False)
_scale = elementwise_primitive("scale_unless_zero", _lower_scaled, jnp.broadcast_arrays)
ad.defbilinear(  # type: ignore[no-untyped-call]
    _scale,
    lambda gradient, _, slope: _scale.bind(gradient, slope),
    lambda gradient, factor, _: _scale.bind(factor, gradient),
)
