"""All that is known about one operator, as text: what `onnx-aa explain` prints."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches

import onnx
from onnx_ir import DataType

from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import InvalidArgumentError, NoKernelError
from onnx_aa.core.value_types import MapOf, element_type, type_name
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.operator import Operator, qualified_name
from onnx_aa.dispatch.parameters import Role
from onnx_aa.dispatch.signature import Signature
from onnx_aa.kernels._kernel import KERNELS
from onnx_aa.research import versions
from onnx_aa.research.atlas import BASES, probes
from onnx_aa.research.call_graph import primitives_of, reachable

_WIDTH = 100


def known_operators() -> list[tuple[str, str]]:
    """The domain and name of all that have a schema or a kernel, the default domain first."""
    return sorted({*versions.schemas(), *KERNELS})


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
    schemas = [s for s in versions.schemas().get((domain, op_type), ()) if s.since_version <= opset]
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
    return _signature(schema.name, Signature.from_schema(schema), versions.allowed_types(schema))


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
    inputs = ", ".join(map(versions.spell_formal, signature.inputs))
    outputs = ", ".join(map(versions.spell_formal, signature.outputs))
    yield from _wrap(f"{inputs}) -> {outputs}", f"{op_type}(")
    alike: dict[tuple[str, str], list[str]] = {}
    for formal in (*signature.inputs, *signature.outputs):
        types = versions.spell_types(allowed[formal.name]) or "any type"
        alike.setdefault((formal.variable, types), []).append(formal.name)
    for (_, types), names in alike.items():
        yield from _wrap(f"{', '.join(names)}: {types}", "- ")
    for name, attribute in sorted(signature.attributes.items()):
        yield from _wrap(f"attribute {name}: {versions.spell_attribute(attribute)}", "- ")


def _history(domain: str, op_type: str, opset: int) -> Iterator[str]:
    schemas = versions.schemas().get((domain, op_type), ())
    if not schemas:
        yield "ONNX has no schema for it. Its kernel declares the signature."
    kernels = KERNELS.get((domain, op_type), {})
    current = max((s.since_version for s in schemas if s.since_version <= opset), default=None)
    for old, new in zip([None, *schemas], schemas, strict=False):
        if old is None:
            notes = ["first version"]
        else:
            notes = versions.changes(old, new)
            if any(old.since_version < since <= new.since_version for since in kernels):
                notes.insert(0, "the meaning changes, and a new kernel begins")
        label = f"{'>' if new.since_version == current else ' '}{new.since_version:>3}  "
        for note in notes or ["the same signature and kernel"]:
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
        held = _spell(elements - lacking)
        yield f"on the device: {held or 'none'}"
        names = filter(None, [_spell(lacking), "maps" * bool(maps)])
        yield f"falls back to NumPy: {', '.join(names)}"
    else:
        yield "all its types run on the device"
    if narrowed := elements & backend.narrowed.keys():
        yield f"narrowed: {_spell(narrowed)}"


def _spell(types: Iterable[DataType]) -> str:
    return versions.spell_types(map(type_name, types))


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
