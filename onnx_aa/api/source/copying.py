"""Copies definitions, with all that they need, from their modules into a single one."""

from __future__ import annotations

import ast
import builtins
import inspect
import re
import symtable
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from graphlib import TopologicalSorter
from itertools import groupby
from typing import Any, NamedTuple

from onnx_aa.api.source import standalone
from onnx_aa.api.source.text import literal, unique, wrapped
from onnx_aa.core import overrides

_STANDALONE = standalone.__name__
_DECLARING = re.compile(r"(\w*kernel|contrib|_fused|primitive|override|tuned)\b")
"""The decorators that declare a function to the interpreter."""
_FOR_REFUSED_TYPES = re.compile(
    r"[\w.\[\]]+ (in (SMALL_FLOATS|UNSIGNED_ZERO)|== DataType\.(STRING|BFLOAT16))( and .*)?"
)
"""A condition that only holds for element types that no written model has."""


class Item(NamedTuple):
    """Something that a module defines or imports."""

    module: str
    name: str
    """Empty for the module itself."""
    closure: Callable[..., Any] | None = None
    """A function that another one has made."""

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Item:
        is_nested = "<locals>" in function.__code__.co_qualname
        return cls(function.__module__, function.__name__, function if is_nested else None)

    @property
    def is_ours(self) -> bool:
        return self.module.startswith("onnx_aa")


class Copier:
    """Collects the text of `ops.py`. `forms` has a library's own versions of primitives."""

    def __init__(self, forms: Mapping[str, Callable[..., Any]]) -> None:
        self._forms = forms
        self._on_host: set[Item] = set()
        self._names: dict[Item, str] = {}
        self._decorators: dict[Item, str] = {}

    def name(
        self, function: Callable[..., Any], wanted: str = "", options: list[str] | None = None
    ) -> str:
        """Have a function or a class copied, and return what it is called there.

        With `options` for that decorator, it becomes a `standalone.operator`.
        """
        is_class = isinstance(function, type)
        item = Item(function.__module__, function.__name__) if is_class else Item.of(function)
        if options is not None:
            self._decorators[item] = f"@{self.name(standalone.operator)}({', '.join(options)})\n"
        return self._name(item, wanted)

    def run_on_host(self, function: Callable[..., Any]) -> None:
        """Note that a definition, and all that it calls, will also get NumPy's arrays."""
        pending = [Item.of(function)]
        while pending:
            if (item := pending.pop()).is_ours and item not in self._on_host:
                self._on_host.add(item)
                text, uses = _source(item)
                pending += [
                    *uses.values(),
                    *(Item.of(overrides.PRIMITIVES[n]) for n in _primitives(text)),
                ]

    def standalone(self, name: str) -> str:
        return self._name(Item(_STANDALONE, name))

    def text(self) -> str:
        texts: dict[Item, str] = {}
        needs: dict[str, set[str]] = {}
        primitives: dict[str, str] = {}
        while pending := [item for item in self._names if item.is_ours and item not in texts]:
            for item in pending:
                text, uses = _source(item)
                texts[item] = self._decorators.get(item, "") + self._renamed(text, uses)
                needs.setdefault(item.module, set()).update(_needed_on_import(item, text, uses))
                primitives |= {name: self._primitive(name) for name in _primitives(text)}
        needs = {module: others - {module} for module, others in needs.items()}
        modules = list(
            TopologicalSorter({m: sorted(needs[m]) for m in sorted(needs)}).static_order()
        )
        order = sorted(texts, key=lambda item: (modules.index(item.module), _position(item)))
        table = ", ".join(f"{name}={form}" for name, form in sorted(primitives.items()))
        ending = [wrapped(f"PRIMITIVES.update({table})")] if table else []
        head = '"""The operators of the model: each is the definition that onnx_aa has for it."""'
        parts = [f"{head}\n\nfrom __future__ import annotations\n\n{self._imports()}"]
        for text in [*(texts[item] for item in order), *ending]:
            is_apart = any(
                x.startswith(("def ", "class ", "@")) for x in (parts[-1].lstrip(), text)
            )
            parts.append("\n" * (2 if is_apart else len(parts) == 1) + text)
        return "\n".join(parts) + "\n"

    def _name(self, item: Item, wanted: str = "") -> str:
        if item not in self._names:
            taken = {*self._names.values(), *vars(builtins)}
            name = wanted or item.name or item.module
            if name in taken:
                name = f"{name}_" if wanted else f"_{name.lstrip('_')}"
            self._names[item] = unique(name, taken)
        return self._names[item]

    def _primitive(self, name: str) -> str:
        """The expression for a primitive: a library's form, and the portable one if need be."""
        portable = getattr(standalone, f"portable_{name}", overrides.PRIMITIVES[name])
        if (form := self._forms.get(name)) is None:
            return self.name(portable)
        is_on_host = Item.of(overrides.PRIMITIVES[name]) in self._on_host
        if is_on_host or "NotImplemented" in inspect.getsource(form):
            return f"{self.name(standalone.either)}({self.name(form)}, {self.name(portable)})"
        return self.name(form)

    def _renamed(self, text: str, uses: Mapping[str, Item]) -> str:
        """`uses` has the function's own name too."""
        names = {old: self._name(item, "" if item.name else old) for old, item in uses.items()}
        lines = [line.encode() for line in text.split("\n")]
        found = [n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Name) and n.id in names]
        for node in sorted(found, key=lambda node: -node.col_offset):
            line, new = lines[node.lineno - 1], names[node.id].encode()
            lines[node.lineno - 1] = line[: node.col_offset] + new + line[node.end_col_offset :]
        text = "\n".join(line.decode() for line in lines)
        return re.sub(r"(?m)^(def|class) (\w+)", lambda m: f"{m[1]} {names[m[2]]}", text)

    def _imports(self) -> str:
        """In the order of isort."""

        def key(item: Item) -> tuple[Any, ...]:
            is_outside = item.module.partition(".")[0] not in sys.stdlib_module_names
            kind = (len(item.name) < 2 or not item.name.isupper(), not item.name[:1].isupper())
            return is_outside, bool(item.name), item.module, kind, item.name.lower()

        lines: list[str] = []
        items = sorted((item for item in self._names if not item.is_ours), key=key)
        for _, section in groupby(items, lambda item: key(item)[0]):
            lines += [""] if lines else []
            for module, name, _ in section:
                start = f"from {module} import " if name else "import "
                own = self._names[Item(module, name)]
                text = own if own == (name or module) else f"{name or module} as {own}"
                if (
                    name
                    and lines
                    and lines[-1].startswith(start)
                    and " as " not in text + lines[-1]
                ):
                    lines[-1] += f", {text}"
                else:
                    lines.append(start + text)
        return "\n".join(lines)


@cache
def _contents(module: str) -> dict[str, str | Item]:
    """By name, in a module's order: the text of what it defines, and what it imports."""
    source = inspect.getsource(sys.modules[module])
    lines, found, last = source.split("\n"), dict[str, Any](), ""
    for node in ast.parse(source).body:
        first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
        text = "\n".join(lines[first - 1 : node.end_lineno])
        if isinstance(node, ast.Import):
            found |= {alias.asname or alias.name: Item(alias.name, "") for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {a.asname or a.name: Item(str(node.module), a.name) for a in node.names}
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = text
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            found[last := ast.unparse(target)] = text
            for i, name in enumerate(map(ast.unparse, getattr(target, "elts", ()))):
                items: Any = getattr(node.value, "elts", None)
                value = (
                    ast.unparse(items[i])
                    if items
                    else f"{ast.unparse(node).partition(' = ')[2]}[{i}]"
                )
                found[last := name] = f"{name} = {value}"
        elif last and text.startswith(
            ('"', f"{last}.")
        ):  # Its docstring, or a call that sets it up.
            found[last] += f"\n{text}"
    return found


def _resolve(module: str, name: str) -> Item:
    """Where a name of a module comes from, or what stands in for that."""
    is_replaced = module.startswith(("onnx_aa.core", "onnx_ir", "onnx_aa.kernels._kernel"))
    if is_replaced and isinstance(_contents(_STANDALONE).get(name), str):
        return Item(_STANDALONE, name)
    found = _contents(module)[name] if Item(module, name).is_ours else None
    return _resolve(found.module, found.name) if isinstance(found, Item) else Item(module, name)


def _source(item: Item) -> tuple[str, dict[str, Item]]:
    """An item's text, less our decorators and what is for refused types, and the names in it."""
    contents, uses = _contents(item.module), {item.name: item}
    text = contents[item.name] if item.closure is None else inspect.getsource(item.closure)
    text = textwrap.dedent(str(text)).rstrip().replace("ml_dtypes.finfo", "np.finfo")
    if item.closure is not None:
        uses = {item.closure.__code__.co_name: item}
        for name, value in inspect.getclosurevars(item.closure).nonlocals.items():
            if isinstance(value, str):
                text = re.sub(rf"getattr\(([\w.]+), {name}\)", rf"\1.{value}", text)
                text = re.sub(rf"\b{name}\b", literal(value), text)
            elif inspect.isfunction(value):
                uses[name] = Item.of(value)
    tree = ast.parse(text)
    dropped: list[Any] = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.If) and not node.orelse
        if _FOR_REFUSED_TYPES.fullmatch(ast.unparse(node.test))
    ]
    decorators = getattr(tree.body[0], "decorator_list", ())
    dropped += (node for node in decorators if _DECLARING.match(ast.unparse(node)))
    if text.endswith(" = {}") and item.module != _STANDALONE:  # Decorators fill this table.
        uses |= {
            n: Item(item.module, n)
            for n, x in contents.items()
            if x[0] == "@" and not _DECLARING.match(str(x), 1)
        }
    gone = {number for node in dropped for number in range(node.lineno, node.end_lineno + 1)}
    text = "\n".join(x for number, x in enumerate(text.split("\n"), 1) if number not in gone)
    text = re.sub(r"(# noqa: \w+).*", r"\1, RUF100", re.sub(r"  # type: ignore.*", "", text))
    # This finds NaN in numbers and arrays of any type.
    text = re.sub(
        r"(?m)^.*\b(\w+) [!=]= \1\b(?![.(\[])[^#\n]*$", r"\g<0>  # noqa: PLR0124, RUF100", text
    )
    for name in _globals(symtable.symtable(text, item.module, "exec")):
        if name in contents and name not in uses:
            uses[name] = _resolve(item.module, name)
    return text, uses


def _primitives(text: str) -> list[str]:
    return [n for n in re.findall(r"\bprimitives\.(\w+)", text) if n in overrides.PRIMITIVES]


def _globals(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced())
    for child in table.get_children():
        yield from _globals(child)


def _needed_on_import(item: Item, text: str, uses: Mapping[str, Item]) -> Iterator[str]:
    """The modules that must come before an item's own."""
    yield _STANDALONE if text.startswith("def ") else item.module
    if not text.startswith("def ") and item.module != _STANDALONE:
        yield from (used.module for used in uses.values() if used.is_ours)


def _position(item: Item) -> int:
    return -1 if item.closure else list(_contents(item.module)).index(item.name)
