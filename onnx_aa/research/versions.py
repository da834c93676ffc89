"""An operator's signature in words, and what changed in it from version to version."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache

import numpy as np
import onnx
from onnx_ir import DataType

from onnx_aa.dispatcher.signature import Attribute, Formal, Signature
from onnx_aa.value_types import Type, type_name


@cache
def schemas() -> Mapping[tuple[str, str], Sequence[onnx.defs.OpSchema]]:
    """Every version of every schema, oldest first, by domain and operator."""
    found: dict[tuple[str, str], list[onnx.defs.OpSchema]] = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        found.setdefault((schema.domain, schema.name), []).append(schema)
    return found


def spell_formal(formal: Formal) -> str:
    return formal.name + "?" * formal.optional + "..." * formal.variadic


def spell_types(types: Collection[Type]) -> str:
    """Element types by their names alone, and containers of them without the repetition."""
    groups: dict[str, list[str]] = {}
    for type_ in types:
        outer, _, element = type_name(type_).rstrip(")").rpartition("(")
        name = type_.name.lower() if isinstance(type_, DataType) else element
        groups.setdefault(outer.removesuffix("tensor"), []).append(name)
    parts = []
    for outer, names in sorted(groups.items()):
        listed = ", ".join(sorted(names))
        parts.append(outer + listed + ")" * outer.count("("))
    return "; ".join(parts)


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
        *_type_changes(before, after),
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


def _type_changes(old: Signature, new: Signature) -> Iterator[str]:
    names: dict[tuple[str, str], list[str]] = {}
    for olds, news in ((old.inputs, new.inputs), (old.outputs, new.outputs)):
        by_name = {formal.name: formal for formal in olds}
        kept = {formal.name for formal in news}
        for index, formal in enumerate(news):
            is_renamed = index < len(olds) and olds[index].name not in kept
            earlier = by_name.get(formal.name, olds[index] if is_renamed else formal)
            before, after = earlier.allowed or frozenset(), formal.allowed or frozenset()
            for verb, types in (("now", after - before), ("no longer", before - after)):
                if types:
                    names.setdefault((verb, spell_types(types)), []).append(formal.name)
    for (verb, spelt), formals in names.items():
        yield f"{', '.join(formals)} may {verb} be {spelt}"
