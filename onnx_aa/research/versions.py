"""An operator's signature in words, and what changed in it from version to version."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache

import numpy as np
import onnx

from onnx_aa.dispatch.signature import Attribute, Formal, Signature


@cache
def schemas() -> Mapping[tuple[str, str], Sequence[onnx.defs.OpSchema]]:
    """Every version of every schema, oldest first, by domain and operator."""
    found: dict[tuple[str, str], list[onnx.defs.OpSchema]] = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        found.setdefault((schema.domain, schema.name), []).append(schema)
    return found


def spell_formal(formal: Formal) -> str:
    return formal.name + "?" * formal.optional + "..." * formal.variadic


def allowed_types(schema: onnx.defs.OpSchema) -> dict[str, set[str]]:
    """By input and output. Unlike a `Signature`, it tells an optional from what it holds."""
    return {formal.name: set(formal.types) for formal in (*schema.inputs, *schema.outputs)}


def spell_types(types: Iterable[str]) -> str:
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


def spell_attribute(attribute: Attribute) -> str:
    kind = [] if attribute.type is None else [attribute.type.name.lower()]
    if attribute.default is None:
        return ", ".join([*kind, "required" if attribute.required else "optional"])
    return ", ".join([*kind, f"default {_spell_default(attribute.default)}"])


def _spell_default(value: object) -> str:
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


def _formal_changes(kind: str, old: Sequence[Formal], new: Sequence[Formal]) -> Iterator[str]:
    before, after = (", ".join(map(spell_formal, formals)) for formals in (old, new))
    if before != after:
        yield f"the {kind} ({before}) become ({after})"


def _attribute_changes(old: Mapping[str, Attribute], new: Mapping[str, Attribute]) -> Iterator[str]:
    for name in sorted({*old, *new}):
        if name not in new:
            yield f"the attribute {name} goes"
        elif name not in old:
            yield f"new attribute {name} ({spell_attribute(new[name])})"
        elif (before := spell_attribute(old[name])) != (after := spell_attribute(new[name])):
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
                names.setdefault((verb, spell_types(types)), []).append(name)
    for (verb, spelt), formals in names.items():
        yield f"{', '.join(formals)} may {verb} be {spelt}"
