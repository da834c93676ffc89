"""Computes in 64 bits for a caller who has x64 off.

`jax.enable_x64` is enough for code that runs at once. What a caller's trace records is lowered,
batched and transposed later, outside that scope, where JAX would narrow it again. So it goes into
a primitive of our own, each of whose rules enters the scope.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir
from onnx_ir import DataType

from onnx_aa.core.backend import Widening
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import NUMPY_DTYPES, Array, Value
from onnx_aa_backends.jax._private import checkify, define_checkify
from onnx_aa_backends.jax.gradients import replaced, tangent_of
from onnx_aa_backends.jax.tracing import is_staging, is_tracer, refuse_later

ADVICE = 'Call `jax.config.update("jax_enable_x64", True)` to keep 64 bits.'

NARROWED = {
    DataType.INT64: DataType.INT32,
    DataType.UINT64: DataType.UINT32,
    DataType.DOUBLE: DataType.FLOAT,
    DataType.COMPLEX128: DataType.COMPLEX64,
}
_NARROW = {NUMPY_DTYPES[wide]: NUMPY_DTYPES[narrow] for wide, narrow in NARROWED.items()}
_with_x64: Any = Primitive("with_x64")
_with_x64.multiple_results = True


def _run(function: Callable[[Sequence[Value]], Any], values: Sequence[Value]) -> Any:
    if is_staging():
        return _staged(lambda: function(values))
    tracers, with_tracers = _partition(list(values), is_tracer)
    return _run_eagerly(lambda *arrays: function(with_tracers(arrays)), tracers)


def _run_eagerly(function: Callable[..., Any], tracers: Sequence[Array]) -> Any:
    """Under `grad` alone, values stay readable. Only the backward pass is recorded."""
    with_results: Any = None

    def forward(*arrays: Array) -> list[Array]:
        nonlocal with_results
        with jax.enable_x64(True):
            results, with_results = _partition(function(*arrays), _is_array)
        return results

    def with_tangents(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
        floats, with_floats = _partition(list(primals), _is_float)
        with jax.enable_x64(True):
            results, linear = jax.linearize(lambda *xs: forward(*with_floats(xs)), *floats)
        return results, _staged(lambda: linear(*filter(_is_float, tangents)))

    differentiable = jax.custom_jvp(forward)
    differentiable.defjvp(with_tangents)
    results = differentiable(*tracers) if tracers else forward()
    return with_results(results)


def _staged(function: Callable[[], Any]) -> Any:
    """Call a function as one primitive, whose operands are the arrays that it captures."""
    with_results: Any = None

    def flat() -> list[Array]:
        nonlocal with_results
        results, with_results = _partition(function(), _is_array)
        return results

    with jax.enable_x64(True):
        traced = jax.make_jaxpr(flat)()
    # The caller's trace would narrow a 64-bit constant.
    operands, with_operands = _partition(
        list(traced.consts), lambda x: is_tracer(x) or (_is_array(x) and x.dtype not in _NARROW)
    )
    body = _Body(traced.jaxpr, with_operands)
    return with_results(_with_x64.bind(*operands, body=body))


class _Body:
    def __init__(self, jaxpr: Any, constants: Callable[[Sequence[Array]], Any]) -> None:
        self._jaxpr, self._constants = jaxpr, constants
        self.results = [atom.aval for atom in jaxpr.outvars]

    def __call__(self, *operands: Array) -> list[Array]:
        with jax.enable_x64(True):
            results = jax.core.eval_jaxpr(self._jaxpr, self._constants(operands))
            return list(map(jnp.asarray, results))

    def __repr__(self) -> str:
        return str(self._jaxpr)


def _lower(ctx: Any, *operands: Any, body: _Body) -> Any:
    with jax.enable_x64(True):
        if ctx.dim_var_values:  # The symbolic sizes of `jax.export` are as wide as the scope.
            type_ = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
            ctx = ctx.replace(
                dim_var_values=[stablehlo.convert(type_, n) for n in ctx.dim_var_values]
            )
        return mlir.lower_fun(body)(ctx, *operands)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, body: _Body) -> Any:
    results = _staged(lambda: jax.vmap(body, tuple(axes))(*operands))
    return results, [0] * len(results)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, body: _Body) -> Any:
    moves = {index: t for index, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    results = _with_x64.bind(*primals, body=body)
    pairs = zip(body.results, _staged(lambda: tangent_of(body, primals, moves)), strict=True)
    return results, [t if _is_float(y) else ad.Zero(y.to_tangent_aval()) for y, t in pairs]


def _transpose(cotangents: Sequence[Any], *operands: Any, body: _Body) -> Any:
    linear = {i: x.aval for i, x in enumerate(operands) if isinstance(x, ad.UndefinedPrimal)}

    def pull() -> Any:
        transposed = jax.linear_transpose(lambda new: body(*replaced(operands, new)), linear)
        return list(transposed(list(map(ad.instantiate_zeros, cotangents)))[0].values())

    return replaced([None] * len(operands), dict(zip(linear, _staged(pull), strict=True)))


def _checkify(first: Any, error: Any, enabled: Any, *operands: Array, body: _Body) -> Any:
    structure: Any = None

    def check() -> Any:
        nonlocal structure
        jaxpr = jax.make_jaxpr(body)(*operands)
        found, results = checkify.checkify_jaxpr(*first, jaxpr, enabled, error, *operands)
        leaves, structure = jax.tree.flatten(found)
        return [x.astype(_NARROW.get(x.dtype, x.dtype)) for x in map(jnp.asarray, leaves)], results

    leaves, results = _staged(check)
    return jax.tree.unflatten(structure, leaves), results


_with_x64.def_impl(lambda *operands, body: body(*operands))
_with_x64.def_abstract_eval(lambda *operands, body: body.results)
mlir.register_lowering(_with_x64, _lower, cacheable=False)
batching.primitive_batchers[_with_x64] = _batch
ad.primitive_jvps[_with_x64] = _jvp
ad.primitive_transposes[_with_x64] = _transpose
define_checkify(_with_x64, _checkify)


def _partition(
    tree: Any, is_wanted: Callable[[Any], bool]
) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """Some items of nested lists, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda x: not isinstance(x, list | tuple))
    places = [index for index, leaf in enumerate(leaves) if is_wanted(leaf)]
    taken = [leaves[index] for index in places]
    for index in places:
        leaves[index] = None

    def combine(others: Sequence[Any]) -> Any:
        return jax.tree.unflatten(
            structure, replaced(leaves, dict(zip(places, others, strict=True)))
        )

    return taken, combine


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | jax.core.Tracer) and x.dtype != jax.dtypes.float0


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _narrow(x: Array, what: str, may_overflow: bool) -> Array:
    if x.dtype not in _NARROW:
        return x
    with jax.enable_x64(True):
        narrow, fits = _narrowed(x)
        if not is_tracer(fits):
            return narrow if fits or (is_tracer(x) and _is_float(x)) else x
        if _is_float(x):
            return narrow
        error = InvalidArgumentError(
            f"{what} does not fit in {narrow.dtype}, which it is in a trace with x64 off. {ADVICE}"
        )
        return refuse_later(narrow, ~fits, error, "refuse" if may_overflow else "pass")


@partial(jax.jit, inline=True)
def _narrowed(x: Array) -> tuple[Array, Array]:
    """A float fits if it stays a normal number, and moves by less than a half."""
    narrow = x.astype(_NARROW[x.dtype])
    if not _is_float(x):
        return narrow, jnp.all(narrow.astype(x.dtype) == x)
    info, size = np.finfo(narrow.dtype), jnp.abs(x)
    # XLA may leave out a conversion to float32 and back.
    parts = [jnp.real(x), jnp.imag(x)]
    moves = sum(jnp.abs(jax.lax.reduce_precision(p, info.nexp, info.nmant) - p) for p in parts)
    is_close = (moves < 0.5) & (size >= info.smallest_normal)
    return narrow, jnp.all(is_close | (x == 0) | ~jnp.isfinite(x))


WIDENING = Widening(
    run=_run,
    narrow=_narrow,
    is_in_force=lambda: bool(jax.config.jax_enable_x64),  # type: ignore[attr-defined]
)
