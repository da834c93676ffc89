"""Runs operators and models on a backend, NumPy in and out, and compares the results."""

import os
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import onnx_aa as aa
from onnx_aa.core import transfer

ROOT = Path(__file__).parents[1]
CACHE = Path(os.environ.get("ONNX_AA_CACHE") or "~/.cache/onnx_aa").expanduser()
LIBRARY_MODULES = {"numpy": "numpy", "torch": "torch", "jax": "jax", "strict": "array_api_strict"}
FURTHER_LIBRARIES = ["dask", "mlx", "ndonnx"]
"""These are tested only when `--backend` names them."""


@cache
def _eager_context(native, limits):
    return aa.EagerContext(native=native, fallback="allow", limits=limits)


class Runner:
    """What the `backend` and `library` fixtures give."""

    def __init__(self, name, device=None, native=True, x64=True):
        self.name, self.native = name, native
        # strict's "device1" refuses any array that a kernel made on another device.
        self.device = device or ("device1" if name == "strict" else None)
        self._x64 = x64
        self._stack = ExitStack()

    def __enter__(self):
        if self.name == "jax":
            import jax

            self._stack.enter_context(jax.enable_x64(self._x64))
        self.backend = aa.get_backend(self.name, self.device)
        # Tests give bad indices, and one that reaches a GPU would spoil it for all later tests.
        self.limits = None if self.backend.on_cpu else aa.Limits(check_indices=True)
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def array(self, value):
        """A NumPy array, or a list of them, as a user of this library would have it."""
        if transfer.is_sequence(value):
            return [self.array(item) for item in value]
        if not isinstance(value, np.ndarray):
            return value
        type_ = transfer.type_of(value)
        return transfer.publish(self.backend, transfer.admit(self.backend, value, type_), type_)

    def call(self, op_type, /, *inputs, **keywords):
        """An eager call on the library's arrays. NumPy arrays among the inputs are converted."""
        with aa.use(self.backend):
            context = _eager_context(self.native, self.limits)
            return context.dispatch(op_type, *map(self.array, inputs), **keywords)

    def run(self, op_type, /, *inputs, **keywords):
        return aa.to_numpy(self.call(op_type, *inputs, **keywords))

    def session(self, model, **options):
        """A session for a model, which may be given as ONNX text."""
        model = parse(model) if isinstance(model, str) else model
        options = {"native": self.native, "fallback": "allow", "limits": self.limits, **options}
        return aa.Session(model, self.backend, **options)

    def run_model(self, model, feeds=None, **options):
        feeds = {name: self.array(feed) for name, feed in (feeds or {}).items()}
        return aa.to_numpy(self.session(model, **options).run(None, feeds))


def parse(text, opset=21):
    """A model from ONNX text. Without a header, it gets one with this opset."""
    if not text.lstrip().startswith("<"):
        imports = f'"" : {opset}, "ai.onnx.ml" : 3, "com.microsoft" : 1'
        text = f"<ir_version: 10, opset_import: [{imports}]>\n{text}"
    return onnx.parser.parse_model(text)


def assert_matches(actual, expected, rtol=1e-5, atol=1e-6):
    """Compare dtype, shape and values: floats within the tolerances, all else exactly."""
    actual = aa.to_numpy(actual)
    if isinstance(expected, list | tuple):
        assert isinstance(actual, list | tuple)
        assert len(actual) == len(expected)
        for one, other in zip(actual, expected, strict=True):
            assert_matches(one, other, rtol, atol)
    elif isinstance(expected, dict):
        assert actual == pytest.approx(expected, rel=rtol, abs=atol)
    elif expected is None:
        assert actual is None
    else:
        expected = np.asarray(expected)
        expected = expected.astype(object) if expected.dtype.kind == "U" else expected
        assert isinstance(actual, np.ndarray)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if "float" in expected.dtype.name or expected.dtype.kind == "c":
            wide = np.complex128 if expected.dtype.kind == "c" else np.float64
            with np.errstate(invalid="ignore"):
                actual, expected = actual.astype(wide), expected.astype(wide)
            np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)
        else:
            np.testing.assert_array_equal(actual, expected)


def require_compiler(library):
    """Skip on a torch so old that `compile=True` is refused."""
    if library.name == "torch" and sys.modules["torch"].__version__ < "2.6":
        pytest.skip("compile=True needs torch 2.6 or later")
