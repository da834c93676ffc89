"""Engines with known faults, for the tests of `aa.compare`."""

from functools import wraps

import numpy as np
import onnx
from onnx import numpy_helper

import onnx_aa as aa
from onnx_aa.dispatch import registry
from tests.support import parse

X = np.linspace(-2, 3, 12, dtype=np.float32).reshape(3, 4)
LAYERS = parse("""
<ir_version: 10, opset_import: ["" : 21]>
g (float[3, 4] x) => (float[3, 4] y) <float[4] w = {0.3, 0.7, 1.1, 1.3}> {
    [scale] a = Mul(x, w)
    [squash] b = Tanh(a)
    [shift] c = Add(b, w)
    [normalise] y = Softmax(c)
}""")


def faulty(model, op_type, backend="numpy", **options):
    """A session in which the first output of one operator is 1% too large."""
    opset = {entry.domain: entry.version for entry in _proto(model).opset_import}[""]
    right = registry.resolve(op_type, "", opset).kernel.function

    @wraps(right)
    def wrong(*arguments, **keywords):
        y = right(*arguments, **keywords)
        return (y[0] * 1.01, *y[1:]) if isinstance(y, tuple) else y * 1.01

    return aa.Session(model, backend, kernels={op_type: wrong}, **options)


def _proto(model):
    is_proto = isinstance(model, onnx.ModelProto)
    return model if is_proto else onnx.load(model, load_external_data=False)


def altered(change):
    """An engine that runs on NumPy, and then gives `change(model, feeds, outputs)`."""

    def engine(model, feeds):
        return change(model, feeds, aa.Session(model).run(None, feeds))

    return engine


def operators(model):
    return [node.op_type for node in model.graph.node]


def read_case(folder):
    """The model, feeds and outputs in a folder of ONNX's test data."""
    model, data = onnx.load(folder / "model.onnx"), folder / "test_data_set_0"
    onnx.checker.check_model(model, full_check=True)
    inputs, outputs = (
        [
            numpy_helper.to_array(onnx.load_tensor(file))
            for file in sorted(data.glob(f"{kind}_*.pb"))
        ]
        for kind in ("input", "output")
    )
    return model, dict(zip([i.name for i in model.graph.input], inputs, strict=True)), outputs
