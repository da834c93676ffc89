"""Kernels and primitives say what an operator means, and nothing about how it runs."""

import ast
import inspect
from pathlib import Path

import pytest

import onnx_aa
from onnx_aa.core.overrides import PRIMITIVES
from onnx_aa.kernels._kernel import KERNELS
from tests.project.test_imports import imports_of, is_within

CORE = Path(onnx_aa.__file__).parent
FILES = sorted(
    file.relative_to(CORE).as_posix()
    for folder in ("kernels", "primitives")
    for file in (CORE / folder).rglob("*.py")
    if file.name != "__init__.py"
)
# Both lists say what is allowed, so that a new name for an old question does not get past them.
CONTEXT = {
    *("xp", "device", "primitives", "asarray", "to_host", "to_device", "gradient"),
    *("input_types", "output_types", "num_outputs", "wants", "namespace_of", "empty_on_host"),
    *("dtype", "type_of", "has", "require", "index_dtype", "widest_float", "full_precision"),
}
IMPORTS = [
    *("onnx_aa.kernels", "onnx_aa.primitives", "onnx_aa.core.errors", "onnx_aa.core.value_types"),
    *("onnx_aa.core.context.Context", "onnx_aa.core.context.primitive", "onnx_aa.core.symbols"),
    *("onnx_aa.core.sequences", "onnx_aa.core.sparse"),
    *("onnx_aa.core.transfer.from_python", "onnx_aa.core.transfer.type_of"),
]
KEEPING = ["contextvars", "weakref", "functools.cache", "functools.lru_cache"]


@pytest.mark.parametrize("file", FILES)
def test_a_definition_does_not_ask_how_it_runs(file):
    nodes = list(ast.walk(ast.parse((CORE / file).read_text(encoding="utf-8"))))
    contexts = {"ctx"} | {
        node.arg
        for node in nodes
        if isinstance(node, ast.arg)
        and node.annotation
        and ast.unparse(node.annotation) == "Context"
    }

    def is_context(node):
        return ast.unparse(node).rpartition(".")[2].lstrip("_") in contexts

    asked = {n.attr for n in nodes if isinstance(n, ast.Attribute) and is_context(n.value)}
    assert not asked - CONTEXT
    calls = (n for n in nodes if isinstance(n, ast.Call) and n.args and is_context(n.args[0]))
    assert not {ast.unparse(call.func) for call in calls} & {"getattr", "vars"}
    imported = set(imports_of(CORE / file))
    assert not {n for n in imported if is_within(n, ["onnx_aa"]) and not is_within(n, IMPORTS)}
    assert not {name for name in imported if is_within(name, KEEPING)}


@pytest.mark.parametrize("file", FILES)
def test_every_definition_states_its_meaning(file):
    kernels = [kernel for versions in KERNELS.values() for kernel in versions.values()]
    functions = {k.definition or k.function: k.op_type for k in kernels}
    functions |= {function: name for name, function in PRIMITIVES.items()}
    module = "onnx_aa." + file.removesuffix(".py").replace("/", ".")
    assert not [n for f, n in functions.items() if f.__module__ == module and not inspect.getdoc(f)]
