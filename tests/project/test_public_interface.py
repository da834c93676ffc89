"""Records the public names and signatures, so that a break is seen.

Add a line to `public_interface.txt` for a new name. A line that is there may gain optional
parameters, and must never otherwise change: users' programs depend on it.
"""

import inspect
import re
from pathlib import Path

import pytest

import onnx_aa as aa
from onnx_aa import onnx_backend
from onnx_aa.cli import COMMANDS, main

RECORD = Path(__file__).with_name("public_interface.txt")


def signature(function):
    """Without annotations, which bind no caller."""
    parameters = inspect.signature(function).parameters.values()
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    return re.sub(r"=<[^,]*>+(?=[,)])", "=...", text)


def describe(name, value):
    if inspect.ismodule(value):
        for member in getattr(value, "__all__", ()):
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield f"{name} < {value.__base__.__name__}"
    elif inspect.isclass(value):
        is_enum = hasattr(value, "__members__")
        yield name if is_enum else f"{name}{signature(value)}"
        for member, item in sorted(vars(value).items()):
            is_public = not member.startswith("_") or member == "__call__"
            if is_public and inspect.isfunction(item):
                yield f"{name}.{member}{signature(item)}"
            elif is_public:
                yield f"{name}.{member}"
    else:
        yield f"{name}{signature(value)}" if inspect.isroutine(value) else name


def test_public_interface_is_as_recorded(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "10000")  # Help is wrapped at hyphens too.
    lines = [*describe("aa", aa), *describe("onnx_backend", onnx_backend)]
    for command in sorted(COMMANDS):
        with pytest.raises(SystemExit):
            main([command, "--help"])
        flags = sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", capsys.readouterr().out)))
        lines.append(" ".join(["onnx-aa", command, *flags]))
    assert lines == RECORD.read_text(encoding="utf-8").splitlines()
