"""Tests an engine against the oracle, and an operator across backends and against its schema."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper
from onnx_ir import DataType

from onnx_aa.api.session import Session
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import Error
from onnx_aa.core.libraries import available_backends, get_backend, host
from onnx_aa.core.output import plain
from onnx_aa.core.transfer import to_numpy, type_of
from onnx_aa.core.value_types import NUMPY_DTYPES, HostArray, Value, element_type
from onnx_aa.load import ModelSource
from onnx_aa.research.comparison import compare
from onnx_aa.research.generation.cases import (
    TOLERANCES,
    Case,
    case_from,
    cases,
    find_operator,
    function_body,
    inferred_types,
)
from onnx_aa.research.oracle import oracle

BODY = "the function body"
INFERENCE = "shape inference"
_SHOWN = 5


@dataclass(frozen=True)
class Disagreement:
    case: Case
    witness: str
    """Who differs from the portable NumPy kernel."""
    difference: str

    def __str__(self) -> str:
        return f"{self.case.name}, {describe(self.case)}\n  {self.witness}: {self.difference}"


def check_operator(
    op: str,
    opset: int | None = None,
    dtypes: Iterable[Any] | None = None,
    seed: int = 0,
    *,
    count: int = 20,
    backends: Sequence[str | Backend] | None = None,
    examples: Sequence[Mapping[str, Any]] = (),
) -> None:
    """Raise AssertionError unless the backends, the function body and shape inference agree.

    The arguments up to `count` are those of `cases`.

    Args:
        backends: Where to run, with and without native primitives. By default, all that start.
        examples: Your own cases in place of generated ones, as inputs and attributes by name.
    """
    __tracebackhide__ = True
    operator = find_operator(op, opset)
    chosen = [get_backend(name) for name in backends or available_backends()]
    try:
        tried = [case_from(operator, given, f"example_{i}") for i, given in enumerate(examples)]
    except Error as error:
        raise AssertionError(f"an example does not run on NumPy: {error}") from error
    tried = tried or list(cases(op, opset, dtypes, seed, count=count, choices=True))
    found = [problem for case in tried for problem in disagreements(case, chosen)]
    if found:
        failed = len({problem.case for problem in found})
        more = [f"... and {len(found) - _SHOWN} more"] if len(found) > _SHOWN else []
        headline = f"{operator} fails {failed} of {len(tried)} cases."
        raise AssertionError("\n".join([headline, *map(str, found[:_SHOWN]), *more]))


def disagreements(case: Case, backends: Iterable[Backend]) -> Iterator[Disagreement]:
    """Our backends must agree even on our own choices. ONNX's definitions need not share those."""
    checks = {}
    for backend in backends:
        if (narrowed := _as_narrowed(case, backend)) is not None:
            checks[f"{backend}"] = _attempt(narrowed, case.model, backend, native=True)
            checks[f"{backend}, portable"] = _attempt(narrowed, case.model, backend, native=False)
    if case.choice is None:
        # A body defines the real numbers. Many overflow or cancel on a hard case.
        if not case.hard and (body := function_body(case.model)) is not None:
            checks[BODY] = _attempt(case, body, host(), native=False)
        checks[INFERENCE] = against_inference(case)
    return (Disagreement(case, witness, text) for witness, text in checks.items() if text)


def default_run(case: Case, backend: Backend) -> str | None:
    """Return how a run with a user's default options differs, if it does."""
    narrowed = _as_narrowed(case, backend)
    return _attempt(narrowed, case.model, backend, native=True) if narrowed else None


def against_inference(case: Case) -> str | None:
    try:
        types = inferred_types(case.model, case.feeds)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        return f"raises: {str(error).strip()}"
    for index, (type_, value) in enumerate(zip(types, case.outputs, strict=True)):
        if not _fits(type_, value):
            shape = ir.serde.deserialize_type_proto_for_shape(type_)
            element = ir.serde.deserialize_type_proto_for_type(type_)
            inferred = f"{element}{'' if shape is None else shape}".lower()
            return f"output {index} is inferred as {inferred}, but is {_summary(value)}"
    return None


def difference(case: Case, outputs: Sequence[Value]) -> str | None:
    """The first way in which outputs differ from those that the case expects."""
    if len(outputs) != len(case.outputs):
        return f"there are {len(outputs)} outputs, not {len(case.outputs)}"
    for index, (actual, expected) in enumerate(zip(outputs, case.outputs, strict=True)):
        if text := _differ(to_numpy(actual), expected, case):
            return f"output {index} {text}"
    return None


def inputs_of(case: Case) -> dict[str, Value]:
    """The feeds and the initializers, in the order in which the first node takes them."""
    graph = case.model.graph
    given = case.feeds | {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    return {name: given[name] for name in graph.node[0].input if name in given} | given


def describe(case: Case) -> str:
    (node,) = case.model.graph.node
    inputs = [f"{name}: {_summary(feed)}" for name, feed in inputs_of(case).items()]
    attributes = [" ".join(str(helper.printable_attribute(a)).split()) for a in node.attribute]
    return f"{node.op_type}({', '.join(inputs + attributes)})"


def _attempt(case: Case, model: onnx.ModelProto, backend: Backend, native: bool) -> str | None:
    """Return how a run of a model differs from what the case expects, if it does."""
    try:
        session = Session(model, backend, optimize=native, native=native, fallback="allow")
        outputs = session.run(None, case.feeds)
        # A double that float32 cannot hold is returned as it is, even by a backend that narrows.
        if DataType.DOUBLE in backend.narrowed:
            with np.errstate(all="ignore"):
                outputs = [_in_float32(y) for y in to_numpy(outputs)]
        return difference(case, outputs)
    except Error as error:
        return f"raises: {error}"


def _in_float32(value: Value) -> Value:
    if isinstance(value, list):
        return list(map(_in_float32, value))
    narrow = {"float64": "float32", "complex128": "complex64"}.get(str(getattr(value, "dtype", "")))
    return value.astype(narrow) if narrow else value


def _as_narrowed(case: Case, backend: Backend) -> Case | None:
    """The case for a backend without 64-bit types, or None if its values do not fit there."""
    is_lossless = True

    def narrow(value: Value) -> Value:
        nonlocal is_lossless
        if isinstance(value, list):
            return list(map(narrow, value))
        small = backend.narrowed.get(element_type(type_of(value)))
        if small is None or not isinstance(value, np.ndarray):
            return value
        narrowed = value.astype(NUMPY_DTYPES[small])
        is_lossless &= not small.is_integer() or np.array_equal(narrowed, value)
        return narrowed

    if not backend.narrowed:
        return case
    inputs = list(inputs_of(case).values())
    narrow(inputs)
    outputs = narrow(case.outputs)
    values = [*inputs, *case.outputs]
    if any(element_type(type_of(x)) in (DataType.DOUBLE, DataType.COMPLEX128) for x in values):
        if case.hard:  # It needs the range and the digits of float64.
            return None
        floor = TOLERANCES[DataType.FLOAT]
        slack = case.atol / case.rtol if case.rtol else 1
        case = replace(case, rtol=max(case.rtol, floor), atol=max(case.atol, floor * slack))
    return replace(case, outputs=outputs) if is_lossless else None


def _differ(actual: Value, expected: Value, case: Case) -> str | None:
    if isinstance(expected, dict) and isinstance(actual, dict) and actual.keys() == expected.keys():
        actual, expected = (np.array([x[k] for k in expected], float) for x in (actual, expected))
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        texts = (_differ(one, other, case) for one, other in zip(actual, expected, strict=True))
        return next((f"item {i} {text}" for i, text in enumerate(texts) if text), None)
    if _summary(actual) != _summary(expected):
        return f"is {_summary(actual)}, not {_summary(expected)}"
    if expected is None:
        return None
    wrong = np.argwhere(~_are_close(np.asarray(actual), expected, case))
    if not len(wrong):
        return None
    place = tuple(wrong[0].tolist())
    return (
        f"differs in {len(wrong)} of {expected.size} elements, first at {list(place)}: "
        f"{actual[place]}, not {expected[place]} (rtol {case.rtol:g}, atol {case.atol:g})"
    )


def _are_close(actual: HostArray, expected: HostArray, case: Case) -> HostArray:
    if "float" not in expected.dtype.name and expected.dtype.kind != "c":
        return np.asarray(actual == expected)
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        actual, expected = actual.astype(wide), expected.astype(wide)
        return np.asarray(np.isclose(actual, expected, case.rtol, case.atol, equal_nan=True))


def _summary(value: Value) -> str:
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    if isinstance(value, dict):
        return f"a map of {sorted(value)}"
    if value is None:
        return "nothing"
    return f"{element_type(type_of(value)).name.lower()}{list(np.shape(value))}"


def _fits(type_: onnx.TypeProto, value: Value) -> bool:
    """Whether a value is one that an inferred type allows, however little of that is known."""
    match type_.WhichOneof("value"):
        case "optional_type":
            return value is None or _fits(type_.optional_type.elem_type, value)
        case "sequence_type":
            item = type_.sequence_type.elem_type
            return isinstance(value, list) and all(_fits(item, x) for x in value)
        case "tensor_type":
            tensor = type_.tensor_type
            if not isinstance(value, np.ndarray) or tensor.elem_type not in (0, type_of(value)):
                return False
            sizes = [d.dim_value if d.HasField("dim_value") else None for d in tensor.shape.dim]
            return not tensor.HasField("shape") or (
                len(sizes) == value.ndim
                and all(size in (None, n) for size, n in zip(sizes, value.shape, strict=True))
            )
    return True


def assert_conforms(
    engine: Any, model: ModelSource, feeds: Mapping[str, Value] | None = None
) -> None:
    """Check any engine of `aa.compare` against the portable kernels, computed in float64.

    Raises:
        AssertionError: It names the first node that the engine gets wrong or cannot run.
    """
    __tracebackhide__ = True
    report = compare(model, feeds, [oracle, engine], progress=False)
    if report.first_divergence is not None:
        raise AssertionError(f"{plain(report.first_divergence)}\n\n{report}")
