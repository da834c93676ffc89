"""What a written package has in place of the interpreter. It is copied, and never runs here.

Where a definition imports one of these names, it gets the one from this file. A function named
`portable_<primitive>` takes the place of that primitive.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext, suppress
from copy import copy
from enum import IntEnum
from functools import cache, partial, wraps
from math import prod
from operator import ge
from typing import Any, NamedTuple, cast

import numpy as np
from array_api_compat import array_namespace, device, is_array_api_obj

from onnx_aa.core.errors import InvalidArgumentError, TracedValueError
from onnx_aa.core.namespaces import amended
from onnx_aa.core.value_types import Array, DType, HostArray, Value
from onnx_aa.primitives.checks import check, check_range
from onnx_aa.primitives.control_flow import Values, cond, loop
from onnx_aa.primitives.random import draw


class ElementType(IntEnum):
    """One of ONNX's element types."""

    @property
    def label(self) -> str:
        """The name that array libraries give it."""
        return {"FLOAT": "float32", "DOUBLE": "float64"}.get(self.name, self.name.lower())

    @property
    def bitwidth(self) -> int:
        return int(re.findall(r"\d+", f"{self.label}:8")[0])

    @property
    def min(self) -> Any:
        return np.iinfo(self.label).min if self.is_integer() else np.finfo(self.label).min

    @property
    def max(self) -> Any:
        return np.iinfo(self.label).max if self.is_integer() else np.finfo(self.label).max

    @property
    def mantissa_bitwidth(self) -> int:
        return int(np.finfo(self.label).nmant)

    def is_integer(self) -> bool:
        return "int" in self.label

    def is_floating_point(self) -> bool:
        return "float" in self.label

    def is_signed(self) -> bool:
        return not self.label.startswith(("uint", "bool"))

    @classmethod
    def from_numpy(cls, dtype: DType) -> Any:
        return BY_LABEL[str(dtype).rpartition(".")[2]]


DataType: Any = cast(Any, ElementType)(
    "DataType",
    "UNDEFINED FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 STRING BOOL FLOAT16 DOUBLE UINT32 UINT64 "
    "COMPLEX64 COMPLEX128 BFLOAT16 FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ UINT4 "
    "INT4 FLOAT4E2M1 FLOAT8E8M0 UINT2 INT2",
    start=0,
)
BY_LABEL = {type_.label: type_ for type_ in DataType}
NUMPY_DTYPES = {type_: np.dtype(name) for name, type_ in BY_LABEL.items() if name in np.sctypeDict}
ON_HOST = (np.ndarray, np.generic)
PRIMITIVES: dict[str, Callable[..., Any]] = {}


class Primitives:
    """`primitives.name(...)` calls the function of that name in `PRIMITIVES`."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(PRIMITIVES[name], self._ctx)


@cache
def _with_exact_division(xp: Any) -> Any:
    """JAX multiplies by the reciprocal of a broadcast divisor, so that 41 / 41 is less than 1."""

    def divide(x: Array, y: Array) -> Array:
        # A selection by position, which changes no quotient, hides the broadcast from XLA.
        most = xp.maximum(x, y)
        is_nan = xp.isnan(most + xp.arange(most.size, dtype=most.dtype).reshape(most.shape))
        return xp.where(is_nan, most, x) / xp.where(is_nan, most, y)

    return amended(xp, divide=divide) if xp.__name__ == "jax.numpy" else xp


class Context:
    """The library and device of the first array that is not NumPy's, and a call's element types."""

    full_precision: Any = nullcontext
    input_types: Sequence[Any] = ()
    output_types: Sequence[Any] = ()
    """None for an output that is left out."""

    def __init__(self, *arrays: Value) -> None:
        found = (x for x in _tensors(arrays) if x is not None and not isinstance(x, ON_HOST))
        like = next(found, np.empty(0))
        self.xp, self.device = _with_exact_division(array_namespace(like)), device(like)
        self.is_numpy = isinstance(like, ON_HOST)
        self._dtypes = self.xp.__array_namespace_info__().dtypes(device=self.device)
        self.index_dtype = self.dtype(DataType.INT64)
        self.widest_float = self.dtype(DataType.DOUBLE)

    @property
    def primitives(self) -> Primitives:
        return Primitives(self)

    @property
    def num_outputs(self) -> int:
        return len(self.output_types)

    def wants(self, output: int) -> bool:
        return output < self.num_outputs and self.output_types[output] is not None

    def has(self, type_: Any) -> bool:
        return bool(type_.bitwidth < 64 or type_.label in self._dtypes)

    def require(self, type_: Any, purpose: str) -> None:
        if not self.has(type_):
            raise TypeError(f"{purpose} takes {type_.label}. In JAX, turn on jax_enable_x64.")

    def dtype(self, type_: Any) -> DType:
        """The library's dtype. Without 64-bit types, as in JAX by default, that of 32 bits."""
        return getattr(self.xp, type_.label if self.has(type_) else type_.label[:-2] + "32")

    def type_of(self, x: Array) -> Any:
        return DataType.from_numpy(x.dtype)

    def asarray(self, values: Any, dtype: DType = None) -> Array:
        """Bring host values to the device. By default integers become indices, floats float32."""
        array = np.require(values, requirements=["C", "W"])  # torch takes no other.
        usual = {"b": self.xp.bool, "f": self.xp.float32}.get(array.dtype.kind, self.index_dtype)
        return self.xp.asarray(array, dtype=usual if dtype is None else dtype, device=self.device)

    def to_device(self, x: Value) -> Value:
        """A NumPy array, or each one in a list, in the library. Anything else as it is."""
        if isinstance(x, list):
            return list(map(self.to_device, x))
        if not isinstance(x, ON_HOST):
            return x
        if x.dtype.kind in "iu" and (x.astype(f"{x.dtype.kind}4") != x).any():
            self.require(self.type_of(x), "an integer past 32 bits")
        return self.asarray(x, self.dtype(self.type_of(x)))

    def to_host(self, x: Array) -> HostArray:
        return np.asarray(x.tolist() if hasattr(x, "cpu") else x, self.type_of(x).label)

    def namespace_of(self, x: Array) -> Any:
        return array_namespace(x)

    def empty_on_host(self, shape: Sequence[int], type_: Any) -> HostArray:
        return np.zeros(shape, type_.label)

    def is_traced(self, x: Array) -> bool:
        """Whether an array's values cannot be read, as under `jit`, `vmap` or `torch.export`."""
        if isinstance(x, ON_HOST):
            return False
        if hasattr(self.xp, "compiler") and self.xp.compiler.is_compiling():
            return True
        with suppress(TypeError, RuntimeError):
            bool(self.xp.any(x))
            return False
        return True

    # A library's own forms ask these. The answers are those for a program that the user traces.

    on_cpu = True

    def is_in_users_trace(self, x: Array) -> bool:
        return True

    def is_in_range(self, y: Array, least: float) -> bool:
        return True

    def reserve(self, shape: Sequence[int], dtype: DType) -> None:
        """No size is refused."""


def either(own: Callable[..., Any], portable: Callable[..., Any]) -> Callable[..., Any]:
    """A library's own form of a primitive, and the portable one for NumPy or where it declines."""

    def run(ctx: Context, *args: Any, **kwargs: Any) -> Any:
        y = NotImplemented if ctx.is_numpy else own(ctx, *args, **kwargs)
        return portable(ctx, *args, **kwargs) if y is NotImplemented else y

    return run


def on_host(ctx: Context, *arrays: Value) -> Context:
    """The context for arithmetic on sizes: NumPy's, unless one is traced."""
    return ctx if any(map(ctx.is_traced, _tensors(arrays))) else Context()


def _tensors(values: Iterable[Value]) -> list[Array]:
    """The arrays among some values and in their lists, with None for each that is left out."""
    flat = [x for value in values for x in (value if isinstance(value, list) else [value])]
    return [x for x in flat if x is None or is_array_api_obj(x)]


def operator(
    *, halves: bool = False, unmoved: Collection[str] = ()
) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Make an operator of a definition, which gets its arrays on the device and their types.

    Without `halves`, float16 arrives as float32. The keywords in `unmoved` arrive as they are.
    An operator takes `outputs`: how many results it has, all of its first input's type, or a list
    of their types.
    """

    def decorate(definition: Callable[..., Value]) -> Callable[..., Value]:
        @wraps(definition)
        def run(outer: Context, *args: Value, outputs: Any = 1, **kwargs: Value) -> Value:
            if outer.output_types:  # Another definition calls this one.
                return definition(outer, *args, **kwargs)
            ctx, given = copy(outer), [x for key, x in kwargs.items() if key not in unmoved]
            types = [x if x is None else ctx.type_of(x) for x in _tensors([*args, *given])]
            ctx.output_types = types[:1] * outputs if isinstance(outputs, int) else outputs
            ctx.input_types = types or ctx.output_types
            take = partial(_argument, ctx, halves)
            kwargs = {key: x if key in unmoved else take(x) for key, x in kwargs.items()}
            results = definition(ctx, *map(take, args), **kwargs)
            results = results if isinstance(results, tuple) else (results,)
            results = tuple(map(partial(_result, ctx), results, ctx.output_types))
            return results if len(results) > 1 else results[0]

        return run

    return decorate


def _argument(ctx: Context, halves: bool, x: Value) -> Value:
    if isinstance(x, list):
        return [_argument(ctx, halves, item) for item in x]
    if not is_array_api_obj(x):
        return x
    x = ctx.to_device(ctx.to_host(x) if ctx.is_numpy and not isinstance(x, ON_HOST) else x)
    return (
        x if halves or ctx.type_of(x) is not DataType.FLOAT16 else ctx.xp.astype(x, ctx.xp.float32)
    )


def _result(ctx: Context, y: Value, type_: Any) -> Value:
    if not is_array_api_obj(y):
        return y if y is None else list(y)
    if type_ is None or ctx.type_of(y) is type_:
        return y
    return ctx.xp.astype(ctx.to_device(y), ctx.dtype(type_), copy=False)


class Body(NamedTuple):
    """The function of a Loop or Scan, and the shapes that the model declares for it."""

    function: Callable[..., Values]
    input_shapes: Sequence[Any]
    output_shapes: Sequence[Any]

    def __call__(self, *inputs: Value) -> Values:
        return self.function(*inputs)


def select(params: dict[str, Array], keys: dict[str, str]) -> dict[str, Array]:
    """One layer's weights, by the names that the layer has for them."""
    return {name: params[key] for name, key in keys.items()}


def as_tuple(x: Array) -> tuple[Any, ...]:
    """An array's numbers, which must not be traced."""
    return tuple(x.tolist()) if x.ndim else (x.item(),)


def from_python(values: Any, type_: Any) -> HostArray:
    return np.asarray(values, type_.label)


def size_of(x: Array) -> int:
    return prod(x.shape)


# Sizes are taken for numbers. Where they are a library's symbols, it decides what to assume.

larger = max
smaller = min
is_at_least = ge


def is_symbol(sizes: object) -> bool:
    return False


has_symbols = is_symbol


def is_zero(size: float) -> bool:
    return size == 0


def simplified(size: Any) -> Any:
    return size


def as_numbers(sizes: Sequence[int], purpose: str) -> tuple[int, ...]:
    return tuple(sizes)


def expect_at_least(size: int, bound: int, problem: str) -> None:
    if size < bound:
        raise InvalidArgumentError(problem)


def portable_check(ctx: Any, x: Array, is_valid: Array, problem: str) -> Array:
    return x if ctx.is_traced(is_valid) else check(ctx, x, is_valid, problem)


def portable_check_range(ctx: Any, x: Array, *bounds: Any) -> Array:
    return x if ctx.is_traced(x) else check_range(ctx, x, *bounds)


def portable_draw(ctx: Any, *arguments: Any, seed: float | None) -> Array:
    numbers = draw(ctx, *arguments, seed=seed)
    if seed is None and ctx.is_traced(numbers):
        raise TracedValueError("the model draws random numbers, which a trace would freeze.")
    return numbers


def portable_cond(ctx: Any, condition: Array, *branches: Callable[[], Values]) -> Values:
    """A traced condition selects from the results of both branches."""
    if not ctx.is_traced(condition):
        return cond(ctx, condition, *branches)
    return _select(ctx, condition, *(branch() for branch in branches))


def portable_loop(
    ctx: Any, body: Callable[..., Values], trips: Array | None, condition: Array, state: Values
) -> tuple[Values, Sequence[Array] | None]:
    """Once its condition is traced, a loop takes all its trips, and keeps its state when done."""
    if trips is None or ctx.is_traced(trips) or trips.item() > 2**12:
        return loop(ctx, body, trips, condition, state)

    def trip(number: Array, _: Array, going: Array, *old: Value) -> Values:
        new = body(number, going, *old)
        if not ctx.is_traced(going):
            return [np.True_ if ctx.is_traced(new[0]) else new[0], *new]
        if len(new) > 1 + len(old):
            raise TracedValueError("a traced condition decides the length of a Loop's outputs.")
        return [np.True_, *_select(ctx, going, new, [going, *old])]

    first = np.True_ if ctx.is_traced(condition) else condition
    (_, *last), rows = loop(ctx, trip, trips, first, [condition, *state])
    return last, rows


def _select(ctx: Context, condition: Array, first: Values, second: Values) -> Values:
    pairs = [ctx.to_device([a, b]) for a, b in zip(first, second, strict=True)]
    if any(a.shape != b.shape for a, b in pairs):
        raise TracedValueError("a traced condition decides a shape. Give it as a NumPy array.")
    return [ctx.xp.where(ctx.xp.reshape(condition, ()), a, b) for a, b in pairs]
