"""What a kernel knows about its call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from math import inf, prod
from typing import Any, TypeVar, cast

import numpy as np
from onnx_ir import DataType

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import DispatchError, InvalidArgumentError, NarrowingError
from onnx_aa.core.libraries import host
from onnx_aa.core.limits import Limits, check_tensor_size
from onnx_aa.core.overrides import PRIMITIVES, implementation, primitive
from onnx_aa.core.run import Bounds, all_hold, current_run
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

__all__ = ["Context", "primitive"]

_LARGEST_WAITING, _MOST_WAITING = 2**14, 256
"""The elements of an array that is kept for a later check, and how many such arrays are."""
_LOOKS_AFTER_FAILURE = 64


class Primitives:
    """The primitives of one call: each in the fastest form that accepts its arguments."""

    def __init__(self, ctx: Context, backend: Backend) -> None:
        self._ctx = ctx
        self._backend = backend

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in PRIMITIVES:
            raise AttributeError(f"there is no primitive {name!r}; there are {sorted(PRIMITIVES)}")
        native = self._backend.overrides.get(name)
        function = implementation(self._ctx, self._backend, PRIMITIVES[name], native)
        setattr(self, name, function)  # Later lookups do not come here.
        return function

    def unguarded(self, name: str) -> Callable[..., Any]:
        """A primitive without its guards, for a tuned form that calls it often on small arrays."""
        native = self._backend.overrides.get(name)
        return implementation(self._ctx, self._backend, PRIMITIVES[name], native, guarded=False)


class Context:
    """The first argument of every kernel and primitive. It lives as long as its bound call.

    The members from `is_traced` on are about how a call runs, so no built-in definition uses them.
    """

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
        self.untraced = backend.untraced
        self.input_types = tuple(UNKNOWN if t is None else element_type(t) for t in input_types)
        """Each input's ONNX element type, whatever dtype carries it. UNKNOWN where omitted."""
        self.output_types = tuple(map(element_type, output_types))
        self.num_outputs = num_outputs
        """How many outputs are wanted. 0 leaves a variadic operator's count to its arguments."""
        self._omitted_outputs = omitted_outputs
        self._backend = backend
        self._kept: dict[Hashable, Any] = {}
        self._doubts = 0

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

    def gradient(self, function: Callable[..., Array], xs: Sequence[Array]) -> Sequence[Array]:
        """The gradient of the scalar `function(*xs)` with respect to each argument."""
        if self._backend.gradient is None:
            raise DispatchError(
                f'{self._backend.name} cannot differentiate. Run the model with backend="torch" '
                'or backend="jax".'
            )
        return self._backend.gradient(function, xs)

    def is_traced(self, x: Array) -> bool:
        """Whether an array's values cannot be read, as under `jit`, `vmap` or `make_fx`."""
        return type(x) is Symbolic if transfer.is_on_host(x) else self._backend.is_traced(x)

    def may_read(self, x: Array) -> bool:
        """Whether reading an array's values neither stalls a device nor breaks a trace."""
        return self.on_cpu and not self.is_traced(x)

    def is_in_users_trace(self, x: Array) -> bool:
        """Whether an array belongs to a program that the user traces, and may run anywhere."""
        is_ours = current_run().recording is not None or self._backend.computes_when_read
        return not is_ours and self.is_traced(x)

    def assume(self, x: Array, low: float = -inf, high: float = inf) -> bool:
        """Whether work may go on as if every element were true, or strictly between the bounds.

        A CPU looks. Compiled code and a run on an accelerator go on, and are repeated if that was
        wrong; such a node then looks for a while. The user's own trace cannot be repeated, so it
        assumes nothing.
        """
        run, is_traced, bounds = current_run(), self.is_traced(x), Bounds(x, low, high)
        may_defer = run.flags is not None and run.may_assume
        if not is_traced and (self.on_cpu or self._doubts or not may_defer):
            holds = bool(self.to_host(bounds.holds(self.xp)).all())
            self._doubts = max(self._doubts - 1, 0) if holds else _LOOKS_AFTER_FAILURE
            return holds
        if not may_defer or (is_traced and run.recording is None):
            return False
        self.defer_check(bounds)
        return True

    def defer_check(self, bounds: Bounds) -> None:
        """Have the run repeated unless the bounds hold. Small arrays are checked together."""
        xp, run = self.xp, current_run()
        assert run.flags is not None
        if run.recording is not None:
            run.flags.append(~xp.all(bounds.holds(xp)))
            return
        is_small = prod(bounds.values.shape) <= _LARGEST_WAITING
        run.flags.append(bounds if is_small else Bounds(xp.all(bounds.holds(xp))))
        if len(run.flags) > _MOST_WAITING:
            run.flags[:] = [Bounds(all_hold(xp, run.flags))]

    def shared(self, function: Callable[..., T], x: Array, *args: Hashable) -> T:
        """`function(ctx, x, *args)`, which nodes in a row on an accelerator compute only once."""
        latest, key = current_run().latest, (function, x.ndim)
        if latest is None or self.is_traced(x) or self._backend.needs_gradient(x):
            return function(self, x, *args)
        if key in latest and latest[key][0] is x and latest[key][1] == args:
            return cast(T, latest[key][2])
        y = function(self, x, *args)
        if not (hasattr(y, "ndim") and self.is_traced(y)):  # JAX traces work on constants too.
            latest[key] = x, args, y
        return y

    def is_in_range(self, y: Array, least: float = -inf) -> bool:
        """Whether a plain form's result may stand, because it is finite and above `least`.

        In the user's trace it always stands, so that the program is the plain formula.
        """
        if self.may_read(y):
            values = self.to_host(y)
            return not values.size or bool(least < values.min() and values.max() < inf)
        return self.is_in_users_trace(y) or self.assume(y, least)

    def may_check(self, x: Array) -> bool:
        """Whether to read an array's values only in order to validate them."""
        wanted = self.limits.check_indices
        return (self.on_cpu if wanted is None else wanted) and not self.is_traced(x)

    def unless_faulty(self, x: Array, find_faults: Callable[[], Array], problem: str) -> Array:
        """For values that may not be read now: `x`, which the kernel must use from here on.

        If any element of `find_faults()` is true, traced code raises when it runs. A run on an
        accelerator raises at its end, and until then has zeros in those places.
        """
        if self.limits.check_indices is False:
            return x
        xp, run, faults = self.xp, current_run(), find_faults()
        flag, error = xp.any(faults), InvalidArgumentError(problem)
        if run.flags is not None and run.recording is not None:
            run.flags.append(flag)  # Compiled code keeps every index within its tensor.
            return x
        if self.is_traced(flag):
            refuse = self._backend.refuse_later
            return x if refuse is None else refuse(x, flag, error)
        if run.flags is not None:
            self.defer_check(Bounds(~flag))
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

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        """Keep what `build` makes from the call's attributes, such as tables on the device.

        It must not depend on the inputs, and must not be returned as a result.
        """
        if key not in self._kept:
            with self._backend.untraced():
                self._kept[key] = build()
        return cast(T, self._kept[key])
