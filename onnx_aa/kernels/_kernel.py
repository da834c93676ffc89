"""How a kernel is declared.

The binder fills a kernel's parameters by the schema's lowercased names, from attributes and inputs
alike; an input whose name matches no parameter goes by position. The annotation says in which form:

- `Array`, or `Sequence[Array]` for a variadic input or a sequence: on the call's device. A list
  or tensor attribute is uploaded once.
- `int`, `float`, `bool`, `str`, `Number`, `DataType`, a `tuple[..., ...]` of the first four, or
  `HostArray`: a host parameter, read from the device if need be.
- `Shaped`, `Condition`, `Anywhere`, `Body`: see below.
- `**rest: Unpack[SomeTypedDict]`: arguments that several operators share.

What is absent takes the schema's default, or else the parameter's. A kernel returns one value or a
tuple. The binder drops results that were not asked for and casts the rest to the schema's types.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Protocol, TypeAlias, TypeVar

from onnx_ir import DataType

from onnx_aa.core.value_types import Type, Value

F = TypeVar("F", bound=Callable[..., Any])

ML = "ai.onnx.ml"
MICROSOFT = "com.microsoft"
FUSED = "onnx_aa"
"""The domain of the nodes that graph rewrites make. It is no part of the public interface."""

Number: TypeAlias = int | float
"""A host scalar that keeps the kind of its tensor."""
Shaped: TypeAlias = Annotated[Any, "shaped"]
"""An array of which only the shape is used. The kernel then runs on the host."""
Condition: TypeAlias = Annotated[Any, "condition"]
"""An array that steers control flow: on the host if it is known there, else on the device."""
Anywhere: TypeAlias = Annotated[Any, "anywhere"]
"""A value that control flow only hands on, on the host or the device."""


class Body(Protocol):
    """A subgraph, or the Python callable that stands for one in an eager call."""

    @property
    def declared_inputs(self) -> Mapping[str, Type]:
        """The inputs that are no weights, by name."""

    @property
    def input_shapes(self) -> Sequence[tuple[int | None, ...] | None]:
        """What is declared about each input's shape."""

    @property
    def output_shapes(self) -> Sequence[tuple[int | None, ...] | None]:
        """What is declared about each output's shape."""

    def __call__(self, *inputs: Anywhere) -> Sequence[Anywhere]: ...


class BodyTypes(Protocol):
    """A subgraph attribute as a type rule sees it. The rule must call `infer` once."""

    def infer(self, input_types: Sequence[Type]) -> Sequence[Type] | None:
        """The types of the outputs, or None for a Python callable."""


TypeRule: TypeAlias = Callable[[Mapping[str, Any], Sequence[Any]], Type | Sequence[Type]]
"""From attributes (with the schema's defaults) and input types (None where omitted): the types of
all outputs, or the one type of those that the schema leaves open."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    """One meaning of an operator, from opset `since` until the next kernel's."""

    function: Callable[..., Value]
    op_type: str
    since: int = 1
    domain: str = ""
    halves: bool = False
    """It takes float16 and bfloat16 as they are. Otherwise they arrive as float32."""
    broadcasts: bool = False
    """Its result has the shape that its inputs broadcast to, which is held to the size limit."""
    output_types: TypeRule | None = None
    """Needed where the inputs' types do not decide the outputs', as in Cast."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Parameters by the (lowercased) names that other versions of the schema use."""
    signature: str | None = None
    """In place of a schema: `"X: T, bias?: T, rest...: T -> Y: T, mask?: int32"`. The other
    parameters are then the attributes."""
    constraints: Mapping[str, Collection[DataType]] = field(default_factory=dict)
    """The element types that each variable of `signature` allows."""
    host_only: str | None = None
    """Why no device can run it, as in "it decodes an image file"."""
    data_dependent: bool = False
    """It reads array values on the host, mostly for an output's shape, so it cannot be traced."""
    traceable_if: Callable[[Mapping[str, Any]], bool] = lambda attributes: False
    """Whether a node's own attributes spare a `data_dependent` kernel from reading values."""
    definition: Callable[..., Value] | None = None
    """The function with its docstring and formula, if `function` only adapts the arguments."""
    exact_types: bool = False
    """Its types' own rounding decides its result, as with a quantiser's step, the nearest pixel
    or a tree's branch. The oracle computes every other kernel in float64."""
    random: bool = False
    """Its results may differ between calls, so it is never folded, merged or frozen."""


KERNELS: dict[tuple[str, str], dict[int, Kernel]] = {}
"""The built-in kernels by domain and operator, then by first opset."""


def kernel(op_type: str, **facts: Any) -> Callable[[F], F]:
    """Register a function as a built-in kernel. The keywords are the fields of `Kernel`."""

    def register(function: F) -> F:
        new = Kernel(function=function, op_type=op_type, **facts)
        if KERNELS.setdefault((new.domain, op_type), {}).setdefault(new.since, new) is not new:
            raise ValueError(f"{op_type} already has a kernel since opset {new.since}")
        return function

    return register


def contrib(
    op_type: str, signature: str, constraints: Mapping[str, Collection[DataType]], **facts: Any
) -> Callable[[F], F]:
    """Register a kernel of onnxruntime's domain, for which ONNX has no schemas."""
    return kernel(op_type, domain=MICROSOFT, signature=signature, constraints=constraints, **facts)


def versions_of(op_type: str, domain: str = "") -> list[Callable[..., Value]]:
    """The functions of an operator's kernels, for what overrides them all."""
    return [known.function for known in KERNELS[domain, op_type].values()]


def type_from(attribute: str, default: DataType | None = None) -> TypeRule:
    """The type that an attribute names; without it `default`, or else the first input's type."""

    def rule(attributes: Mapping[str, Any], input_types: Sequence[Type]) -> Type:
        named = attributes.get(attribute)
        return DataType(named) if named else default or input_types[0]

    return rule
