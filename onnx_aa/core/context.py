"""What a kernel knows about its call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
from onnx_ir import DataType

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import DispatchError, InvalidArgumentError, NarrowingError
from onnx_aa.core.libraries import host
from onnx_aa.core.limits import Limits, check_tensor_size
from onnx_aa.core.value_types import (
    NUMPY_DTYPES,
    UNKNOWN,
    Array,
    DType,
    HostArray,
    Symbolic,
    Type,
    element_type,
)

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

PRIMITIVES: dict[str, Callable[..., Any]] = {}

deferred_faults: ContextVar[list[Array] | None] = ContextVar("faults", default=None)
"""While a session compiles: the flags that the compiled function returns for failed checks."""
unread_flags: ContextVar[list[Array] | None] = ContextVar("flags", default=None)
"""While a model runs on an accelerator: the flags of its checks, which are read once at the end."""


def is_compiling() -> bool:
    """Whether a session's compiler records this call, and so does work on constants only once."""
    return deferred_faults.get() is not None


def primitive(function: F) -> F:
    """Make a portable function available as `ctx.primitives.<name>`, for backends to override."""
    if PRIMITIVES.setdefault(function.__name__, function) is not function:
        raise ValueError(f"there is already a primitive named {function.__name__}")
    return function


class Primitives:
    """The primitives of one call: the backend's override where it accepts, else the portable."""

    def __init__(self, ctx: Context, backend: Backend) -> None:
        self._ctx = ctx
        self._overrides = backend.overrides

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in PRIMITIVES:
            raise AttributeError(f"there is no primitive {name!r}; there are {sorted(PRIMITIVES)}")
        ctx, portable, native = self._ctx, PRIMITIVES[name], self._overrides.get(name)

        override: Any = native

        def native_first(*args: Any, **kwargs: Any) -> Any:
            result = override(ctx, *args, **kwargs)
            return portable(ctx, *args, **kwargs) if result is NotImplemented else result

        function = partial(portable, ctx) if native is None else native_first
        setattr(self, name, function)  # Later lookups do not come here.
        return function


class Context:
    """The first argument of every kernel and primitive. It lives as long as its bound call."""

    def __init__(
        self,
        backend: Backend,
        limits: Limits,
        input_types: Sequence[Type | None] = (),
        output_types: Sequence[Type] = (),
        num_outputs: int = 1,
        omitted_outputs: frozenset[int] = frozenset(),
    ) -> None:
        self.xp: Any = backend.xp
        self.device: Any = backend.device
        self.on_cpu = backend.on_cpu
        self.primitives = Primitives(self, backend)
        self.limits = limits
        self.full_precision = backend.full_precision
        self.input_types = tuple(UNKNOWN if t is None else element_type(t) for t in input_types)
        """Each input's ONNX element type, whatever dtype carries it. UNKNOWN where omitted."""
        self.output_types = tuple(map(element_type, output_types))
        self.num_outputs = num_outputs
        """How many outputs are wanted. 0 leaves a variadic operator's count to its arguments."""
        self._omitted_outputs = omitted_outputs
        self._backend = backend
        self._kept: dict[Hashable, Any] = {}

    def wants(self, output: int) -> bool:
        """Whether an optional output is asked for. A kernel may return None for one that is not."""
        return output < self.num_outputs and output not in self._omitted_outputs

    def dtype(self, type_: DataType) -> DType:
        """The dtype that carries an ONNX element type here: float32 for float8, int8 for int4."""
        return self._backend.dtype(type_)

    def has(self, type_: DataType) -> bool:
        """Whether the device computes in exactly this type."""
        return type_ in self._backend.dtypes

    def require(self, type_: DataType, purpose: str) -> None:
        """Refuse work for which no narrower type can stand in."""
        if self.has(type_):
            return
        problem = f"{purpose} takes {type_.name.lower()}, which {self._backend} lacks."
        if type_ in self._backend.narrowed:
            raise NarrowingError(f"{problem} {self._backend.narrowing_advice}")
        raise NotImplementedError(problem)  # The node falls back.

    def type_of(self, x: Array) -> DataType:
        """The element type of an array's own dtype."""
        return self._backend.element_types[x.dtype]

    @property
    def index_dtype(self) -> DType:
        """int64, or int32 on a device without it."""
        return self.dtype(DataType.INT64 if self.has(DataType.INT64) else DataType.INT32)

    @property
    def widest_float(self) -> DType:
        """float64, or float32 on a device without it."""
        return self.dtype(DataType.DOUBLE if self.has(DataType.DOUBLE) else DataType.FLOAT)

    def asarray(self, values: Any, dtype: DType = None) -> Array:
        """Bring host values to the device. By default integers become indices, floats float32."""
        array = np.asarray(values)
        if dtype is None:
            is_integer = array.dtype.kind in "iu"
            dtype = self.index_dtype if is_integer else self.dtype(transfer.python_type(array))
        type_ = self._backend.element_types[dtype]
        return self._backend.upload(array.astype(NUMPY_DTYPES[type_], copy=False))

    def to_device(self, x: Array) -> Array:
        """An `Anywhere` value as an array on the device."""
        return transfer.to_device(self._backend, x, transfer.type_of(x))

    def namespace_of(self, x: Array) -> Any:
        """The namespace for an `Anywhere` value: `xp`, or NumPy's while it is on the host."""
        return host().xp if transfer.is_on_host(x) else self.xp

    def empty_on_host(self, shape: Sequence[int], type_: DataType) -> HostArray:
        """An `Anywhere` value without elements, of any type."""
        return np.zeros(shape, dtype=host().dtype(type_))

    def to_host(self, x: Array) -> HostArray:
        """Read a data-dependent size or condition. This waits for the device, and cannot trace."""
        return np.asarray(transfer.to_host(self._backend, x, UNKNOWN))

    def is_traced(self, x: Array) -> bool:
        """Whether an array's values cannot be read, as under `jit`, `vmap` or `make_fx`."""
        return type(x) is Symbolic if transfer.is_on_host(x) else self._backend.is_traced(x)

    def may_check(self, x: Array) -> bool:
        """Whether to read an array's values only in order to validate them."""
        wanted = self.limits.check_indices
        return (self.on_cpu if wanted is None else wanted) and not self.is_traced(x)

    def check_later(self, find_faults: Callable[[], Array]) -> None:
        """In compiled code: have the run repeated by the interpreter if any element is true."""
        if (faults := deferred_faults.get()) is not None and self.limits.check_indices is not False:
            faults.append(self.xp.any(find_faults()))

    def unless_faulty(self, x: Array, find_faults: Callable[[], Array], problem: str) -> Array:
        """For values that may not be read now: `x`, which the kernel must use from here on.

        If any element of `find_faults()` is true, traced code raises when it runs. A run on an
        accelerator raises at its end, and until then has zeros in those places.
        """
        if is_compiling() or self.limits.check_indices is False:
            self.check_later(find_faults)
            return x
        xp, faults, error = self.xp, find_faults(), InvalidArgumentError(problem)
        if self.is_traced(flag := xp.any(faults)):
            refuse = self._backend.refuse_later
            return x if refuse is None else refuse(x, flag, error)
        if (flags := unread_flags.get()) is not None:
            flags.append(flag)
            return xp.where(faults, xp.zeros_like(x), x)
        if self.to_host(flag):
            raise error
        return x

    def guard_gradient(
        self,
        function: Callable[..., Array],
        *arrays: Array,
        is_steep: Callable[..., Array] | None = None,
    ) -> Array:
        """`function(*arrays)`, where a NaN or infinite result passes on a gradient of 0 as 0.

        A later Where gives unused elements that gradient, but 0 times their derivative is NaN.
        `is_steep(*arrays)` marks finite results whose derivative is not. The arrays must
        broadcast to the result's shape, or the result to theirs.
        """
        return self._backend.guard_gradient(function, arrays, is_steep)

    def reserve(self, shape: Sequence[int], dtype: DType) -> None:
        """Refuse a tensor past the size limit, before it is made."""
        check_tensor_size(self.limits, shape, self._backend.element_types[dtype])

    def gradient(self, function: Callable[..., Array], xs: Sequence[Array]) -> Sequence[Array]:
        """The gradient of the scalar `function(*xs)` with respect to each argument."""
        if self._backend.gradient is None:
            raise DispatchError(
                f'{self._backend.name} cannot differentiate. Run the model with backend="torch" '
                'or backend="jax".'
            )
        return self._backend.gradient(function, xs)

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        """Keep what `build` makes from the call's attributes, such as tables on the device.

        It must not depend on the inputs, and must not be returned as a result.
        """
        if key not in self._kept:
            with self._backend.untraced():
                self._kept[key] = build()
        return cast(T, self._kept[key])
