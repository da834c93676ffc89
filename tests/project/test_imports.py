"""The core knows neither torch nor JAX, and its imports point one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import onnx_aa

CORE = Path(onnx_aa.__file__).parent
LAYERS = ["primitives", "kernels", "dispatcher", "graph", "research", "cli"]


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (name.value for name in node.args if isinstance(name, ast.Constant))


def offences(folder, *forbidden):
    files = list(folder.rglob("*.py"))
    assert files
    return [
        f"{file.relative_to(CORE)} imports {name}"
        for file in files
        for name in imports_of(file)
        if any(f"{name}.".startswith(f"{prefix}.") for prefix in forbidden)
    ]


def test_core_imports_no_array_library_but_numpy():
    libraries = ["torch", "torch_directml", "jax", "jaxlib", "array_api_strict"]
    assert not offences(CORE, *libraries, "array_api_compat.torch", "onnx_aa_backends")


@pytest.mark.parametrize("layer", LAYERS[:4])
def test_layer_imports_nothing_above_it_and_no_other_runtime(layer):
    above = [f"onnx_aa.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :]]
    assert not offences(CORE / layer, *above, "onnxruntime", "onnx.reference")


def test_running_on_numpy_loads_no_other_library(library):
    # The fixture brings this to the environments that have those libraries.
    program = """
import sys, numpy, onnx_aa
onnx_aa.ops.Relu(numpy.ones(2))
print(sorted({"torch", "jax", "array_api_strict", "onnxruntime", "dask"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
