"""A library that nobody has registered, and the manual's own third-party backend."""

import math
import os
import re
import subprocess
import sys
from importlib.resources import files
from types import ModuleType, SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import onnx_aa as aa
from onnx_aa import ops
from tests.support import ROOT, assert_matches, parse

PAGE = ROOT / "docs" / "backends.md"


class Boxed:
    """An array of a tiny library, which hides NumPy behind the standard's functions."""

    __array_ufunc__ = None

    def __init__(self, array):
        self._array = np.asarray(array)

    def __array__(self, *args, **kwargs):
        pytest.fail("the standard has no implicit conversion to NumPy")

    def __array_namespace__(self, api_version=None):
        return boxes


def unbox(value):
    if isinstance(value, list | tuple):
        return type(value)(map(unbox, value))
    return value._array if isinstance(value, Boxed) else value


def box(value):
    return Boxed(value) if isinstance(value, np.ndarray | np.generic) else value


def boxing(function):
    return lambda *args, **kwargs: box(function(*unbox(args), **kwargs))


for name in ["shape", "ndim", "size", "dtype", "device", "T", "mT"]:
    setattr(Boxed, name, property(boxing(getattr(np.ndarray, name).__get__)))
OPERATORS = "add radd sub rsub mul rmul truediv rtruediv neg lt le gt ge eq ne and or invert"
for name in [*OPERATORS.split(), "getitem", "bool", "dlpack", "dlpack_device"]:
    setattr(Boxed, f"__{name}__", boxing(getattr(np.ndarray, f"__{name}__")))


class Namespace(ModuleType):
    def __getattr__(self, name):
        member = getattr(np, name)
        return boxing(member) if callable(member) and not isinstance(member, type) else member


boxes = Namespace("boxes")


def test_unregistered_library_runs_a_model():
    data = files("onnx_aa") / "data"
    images = np.load(data / "digits.npz")["images"][:4]
    session = aa.Session(data / "digits.onnx", fallback="error")
    (y,) = session.run(None, {"images": Boxed(images)})
    assert (session.backend.name, type(y)) == ("boxes", Boxed)
    expected = onnxruntime.InferenceSession(str(data / "digits.onnx")).run(None, {"images": images})
    assert_matches(y, expected[0], atol=1e-5)


def test_unregistered_library_runs_eager_calls_and_falls_back():
    x = Boxed(np.array([[1, -2]], "f"))
    y = ops.Gemm(x, x, transB=1)
    assert type(y) is Boxed
    assert_matches(y, np.array([[5]], "f"))
    model = parse("g (float[1,2] x) => (float[1,2] y) { s = Cast<to=8>(x)  y = Cast<to=1>(s) }")
    with pytest.warns(aa.FallbackWarning, match="boxes.* cannot compute in string"):
        (y,) = aa.Session(model).run(None, {"x": x})
    assert type(y) is Boxed


@pytest.mark.libraries
def test_the_manuals_backend_installs_and_runs(tmp_path):
    section = PAGE.read_text(encoding="utf-8").split("## Adding a backend")[1].split("\n## ")[0]
    project, module = re.findall(r"^```\w+\n(.*?)^```$", section, re.MULTILINE | re.DOTALL)
    assert (project + module).count("\n") < 50
    source, target = tmp_path / "source", tmp_path / "target"
    source.mkdir()
    (source / "pyproject.toml").write_text(project, encoding="utf-8")
    (source / "onnx_aa_scipy.py").write_text(module, encoding="utf-8")
    install = ["install", "-q", "--no-deps", "--target", target, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    program = """
import sys, numpy as np, onnx.parser, onnx_aa as aa
for name, dtype in [("float", "f"), ("double", "d")]:
    graph = onnx.parser.parse_graph(f"g ({name}[1] x) => ({name}[1] y) {{ y = Erf(x) }}")
    session = aa.Session(graph, backend="scipy")
    (y,) = session.run(None, {"x": np.array([0.5], dtype)})
    print(session.backend.name, "scipy.special" in sys.modules, y[0])
"""
    environment = {**os.environ, "PYTHONPATH": str(target)}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    names, is_overridden, values = zip(*map(str.split, output.splitlines()), strict=True)
    assert (names, is_overridden) == (("scipy", "scipy"), ("False", "True"))
    assert list(map(float, values)) == pytest.approx([math.erf(0.5)] * 2, rel=1e-6)


class Gpu:
    """As CuPy's device: it compares, and so cannot be hashed, and it is entered to be used."""

    current = 0

    def __enter__(self):
        Gpu.current = self.id

    def __exit__(self, *exception):
        Gpu.current = 0

    def __init__(self, id):
        self.id = id

    def __eq__(self, other):
        return self.id == getattr(other, "id", None)

    def __repr__(self):
        return f"<CUDA Device {self.id}>"


def test_a_library_with_devices_like_cupys(monkeypatch):
    def on_gpu(function):
        return lambda *args, device=None, **kwargs: function(*args, **kwargs)

    info = SimpleNamespace(dtypes=on_gpu(np.__array_namespace_info__().dtypes))
    monkeypatch.setattr(Boxed, "device", property(lambda self: Gpu(1)))
    monkeypatch.setitem(vars(boxes), "__array_namespace_info__", lambda: info)
    monkeypatch.setitem(vars(boxes), "asarray", on_gpu(boxes.asarray))
    monkeypatch.setattr(Boxed, "__dlpack_device__", lambda self: (2, 1))
    monkeypatch.setattr(Boxed, "__mul__", lambda a, b: Boxed(unbox(a) * unbox(b) * Gpu.current))
    session = aa.Session(parse("g (float[2] x) => (y) <float[2] w = {3, 4}> { y = Mul(x, w) }"))
    backends = []
    for _ in range(2):
        assert_matches(session(x=Boxed(np.ones(2, "f")))["y"], np.float32([3, 4]))
        backends.append(session.backend)
    assert backends[0] is backends[1]
    assert (backends[0].device, backends[0].on_cpu, Gpu.current) == (Gpu(1), False, 0)


def test_unregistered_library_computes_in_float16_if_it_has_that():
    session = aa.Session(parse("g (float16[2] x) => (y) { y = Add(x, x) }"), fallback="error")
    y = session(x=Boxed(np.float16([1, 2.5])))["y"]
    assert type(y) is Boxed
    assert_matches(y, np.float16([2, 5]))
