"""Python's literals, names and lines. No text from a model reaches a file but through these."""

from __future__ import annotations

import ast
import keyword
import re
import textwrap
from collections.abc import Container, Iterable
from itertools import count
from math import isfinite

WIDTH = 100
_NAMES = {"nan": "np.nan", "inf": "np.inf", "-inf": "-np.inf"}


def literal(value: object) -> str:
    """For None, a string, a number, or tuples and lists of those. It is ASCII."""
    if isinstance(value, str):
        return '"' + value.encode("unicode_escape").decode().replace('"', '\\"') + '"'
    if isinstance(value, tuple):
        return tuple_of(map(literal, value))
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, float):
        return repr(value).replace("e+", "e") if isfinite(value) else _NAMES[repr(value)]
    if value is None or isinstance(value, int):
        return repr(value)
    raise NotImplementedError(f"it has an attribute of the class {type(value).__name__}")


def tuple_of(items: Iterable[str]) -> str:
    items = list(items)
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def docstring(lines: Iterable[str], indent: str = "") -> str:
    short = (part for line in lines for part in textwrap.wrap(line, WIDTH - 20) or [""])
    text = "\n".join(literal(line)[1:-1] for line in short).strip()
    return textwrap.indent('"""' + text + "\n" * ("\n" in text) + '"""', indent)


def identifier(text: str) -> str:
    """A lowercase name like the text, or an empty string."""
    words = re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+", text)
    return "_".join(words).lower().lstrip("_0123456789")[:40].rstrip("_")


def unique(name: str, taken: Container[str]) -> str:
    candidates = (f"{name.rstrip('_')}_{n}" if n > 1 else name for n in count(1))
    return next(x for x in candidates if x not in taken and not keyword.iskeyword(x))


def wrapped(text: str, start: str = "", end: str = "") -> str:
    """The line `start + text + end`, with the expression `text` broken up if it is too long."""
    indent = " " * (len(start) - len(start.lstrip()))
    if len(start + text + end) <= WIDTH:
        return start + text + end
    inner, node = indent + "    ", ast.parse(f"[{text}]", mode="eval").body.elts[0]  # type: ignore[attr-defined]

    def part(node: ast.expr | ast.keyword) -> str:
        return text[node.col_offset - 1 : (node.end_col_offset or 0) - 1]

    if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Call):
        return wrapped(part(node.value), start, text[len(part(node.value)) :] + end)
    if isinstance(node, ast.Subscript) and len(start + (head := part(node.value))) < WIDTH:
        return f"{start}{head}[\n{inner}{text[len(head) + 1 : -1]}\n{indent}]{end}"
    if isinstance(node, ast.Call):
        head = f"{part(node.func)}("
        if len(flat := inner + text[len(head) : -1]) <= WIDTH:
            return f"{start}{head}\n{flat}\n{indent}){end}"
        items = [("", x) for x in node.args] + [(f"{k.arg}=", k.value) for k in node.keywords]
    elif isinstance(node, ast.Tuple | ast.List):
        head, items = text[0], [("", x) for x in node.elts]
    elif isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        head, items = "{", [(f"{part(key)}: ", x) for key, x in pairs if key]
    elif isinstance(node, ast.IfExp):
        parts = [("", node.body), ("if ", node.test), ("else ", node.orelse)]
        lines = "\n".join(wrapped(part(x), inner + word) for word, x in parts)
        return f"{start}(\n{inner + text if len(inner + text) <= WIDTH else lines}\n{indent}){end}"
    else:
        is_shorter = len(inner + text) <= WIDTH and text[0] != "*"
        return f"{start}(\n{inner}{text}\n{indent}){end}" if is_shorter else start + text + end
    lines = "\n".join(wrapped(part(x), inner + label, ",") for label, x in items)
    return f"{start}{head}\n{lines}\n{indent}{text[-1]}{end}"
