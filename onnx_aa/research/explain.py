"""All that is known about one operator, as text: what `onnx-aa explain` prints."""

from __future__ import annotations

import dis
import inspect
import textwrap
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cache, partial
from importlib.resources import files
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import onnx
from onnx_ir import DataType

from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import InvalidArgumentError, NoKernelError
from onnx_aa.core.overrides import PRIMITIVES
from onnx_aa.core.value_types import MapOf, element_type, type_name
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.operator import Operator, qualified_name
from onnx_aa.dispatch.parameters import Role
from onnx_aa.dispatch.signature import Attribute, Formal, Signature
from onnx_aa.kernels._kernel import KERNELS
from onnx_aa.research.atlas import BASES, probes

_FOLLOWED = ("onnx_aa.kernels.", "onnx_aa.primitives.")


def reachable(function: Callable[..., Any]) -> list[FunctionType]:
    """The function itself, then the kernels' and primitives' code that it leads to."""
    found = list(_functions_in(function))
    for caller in found:  # The list grows as it is walked.
        for callee in (f for value in _mentioned(caller) for f in _functions_in(value)):
            if callee not in found and callee.__module__.startswith(_FOLLOWED):
                found.append(callee)
    return found


def primitives_of(function: Callable[..., Any]) -> list[str]:
    """The primitives that it may ask the backend for, through other primitives too."""
    return sorted({name for caller in reachable(function) for name in _primitive_names(caller)})


def _mentioned(function: FunctionType) -> Iterator[object]:
    names = [name for code in _codes(function.__code__) for name in code.co_names]
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    for value in map(function.__globals__.get, names):
        yield value
        if isinstance(value, ModuleType) and value.__name__.startswith(_FOLLOWED):
            yield from map(vars(value).get, names)
    yield from (PRIMITIVES[name] for name in _primitive_names(function))


@cache
def _primitive_names(function: FunctionType) -> list[str]:
    """Each `name` in an expression such as `ctx.primitives.name`."""
    codes = (code for code in _codes(function.__code__) if "primitives" in code.co_names)
    steps = (step for code in codes for step in dis.get_instructions(code))
    words = (step.argval for step in steps if step.opcode in dis.hasname)
    return [name for owner, name in pairwise(words) if owner == "primitives" and name in PRIMITIVES]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _functions_in(value: object) -> Iterator[FunctionType]:
    """The Python functions that a value is, wraps or holds."""
    if isinstance(value, partial):
        held = [value.func, *value.args]
    elif isinstance(value, dict):
        held = list(value.values())
    elif isinstance(value, type):
        held = list(filter(inspect.isfunction, vars(value).values()))
    else:
        held = []
        if callable(value) and isinstance(inner := inspect.unwrap(value), FunctionType):
            yield inner
    for item in held:
        yield from _functions_in(item)


@cache
def all_schemas() -> Mapping[tuple[str, str], Sequence[onnx.defs.OpSchema]]:
    """Every version of every schema, oldest first, by domain and operator."""
    found: dict[tuple[str, str], list[onnx.defs.OpSchema]] = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        found.setdefault((schema.domain, schema.name), []).append(schema)
    return found


def _format_formal(formal: Formal) -> str:
    return formal.name + "?" * formal.optional + "..." * formal.variadic


def allowed_types(schema: onnx.defs.OpSchema) -> dict[str, set[str]]:
    """By input and output. Unlike a `Signature`, it tells an optional from what it holds."""
    return {formal.name: set(formal.types) for formal in (*schema.inputs, *schema.outputs)}


def _format_types(types: Iterable[str]) -> str:
    """Types as ONNX writes them, with tensors by element type alone, grouped by container."""
    groups: dict[str, list[str]] = {}
    for text in types:
        outer, tensor, element = text.rpartition("tensor(")
        if not tensor or "map(" in outer:
            groups[text] = []
        else:
            groups.setdefault(outer, []).append(element.rstrip(")"))
    return "; ".join(
        outer + ", ".join(sorted(names)) + ")" * (outer.count("(") - outer.count(")"))
        for outer, names in sorted(groups.items())
    )


def _format_attribute(attribute: Attribute) -> str:
    kind = [] if attribute.type is None else [attribute.type.name.lower()]
    if attribute.default is None:
        return ", ".join([*kind, "required" if attribute.required else "optional"])
    return ", ".join([*kind, f"default {_format_default(attribute.default)}"])


def _format_default(value: object) -> str:
    if isinstance(value, float):  # ONNX keeps floats in single precision.
        return str(np.float32(value))
    return repr(value.tolist() if isinstance(value, np.ndarray) else value)


def changes(old: onnx.defs.OpSchema, new: onnx.defs.OpSchema) -> list[str]:
    """What differs between two versions of a schema, apart from the prose."""
    before, after = Signature.from_schema(old), Signature.from_schema(new)
    return [
        *(["deprecated"] if new.deprecated and not old.deprecated else []),
        *_formal_changes("inputs", before.inputs, after.inputs),
        *_formal_changes("outputs", before.outputs, after.outputs),
        *_attribute_changes(before.attributes, after.attributes),
        *_type_changes(old, new),
    ]


def in_words(schema: onnx.defs.OpSchema) -> list[str]:
    """What a version changed that its signature does not show."""
    notes = _version_notes().get(f"{schema.domain} {schema.since_version}".strip(), {})
    return [note for names, note in notes.items() if schema.name in names.split()]


@cache
def _version_notes() -> dict[str, dict[str, str]]:
    return tomllib.loads(files(__package__).joinpath("versions.toml").read_text("utf-8"))


def _formal_changes(kind: str, old: Sequence[Formal], new: Sequence[Formal]) -> Iterator[str]:
    before, after = (", ".join(map(_format_formal, formals)) for formals in (old, new))
    if before != after:
        yield f"the {kind} ({before}) become ({after})"


def _attribute_changes(old: Mapping[str, Attribute], new: Mapping[str, Attribute]) -> Iterator[str]:
    for name in sorted({*old, *new}):
        if name not in new:
            yield f"the attribute {name} goes"
        elif name not in old:
            yield f"new attribute {name} ({_format_attribute(new[name])})"
        elif (before := _format_attribute(old[name])) != (after := _format_attribute(new[name])):
            yield f"the attribute {name} ({before}) becomes ({after})"


def _type_changes(old: onnx.defs.OpSchema, new: onnx.defs.OpSchema) -> Iterator[str]:
    earlier, later = allowed_types(old), allowed_types(new)
    for olds, news in ((old.inputs, new.inputs), (old.outputs, new.outputs)):
        for was, now in zip(olds, news, strict=False):
            if was.name not in later:  # It is renamed.
                earlier.setdefault(now.name, earlier[was.name])
    names: dict[tuple[str, str], list[str]] = {}
    for name, after in later.items():
        before = earlier.get(name, after)
        for verb, types in (("now", after - before), ("no longer", before - after)):
            if types:
                names.setdefault((verb, _format_types(types)), []).append(name)
    for (verb, text), formals in names.items():
        yield f"{', '.join(formals)} may {verb} be {text}"


_WIDTH = 100


def known_operators() -> list[tuple[str, str]]:
    """The domain and name of all that have a schema or a kernel, the default domain first."""
    return sorted({*all_schemas(), *KERNELS})


def find_operator(name: str) -> tuple[str, str]:
    """`Op` or `domain.Op`, in any letter case. The end of a domain will do, as in `ml.Scaler`."""
    wanted = f".{name.lower()}"
    for domain, op_type in known_operators():
        if f".{domain or 'ai.onnx'}.{op_type}".lower().endswith(wanted):
            return domain, op_type
    bare = wanted.rpartition(".")[2]
    by_lower = {key[1].lower(): qualified_name(*key) for key in known_operators()[::-1]}
    near = get_close_matches(bare, by_lower) + [n for n in sorted(by_lower) if bare and bare in n]
    names = ", ".join(by_lower[n] for n in list(dict.fromkeys(near))[:6])
    advice = f"Did you mean: {names}?" if near else "Give a name such as Softmax or ml.Scaler."
    raise NoKernelError(f'there is no operator named "{name}". {advice}', name, "")


def explain(name: str, opset: int | None, backends: Sequence[Backend]) -> str:
    title, sections = describe(name, opset, backends)
    bodies = {name: textwrap.indent("\n".join(lines), "  ") for name, lines in sections.items()}
    return "\n\n".join([title, *(f"{name}\n{body.rstrip()}" for name, body in bodies.items())])


def describe(
    name: str, opset: int | None, backends: Sequence[Backend]
) -> tuple[str, dict[str, Iterable[str]]]:
    """An operator's title, and the lines of each section about it."""
    domain, op_type = find_operator(name)
    opset = registry.newest_opset(domain) if opset is None else opset
    if not 1 <= opset <= registry.newest_opset(domain):
        raise InvalidArgumentError(
            f'"{domain or "ai.onnx"}" has no known opset {opset}. Choose from 1 to '
            f"{registry.newest_opset(domain)}."
        )
    title = f"{qualified_name(domain, op_type)} at opset {opset}"
    if namesakes := [
        qualified_name(d, n) for d, n in known_operators() if n == op_type and d != domain
    ]:
        title += f" (see also {', '.join(namesakes)})"
    schemas = [s for s in all_schemas().get((domain, op_type), ()) if s.since_version <= opset]
    history = _history(domain, op_type, opset)
    try:
        operator = registry.resolve(op_type, domain, opset)
    except NoKernelError as error:
        if not schemas:
            raise
        signature = _schema_signature(schemas[-1])
        return title, {"Signature": signature, "Versions": history, "Support": _wrap(str(error))}
    return title, {
        "Formula": operator.formula.splitlines(),
        "Signature": _schema_signature(schemas[-1]) if schemas else _declared_signature(operator),
        "Versions": history,
        "Support": _support(operator, backends),
        "Choices": _choices(domain, op_type),
        "Source": _source(operator),
    }


def _wrap(text: str, label: str = "") -> list[str]:
    indent = " " * len(label)
    return textwrap.wrap(
        text, _WIDTH - 2, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False
    )


def _schema_signature(schema: onnx.defs.OpSchema) -> Iterator[str]:
    return _signature(schema.name, Signature.from_schema(schema), allowed_types(schema))


def _declared_signature(operator: Operator) -> Iterator[str]:
    """Without a schema, the kernel gives the types and the attributes' defaults."""
    signature = operator.signature
    declared = signature.attributes.items()
    attributes = {name: replace(a, default=operator.default_of(name)) for name, a in declared}
    formals = (*signature.inputs, *signature.outputs)
    allowed = {formal.name: set(map(type_name, formal.allowed or ())) for formal in formals}
    return _signature(operator.op_type, replace(signature, attributes=attributes), allowed)


def _signature(
    op_type: str, signature: Signature, allowed: Mapping[str, set[str]]
) -> Iterator[str]:
    inputs = ", ".join(map(_format_formal, signature.inputs))
    outputs = ", ".join(map(_format_formal, signature.outputs))
    yield from _wrap(f"{inputs}) -> {outputs}", f"{op_type}(")
    alike: dict[tuple[str, str], list[str]] = {}
    for formal in (*signature.inputs, *signature.outputs):
        types = _format_types(allowed[formal.name]) or "any type"
        alike.setdefault((formal.variable, types), []).append(formal.name)
    for (_, types), names in alike.items():
        yield from _wrap(f"{', '.join(names)}: {types}", "- ")
    for name, attribute in sorted(signature.attributes.items()):
        yield from _wrap(f"attribute {name}: {_format_attribute(attribute)}", "- ")


def _history(domain: str, op_type: str, opset: int) -> Iterator[str]:
    schemas = all_schemas().get((domain, op_type), ())
    if not schemas:
        yield "ONNX has no schema for it. Its kernel declares the signature."
    current = max((s.since_version for s in schemas if s.since_version <= opset), default=None)
    for old, new in zip([None, *schemas], schemas, strict=False):
        notes = ["first version"] if old is None else [*in_words(new), *changes(old, new)]
        label = f"{'>' if new.since_version == current else ' '}{new.since_version:>3}  "
        for note in notes or ["the same signature"]:
            yield from _wrap(note, label)
            label = " " * len(label)


def _support(operator: Operator, backends: Sequence[Backend]) -> Iterator[str]:
    primitives = primitives_of(operator.kernel.function)
    if primitives:
        yield from _wrap(", ".join(primitives), "Primitives that it may use: ")
    yield from _wrap(_traceability(operator), "Tracing (jit, vmap, compile=True): ")
    width = max((len(backend.name) for backend in backends), default=0)
    for backend in backends:
        notes = list(_placement(operator, backend))
        if primitives:
            native = [name for name in primitives if name in backend.overrides]
            notes.append(f"native: {', '.join(native) or 'none'}")
        yield from _wrap("; ".join(notes), f"{backend.name:<{width}}  ")


def _traceability(operator: Operator) -> str:
    if operator.kernel.host_only:
        return f"no, {operator.kernel.host_only}"
    if operator.from_function_body:
        return "where the nodes of its function body allow it"
    if operator.has_bodies:
        return "where its subgraphs allow it; docs/compiling.md has the conditions"
    if operator.kernel.data_dependent:
        return "not in general, because it may read its inputs' values"
    inputs = enumerate(operator.signature.inputs)
    known = [formal.name for index, formal in inputs if operator.role(index) is Role.HOST]
    return f"yes, if these are not traced: {', '.join(known)}" if known else "yes"


def _placement(operator: Operator, backend: Backend) -> Iterator[str]:
    """Where each element type is computed, by the rules that the binder applies."""
    if operator.reads_shape_only:
        yield "on the host, since it reads only a shape"
        return
    if operator.kernel.host_only and not backend.is_host:
        yield "falls back to NumPy"
        return
    signature = operator.signature
    inputs = [f for i, f in enumerate(signature.inputs) if operator.role(i) is Role.DEVICE]
    types = {t for formal in (*inputs, *signature.outputs) for t in formal.allowed or ()}
    if backend.is_host or operator.has_bodies:
        types = set()
    maps = {t for t in types if isinstance(getattr(t, "element", t), MapOf)}
    elements: set[DataType] = {element_type(t) for t in types - maps}
    lacking = elements - backend.storage.keys()
    if lacking or maps:
        held = _format_dtypes(elements - lacking)
        yield f"on the device: {held or 'none'}"
        names = filter(None, [_format_dtypes(lacking), "maps" * bool(maps)])
        yield f"falls back to NumPy: {', '.join(names)}"
    else:
        yield "all its types run on the device"
    if narrowed := elements & backend.narrowed.keys():
        yield f"narrowed: {_format_dtypes(narrowed)}"


def _format_dtypes(types: Iterable[DataType]) -> str:
    return _format_types(map(type_name, types))


def _choices(domain: str, op_type: str) -> Iterator[str]:
    about = [probe for probe in probes() if probe.domain == domain and op_type in probe.operators]
    if not about:
        yield "None is recorded in docs/semantics.md."
    for probe in about:
        yield f"{probe.title} (opset {probe.opset})"
        yield textwrap.indent(probe.graph, "    ")
        yield from _wrap(probe.answer, "  We return:     ")
        yield from _wrap(probe.specification, "  Specification: ")
        yield from _wrap(f"{BASES[probe.basis]} {probe.why}", "  Why:           ")
        yield ""


def _source(operator: Operator) -> Iterator[str]:
    """The kernel, and all that it calls, down to the primitives. Shared checks are left out."""
    if operator.from_function_body:
        return
    kernel, shown = operator.kernel, ""
    functions = [*reachable(kernel.definition or kernel.function), *reachable(kernel.function)]
    for function in functions:
        module = function.__module__
        is_written = not function.__code__.co_filename.startswith("<") and "checks" not in module
        if is_written and (source := inspect.getsource(function)) not in shown:
            shown += source
            # One function may serve a table of operators.
            captured = inspect.getclosurevars(function).nonlocals.items()
            values = "".join(f", with {n} = {v!r}" for n, v in captured if isinstance(v, str))
            yield f"# {module}, line {function.__code__.co_firstlineno}{values}"
            yield textwrap.dedent(source)
