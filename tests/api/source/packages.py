"""Writes packages, and runs them here or in a process that can import neither onnx nor onnx_aa."""

import importlib
import importlib.util
import pickle
import subprocess
import sys
from itertools import count

import numpy as np

import onnx_aa as aa

NAMESPACES = {"numpy": "numpy", "torch": "torch", "jax": "jax.numpy", "strict": "array_api_strict"}
_numbers = count()

_ALONE = """
import importlib, pickle, sys
sys.modules.update(dict.fromkeys(["onnx", "onnx_ir", "onnx_aa", "onnx_aa_backends", "onnxruntime"]))
if sys.argv[2] != "jax.numpy":
    sys.modules["ml_dtypes"] = None
import numpy as np
sys.path.insert(0, sys.argv[1])
xp, results = importlib.import_module(sys.argv[2]), []
for name in sys.argv[3:]:
    importlib.import_module(name)
for name, inputs in pickle.load(sys.stdin.buffer):
    package = importlib.import_module(name)
    outputs = package.forward(package.load(xp), *map(xp.asarray, inputs))
    results.append([np.asarray(y) for y in outputs])
pickle.dump(results, sys.stdout.buffer)
"""


def written(model, parent, library=None):
    """The package of a model, imported."""
    folder = parent / f"written_{next(_numbers)}"
    aa.to_source(model, folder, library)
    spec = importlib.util.spec_from_file_location(folder.name, folder / "__init__.py")
    sys.modules[folder.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def namespace(library):
    return importlib.import_module(NAMESPACES[library])


def run(package, library, *inputs):
    """Its results for NumPy's arrays, computed in a library."""
    xp = namespace(library)

    def moved(x):
        return [*map(moved, x)] if isinstance(x, list) else x if x is None else xp.asarray(x.copy())

    with np.errstate(all="ignore"):
        return aa.to_numpy(list(package.forward(package.load(xp), *map(moved, inputs))))


def run_alone(parent, library, calls, *imported):
    """The results of each pair of a package's name and its inputs."""
    command = [sys.executable, "-c", _ALONE, str(parent), NAMESPACES[library], *imported]
    done = subprocess.run(command, input=pickle.dumps(calls), capture_output=True)
    assert not done.returncode, done.stderr.decode()
    return pickle.loads(done.stdout)


def complaints_of_ruff(folder, *options):
    command = [sys.executable, "-m", "ruff", "check", "--no-cache", *options, str(folder)]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode and done.stdout + done.stderr
