"""Runs a jaxpr of symbolic sizes on arrays that are padded to fixed ones.

The true elements come first along each axis, and the padding may hold anything, NaN included. So
whatever combines the elements of an axis masks it first, and whatever moves them goes by the true
sizes. A primitive that has no rule here is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim
from jax.extend.core import Literal

from onnx_aa.core.value_types import Array
from onnx_aa_backends.jax._private import evaluate_size

_ELEMENTWISE = {
    *("abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh"),
    *("ceil", "clamp", "complex", "conj", "convert_element_type", "copy", "cos", "cosh", "div"),
    *("eq", "erf", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt", "imag", "integer_pow"),
    *("is_finite", "le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg"),
    *("nextafter", "not", "or", "pow", "real", "reduce_precision", "rem", "round", "rsqrt"),
    *("select_n", "shift_left", "shift_right_arithmetic", "shift_right_logical", "sign", "sin"),
    *("sinh", "sqrt", "square", "stop_gradient", "sub", "tan", "tanh", "xor", "device_put"),
    "rounded_div",
    *("optimization_barrier", "squeeze", "stack", "transpose"),  # These move whole axes.
}
_REDUCTIONS = {
    "reduce_sum": 0,
    "reduce_prod": 1,
    "reduce_or": 0,
    "reduce_and": 1,
    "reduce_max": -np.inf,
    "argmax": -np.inf,
    "reduce_min": np.inf,
    "argmin": np.inf,
}
_POOLS = {"reduce_window_sum": 0, "reduce_window_max": -np.inf, "reduce_window_min": np.inf}
_CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def size_at(size: Any, sizes: dict[str, Any]) -> Any:
    """A dimension's value, from those of its symbols. JAX has no public name for this."""
    return evaluate_size(size, sizes) if is_symbolic_dim(size) else size


def resized(x: Array, shape: Sequence[int]) -> Array:
    """Cut at the ends, or padded there."""
    changes = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return x if x.shape == tuple(shape) else lax.pad(x, np.zeros((), x.dtype), changes)


def _has_symbols(sizes: Iterable[Any]) -> bool:
    return any(map(is_symbolic_dim, sizes))


def _refuse_if(is_refused: object, equation: Any) -> None:
    if is_refused:
        raise NotImplementedError(f"`{equation.primitive.name}` cannot work on padded arrays")


def _bind(equation: Any, *inputs: Array, **changes: Any) -> Any:
    return equation.primitive.bind(*inputs, **(equation.params | changes))


def _shape(equation: Any, index: int = 0) -> Any:
    return equation.invars[index].aval.shape


def _result_shape(equation: Any) -> Any:
    return equation.outvars[0].aval.shape


class Padded:
    """A method `_on_<primitive>` takes an equation and its padded inputs."""

    def __init__(self, bound: Callable[[Any], int], sizes: dict[str, Array]) -> None:
        self._bound, self._sizes = bound, sizes

    def run(self, jaxpr: Any, constants: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(atom: Any) -> Array:
            dtype = atom.aval.dtype
            return jnp.asarray(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self._apply(equation, list(map(read, equation.invars)))
            results = results if equation.primitive.multiple_results else [results]
            for variable, y in zip(equation.outvars, results, strict=True):
                values[variable] = resized(y, self._bounds(variable.aval.shape))
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: Any, inputs: Sequence[Array]) -> Any:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self._call(params[_CALLS[name]], *inputs)
        if (rule := getattr(self, f"_on_{name}", None)) is not None:
            return rule(equation, *inputs)
        atoms = [*equation.invars, *equation.outvars]
        if name in _ELEMENTWISE or not any(_has_symbols(atom.aval.shape) for atom in atoms):
            _refuse_if(name == "shape_assertion", equation)
            return _bind(equation, *inputs)
        shape = _shape(equation)
        if name in _REDUCTIONS:
            return _bind(
                equation, self._masked(inputs[0], shape, params["axes"], _REDUCTIONS[name])
            )
        if name in _POOLS or (name == "reduce_window" and len(inputs) == 2):
            fill = _POOLS[name] if name in _POOLS else inputs[1]
            _refuse_if(max(params["base_dilation"]) > 1, equation)
            x = self._pad(inputs[0], shape, params["padding"], _filler(fill, inputs[0]))
            return _bind(equation, x, *inputs[1:], padding=((0, 0),) * len(shape))
        if name in ("cumsum", "cumprod"):
            _refuse_if(params["reverse"], equation)
        else:
            axis = {"sort": params.get("dimension"), "top_k": params.get("axis", -1)}.get(name)
            _refuse_if(axis is None or _has_symbols([shape[axis], params.get("k")]), equation)
        return _bind(equation, *inputs)

    def _call(self, closed: Any, *inputs: Array) -> list[Array]:
        return self.run(closed.jaxpr, closed.consts, inputs)

    def _true(self, size: Any) -> Any:
        return size_at(size, self._sizes)

    def _bounds(self, shape: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(self._bound, shape))

    def _masked(self, x: Array, shape: Any, axes: Iterable[int], fill: float) -> Array:
        for axis in axes:
            if is_symbolic_dim(shape[axis]):
                is_true = lax.broadcasted_iota(np.int32, x.shape, axis) < self._true(shape[axis])
                x = jnp.where(is_true, x, _filler(fill, x))
        return x

    def _span(self, x: Array, axis: int, start: Any, count: Any, step: int = 1) -> Array:
        """`start` is a true position."""
        if isinstance(start, int) and step > 0:
            stop = min(start + self._bound(count) * step, x.shape[axis])
            return lax.slice_in_dim(x, min(start, stop), stop, step, axis)
        return jnp.take(x, start + jnp.arange(self._bound(count)) * step, axis, mode="clip")

    def _pad(self, x: Array, shape: Any, pads: Sequence[Any], fill: Array) -> Array:
        for axis, (size, (before, after)) in enumerate(zip(shape, pads, strict=True)):
            if not _has_symbols([size, before, after]):
                x = lax.pad(
                    x, fill, [(before, after, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
                )
            elif (before, after) != (0, 0):
                sources = jnp.arange(self._bound(before + size + after)) - self._true(before)
                is_inside = (sources >= 0) & (sources < self._true(size))
                x = jnp.take(x, sources, axis, mode="clip")
                x = jnp.where(is_inside.reshape(-1, *[1] * (x.ndim - axis - 1)), x, fill)
        return x

    def _on_dim_as_value(self, equation: Any) -> Array:
        return jnp.asarray(self._true(equation.params["dim"]), equation.outvars[0].aval.dtype)

    def _on_broadcast_in_dim(self, equation: Any, *inputs: Array) -> Array:
        return _bind(equation, *inputs, shape=self._bounds(equation.params["shape"]))

    _on_iota = _on_broadcast_in_dim

    def _on_reshape(self, equation: Any, x: Array) -> Array:
        _refuse_if(equation.params["dimensions"] is not None, equation)
        old, new = (
            [n for n in shape if n != 1] for shape in (_shape(equation), _result_shape(equation))
        )
        before = after = 1
        while old and new and old[0] == new[0]:
            before *= self._bound(old.pop(0))
            new.pop(0)
        while old and new and old[-1] == new[-1]:
            after *= self._bound(old.pop())
            new.pop()
        x = x.reshape(before, prod(self._bounds(old)), after)
        if _has_symbols([*old[1:], *new[1:]]):
            # Each element's true position says where it lies in the padded input.
            position: Any = 0
            for size in new:
                position = jnp.asarray(position)[..., None] * self._true(size)
                position = position + jnp.arange(self._bound(size))
            sources, stride = jnp.zeros_like(position), 1
            for size in reversed(old):
                position, index = jnp.divmod(position, jnp.maximum(self._true(size), 1))
                sources, stride = sources + index * stride, stride * self._bound(size)
            x = jnp.take(x, jnp.ravel(sources), axis=1, mode="clip")
        x = resized(x, (before, prod(self._bounds(new)), after))
        return x.reshape(self._bounds(_result_shape(equation)))

    def _on_dot_general(self, equation: Any, *operands: Array) -> Array:
        summed, _ = equation.params["dimension_numbers"]
        masked = (
            self._masked(x, _shape(equation, i), summed[i], 0) for i, x in enumerate(operands)
        )
        return _bind(equation, *masked)

    def _on_conv_general_dilated(self, equation: Any, x: Array, w: Array) -> Array:
        params, shape = equation.params, _shape(equation)
        _refuse_if(_has_symbols(_shape(equation, 1)), equation)
        spatial, padding = params["dimension_numbers"].lhs_spec[2:], params["padding"]
        if not any(map(_has_symbols, padding)):
            return _bind(equation, self._masked(x, shape, spatial, 0), w)
        _refuse_if(max(params["lhs_dilation"]) > 1, equation)
        pads = [dict(zip(spatial, padding, strict=True)).get(i, (0, 0)) for i in range(x.ndim)]
        x = self._pad(x, shape, pads, _filler(0, x))
        return _bind(equation, x, w, padding=((0, 0),) * len(spatial))

    def _on_pad(self, equation: Any, x: Array, fill: Array) -> Array:
        config = equation.params["padding_config"]
        _refuse_if(any(between for _, _, between in config), equation)
        return self._pad(x, _shape(equation), [pair[:2] for pair in config], fill)

    def _on_concatenate(self, equation: Any, *parts: Array) -> Array:
        axis = equation.params["dimension"]
        sizes = [atom.aval.shape[axis] for atom in equation.invars]
        y = _bind(equation, *parts)
        for part, start in zip(parts[1:], accumulate(sizes), strict=False):
            if _has_symbols(sizes[:-1]):  # Each part moves up, over the padding before it.
                y = lax.dynamic_update_slice_in_dim(y, part, self._true(start), axis)
        return y

    def _on_split(self, equation: Any, x: Array) -> list[Array]:
        axis, sizes = equation.params["axis"], equation.params["sizes"]
        starts = map(self._true, accumulate(sizes, initial=0))
        return [self._span(x, axis, *span) for span in zip(starts, sizes, strict=False)]

    def _on_slice(self, equation: Any, x: Array) -> Array:
        starts, steps = equation.params["start_indices"], equation.params["strides"]
        for axis, count in enumerate(_result_shape(equation)):
            x = self._span(x, axis, self._true(starts[axis]), count, steps[axis] if steps else 1)
        return x

    def _on_dynamic_slice(self, equation: Any, x: Array, *starts: Array) -> Array:
        for axis, (size, count) in enumerate(
            zip(_shape(equation), _result_shape(equation), strict=True)
        ):
            if size != count:
                x = self._span(x, axis, jnp.clip(starts[axis], 0, self._true(size - count)), count)
        return x

    def _on_rev(self, equation: Any, x: Array) -> Array:
        for axis in equation.params["dimensions"]:
            size = _shape(equation)[axis]
            x = self._span(x, axis, self._true(size) - 1, size, -1)
        return x

    def _on_tile(self, equation: Any, x: Array) -> Array:
        for axis, (old, new) in enumerate(
            zip(_shape(equation), _result_shape(equation), strict=True)
        ):
            if old != new:
                sources = jnp.arange(self._bound(new)) % jnp.maximum(self._true(old), 1)
                x = jnp.take(x, sources, axis, mode="clip")
        return x

    def _on_gather(self, equation: Any, x: Array, indices: Array) -> Array:
        params, shape = equation.params, _shape(equation)
        counts, indexed = params["slice_sizes"], params["dimension_numbers"].start_index_map
        if params["mode"] == lax.GatherScatterMode.CLIP:
            last = jnp.stack([jnp.asarray(self._true(shape[i] - counts[i])) for i in indexed])
            indices = jnp.minimum(indices, last.astype(indices.dtype))
        # A padded slice must not be pushed back by the end of the array.
        room = [
            size + self._bound(count) * (axis in indexed and is_symbolic_dim(count))
            for axis, (size, count) in enumerate(zip(x.shape, counts, strict=True))
        ]
        x = resized(x, list(map(max, room, self._bounds(counts))))
        promises = {"unique_indices": False, "indices_are_sorted": False}
        return _bind(equation, x, indices, slice_sizes=self._bounds(counts), **promises)

    def _on_cond(self, equation: Any, index: Array, *inputs: Array) -> Any:
        branches = [partial(self._call, branch) for branch in equation.params["branches"]]
        return lax.switch(index, branches, *inputs)

    def _on_scan(self, equation: Any, *inputs: Array) -> list[Array]:
        params = equation.params
        first, last = params["num_consts"], params["num_consts"] + params["num_carry"]

        body = partial(self._call, params["jaxpr"], *inputs[:first])
        rows = params["jaxpr"].out_avals[params["num_carry"] :]
        blanks = [jnp.zeros(self._bounds(row.shape), row.dtype) for row in rows]

        def step(old: list[Array], slices: Any) -> Any:
            # On padding, the body's checks could fail and its loops never end.
            is_true = slices[0] < self._true(params["length"])
            results = lax.cond(is_true, lambda: body(*old, *slices[1:]), lambda: [*old, *blanks])
            return results[: len(old)], results[len(old) :]

        numbers = jnp.arange(self._bound(params["length"]))
        state, stacked = lax.scan(
            step, list(inputs[first:last]), [numbers, *inputs[last:]], reverse=params["reverse"]
        )
        return [*state, *stacked]


def _filler(value: Any, like: Array) -> Array:
    """The value in an array's dtype. An infinity stands for the extreme of any type."""
    if isinstance(value, float) and not jnp.issubdtype(like.dtype, jnp.inexact):
        is_flag = like.dtype == bool
        value = (
            value > 0 if is_flag else getattr(np.iinfo(like.dtype), "max" if value > 0 else "min")
        )
    return jnp.asarray(value, like.dtype)
