"""The core knows neither torch nor JAX, and its imports point one way."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import onnx_aa
from tests.support import ROOT

CORE = Path(onnx_aa.__file__).parent
LAYERS = [
    *("core", "primitives", "kernels", "tuned", "dispatch", "load"),
    *("passes", "runtime", "api", "research", "cli"),
]
FOR_BACKENDS = [
    "onnx_aa.core",
    "onnx_aa.primitives",
    "onnx_aa.tuned",
    "onnx_aa.api.training.function",  # A pickled torch module must find what it is made of.
    "onnx_aa.api.training.layers",
]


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


def is_within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def foreign_imports(folder, allowed):
    names = {name for file in folder.rglob("*.py") for name in imports_of(file)}
    assert names
    return {name for name in names if is_within(name, ["onnx_aa"]) and not is_within(name, allowed)}


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_from_itself_and_those_before_it(layer):
    allowed = [f"onnx_aa.{name}" for name in LAYERS[: LAYERS.index(layer) + 1]]
    assert not foreign_imports(CORE / layer, [*allowed, "onnx_aa.__version__"])


def test_nothing_but_public_names_lies_outside_the_layers():
    found = {path.stem for path in CORE.iterdir() if path.suffix == ".py" or any(path.glob("*.py"))}
    assert found == {*LAYERS, "__init__", "__main__", "ops", "testing", "onnx_backend"}


def test_backends_import_little():
    assert not foreign_imports(ROOT / "backends", FOR_BACKENDS)


def test_no_two_modules_import_each_other():
    files = {
        ".".join(file.relative_to(CORE.parent).with_suffix("").parts): file
        for file in CORE.rglob("*.py")
    }
    needs = {
        module: {n for name in imports_of(file) for n in (name, name.rpartition(".")[0])}
        & files.keys()
        for module, file in files.items()
    }
    assert len(list(TopologicalSorter(needs).static_order())) == len(files)


@pytest.mark.parametrize("layer", LAYERS[: LAYERS.index("research")])
def test_layer_calls_no_other_runtime(layer):
    # ReferenceEvaluator takes its users' own operators, and raises the error that they catch.
    allowed = r"api/reference/.* onnx\.reference\.(op_run|shape_annotation_checker)\."
    found = offences(CORE / layer, "onnxruntime", "onnx.reference")
    assert not [line for line in found if not re.match(allowed, line)]


def test_running_on_numpy_loads_no_other_library(library):
    # The fixture brings this to the environments that have those libraries.
    program = """
import sys, numpy, onnx_aa
onnx_aa.ops.Relu(numpy.ones(2))
print(sorted({"torch", "jax", "array_api_strict", "onnxruntime", "dask"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_private_names_of_torch_and_jax_stand_in_one_file_each():
    def dotted_names(file):
        yield from imports_of(file)
        tree = ast.parse(file.read_text(encoding="utf-8"))
        yield from (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))

    private = re.compile(r"(torch|jax|jaxlib)(\.\w+)*\._[^_]")
    files = (ROOT / "backends").rglob("*.py")
    found = {f.relative_to(f.parents[1]) for f in files if any(map(private.match, dotted_names(f)))}
    assert found == {Path("torch/_private.py"), Path("jax/_private.py")}
