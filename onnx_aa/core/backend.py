"""What onnx_aa needs to know about an array library and one of its devices."""

from __future__ import annotations

import platform
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import array_api_compat
import numpy as np
from onnx_ir import DataType

from onnx_aa.core.errors import Error
from onnx_aa.core.namespaces import with_steady_sums
from onnx_aa.core.value_types import NUMPY_DTYPES, WIDER, Array, DType, HostArray, Value


def _copy(x: Array, borrowed: Sequence[Array]) -> Array:
    return array_api_compat.array_namespace(x).asarray(x, copy=True)


def device_key(device: Any) -> Hashable:
    """CuPy's devices cannot be hashed, but each has its number in its text."""
    return device if isinstance(device, Hashable) else repr(device)


def _is_argument_error(error: Exception) -> bool:
    return isinstance(error, ValueError | IndexError | TypeError)


Code: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]
Changes: TypeAlias = Sequence[Mapping[int, int]]
"""For each argument: the axes whose size varies, and by how much it changed the last time."""


class FlexibleCode(NamedTuple):
    """Compiled code for more than one size."""

    run: Code
    fits: Callable[[Sequence[Array]], bool]
    """Whether it serves these arguments, which have the ranks and dtypes that it was made for."""


class Recipe(NamedTuple):
    """How stored code gets an array that is made from weights: as `function(*arguments)`."""

    array: Array
    function: Callable[..., Array]
    arguments: tuple[Any, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Compiler:
    """A library's compiler, for `Session(compile=True)`."""

    compile: Callable[[Callable[..., Sequence[Array]], Sequence[Array]], Code]
    """Trace `function(*arrays)`, and return code that takes a list of arrays like them. Its results
    share no memory with anything. The arrays that the function captures never change."""
    accepts: Callable[[Sequence[Array]], bool]
    """Whether compiled code may run now: not within the caller's own trace or gradient."""
    describe: Callable[[Array], Hashable]
    """All about an array that compiled code is specific to."""
    leaves: frozenset[str] = frozenset()
    """The operators that the interpreter runs faster than compiled code does."""
    compile_flexibly: (
        Callable[[Callable[..., Sequence[Array]], Sequence[Array], Changes], FlexibleCode] | None
    ) = None
    """Like `compile`, but traced with symbolic sizes."""
    pads: bool = False
    """Whether such code computes on padded arrays, so that code for one size alone is faster."""
    has_control_flow: bool = False
    """Whether it takes the branches and loops that the library's overrides trace."""
    settings: Callable[[], object] | None = None
    """If its code can be pickled for a later process: the versions and settings that shape it."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Widening:
    """How a library that narrows 64-bit types computes in them all the same."""

    run: Callable[[Callable[[Sequence[Value]], list[Value]], Sequence[Value]], list[Value]]
    """`function(values)`, with 64-bit types."""
    narrow: Callable[[Array, str, bool], Array]
    """A result in the narrow type, if it fits. Takes its name, and whether it may not fit."""
    is_in_force: Callable[[], bool]
    """Whether the library has 64-bit types now."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Symbols:
    """What a library's symbolic sizes do besides arithmetic. None ties a trace to its example."""

    simplify: Callable[[Any], Any]
    """An int, if the symbol has only one value."""
    is_natural: Callable[[Any], bool]
    """Whether it is sure to be 0 or more."""
    maximum: Callable[[Any, Any], int]
    minimum: Callable[[Any, Any], int]
    expect_natural: Callable[[Any, str], None]
    """Have traced code raise with this message where it is negative."""
    to_array: Callable[[Any, DType, Any], Array]
    """At rank 0, in a dtype and on a device."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Backend:
    """An array library on one device: its types, its transfers, and hooks for what it can do."""

    name: str
    xp: Any
    """The array API namespace."""
    device: Any
    """What the namespace takes as `device=`."""
    dtypes: Mapping[DataType, DType]
    """The element types that the device computes in."""
    upload: Callable[[HostArray], Array]
    """Bring a NumPy array to the device. The result never changes with the original."""
    download: Callable[[Array], HostArray]
    upload_constant: Callable[[HostArray], Array] | None = None
    """Like `upload`, for an array that never changes and may therefore share its memory."""
    holds: Mapping[DataType, DType] = field(default_factory=dict)
    """Further types that the library has arrays of. They are widened to compute."""
    narrowed: Mapping[DataType, DataType] = field(default_factory=dict)
    """Types that the library replaces by smaller ones, as JAX does with x64 off."""
    narrowing_advice: str = ""
    widening: Widening | None = None
    """With it, work that needs the narrowed types gets them. They must be among `holds`."""
    lacks: frozenset[str] = frozenset()
    """The operators that it has no functions for, which run in NumPy."""
    overrides: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Native versions of primitives, by name. One that returns NotImplemented declines."""
    is_tuned: bool = True
    """Whether the portable forms in `onnx_aa.tuned` apply."""
    keeps_range: bool = True
    """Whether its rescues do."""
    on_cpu: bool = True
    current: AbstractContextManager[Any] = field(default_factory=nullcontext)
    """Entered for each run on an accelerator, to make that the library's current device."""
    around_run: Callable[[object, Callable[[], Any]], Any] = lambda plan, run: run()
    """Return the results of `run()`, which runs a model's plan, or for None a single call."""
    is_traced: Callable[[Array], bool] = lambda x: False
    """Whether an array stands for values that cannot be read, as under `jit` or `vmap`."""
    read_symbols: Callable[[Array], Sequence[Any] | None] = lambda x: None
    """Such an array's integers as symbols, if the trace can follow sizes that depend on data."""
    computes_when_read: bool = False
    """Whether such an array can be read all the same, at the cost of computing it."""
    untraced: Callable[[], AbstractContextManager[Any]] = nullcontext
    """A scope whose arrays are real, and safe to keep, even inside the caller's trace."""
    release: Callable[[Array, Sequence[Array]], Array] = _copy
    """Copy a result if it shares memory with a constant, or may with a borrowed array."""
    memory_of: Callable[[Array], Hashable] = lambda x: None
    """The same for any two arrays that share memory. `release` borrows only from such."""
    refuse_later: Callable[[Array, Array, Error], Array] | None = None
    """Hand on an array, such that traced code raises the error when it runs if the flag is set."""
    mixes_floats: Callable[[], bool] = lambda: False
    """Whether the library now picks a float type for each operation, as under `autocast`."""
    guard_gradient: Callable[..., Array] = lambda function, arrays, is_steep: function(*arrays)
    """What `Context.guard_gradient` does in a library that has gradients."""
    straight_through: Callable[[Array, Array], Array] = lambda exact, smooth: exact
    """The values of one array, with the gradient of another of its shape and dtype."""
    may_differentiate: Callable[[Array], bool] = lambda x: False
    """Whether a gradient is, or may later be, taken through one of the library's arrays."""
    detach: Callable[[Array], Array] = lambda x: x
    """An array's values, through which no gradient passes."""
    differentiate_as: Callable[..., Array] = lambda surrogate, y, arrays: y
    """`y`, with the derivatives that `surrogate(detach(y), *arrays)` has by the arrays."""
    unmixed: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None
    """Wrap a kernel so that it runs as if the library mixed no floats."""
    gradient: Callable[[Callable[..., Array], Sequence[Array]], Sequence[Array]] | None = None
    """The gradient of a scalar function with respect to each of its arguments."""
    key_data: Callable[[Array], Array] = lambda seed: seed
    """The integers in one of the library's own random keys. Any other array is handed back."""
    make_module: Callable[..., Any] | None = None
    """Make what `to_torch` returns, from a model's function, parameters and statistics."""
    source_forms: Callable[[], Mapping[str, Callable[..., Any]]] = dict
    """Return the versions of primitives that `to_source` copies for this library."""
    is_argument_error: Callable[[Exception], bool] = _is_argument_error
    """Whether the library's exception blames the arguments, as opposed to the device."""
    is_unsupported: Callable[[Exception], bool] = lambda e: isinstance(e, NotImplementedError)
    """Whether the library's exception says that it lacks an operation, so NumPy may step in."""
    is_signal: Callable[[Exception], bool] = lambda error: False
    """Whether the library raised an exception in order to catch it itself, further out."""
    needs_gradient: Callable[[Array], bool] = lambda x: False
    """Whether a gradient is being taken through an array whose values can be read."""
    full_precision: Callable[[], AbstractContextManager[Any]] = nullcontext
    """A scope in which `xp.matmul` does not round float32 operands, unless the user asks."""
    wait: Callable[[Sequence[Any]], object] = lambda results: None
    """Return once these results are computed, on a device that works in the background."""
    compiler: Compiler | None = None
    device_name: Callable[[], str] = platform.machine
    """The hardware, for a bug report."""

    def __repr__(self) -> str:
        return f"<Backend {self}>"

    def __str__(self) -> str:
        return self.name if self.device is None else f"{self.name}:{self.device}"

    @cached_property
    def place(self) -> Hashable:
        """The device, as a key."""
        return device_key(self.device)

    @cached_property
    def is_host(self) -> bool:
        """Whether the backend's arrays are NumPy's, so that nothing ever needs to move."""
        return bool(array_api_compat.is_numpy_namespace(self.xp))

    @cached_property
    def compiles_control_flow(self) -> bool:
        return bool(self.compiler and self.compiler.has_control_flow and "scan" in self.overrides)

    @cached_property
    def portable(self) -> Backend:
        """The same backend without its native overrides."""
        return replace(self, overrides={}) if self.overrides else self

    @cached_property
    def definitions(self) -> Backend:
        """The same backend with nothing but the definitions: no native or tuned form."""
        return (
            replace(self, overrides={}, is_tuned=False, keeps_range=False)
            if self.keeps_range
            else self
        )

    @cached_property
    def wide(self) -> Backend:
        """The same backend with the types that it narrows, if it can have them."""
        if not self.narrowed or self.widening is None:
            return self
        dtypes = {**self.dtypes, **{type_: self.holds[type_] for type_ in self.narrowed}}
        return replace(self, dtypes=dtypes, narrowed={})

    @cached_property
    def storage(self) -> Mapping[DataType, DataType]:
        """For each element type that the device can work with, the type that carries it there."""
        widened = {t: wide for t, wide in WIDER.items() if wide in self.dtypes}
        return {**widened, **self.narrowed, **{t: t for t in self.dtypes}}

    @cached_property
    def element_types(self) -> Mapping[DType, DataType]:
        """The element type of each of the library's dtypes."""
        dtypes = {**self.holds, **self.dtypes}
        # In NumPy and JAX, `xp.int32` is not the same object as an array's dtype.
        named = {getattr(self.xp, NUMPY_DTYPES[t].name, dtype): t for t, dtype in dtypes.items()}
        return named | {dtype: t for t, dtype in dtypes.items()}

    def is_unreadable(self, x: Array) -> bool:
        return self.is_traced(x) and not self.computes_when_read

    def dtype(self, type_: DataType) -> DType:
        """The dtype that carries an element type on this device."""
        return self.dtypes[self.storage[type_]]

    @classmethod
    def from_namespace(cls, name: str, xp: Any, device: Any = None, **fields: Any) -> Backend:
        """Describe any array API library from the standard's own inspection functions."""
        offered = xp.__array_namespace_info__().dtypes(device=device, kind=None)
        dtypes = {t: offered[d.name] for t, d in NUMPY_DTYPES.items() if d.name in offered}
        defaults: dict[str, Any] = {
            "dtypes": dtypes,
            "upload": lambda array: xp.asarray(np.array(array), device=device),
            "download": lambda x: np.from_dlpack(x, device="cpu"),
        }
        return cls(name=name, xp=with_steady_sums(xp), device=device, **(defaults | fields))


@dataclass(frozen=True, eq=False, kw_only=True)
class Library:
    """What an `onnx_aa.backends` entry point names. Only `start` may import the library."""

    owns: Callable[[object], bool]
    """Whether an object is one of the library's arrays. The answer depends on its class alone."""
    start: Callable[[Any], Backend]
    """Make the backend for a device: None, a name such as "cuda:1", or a device object."""
    device_of: Callable[[Array], Any] = array_api_compat.device
    mode: Callable[[], Hashable] | None = None
    """Any global setting that `start` depends on, such as JAX's x64 mode."""
    symbols: Callable[[object], Symbols | None] = lambda size: None
    """None unless a size is one of the library's symbols. That depends on its class alone."""
    is_listed: bool = True
    """Whether it is among `available_backends`, which tools try unless told otherwise."""
